"""Compare the tensors in two files, folders or logs, or two recordings.

Reads safetensors (sharded too), .npy, .npz, .pt, raw binary, and text: prints, tables, CSV and JSON.
A alone is the message of a failed assertion that shows both sides, such as numpy.testing.assert_allclose's.
"""

import argparse
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ulprit._cli import output
from ulprit._cli.commands import drift
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS

if TYPE_CHECKING:
    from ulprit._diff import Diff
    from ulprit._readers import Hints


def _size(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,x ]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"-1|[1-9]\d{0,17}", size, re.ASCII) for size in sizes) or sizes.count("-1") > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 3,5 or 3x5; one size may be -1")
    return tuple(map(int, sizes))


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", type=Path)
    add("b", metavar="B", type=Path, nargs="?")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write a self-contained page")
    add("--rtol", type=_size, help="with --atol, replaces the estimated noise floor; the other is then 0")
    add("--atol", type=_size, help="see --rtol")
    add(
        "--dtype",
        action="append",
        help="the dtype of raw values and of text, or a narrower one that the values were computed in; "
        "given twice, the first is for A and the second for B",
    )
    add("--shape", type=_shape, help="the shape of raw little-endian values, as 3,5; one size may be -1")
    add("--decimal", choices=("point", "comma"), help="the decimal mark, where text leaves it in doubt")
    drift.add_contract(parser, "for recordings: ")
    add(
        "--inflate-limit",
        metavar="GIB",
        type=_size,
        help="the most that one archive may inflate to (default: 4)",
    )


def _hints(options: argparse.Namespace) -> "tuple[Hints, Hints]":
    from ulprit import formats
    from ulprit._readers import Hints, model

    stated = options.dtype or [None]
    if len(stated) > 2:
        raise UsageError("--dtype is given once for both files, or twice for one each.")
    dtypes = [
        name and (model.dtype_named(name) or formats.get(name).name) for name in (stated[0], stated[-1])
    ]
    limit = (
        model.INFLATE_LIMIT
        if options.inflate_limit is None
        else int(min(options.inflate_limit * 2**30, sys.maxsize))
    )
    shape = options.shape
    if shape and len(shape) > model.MAX_DEPTH:
        raise UsageError(f"--shape has {len(shape)} axes; the limit is {model.MAX_DEPTH}.")
    a, b = (Hints(dtype=dtype, shape=shape, decimal=options.decimal, inflate_limit=limit) for dtype in dtypes)
    return a, b


def _write_page(result: "Diff", path: Path) -> None:
    from ulprit import _html

    tensors = result.worst_first()
    header = ("Tensor", "Verdict", "Dtype", "Shape", "Compared", "Differing", "Outside", "Largest difference")
    rows = [
        (
            t.name,
            t.verdict,
            t.dtype,
            t.shape_text,
            f"{t.compared:,}",
            f"{t.differing:,}",
            f"{t.outside:,}",
            f"{t.max_abs:.3g}",
        )
        for t in tensors
    ]
    details = [_html.Listing(t.title, "\n".join(t.lines())) for t in tensors if t.lines()]
    blocks = [f"{result.a} against {result.b}", *result.remarks()]
    _html.write_page(
        path, result.verdict, result.summary, [*blocks, _html.Table("Tensors", header, rows), *details]
    )


def _recordings(options: argparse.Namespace) -> int:
    from ulprit._drift import comparison, runs

    for name in ("rtol", "atol", "dtype", "shape", "decimal", "inflate_limit"):
        if getattr(options, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to recordings.")
    for path in (options.a, options.b):
        if path.exists() and not runs.is_recording(path):
            raise UsageError(f"{path} is not a recording, and a recording is compared only with another.")
    names = str(options.a), str(options.b)
    result = comparison.compare(runs.load(options.a), runs.load(options.b), names, drift.contract_of(options))
    return drift.show(result, options)


def run(options: argparse.Namespace) -> int:
    from ulprit import _diff
    from ulprit._readers import safetensors_files

    paths = [path for path in (options.a, options.b) if path is not None]
    output.guard_page(options.html, *paths)
    # Importing the reader of recordings takes seconds, since it needs PyTorch.
    if len(paths) == 2 and "recording" in map(safetensors_files.kind_of, paths):
        return _recordings(options)
    if options.contract:
        raise UsageError("--contract applies only to recordings.")
    given = options.rtol is not None or options.atol is not None
    tolerance = (options.rtol or 0.0, options.atol or 0.0) if given else None
    if options.b is None:
        result = _diff.diff_failure(options.a, hints=_hints(options), tolerance=tolerance)
    else:
        result = _diff.diff(options.a, options.b, hints=_hints(options), tolerance=tolerance)
    if options.html:
        _write_page(result, options.html)
    output.show(result, options.json)
    return EXIT_STATUS[result.verdict]
