"""Runs `check` on real kernels of Liger, FLA and torchao, in Triton's interpreter.

    pip install --no-deps -r benchmarks/libraries/requirements.txt
    python benchmarks/wheels.py                              # everything
    python benchmarks/wheels.py fla --only 'chunk_gla$' -v   # one kernel, with its reports

Each kernel is checked in float16 and float32, with its gradients where it has them. One that passes is
checked again with its first output 2% too large. Exits with 1 if a verdict is neither right nor explained.
"""

import argparse
import importlib
import logging
import re
import sys
import textwrap
import time
import warnings
from collections import Counter

import torch
from libraries import interpreter  # noqa: F401
from torch.utils._pytree import tree_flatten

import ulprit

LIBRARIES = ("liger", "fla", "torchao")
FAULT = 1.02
LINE = "{:9}{:38}{:9}{:30}{:>7}  {}"


def checked(row, kernel, dtype, seed, **options):
    torch.manual_seed(seed)
    args = row.inputs(getattr(torch, dtype))
    return ulprit.check(
        kernel, row.reference, args, seed=seed, raise_exception=False, **options, **row.options
    )


def sees_fault(row, dtype, seed):
    """None if no output is a plain tensor of 16 or 32 bits."""
    planted = []

    def faulty(*args):
        outputs, layout = tree_flatten(row.kernel(*args))
        for place, output in enumerate(outputs):
            if type(output) is torch.Tensor and output.dtype in (torch.float16, torch.float32):
                outputs[place] = output * FAULT
                planted.append(place)
                break
        return layout.unflatten(outputs)

    report = checked(row, faulty, dtype, seed, diagnose=False)
    return report.verdict == "bug" if planted else None


def result(row, dtype, seed, report):
    """How the verdict stands to the row's label, and why."""
    if dtype in row.bugs:
        return "real bug" if report.verdict == "bug" else "WRONG", row.bugs[dtype]
    if not report.ok:
        return ("explained", row.explained[dtype]) if dtype in row.explained else ("WRONG", "")
    blind = sees_fault(row, dtype, seed) is False
    return ("WRONG", "It passes with a planted fault.") if blind else ("right", "")


def run(library, row, dtype, options):
    start = time.process_time()
    report = checked(row, row.kernel, dtype, options.seed, gradients=row.gradients, diagnose=options.diagnose)
    seconds = time.process_time() - start
    word, why = result(row, dtype, options.seed, report)
    verdict = ", ".join([report.verdict, *([report.level] if report.level else report.causes[:1])])
    print(LINE.format(library, row.name, dtype, verdict, f"{seconds:.1f}", word), flush=True)
    if why:
        print(textwrap.fill(why, 110, initial_indent=" " * 9, subsequent_indent=" " * 9))
    if options.verbose:
        print(textwrap.indent(str(report), " " * 9))
    return word


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", nargs="?", choices=LIBRARIES, help="by default all three")
    parser.add_argument("--only", metavar="REGEX", type=re.compile, default="", help="kernels by name")
    parser.add_argument("--dtype", choices=("float16", "float32"), help="by default both")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs and for ulprit")
    parser.add_argument("--diagnose", action="store_true", help="name the causes of bugs, which is slow here")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every report")
    options = parser.parse_args(argv)
    # The libraries complain that there is no GPU, and NumPy of the lanes that Triton masks.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(LINE.format("library", "kernel", "dtype", "verdict", "CPU s", "").rstrip())
    counts = Counter()
    for library in [options.library] if options.library else LIBRARIES:
        try:
            rows = importlib.import_module(f"libraries.{library}_rows").ROWS
        except ModuleNotFoundError as error:
            parser.error(f"{error}. Run: pip install --no-deps -r benchmarks/libraries/requirements.txt")
        for row in filter(lambda row: options.only.search(row.name), rows):
            counts.update(run(library, row, d, options) for d in row.dtypes if options.dtype in (None, d))
    if not counts:
        parser.error(f"no kernel's name matches {options.only.pattern!r}")
    print(", ".join(f"{word}: {count}" for word, count in counts.items()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
