"""`Budget.save` and `load_budget`, and budgets that are pickled, copied or shared."""

import copy
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import ulprit
from ulprit._cli.dispatch import main
from ulprit._readers import safetensors_files

VERSION_1 = Path(__file__).parents[1] / "data" / "product-budget-v1.safetensors"


def product(a, b):
    return (a.float() @ b.float()).half()


def in_chunks(a, b, count):
    """Each chunk's product is stored in float16. Few are split-K; many make a narrow accumulator."""
    return sum(map(product, a.chunk(count, 1), b.chunk(count, 0)))


def operands():
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).half() for shape in ((12, 128), (128, 12)))


def assert_knows_both_levels(budget, a, b):
    outputs = product(a, b), in_chunks(a, b, 2), in_chunks(a, b, 128), product(a, b) * 1.01
    assert [(report.verdict, report.level) for report in map(budget.judge, outputs)] == [
        ("rounding", "as-written"),
        ("rounding", "working-precision"),
        ("bug", None),
        ("bug", None),
    ]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "budget.safetensors"


def through_a_file(budget, path):
    budget.save(path)
    loaded = ulprit.load_budget(path)
    path.unlink()
    return loaded


WAYS = {
    "itself": lambda budget, _: budget,
    "file": through_a_file,
    "pickle": lambda budget, _: pickle.loads(pickle.dumps(budget)),
    "copy": lambda budget, _: copy.copy(budget),
    "deepcopy": lambda budget, _: copy.deepcopy(budget),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_keeps_both_levels(path, way):
    assert_knows_both_levels(WAYS[way](ulprit.budget(product, operands()), path), *operands())


def test_a_file_of_version_1_is_still_read():
    stored = safetensors.torch.load_file(VERSION_1)
    a, b = stored["argument 0"], stored["argument 1"]
    np.testing.assert_allclose(stored["budget.truth.0"], (a.double() @ b.double()).flatten(), atol=1e-12)
    assert_knows_both_levels(ulprit.load_budget(VERSION_1), a, b)


def test_a_budget_is_saved_alike_after_any_journey(path, tmp_path):
    ulprit.budget(product, operands()).save(path)
    pickle.loads(pickle.dumps(ulprit.load_budget(path))).save(again := tmp_path / "again")
    assert again.read_bytes() == path.read_bytes()


def test_the_contract_and_the_options_are_kept(path):
    a, b = operands()
    strict = through_a_file(ulprit.budget(product, (a, b), contract=ulprit.Contract(strict=True)), path)
    assert strict.judge(in_chunks(a, b, 2)).verdict == "bug"
    exacting = through_a_file(ulprit.budget(product, (a, b), resolution=1e-9, check_dtype=False), path)
    assert exacting.judge(product(a, b).float()).verdict == "inconclusive"


def test_threads_share_a_budget_while_it_is_refined():
    budget = ulprit.budget(product, operands())
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: assert_knows_both_levels(budget, *operands()), range(6)))


@pytest.mark.slow
def test_files_and_pickles_need_no_framework(tmp_path):
    a, b = operands()
    (tmp_path / "pickle").write_bytes(pickle.dumps(ulprit.budget(product, (a, b))))
    in_chunks(a, b, 2).numpy().tofile(tmp_path / "honest.bin")
    np.savetxt(tmp_path / "narrow.txt", in_chunks(a, b, 128).numpy())
    script = f"""
import pickle, sys
sys.modules.update(torch=None, scipy=None, jax=None, ml_dtypes=None)
import ulprit
from ulprit._cli.dispatch import main
for budget in ulprit.load_budget({str(VERSION_1)!r}), pickle.load(open("pickle", "rb")):
    budget.save("again")
    assert [budget.judge(name).verdict for name in ("honest.bin", "narrow.txt")] == ["rounding", "bug"]
assert main(["judge", "again", "--write-inputs", "inputs"]) == 0
assert main(["judge", "again", "narrow.txt", "--json", "--html", "page.html"]) == 1
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_reference_without_a_budget_pickles_but_is_not_saved(path):
    budget = ulprit.budget(lambda x: x + torch.rand_like(x), (torch.ones(4),))
    with pytest.raises(ulprit.UsageError, match="no budget to save"):
        budget.save(path)
    assert not path.exists()
    assert pickle.loads(pickle.dumps(budget)).judge(torch.ones(4)).verdict == "inconclusive"


def test_no_changed_bit_goes_unnoticed(path):
    whole, rng = VERSION_1.read_bytes(), random.Random(0)
    for place in rng.sample(range(len(whole)), 100):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.randrange(8)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        with pytest.raises(ulprit.UsageError):
            ulprit.load_budget(path)


def test_what_is_no_budget(path, tmp_path):
    safetensors_files.write(path, {}, kind="budget", metadata={"version": 2})
    (cut := tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-9])
    (text := tmp_path / "text").write_text("1 2 3\n" * 9)
    golden = VERSION_1.with_name("dct-golden-v2.safetensors")
    said = {path: "Upgrade", cut: "cut", text: "text", golden: "golden, not a budget", 3: "path"}
    for given, message in (said | {tmp_path: "not a file", tmp_path / "absent": "no such file"}).items():
        with pytest.raises(ulprit.UsageError, match=message):
            ulprit.load_budget(given)


def written_inputs(budget, path):
    budget.save(path)
    assert main(["judge", str(path), "--write-inputs", str(path.parent / "inputs")]) == 0
    return {file.stem: np.fromfile(file, "<f4") for file in (path.parent / "inputs").iterdir()}


def test_inputs_are_written_in_row_order_under_their_names(path, capsys):
    x, table = torch.arange(6.0).view(2, 3).T, torch.tensor([5.0, 7.0])
    budget = ulprit.budget(lambda x, alpha, *, bias: x * alpha * table + bias, (x, 0.5), {"bias": -table})
    written = {name: list(values) for name, values in written_inputs(budget, path).items()}
    assert written == {"x": [0, 3, 1, 4, 2, 5], "bias": [-5, -7], "table": [5, 7]}
    assert "argument 1 (alpha) = 0.5" in capsys.readouterr().out


def test_a_backward_kernel_gets_the_weights_and_gradients_that_the_budget_is_for(path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 4, bias=False)
    budget = ulprit.budget(layer, (torch.randn(16, 8),), gradients=True)
    layer.weight.data.zero_()
    given = written_inputs(budget, path)
    x, w = given["input"].reshape(16, 8), given["weight"].reshape(4, 8)
    dy = given["gradient_of_output_0"].reshape(16, 4)
    assert ulprit.load_budget(path).judge([x @ w.T, dy @ w, dy.T @ x]).ok


def test_writing_inputs_overwrites_nothing(path, tmp_path, capsys):
    (tmp_path / "b.bin").write_bytes(b"mine")
    assert main(["judge", str(VERSION_1), "--write-inputs", str(tmp_path)]) == 2
    assert "holds other values" in capsys.readouterr().err
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("b.bin", b"mine")]
