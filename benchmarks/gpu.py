"""Runs a device's own libraries through `check` and `stress`, as they are and with planted faults.

    python benchmarks/gpu.py                         # everything, on CUDA or ROCm
    python benchmarks/gpu.py attention fp8           # the rows whose names hold one of these words
    python benchmarks/gpu.py --device cpu --small    # no GPU: Triton runs in its interpreter

`check` runs at a production size, and `stress` starts from a small one. Exits with 1 if a verdict is wrong,
or if no row could run.
"""

import argparse
import functools
import json
import os
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import gpu_rows
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import ulprit

LINE = "  {:30}{:30}{:>11}{:>9}{:>11}  {:30}{:>7}{:>9}  {}"
HEADINGS = "kernel", "check", "resolution", "seconds", "x float64", "stress", "inputs", "seconds", ""


class InFloat64(TorchFunctionMode):
    """Keeps a reference's `.float()` from narrowing float64 arguments."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*args, **kwargs or {})


def timed(device, function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    torch.get_device_module(device).synchronize()
    return result, time.perf_counter() - start


def float64_seconds(row, args, device):
    """One float64 run of the row's mathematics: on the device, or on the host if it has no float64."""
    device = torch.device("cpu") if device.type == "mps" else device

    def widened(arg):
        is_float = isinstance(arg, torch.Tensor) and arg.is_floating_point()
        arg = arg.to(device) if isinstance(arg, torch.Tensor) else arg
        return arg.double().requires_grad_(row.gradients) if is_float else arg

    def run(wide):
        with InFloat64():
            output = row.reference(*wide)
        if row.gradients:
            output.backward(output.detach())

    wide = [widened(arg) for arg in args]
    return min(timed(device, run, wide)[1] for _ in range(3))


def on_device(inputs, device):
    @functools.wraps(inputs)
    def generate(*args, **sizes):
        with device:
            return inputs(*args, **sizes)

    return generate


def first_line(error):
    return textwrap.shorten(f"{type(error).__name__}: {error}".strip().partition("\n")[0], 160)


def outcome(report):
    """The verdict with its level, or with its likeliest cause."""
    return ", ".join([report.verdict, *([report.level] if report.level else report.causes[:1])])


def mistake(fault, checked, searched):
    if fault is None:
        return None if checked.ok and searched.ok else "false alarm"
    seen = searched.verdict == "bug" and (fault.hidden or checked.verdict == "bug")
    return None if seen else "missed"


def is_planted(row, fault, args):
    """A switch such as TF32 plants nothing on a device that lacks the hardware."""
    pairs = zip(tree_leaves(row.kernel(*args)), tree_leaves(fault.kernel(*args)), strict=True)
    return not (fault.by_switch and all(torch.equal(*pair) for pair in pairs))


def judge(row, fault, inputs, args, options):
    """Prints one kernel's line, and returns its record."""
    kernel, name = (row.kernel, "as it is") if fault is None else (fault.kernel, fault.name)
    record = {"row": row.name, "kernel": name}
    if fault is not None and not is_planted(row, fault, args):
        print(f"  {name:30}cannot run: the switch changes no bit on this device")
        return record | {"result": "cannot run", "reason": "the switch changes no bit on this device"}
    device, stated = options.device, {"contract": row.contract, "gradients": row.gradients}
    stated |= {"seed": options.seed, "raise_exception": False}
    checked, check_seconds = timed(device, ulprit.check, kernel, row.reference, args, **stated)
    stated |= {"dtype": row.dtype, "without": row.without, "trials": options.trials}
    searched, stress_seconds = timed(
        device, ulprit.stress, kernel, row.reference, inputs, seconds=options.seconds, **stated
    )
    runs, wrong = check_seconds / float64_seconds(row, args, device), mistake(fault, checked, searched)
    resolution = max((output.resolution or 0 for output in checked.outputs), default=0)
    cells = [name, outcome(checked), f"{resolution:.1e}" if resolution else "", f"{check_seconds:.2f}"]
    cells += [f"{runs:,.1f}", outcome(searched), searched.search.judged, f"{stress_seconds:.2f}"]
    print(LINE.format(*cells, (wrong or "").upper()).rstrip(), flush=True)
    for report in (checked, searched):
        if options.verbose or (wrong and report.verdict != ("rounding" if fault is None else "bug")):
            print(textwrap.indent(str(report), " " * 6))
    return record | {
        "result": wrong or "right",
        "check": checked.to_dict() | {"seconds": check_seconds, "float64_runs": runs},
        "stress": searched.to_dict() | {"seconds": stress_seconds},
    }


def run(row, options):
    """Yields a record for each of the row's kernels."""
    sizes = {} if options.small else row.sizes
    print(row.name, *(f"{name}={size}" for name, size in sizes.items()), flush=True)
    inputs = on_device(row.inputs, options.device)
    torch.manual_seed(options.seed)
    try:
        args = inputs(row.dtype, **sizes)
        # This also keeps compilation out of the times.
        timed(options.device, row.kernel, *args)
    except Exception as error:
        print(f"  cannot run: {first_line(error)}")
        yield {"row": row.name, "result": "cannot run", "reason": first_line(error)}
        return
    for fault in (None, *row.faults):
        try:
            yield judge(row, fault, inputs, args, options)
        except Exception as error:
            name = "as it is" if fault is None else fault.name
            print(f"  {name:30}ERROR {first_line(error)}")
            yield {"row": row.name, "kernel": name, "result": "error", "reason": first_line(error)}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--device", default="cuda", help="cuda (also for ROCm), xpu, mps or cpu")
    parser.add_argument("--small", action="store_true", help="run check at the small sizes too")
    parser.add_argument("--trials", type=int, default=400, help="the most inputs of one search")
    parser.add_argument("--seconds", type=float, default=30, help="the most time for one search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every report there")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every report")
    options = parser.parse_args(argv)
    try:
        options.device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"cannot use {options.device} ({first_line(error)}). Try --device cpu --small.")
    return options


def main(argv=None):
    options = parse(argv)
    device = options.device
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    elif device.index:
        torch.get_device_module(device).set_device(device)
    name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    about = f"PyTorch {torch.__version__} on {name}"
    print(about, LINE.format(*HEADINGS).rstrip(), sep="\n")
    records = []
    for row in gpu_rows.rows(device):
        if not options.words or any(word in row.name for word in options.words):
            records += run(row, options)
            if options.json:
                options.json.write_text(json.dumps({"about": about, "kernels": records}, indent=1))
    counts = Counter(record["result"] for record in records)
    print(", ".join(f"{result}: {count}" for result, count in counts.items()) or "No row has such a name.")
    return int(counts.keys() - {"cannot run"} != {"right"})


if __name__ == "__main__":
    sys.exit(main())
