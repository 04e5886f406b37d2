"""What the tests of `ulprit diff` share."""

import json
from pathlib import Path

import numpy as np

from ulprit._cli import main

SAMPLES = Path(__file__).parent / "data" / "diff"

# The float32 DCT of 0..7 under two builds of PyTorch 2.9, and the golden that was typed in for it,
# from a public report by the Psyche project.
TYPED = [9.8995, -6.4423, -4.7684e-07, -0.67345, 2.3842e-07, -0.2009, -1.1921e-07, -0.050702]
STABLE = [
    9.899495,
    -6.442323,
    -4.7683716e-7,
    -0.67345476,
    2.3841858e-7,
    -0.20090306,
    -1.1920929e-7,
    -0.050701857,
]
NIGHTLY = [
    9.899495,
    -6.4423227,
    -4.7683716e-7,
    -0.67345476,
    2.3841858e-7,
    -0.20090306,
    1.1920929e-7,
    -0.050701737,
]


X = np.random.default_rng(0).standard_normal((64, 96)).astype(np.float32)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def notes(result):
    return " ".join([note for tensor in result["tensors"] for note in tensor["notes"]] + result["notes"])


class Differ:
    """Runs the command in this process, on paths or on content that it first writes to files."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.written = folder, capsys, 0

    def file(self, content, suffix=None):
        if isinstance(content, Path):
            return content
        self.written += 1
        default = {dict: ".npz", np.ndarray: ".npy"}.get(type(content), ".txt")
        path = self.folder / f"{self.written}{suffix or default}"
        if isinstance(content, dict):
            np.savez(path, **content)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def raw(self, a, b, *flags):
        status = main(["diff", str(self.file(a)), str(self.file(b)), *map(str, flags)])
        return status, *self.capsys.readouterr()

    def __call__(self, a, b, *flags):
        status, out, error = self.raw(a, b, "--json", *flags)
        assert status != 2, error
        result = json.loads(out)
        assert status == {"rounding": 0, "bug": 1, "inconclusive": 3}[result["verdict"]]
        return result

    def verdict(self, a, b, *flags):
        return self(a, b, *flags)["verdict"]

    def refusal(self, a, *flags):
        status, out, error = self.raw(a, a, *flags)
        assert (status, out) == (2, "")
        assert error.startswith("ulprit: ") and "Traceback" not in error, error
        return error
