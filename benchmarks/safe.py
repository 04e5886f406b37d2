"""Times ulprit.safe beside PyTorch, and exits with 1 if a target is missed.

Each figure is the best of repeated calls, so the allocator is warm. glibc still maps each large block anew,
and the page faults are part of a call's time; --keep-pages takes them out.
"""

import argparse
import ctypes
import ctypes.util
import sys
import time
from functools import partial

import torch

from ulprit import _native, safe

SIDE = 8192
ROWS, VOCABULARY = 200, 151_936
# OpenMP's workers spin for a while after each PyTorch op, and would take a core from whatever is timed next.
SETTLE_SECONDS = 0.03
SECONDS_PER_TURN, SECONDS_PER_ROW = 0.04, 1.0


def keep_pages():
    """Stops glibc from returning memory to the system."""
    mallopt = ctypes.CDLL(ctypes.util.find_library("c")).mallopt
    trim_threshold, mmap_max = -1, -4
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, 2**31 - 1)
    blocks = [torch.ones(SIDE, SIDE) for _ in range(3)]
    del blocks


def best_times(clock, *functions):
    """The functions take turns, so that a busy spell of the machine slows both."""
    times = [[] for _ in functions]
    while len(times[0]) < 2 or sum(map(sum, times)) < SECONDS_PER_ROW:
        for function, seen in zip(functions, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            turn = start = clock()
            while start - turn < SECONDS_PER_TURN:
                function()
                seen.append(clock() - start)
                start = clock()
    return map(min, times)


def rows():
    """(name, PyTorch's call, ours, the least speed-up wanted)"""
    torch.manual_seed(0)
    wide = torch.randn(SIDE // 8, SIDE).repeat(8, 1)
    x = wide.half()
    for dim in (None, 0, 1):
        where = "whole" if dim is None else f"dim {dim}"
        yield f"sum, {where}", partial(torch.sum, x, dim), partial(safe.sum, x, dim), 1
        to_float = {"dim": dim, "dtype": torch.float32}
        yield (
            f"sum to float32, {where}",
            partial(torch.sum, x, **to_float),
            partial(safe.sum, x, **to_float),
            15,
        )
        yield f"var, {where}", partial(torch.var, x, dim), partial(safe.var, x, dim), 15
        yield (
            f"max, {where}",
            partial(torch.amax, x, () if dim is None else dim),
            partial(safe.max, x, dim),
            None,
        )
    for name in ("float16", "bfloat16", "float8_e4m3fn"):
        dtype = getattr(torch, name)
        yield (
            f"cast to {name}",
            partial(wide.to, dtype),
            partial(safe.cast_no_underflow, wide, dtype),
            1 / 1.15,
        )
    yield "exponential_", x.exponential_, partial(safe.exponential_, x), 6
    probs = wide.flatten()[: ROWS * VOCABULARY].view(ROWS, VOCABULARY).softmax(-1).half()
    yield "multinomial", partial(torch.multinomial, probs, 1), partial(safe.multinomial, probs, 1), 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the rows whose names hold one of these")
    parser.add_argument("--keep-pages", action="store_true", help="reuse freed memory (glibc only)")
    parser.add_argument("--one-core", action="store_true", help="one thread each, timed by CPU time")
    options = parser.parse_args()
    clock = time.process_time if options.one_core else time.perf_counter
    if options.one_core:
        torch.set_num_threads(1)
        _native.core.set_threads(1)
    if options.keep_pages:
        keep_pages()
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':26}{'PyTorch':>11}{'safe':>11}{'speed-up':>10}{'target':>8}")
    missed = False
    for name, theirs, ours, target in rows():
        if options.words and not any(word in name for word in options.words):
            continue
        peer, own = best_times(clock, theirs, ours)
        short = target is not None and peer / own < target
        missed |= short
        wanted = "" if target is None else f"{target:7.3g}x" + "  missed" * short
        print(f"{name:26}{peer * 1e3:8.1f} ms{own * 1e3:8.1f} ms{peer / own:9.2f}x{wanted}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
