"""Judging a kernel's outputs from the files that it wrote: raw values, printed text, .npy or safetensors.

A file that does not fit the budget is refused. That is a slip in writing it, and no verdict on the kernel.
"""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulprit import _readers
from ulprit._budget import judging
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Oracle
from ulprit._errors import UsageError
from ulprit._readers import FileTensor, Hints, model, safetensors_files
from ulprit._results import text
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._values import arrays, conversion
from ulprit._values.arrays import Array
from ulprit.formats import Format

_Found = tuple[Path, FileTensor]


class _Stated(str):
    """Stands for an output that is no number, such as None, which a file of numbers cannot hold."""

    def __repr__(self) -> str:
        return str(self)


def paths_in(output: Any, oracle: Oracle) -> list[Path]:
    """The files that a caller means by `output`; none if it is the output itself."""
    if all(item.dtype is None for item in oracle.basis.expected):
        return []
    items = output if isinstance(output, (list, tuple)) else [output]
    if not all(isinstance(item, (str, bytes, bytearray, os.PathLike)) for item in items):
        return []
    for item in items:
        if not isinstance(item, os.PathLike) and not (isinstance(item, str) and os.path.exists(item)):
            raise UsageError(
                f"judge takes arrays or the path of a file, and there is no file {item[:60]!r}. "
                "Save printed text or raw bytes to a file, and pass its path."
            )
    return list(map(Path, items))


def _wanted(items: Sequence[Expected]) -> str:
    return text.listed([f"{item.name} ({item.dtype}, {text.shape_text(item.shape)})" for item in items], 8)


def _count(item: Expected) -> int:
    """As a reader counts: a complex number once, and a packed byte twice."""
    return math.prod(item.flat_shape) // (1 + arrays.describe(item.dtype)[1])


def _tensors(path: Path, item: Expected, hints: Hints) -> list[FileTensor]:
    """`item` says what a raw file holds."""
    if (kind := safetensors_files.kind_of(path)) is not None:
        raise UsageError(f"{path} is a {kind}, not a kernel's output.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give its files, in the order of the outputs.")
    dtype = hints.dtype or item.dtype or ""
    fills = path.is_file() and path.stat().st_size == model.byte_count(dtype, item.shape)
    # Raw values can happen to look like text, or to start as another format does.
    with contextlib.suppress(*[UsageError] * fills):
        tensors = _readers.read(path, replace(hints, dtype=dtype, shape=(-1,))).tensors
        if not fills or any(math.prod(tensor.shape) == _count(item) for tensor in tensors):
            return tensors
    return [model.held("", model.view(np.fromfile(path, np.uint8), dtype, item.shape))]


def _read(paths: Sequence[Path], items: list[Expected], hints: Hints) -> list[_Found]:
    if len(paths) > len(items):
        raise UsageError(f"The budget is for {_wanted(items)}, but there are {len(paths)} files.")
    if len(paths) == len(items):
        pairs = zip(paths, items, strict=True)
        return [(path, _choose(path, _tensors(path, item, hints), item)) for path, item in pairs]
    found: list[_Found] = []
    for path in paths:
        found += [(path, t) for t in _tensors(path, items[min(len(found), len(items) - 1)], hints)]
    return found


def _names(item: Expected) -> set[str]:
    return {item.name, item.name.replace(" ", "_"), *map(str, (item.path or ())[-1:])}


def _choose(path: Path, tensors: list[FileTensor], item: Expected) -> FileTensor:
    """A log also holds sizes and timings."""
    fitting = [tensor for tensor in tensors if math.prod(tensor.shape) == _count(item)]
    chosen = [tensor for tensor in tensors if tensor.name in _names(item)] or fitting or tensors
    if len(chosen) != 1:
        held = text.listed([f"{t.name!r} ({text.shape_text(t.shape)})" for t in tensors], 6)
        raise UsageError(f"{path} holds {held}, and just one tensor is needed: {_wanted([item])}.")
    return chosen[0]


def _paired(found: list[_Found], items: list[Expected]) -> list[_Found]:
    by_name = [[one for one in found if one[1].name in _names(item)] for item in items]
    if all(len(matches) == 1 for matches in by_name):
        return [matches[0] for matches in by_name]
    counts = [_count(item) for item in items]
    if len(found) > len(items):
        found = [one for one in found if math.prod(one[1].shape) in counts] or found
    held = text.listed([tensor.name or str(path) for path, tensor in found], 8)
    if len(found) != len(items):
        raise UsageError(f"The budget is for {_wanted(items)}, but the files hold {len(found)}: {held}.")
    # Within one binary file, tensors lie in no order that means anything.
    if len({path for path, _ in found}) < len(found) and any(t.printed is None for _, t in found):
        by_size = [[one for one in found if math.prod(one[1].shape) == count] for count in counts]
        if any(len(matches) != 1 for matches in by_size):
            raise UsageError(f"It is not clear which of {held} is which. Name them as {_wanted(items)}.")
        return [matches[0] for matches in by_size]
    return found


def _lists_all(printed: model.Printed) -> bool:
    """The indices may count from 0 or from 1."""
    runs = (len(at) == 0 or (at[0] in (0, 1) and (np.diff(at) == 1).all()) for at in printed.positions)
    return printed.scattered is None and all(runs)


