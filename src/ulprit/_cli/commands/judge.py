"""Judge a kernel's output files against a saved budget. Needs no PyTorch.

BUDGET is a file from Budget.save. Each OUTPUT is raw little-endian values in row order, printed numbers,
.npy or safetensors. Give the outputs in order, and then the arguments that the kernel changes in place.
"""

import argparse
from pathlib import Path

from ulprit._cli import output
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("budget", metavar="BUDGET", type=Path)
    add("outputs", metavar="OUTPUT", type=Path, nargs="*")
    add("--write-inputs", metavar="FOLDER", type=Path, help="write each input there as a raw file")
    add("--dtype", help="the dtype of raw outputs (default: the reference's)")
    add("--decimal", choices=("point", "comma"), help="the decimal mark, where text leaves it in doubt")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write a self-contained page")


def run(options: argparse.Namespace) -> int:
    from ulprit import formats
    from ulprit._budget import files, output_files
    from ulprit._readers import Hints, model
    from ulprit._results import text

    if bool(options.outputs) == bool(options.write_inputs):
        raise UsageError("Give either the kernel's OUTPUT files, or --write-inputs FOLDER.")
    if options.write_inputs and (options.html or options.json):
        raise UsageError("--write-inputs gives no report, so --json and --html do not apply.")
    output.guard_page(options.html, options.budget, *options.outputs)
    oracle, inputs = files.read(options.budget)
    if options.write_inputs:
        lines = files.write_inputs(options.write_inputs, oracle, inputs)
        lines += [f"To judge: {e.name}, {e.dtype}, {text.shape_text(e.shape)}" for e in oracle.numeric]
        output.show(text.message("The inputs, as little-endian values in row order:", lines), as_json=False)
        return 0
    dtype = options.dtype and (model.dtype_named(options.dtype) or formats.get(options.dtype).name)
    report = output_files.judge(oracle, options.outputs, Hints(dtype=dtype, decimal=options.decimal), {})
    if options.html:
        report.write_html(options.html)
    output.show(report.to_dict() if options.json else report, options.json)
    return EXIT_STATUS[report.verdict]
