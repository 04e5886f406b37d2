"""Puts into a judgement what guard bands and poisoned memory show: `out-of-bounds` and `unwritten-output`."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ulprit._budget.basis import Mask
from ulprit._budget.conventions import Conventions
from ulprit._budget.judging import Judgement, place
from ulprit._budget.oracle import Assessment
from ulprit._results import text
from ulprit._results.report import Diagnosis, Output
from ulprit._results.verdict import Cause, Verdict
from ulprit._values import arrays, fillers
from ulprit._values.copies import StrayWrite

Rerun = Callable[[bool], Judgement | None]
"""Calls the kernel again, with zeros in fresh memory or with the same poison. None if that fails."""
_UNWRITTEN_FIX = (
    "write every element of a buffer from `empty` before it is read or returned: check the grid, the tail, "
    "the mask and early returns. Take an accumulator from `zeros`."
)
_BOUNDS_FIX = "mask every store with the argument's shape, and step through it by its own strides."


def _where(stray: StrayWrite, itemsize: int) -> str:
    if stray.first < 0:
        return f"{-stray.first:,} bytes before its first element"
    if stray.first < stray.span:
        return f"between its elements, at offset {stray.first // itemsize:,} from its first"
    past = stray.first - stray.span
    return "right after its last element" if past < itemsize else f"{past:,} bytes after its last element"


def with_stray_writes(
    judgement: Judgement, strays: list[StrayWrite], arguments: dict[str, Any], conventions: Conventions
) -> Judgement:
    if not strays:
        return judgement
    report = judgement.report
    outputs, evidence = {output.name: output for output in report.outputs}, []
    for stray in strays:
        array, named = arguments[stray.name], conventions.named(stray.name)
        evidence.append(
            f"{stray.size:,} bytes around {named} that belong to no argument have changed; "
            f"the first lies {_where(stray, array.itemsize)}."
        )
        output = outputs.get(stray.name) or Output(
            name=stray.name,
            dtype=arrays.dtype_name(array.dtype),
            shape=tuple(array.shape),
            verdict=Verdict.BUG,
            _parameter=conventions.parameter(stray.name),
        )
        reasons = ("The kernel writes outside it.", *output.reasons)
        outputs[stray.name] = replace(output, verdict=Verdict.BUG, level=None, reasons=reasons)
    unjudged = () if report.outputs else (f"Besides, {report.summary}.",)
    report = replace(
        report,
        verdict=Verdict.BUG,
        level=None,
        summary=f"out of bounds: the kernel writes outside {conventions.named(strays[0].name)}",
        outputs=tuple(outputs.values()),
        diagnoses=(Diagnosis(cause=Cause.OUT_OF_BOUNDS, evidence=" ".join(evidence), fix=_BOUNDS_FIX),),
        notes=(*unjudged, *report.notes),
    )
    # A stray write can spoil any number, so other causes are looked for only when it is mended.
    return replace(judgement, report=report, wrong_numbers=())


def _holds(found: Assessment, bits: int) -> Mask:
    holds: Mask = found.got.bits.reshape(-1) == bits
    return holds


def _holds_poison(found: Assessment) -> Mask:
    element = fillers.unwritten(found.got.format)
    assert element is not None
    return _holds(found, element[0])


def _has_poison(found: Assessment) -> bool:
    """Its bits are a large signed number, so the largest element mostly rules it out."""
    bits, element = found.got.bits, fillers.unwritten(found.got.format)
    assert element is not None
    largest = bits.view(bits.dtype.str.replace("u", "i")).max(initial=0)
    return bool(largest >= element[0] and _holds_poison(found).any())


def _wrong(found: Assessment) -> Mask:
    """For each stored element, of which a packed one holds two values."""
    outside = (found.allowance.ratios(found.got) > 1).reshape(found.got.bits.size, -1)
    return np.asarray(outside.any(1))


def _counted(found: Assessment, mask: Mask) -> str:
    shape = found.got.bits.shape
    count = np.count_nonzero(mask.reshape(shape).any(-1) if found.got.complex else mask)
    index = np.unravel_index(mask.argmax(), shape)[: len(found.got.shape)]
    first = text.index_text(tuple(map(int, index)))
    return f"{count:,} of the {math.prod(found.got.shape):,} elements of {found.expected.name}, from {first},"


def _alike(judgement: Judgement | None, found: Assessment) -> Assessment | None:
    same = (
        one
        for one in (judgement.assessments if judgement else ())
        if one.index == found.index and one.got.format == found.got.format
    )
    return next(same, None)


def _untouched(found: Assessment) -> str | None:
    if not fillers.is_unmistakable(found.got.format) or not (held := _holds_poison(found)).any():
        return None
    held[~_wrong(found)] = False
    return (
        f"{_counted(found, held)} hold the very NaN that was put into fresh memory." if held.any() else None
    )


def _differ(one: Assessment, other: Assessment) -> Mask:
    differ: Mask = (one.got.bits != other.got.bits).reshape(-1)
    return differ


def _by_experiment(poisoned: Judgement, zeroed: Judgement, again: Rerun) -> str | None:
    """Wrong elements that follow what fresh memory holds, and nothing else."""
    for first in poisoned.assessments:
        second = _alike(zeroed, first)
        if second is None or Verdict.BUG not in (first.verdict, second.verdict):
            continue
        moved = (_wrong(first) | _wrong(second)) & _differ(first, second)
        # Each filling once more, in the other order, so that no alternating state can pass for it.
        repeats = ((_alike(again(zeros), one), one) for zeros, one in ((True, second), (False, first)))
        if not moved.any() or any(new is None or _differ(new, old)[moved].any() for new, old in repeats):
            continue
        if (kept := moved & _holds_poison(first) & _holds(second, 0)).any():
            return f"{_counted(first, kept)} hold whatever was put into fresh memory: a marker, then zeros."
        mended = " With zeros there, the output is right." * (second.verdict == Verdict.ROUNDING)
        return f"{_counted(first, moved)} change with what was put into fresh memory, so it is read.{mended}"
    return None


def _named_unwritten(judgement: Judgement, evidence: str) -> Judgement:
    diagnosis = Diagnosis(cause=Cause.UNWRITTEN_OUTPUT, evidence=evidence, fix=_UNWRITTEN_FIX)
    summary = f"unwritten output in {place(judgement.report)}"
    report = replace(judgement.report, summary=summary, diagnoses=(diagnosis,))
    return replace(judgement, report=report, wrong_numbers=())


def with_unwritten(judgement: Judgement, poisoned: Collection[Any], again: Rerun) -> Judgement:
    """`poisoned` has the dtypes of the fresh memory that the kernel took."""
    for found in judgement.wrong_numbers:
        if evidence := _untouched(found):
            return _named_unwritten(judgement, evidence)
    if judgement.report.ok:
        # Every integer is some element's right answer, and so is NaN at times.
        formats = {arrays.describe(dtype)[0] for dtype in poisoned}
        in_doubt = any(one.got.format in formats and _has_poison(one) for one in judgement.assessments)
    else:
        in_doubt = bool(poisoned and judgement.wrong_numbers)
    zeroed = again(True) if in_doubt else None
    if zeroed is None or not (judgement.wrong_numbers or zeroed.wrong_numbers):
        return judgement
    failure = judgement if judgement.wrong_numbers else zeroed
    evidence = _by_experiment(judgement, zeroed, again)
    return _named_unwritten(failure, evidence) if evidence else failure
