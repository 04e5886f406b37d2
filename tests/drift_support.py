"""Records scripts in the test's own process, which spares each an import of PyTorch."""

import textwrap

import torch

from ulprit._drift import comparison, recorder, runs

PRELUDE = """\
import math, random, sys
import numpy as np, torch, torch.nn.functional as F
B = sys.argv[1] == "b"
g = torch.Generator().manual_seed(0)
x = torch.rand(8, 64, generator=g) * 4 - 2
w = torch.rand(64, 64, generator=g) / 4 - 0.125
"""


def write(folder, body):
    path = folder / "script.py"
    path.write_text(PRELUDE + textwrap.dedent(body).strip("\n") + "\n")
    return path


def record(script, side, limit=1 << 26):
    path = script.with_name(f"{side}.run")
    with torch.random.fork_rng():
        runs.save(path, *recorder.record(str(script), [side], limit))
    return path


def drift(folder, body, limit=1 << 26):
    """The script runs twice, with `B` false and then true."""
    script = write(folder, body)
    a, b = (runs.load(record(script, side, limit)) for side in "ab")
    return comparison.compare(a, b, ("a", "b"))


def marked(folder, mark="# here"):
    lines = (folder / "script.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(mark)]
    return f"script.py:{number}"
