"""Times assert_close beside PyTorch's, NumPy's and a plain read of the same bytes.

    MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 python benchmarks/compare.py [--dtype bfloat16]

The variables keep the allocator warm, which spares the peers' temporaries their page faults.
Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import ctypes
import functools
import os
import pathlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import torch

import ulprit

DTYPES = ("float32", "float16", "bfloat16")
CASES = ("pass", "fail-few", "fail-all", "transposed-pass", "transposed-fail", "small-pass", "small-fail")
# The least speed-up over PyTorch. A small failure has none: its time goes into writing the message.
TARGETS = dict(zip(CASES, (20, 20, 20, 8, 8, 6, 0), strict=True))
NUMPY_CASES = ("pass", "fail-few", "small-pass")  # a large one takes it seconds
MOST_READS = 1.5
MOST_MIB = 8
THREADS = torch.get_num_threads()


def inputs(case, actual, expected):
    if case.startswith("small"):
        actual, expected = actual[:8, :8], expected[:8, :8].clone()
    actual = actual.clone()
    if case == "fail-all":
        actual = expected.roll(1, 0)
    elif "fail" in case:
        actual[:, -3:] = 0
    if case.startswith("transposed"):
        actual = actual.t().contiguous().t()
    return actual, expected


def as_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def passes(function):
    try:
        function()
    except AssertionError:
        return False
    return True


def seconds(function, repeats, calls=1):
    """The best of several runs: noise only adds time."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(calls):
            passes(function)
        best = min(best, (time.perf_counter() - start) / calls)
    return best


def read_seconds(actual, expected):
    """The quickest of three ways to read both arrays once, on every core."""
    words = [tensor.view(-1).view(torch.int32) for tensor in (actual, expected)]
    parts = [np.array_split(word.numpy(), THREADS) for word in words]
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    copies = [part.copy() for part in parts[1]]  # memcmp reads on only while its sides are equal
    with ThreadPoolExecutor(THREADS) as pool:
        ways = (
            lambda: [word.max() for word in words],
            lambda: list(pool.map(np.max, parts[0] + parts[1])),
            lambda: list(
                pool.map(lambda x, y: memcmp(x.ctypes.data, y.ctypes.data, x.nbytes), copies, parts[1])
            ),
        )
        return min(seconds(way, 7) for way in ways)


def extra_mib(function):
    """How far the resident set peaks above its size before the call. Linux and glibc only."""

    def status(field):
        lines = pathlib.Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # memory that the allocator kept would hide a temporary
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    passes(function)
    return status("VmHWM") - before


def measure(case, dtype, close, peers):
    actual, expected = inputs(case, *close)
    tolerance = dict(ulprit.DEFAULT_TOLERANCES[dtype])
    ours = functools.partial(ulprit.assert_close, actual, expected, **tolerance)
    theirs = functools.partial(torch.testing.assert_close, actual, expected, **tolerance)
    numpy = functools.partial(np.testing.assert_allclose, as_numpy(actual), as_numpy(expected), **tolerance)
    small = case.startswith("small")
    if passes(ours) != ("pass" in case) or (peers and passes(theirs) != ("pass" in case)):
        sys.exit(f"{dtype} {case}: the verdict is wrong")
    row = {"ulprit": seconds(ours, 7, 300 if small else 1)}
    if case == "pass":
        row["compare"] = seconds(functools.partial(ulprit.compare, actual, expected), 7)
        row["read"] = read_seconds(actual, expected)
    if "torch" in peers:
        row["torch"] = seconds(theirs, *((7, 100) if small else (2,)))
    if "numpy" in peers and case in NUMPY_CASES:
        row["numpy"] = seconds(numpy, *((7, 100) if small else (1,)))
    with contextlib.suppress(OSError, AttributeError):
        if not small:
            row["ulprit MiB"] = extra_mib(ours)
            if "torch" in peers and case in ("pass", "fail-few"):
                row["torch MiB"] = extra_mib(theirs)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--peer", nargs="*", choices=("torch", "numpy"), default=("torch", "numpy"))
    parser.add_argument("--side", type=int, default=8192, help="of the square arrays (8192: 2^26 elements)")
    options = parser.parse_args()
    if "MALLOC_MMAP_MAX_" not in os.environ:
        print("The allocator is not kept warm, which slows the peers: see --help.")
    noise = torch.randn(options.side, options.side, generator=torch.Generator().manual_seed(0))
    missed = []
    for dtype in options.dtype:
        # Two roundings of values that differ a little, as a kernel's and its reference's do.
        nearby = noise + noise.flip(0) * (ulprit.DEFAULT_TOLERANCES[dtype]["atol"] / 8)
        close = nearby.to(getattr(torch, dtype)), noise.to(getattr(torch, dtype))
        for case in options.case:
            row = measure(case, dtype, close, options.peer)
            unit, scale = ("us", 1e6) if case.startswith("small") else ("ms", 1e3)
            cells = [f"{name} {row[name] * scale:.1f} {unit}" for name in row if "MiB" not in name]
            cells += [f"{name[:-4]} +{row[name]:.1f} MiB" for name in row if "MiB" in name]
            holds = row.get("ulprit MiB", 0) <= MOST_MIB
            if "torch" in row:
                cells.append(f"{row['torch'] / row['ulprit']:.1f}x PyTorch")
                holds &= row["torch"] / row["ulprit"] >= TARGETS[case]
            if "read" in row:
                cells.append(f"{row['ulprit'] / row['read']:.2f} reads")
                holds &= row["ulprit"] / row["read"] <= MOST_READS
            print(f"{dtype:9}{case:16}{', '.join(cells)}{'' if holds else '  MISSED'}", flush=True)
            missed += [] if holds else [case]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
