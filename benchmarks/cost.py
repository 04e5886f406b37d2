"""What a passing `check` costs in time and memory, beside its peers in one run.

python benchmarks/cost.py [time|scaling|memory]
"""

import subprocess
import sys
import time

import torch

import ulprit


def best(function, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def matmul(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def rms_norm_fused(x, w):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], w, 1e-6)


def rms_norm_float64(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def randn(*shapes):
    torch.manual_seed(0)
    return tuple(torch.randn(shape, dtype=torch.bfloat16) for shape in shapes)


def compare(label, kernel, reference, in_float64, args):
    wide = [arg.double() for arg in args]
    plain = best(lambda: in_float64(*wide))
    checked = best(lambda: ulprit.check(kernel, reference, args), 3)
    print(f"{label}: check {checked * 1e3:.0f} ms, float64 {plain * 1e3:.1f} ms, {checked / plain:.1f}x")
    budget, output, expected = ulprit.budget(reference, args), kernel(*args), reference(*args)
    judged = best(lambda: budget.judge(output), 15)
    closed = best(lambda: torch.testing.assert_close(output, expected, rtol=0.05, atol=0.05), 15)
    print(f"  judge {judged * 1e3:.1f} ms, assert_close {closed * 1e3:.1f} ms, {closed / judged:.1f}x faster")


def times():
    compare("matmul 1024^3", matmul, matmul, torch.matmul, randn((1024, 1024), (1024, 1024)))
    compare("RMSNorm 2048 x 4096", rms_norm_fused, rms_norm, rms_norm_float64, randn((2048, 4096), 4096))


def peak_kib():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def measure(rows, stages):
    """Prints the seconds and the peak MiB of one budget, in a process of its own."""
    ulprit.check(rms_norm_fused, rms_norm, randn((8, 64), 64))
    args = randn((rows, 4096), 4096)
    before, start = peak_kib(), time.perf_counter()
    budget = ulprit.budget(rms_norm, args)
    for stage in range(stages):
        budget._oracle.basis.as_written.stage(stage)
    assert budget.judge(rms_norm_fused(*args)).ok
    peak = peak_kib() - before
    print(f"{time.perf_counter() - start:.2f} s, {peak / 1024:.0f} MiB")


def apart(label, rows, stages):
    print(f"{label}: ", end="", flush=True)
    subprocess.run([sys.executable, __file__, "measure", str(rows), str(stages)], check=True)


def scaling():
    for rows in (2048, 20480):
        apart(f"RMSNorm {rows} x 4096", rows, 1)


def memory():
    for stages, runs in enumerate((4, 16, 48), 1):
        apart(f"RMSNorm 2048 x 4096, {runs} noisy runs", 2048, stages)


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*map(int, sys.argv[2:]))
    else:
        parts = {"time": times, "scaling": scaling, "memory": memory}
        for name in sys.argv[1:] or parts:
            parts[name]()
