"""A seeded fuzzer for the readers and the comparison. ULPRIT_FUZZ_CASES sets a longer run."""

import os
import random
from collections import Counter

import numpy as np
import pytest
from diff_support import SAMPLES
from readers.test_text import FORMS

from ulprit import UsageError, _diff
from ulprit._readers import Hints, safetensors_files
from ulprit._results import plain

CASES = int(os.environ.get("ULPRIT_FUZZ_CASES", 1500))
PIECES = [
    *"[](){},;:=|\t\n\r \"'#.-+*e0159\x00\u2212\u0663\u00b2",
    *("...", "\n...\n", "nan", "-inf", "1e308", "1e-400", "9" * 25, "0x1p99999", "1+2j", "True", "null"),
    *("tensor(", "[]", "[3] = ", "dtype=int8", "dtype=complex64", ", shape=(9,)", "E   ", "0,5", "\n0 *\n"),
]


def mutated(rng, seeds, pieces):
    content = rng.choice(seeds)
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start = rng.randrange(len(content) + 1)
        end = min(len(content), start + rng.choice([0, 0, 1, 1, 4, 30]))
        other = rng.choice(seeds)
        spliced = other[(at := rng.randrange(len(other))) : at + 40]
        new = rng.choice([b"", rng.choice(pieces), rng.choice(pieces), content[start:end] * 2, spliced])
        content = content[:start] + new + content[end:]
    return content


def outcomes(rng, cases, folder, suffix, make):
    """Whatever is read must not differ from itself, and whatever is not read must be a `UsageError`."""
    seen = Counter()
    first, second = folder / f"a{suffix}", folder / f"b{suffix}"
    for _ in range(cases):
        content, other = make()
        for path, data in ((first, content), (second, other)):
            path.unlink(missing_ok=True)
            path.write_bytes(data)
        hints = (Hints(decimal=rng.choice([None, None, "point", "comma"])),) * 2
        try:
            same = _diff.diff(first, first, hints=hints)
            assert same.verdict != "bug" and not any(tensor.differing for tensor in same.tensors)
            result = _diff.diff(first, second, hints=hints)
            assert str(result).startswith(result.verdict) and plain.to_json(result)
            seen[result.verdict] += 1
        except UsageError:
            seen["refused"] += 1
        except Exception as error:
            error.add_note(f"on {content!r}\nagainst {other!r}")
            raise
    return seen


@pytest.mark.filterwarnings("error")
def test_text(tmp_path):
    rng, pieces = random.Random(0), [piece.encode() for piece in PIECES]
    seeds = [form.encode() for form in FORMS.values()]
    seeds += [path.read_bytes() for path in sorted(SAMPLES.glob("*.txt"))]
    seeds += [str(np.arange(3000.0).reshape(50, 60) / 7).encode(), b"a\n[1.5 2]\nb\n[1 1]\ndiff\n[.5 1]"]

    def make():
        seed = rng.choice(seeds)
        return mutated(rng, [seed] * 200 + seeds, pieces), seed

    seen = outcomes(rng, CASES, tmp_path, ".txt", make)
    assert min(seen[outcome] for outcome in ("rounding", "bug", "inconclusive", "refused")) > CASES // 50


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_binary(tmp_path, suffix):
    rng, path = random.Random(0), tmp_path / f"seed{suffix}"
    x = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)
    seeds = []
    for save in {
        ".npy": [lambda: np.save(path, x), lambda: np.save(path, x.T)],
        ".npz": [lambda: np.savez(path, x=x, y=x), lambda: np.savez_compressed(path, x=x)],
        ".safetensors": [lambda: safetensors_files.write(path, {"x": x, "y": x * 1j}, kind="a", metadata={})],
    }[suffix]:
        save()
        seeds.append(path.read_bytes())

    def make():
        seed = rng.choice(seeds)
        content = bytearray(seed)
        for _ in range(rng.choice([1, 1, 3])):
            content[rng.randrange(len(content))] = rng.choice([*b'\x00\x01\xff09-,"[', rng.randrange(256)])
        return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.1 else content), seed

    seen = outcomes(rng, CASES // 4, tmp_path, suffix, make)
    assert 0 < seen["refused"] < seen.total()
