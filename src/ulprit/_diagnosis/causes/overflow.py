"""overflow: an intermediate leaves the top of its format's range."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection, ranges
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.injection import FLOAT16, FLOAT32
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node
from ulprit._values import editing
from ulprit.formats import Format

_FIX = "keep that value in a wider format, or scale it first (subtract the maximum, divide by the largest)."
# An output's range is fitted to this many bad elements at least. A limit below int8's is a clamp in the
# formula. A narrow sum that stalls stops at one value too, so the search must go on to that.
_LEAST, _NARROWEST, _FITTED = 4, 127, 0.15


def _saturate(format: Format, x: Tensor) -> Tensor:
    return x if x.is_complex() else x.clamp(-format.max, format.max)


def limited(failure: FailedOutput) -> Iterator[Hypothesis]:
    for site, _, high in failure.once(ranges.extents):
        node = site[0]
        what = f"the sum inside {node.title}" if node.rule.mean else f"the result of {node.title}"
        for format in (f for f in (FLOAT16, FLOAT32) if high > f.max):
            said = f"{what} reaches {high:.3g}, beyond {format}'s {format.max:.5g}; limiting it so"
            limit = functools.partial(ranges.limit, format, terms=ranges.terms_in(node))
            for change in (
                limit,
                functools.partial(limit, rounded=True),
                functools.partial(_saturate, format),
            ):
                result = injection.on_results(failure, site, change)
                yield Hypothesis(Cause.OVERFLOW, said, _FIX, result, node.location)


def _without_maximum(format: Format, node: Node, arguments: Arguments) -> list[Tensor]:
    results = node.call(arguments)
    if node.rule.maximum:
        return [torch.zeros_like(result) for result in results]
    return [ranges.limit(format, results[0])]


def _fails_upward(failure: FailedOutput) -> bool:
    """Whether the kernel loses elements on the mirrored input too. A maximum that starts at 0 does not."""
    for name in editing.float_arguments(failure.call):
        outputs = failure.outputs_on(failure.edit(np.negative, [name]))
        if outputs is not None and (~np.isfinite(outputs[0]) & np.isfinite(outputs[1])).any():
            return True
    return False


def unshifted(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = [
        n for n in injection.computing(failure) if n.rule.maximum or n.rule.exponential or n.kind is Kind.SUM
    ]
    exp = next((node for node in nodes if node.rule.exponential), None)
    tops = [top for n in nodes if n.rule.maximum and (top := failure.tape.result(n)) is not None]
    if exp is None or not tops or not failure.lost.any():
        return
    cause, fix = Cause.OVERFLOW, _FIX
    if not any((top > 0).any() for top in tops) and not _fails_upward(failure):
        cause, fix = Cause.UNDERFLOW, "subtract the true maximum: start the running one at -inf, not at 0."
    for format in (FLOAT32, FLOAT16):
        said = f"taking exp in {format} without subtracting the maximum first"
        result = failure.replay(nodes, functools.partial(_without_maximum, format))
        yield Hypothesis(cause, said, fix, result, exp.location)


def saturated(failure: FailedOutput) -> Iterator[Hypothesis]:
    finite = failure.got[failure.bad & np.isfinite(failure.got + failure.truth)]
    if len(finite) >= _LEAST and (top := float(np.abs(finite).max())) >= _NARROWEST:
        low, high = (
            end if sign * end > 0 else sign * top for sign, end in ((-1, finite.min()), (1, finite.max()))
        )
        said = f"limiting {failure.named()} to the range from {low:.6g} to {high:.6g}"
        yield Hypothesis(Cause.OVERFLOW, said, _FIX, failure.unchanged.clip(low, high), None, _FITTED)


def scaled_down(failure: FailedOutput) -> Iterator[Diagnosis]:
    shift, evidence = failure.once(ranges.by_scaling)
    if shift < 0:
        yield Diagnosis(cause=Cause.OVERFLOW, evidence=evidence, fix=_FIX)


EXPERIMENTS = [
    Experiment(Rank.EDIT, limited),
    Experiment(Rank.EDIT, unshifted),
    Experiment(Rank.FITTED, saturated),
    Experiment(Rank.RANGE, scaled_down),
]
