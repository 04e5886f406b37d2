"""`ulprit diff` on two large safetensors files, beside a plain read of the same files.

python benchmarks/diff.py [--gib 2] [--dtype bfloat16 float32] [--folder DIR]

The files are in the page cache, where reading is fastest and so the ratio is hardest to meet. The command
is timed as a whole process, from the interpreter's start. Its heap is the peak of Linux's RssAnon.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors

from ulprit import formats

TENSOR_BYTES = 32 << 20
RATIO_TARGET = 2
HEAP_TARGET = 256 << 20
REPEATS = 3
# The second file of each case, and the exit status that it must give.
CASES = {"identical": 0, "rounding": 0, "all wrong": 1}


def write(folder, dtype, size):
    format = formats.get(dtype)
    rng = np.random.default_rng(0)
    count = TENSOR_BYTES // format.itemsize
    x = rng.standard_normal(1 << 18)
    noisy = x * (1 + format.eps * rng.uniform(-1, 1, x.shape))
    for name, values in zip(["first", *CASES], [x, x, noisy, x[::-1]], strict=True):
        path = folder / f"{dtype} {size} {name}.safetensors"
        if not path.exists():
            bits = np.resize(format._encode(values), count).reshape(-1, 4096)
            spec = safetensors.TensorSpec(
                dtype=dtype, shape=bits.shape, data_ptr=bits.ctypes.data, data_len=bits.nbytes
            )
            names = (f"layer.{i}" for i in range(max(1, size // TENSOR_BYTES)))
            safetensors.serialize_file(dict.fromkeys(names, spec), path)
        yield path


def read(paths):
    buffer = bytearray(1 << 20)
    start = time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def diff(paths, status, cache):
    # An installed package has its bytecode compiled.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    start, heap = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, "-m", "ulprit", "diff", *paths], stdout=subprocess.DEVNULL, env=environment
    )
    while process.poll() is None:
        with contextlib.suppress(OSError):
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                heap = max(heap, 1024 * int(found[1]))
        time.sleep(0.005)
    if process.returncode != status:
        sys.exit(f"{paths[1].name}: exit status {process.returncode}, not {status}")
    return time.perf_counter() - start, heap


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2, help="the size of each file")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--folder", type=Path, help="keep the files here, and use those that are there")
    options = parser.parse_args()
    met = True
    print(f"{'dtype':10}{'second file':13}{'read s':>8}{'diff s':>8}{'ratio':>7}{'heap MiB':>10}")
    for dtype in options.dtype:
        with tempfile.TemporaryDirectory() as scratch:
            first, *others = write(options.folder or Path(scratch), dtype, int(options.gib * 2**30))
            for other, (case, status) in zip(others, CASES.items(), strict=True):
                runs = [
                    (read([first, other]), *diff([first, other], status, scratch)) for _ in range(REPEATS)
                ]
                (plain, taken, _), heap = np.min(runs, 0), np.max(runs, 0)[2]
                met &= taken <= RATIO_TARGET * plain and heap <= HEAP_TARGET
                print(f"{dtype:10}{case:13}{plain:8.2f}{taken:8.2f}{taken / plain:7.2f}{heap / 2**20:10.0f}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