def _fitting(path: Path, tensor: FileTensor, item: Expected) -> FileTensor:
    if tensor.printed is not None and not _lists_all(tensor.printed):
        raise UsageError(f"{path} shows only some of its values. Print them all, or write a raw file.")
    wanted = [n for n in item.shape if n != 1]
    for reading in filter(None, (tensor, tensor.other_reading)):
        shape = [n for n in reading.shape if n != 1]
        in_lines = reading.printed is not None and not reading.printed.bracketed
        transposed = shape != wanted and shape == wanted[::-1]
        in_rows = len(shape) < 2 or len(wanted) < 2 or shape[-1] == item.flat_shape[-1] or shape == wanted
        if math.prod(shape) == _count(item) and not transposed and (in_rows or in_lines):
            return reading
    raise UsageError(
        f"{path} holds {text.shape_text(tensor.shape)} values of {tensor.dtype or 'text'}, but the budget is "
        f"for {_wanted([item])}. Write all its values in row order; --dtype states the dtype of a raw file."
    )


def _holds_bits(array: Array, format: Format) -> bool:
    """A file without such a dtype holds bfloat16 as uint16, and fp8 as uint8."""
    return format.is_float and format.bits <= 16 and array.format.name == f"uint{format.bits}"


def _require_values(path: Path, shown: Array, format: Format, truth: Array) -> None:
    """Without a float16 type, C prints its bits."""
    values, exact = shown.values().reshape(-1), truth.values().reshape(-1)
    if shown.format.is_float or not ((values >= 0) & (values < 2.0**format.bits)).all():
        return
    decoded = Array(values.astype(f"u{format.itemsize}"), format).values()
    with np.errstate(invalid="ignore"):
        if 2 * (np.abs(decoded - exact) < np.abs(exact) / 2).sum() > np.count_nonzero(exact):
            raise UsageError(
                f"{path} seems to hold the bits of {format} values. Print the values, or write a raw file."
            )


def _taken(path: Path, tensor: FileTensor, item: Expected, truth: Array) -> Array:
    """In the reference's dtype if the values allow it: NumPy has no bfloat16, and C prints doubles."""
    array, (format, is_complex) = tensor.load(), arrays.describe(item.dtype)
    if (array.complex, array.format.packed) != (is_complex, format.packed):
        raise UsageError(f"{path} holds {array.dtype_name} values, but the budget is for {_wanted([item])}.")
    array = array._replace(bits=array.bits.reshape(item.shape + (2,) * is_complex))
    if tensor.printed is not None and format.is_float and not format.packed:
        _require_values(path, array, format, truth)
        return conversion.rounded(array, format)
    if _holds_bits(array, format):
        return Array(array.bits, format)
    return conversion.exactly(array, format) or array


def _kindest(got: Array, tensor: FileTensor, truth: Array) -> Array:
    """Of all the values that would have been printed so, those nearest the truth."""
    if tensor.printed is None or not got.format.is_float:
        return got
    shown, exact = (array.values().reshape(got.bits.shape) for array in (tensor.load(), truth))
    # The reader takes whole numbers to be exact, but "%.0f" prints those too.
    slack = tensor.printed.slack.reshape(shown.shape) if tensor.load().format.is_float else 0.5
    with np.errstate(invalid="ignore"):
        nearest = np.where(np.isfinite(shown + exact), np.clip(exact, shown - slack, shown + slack), shown)
    return conversion.rounded(arrays.as_array(nearest), got.format)._replace(complex=got.complex)


def _report(oracle: Oracle, gots: dict[str, Array], arguments: dict[str, Any]) -> Report:
    expected = oracle.basis.expected
    output = [gots.get(item.name, _Stated(item.text)) for item in expected if item.path is not None]
    changed = {item.name: gots[item.name] for item in expected if item.path is None and item.name in gots}
    return judging.judge(oracle, output, arguments | changed).report


def _blaming_the_digits(report: Report, kindest: Report) -> Report:
    reason = (
        "As printed it is outside the budget, but it has too few digits to tell whether the kernel is. "
        'Print with "%.9g", or write a raw file.'
    )
    outputs = [
        replace(own, verdict=Verdict.INCONCLUSIVE, reasons=(reason,))
        if own.verdict == Verdict.BUG and kind.verdict != Verdict.BUG
        else own
        for own, kind in zip(report.outputs, kindest.outputs, strict=True)
    ]
    return judging.conclude(outputs, report.notes)


def judge(oracle: Oracle, paths: Sequence[Path], hints: Hints, arguments: dict[str, Any]) -> Report:
    """The files hold the numeric outputs, and then the changed arguments that are not among `arguments`."""
    items = [item for item in oracle.numeric if item.name not in arguments]
    if not items:
        raise UsageError("The budget has no output that a file could hold.")
    if oracle.basis.obstacle is not None:
        return Report(verdict=Verdict.INCONCLUSIVE, summary=f"the reference {oracle.basis.obstacle}")
    if hints.dtype is not None:
        oracle = Oracle(oracle.basis, replace(oracle.conventions, check_dtype=False))
    found = _read(paths, items, hints)
    found = found if len(paths) == len(items) else _paired(found, items)
    truths = {item.name: oracle.truth(index) for index, item in enumerate(oracle.numeric)}
    tensors, gots = {}, {}
    for (path, tensor), item in zip(found, items, strict=True):
        tensors[item.name] = _fitting(path, tensor, item)
        gots[item.name] = _taken(path, tensors[item.name], item, truths[item.name])
    report = _report(oracle, gots, arguments)
    if report.verdict == Verdict.BUG and report.outputs and any(t.printed for t in tensors.values()):
        kindest = {name: _kindest(got, tensors[name], truths[name]) for name, got in gots.items()}
        report = _blaming_the_digits(report, _report(oracle, kindest, arguments))
    notes = dict.fromkeys(f"{path}: {note}" for path, tensor in found for note in tensor.notes)
    return replace(report, notes=(*report.notes, *notes))
