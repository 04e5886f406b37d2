"""A golden is never damaged unnoticed, nor replaced by one that would pass anything."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from goldens.test_goldens import RAMP, assert_tells_builds_from_bugs, dct, subject

import ulprit
from ulprit._readers import safetensors_files

VERSION_2 = Path(__file__).parents[1] / "data" / "dct-golden-v2.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "golden.safetensors"


def test_a_file_of_format_version_2_is_still_read():
    with safetensors.safe_open(VERSION_2, "numpy") as file:
        own = json.loads(file.metadata()["ulprit"])
        arrays = {name: file.get_tensor(name) for name in sorted(file.keys())}
    stated, outlines = own.pop("sha256"), {name: (a.dtype.name, a.shape) for name, a in arrays.items()}
    summed = json.dumps([own, outlines], sort_keys=True).encode() + b"".join(map(bytes, arrays.values()))
    assert (own["version"], stated) == (2, hashlib.sha256(summed).hexdigest())
    assert_tells_builds_from_bugs(lambda output: subject(lambda x: output, (RAMP,)).judge(VERSION_2)[0])


def test_a_zeroed_golden_passes_no_kernel(path):
    whole = VERSION_2.read_bytes()
    path.write_bytes(whole[: 8 + int.from_bytes(whole[:8], "little")].ljust(len(whole), b"\0"))
    with pytest.raises(ulprit.UsageError, match="fails its checksum"):
        subject(lambda x: 300 * dct(x), (RAMP,)).judge(path)


def test_no_changed_bit_goes_unnoticed(path):
    whole, rng = VERSION_2.read_bytes(), random.Random(0)
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.randrange(8)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        with pytest.raises(ulprit.UsageError):
            safetensors_files.load(path, kind="golden")


def test_an_update_to_all_nan_is_refused(path):
    subject(RAMP).store(path)
    before = path.read_bytes()
    for broken in (subject(RAMP * np.nan), subject((RAMP, np.nan)), subject(torch.log, (-1 - RAMP,))):
        with pytest.raises(ulprit.UsageError, match=r"Every value of output \d is NaN"):
            broken.store(path)
    assert path.read_bytes() == before
    assert subject((RAMP - 3).sqrt()).store(path)


def test_a_golden_that_is_a_link_stays_one(path, tmp_path):
    subject(RAMP).store(shared := tmp_path / "shared")
    path.symlink_to(shared)
    assert subject(-RAMP).store(path)
    assert path.is_symlink() and subject(-RAMP).judge(shared)[0].ok


def test_changed_weights_are_named_and_are_no_bug(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())

    def calls(model):
        return (model, (RAMP,)), (lambda x: model.forward(x), (RAMP,)), (lambda m, x: m(x), (model, RAMP))

    for function, args in calls(model):
        subject(function, args).store(path)
        assert subject(function, args).judge(path)[0].ok
        model[0].bias.data += 1
        report = subject(function, args).judge(path)[0]
        assert report.verdict == "inconclusive" and "weights changed" in report.summary
        assert report.summary.endswith("0.bias")


def test_a_bug_beside_the_same_weights_is_a_bug(path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    subject(model, (RAMP,)).store(path)
    model[1] = torch.nn.Softsign()
    report = subject(model, (RAMP,)).judge(path)[0]
    assert report.verdict == "bug" and "weights" not in str(report)


def test_a_changed_table_is_a_bug_that_names_the_table(path):
    table = RAMP.cos()
    subject(lambda x: x * table, (RAMP,)).store(path)
    table = table.bfloat16().float()
    report = subject(lambda x: x * table, (RAMP,)).judge(path)[0]
    assert report.verdict == "bug" and "weights changed since the golden was written: table" in str(report)
