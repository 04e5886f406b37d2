"""What a `check` costs in bfloat16, in runs of the same mathematics in float64, and in memory.

    python benchmarks/cost.py [--cpu-time] [passing] [failing] [judging] [memory] [scaling]

Each part runs in a process of its own. For the times, the allocator keeps what is freed, so that neither side
pays for fresh pages.
"""

import argparse
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import ulprit

WARM = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
clock = time.process_time if "--cpu-time" in sys.argv else time.perf_counter


def wide(x):
    """Float32 in a reference, and nothing in the float64 run."""
    return x if x.dtype == torch.float64 else x.float()


def matmul(a, b):
    return (wide(a) @ wide(b)).to(a.dtype)


def rms_norm(x, w):
    h = wide(x)
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def rms_norm_fused(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-6)


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def silu_and_mul_fused(x):
    return silu_and_mul(x.float()).to(x.dtype)


def gelu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate) * up


def attention(q, k, v):
    scores = wide(q) @ wide(k).mT * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ wide(v)).to(q.dtype)


def attention_fused(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def scan(gates, x):
    state, states = torch.zeros_like(wide(x[0])), []
    for gate, value in zip(wide(gates), wide(x), strict=True):
        state = gate * state + value
        states.append(state)
    return torch.stack(states).to(x.dtype)


def paged_attention(q, cache, pages):
    k, v = wide(cache[pages]).flatten(0, 1).unbind(1)
    weights = (torch.einsum("hd,thd->ht", wide(q), k) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("ht,thd->hd", weights, v).to(q.dtype)


def randn(*shapes):
    torch.manual_seed(0)
    return tuple(torch.empty(shape, dtype=torch.bfloat16).normal_() for shape in shapes)


def scan_inputs():
    gates, x = randn((512, 256), (512, 256))
    return (gates + 2).sigmoid(), x


class Case(NamedTuple):
    kernel: Callable
    reference: Callable
    inputs: Callable
    target: float


PASSING = {
    "matmul 1024^3": Case(matmul, matmul, lambda: randn((1024, 1024), (1024, 1024)), 4),
    "RMSNorm 2048 x 4096": Case(rms_norm_fused, rms_norm, lambda: randn((2048, 4096), 4096), 4),
    "SiLU-and-mul 2048 x 4096": Case(silu_and_mul_fused, silu_and_mul, lambda: randn((2048, 8192)), 4),
    "causal attention 8 x 1024 x 64": Case(
        attention_fused, attention, lambda: randn(*[(8, 1024, 64)] * 3), 4
    ),
    "scan 512 x 256": Case(scan, scan, scan_inputs, 80),
}
FAILING = {"GELU for SiLU, diagnosed": Case(gelu_and_mul, silu_and_mul, lambda: randn((2048, 8192)), 60)}
MEMORY = {
    "attention 16 x 1024 x 64": Case(attention_fused, attention, lambda: randn(*[(16, 1024, 64)] * 3), 400),
    "4 pages of a 256 MiB cache": Case(
        paged_attention,
        paged_attention,
        lambda: (*randn((8, 128), (256, 256, 2, 8, 128)), torch.tensor([200, 3, 77, 41])),
        640,
    ),
}


def timed(function):
    start = clock()
    function()
    return clock() - start


def best(rounds, *functions):
    """The functions take turns, so that a busy spell of the machine slows them all."""
    turns = [[min(timed(function), timed(function)) for function in functions] for _ in range(rounds)]
    return map(min, zip(*turns, strict=True))


def in_runs(label, case, verdict="rounding"):
    args = case.inputs()
    doubles = [arg.double() for arg in args]

    def check():
        assert ulprit.check(case.kernel, case.reference, args, raise_exception=False).verdict == verdict

    plain, checked, theirs = best(
        15 if verdict == "rounding" else 4,
        lambda: case.reference(*doubles),
        check,
        lambda: (case.kernel(*args), case.reference(*args)),
    )
    print(
        f"{label}: {checked * 1e3:.0f} ms = {checked / plain:.1f} runs (target {case.target}), "
        f"of which the kernel and the reference take {theirs / plain:.1f}"
    )


def passing():
    for label, case in PASSING.items():
        in_runs(label, case)


def failing():
    for label, case in FAILING.items():
        in_runs(label, case, "bug")


def judging():
    case = PASSING["RMSNorm 2048 x 4096"]
    args = case.inputs()
    budget, output, expected = ulprit.budget(case.reference, args), case.kernel(*args), case.reference(*args)
    judged, closed = best(
        10,
        lambda: budget.judge(output),
        lambda: torch.testing.assert_close(output, expected, rtol=0.05, atol=0.05),
    )
    print(f"Budget.judge: {judged * 1e3:.1f} ms, {closed / judged:.1f}x as fast as assert_close")


def scaling():
    small, large = (randn((rows, 4096), 4096) for rows in (1024, 10240))
    one, ten = best(4, *(lambda a=a: ulprit.check(rms_norm_fused, rms_norm, a) for a in (small, large)))
    print(f"RMSNorm, 10240 rows over 1024: {ten / one:.1f}x the time (target 10)")


def peak_mib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def memory(label):
    case = MEMORY[label]
    ulprit.check(rms_norm_fused, rms_norm, randn((8, 64), 64))
    args = case.inputs()
    before = peak_mib()
    case.reference(*args)
    own = peak_mib()
    ulprit.check(case.kernel, case.reference, args)
    more = peak_mib() - own
    print(f"{label}: {more:.0f} MiB (target {case.target}) beyond the reference's own {own - before:.0f}")


PARTS = {part.__name__: part for part in (passing, failing, judging, memory, scaling)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    parser.add_argument("--here", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here is not None:
        PARTS[options.parts[0]](*options.here)
        sys.exit()
    cold = {name: value for name, value in os.environ.items() if name not in WARM}
    for name in options.parts or PARTS:
        for given in [[label] for label in MEMORY] if name == "memory" else [[]]:
            command = [sys.executable, __file__, name, *["--cpu-time"] * options.cpu_time, "--here", *given]
            subprocess.run(command, env=cold if given else cold | WARM, check=True)
