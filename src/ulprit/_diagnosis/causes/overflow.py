"""overflow: an intermediate leaves the top of its format's range."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._diagnosis import injection, ranges
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.injection import FLOAT16, FLOAT32
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node
from ulprit.formats import Format

_FIX = "keep that value in a wider format, or scale it first (subtract the maximum, divide by the largest)."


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


def unshifted(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = [
        n for n in injection.computing(failure) if n.rule.maximum or n.rule.exponential or n.kind is Kind.SUM
    ]
    exp = next((node for node in nodes if node.rule.exponential), None)
    if exp is not None and failure.lost.any() and any(node.rule.maximum for node in nodes):
        for format in (FLOAT32, FLOAT16):
            said = f"taking exp in {format} without subtracting the maximum first"
            result = failure.replay(nodes, functools.partial(_without_maximum, format))
            yield Hypothesis(Cause.OVERFLOW, said, _FIX, result, exp.location)


def scaled_down(failure: FailedOutput) -> Iterator[Diagnosis]:
    shift, evidence = failure.once(ranges.by_scaling)
    if shift < 0:
        yield Diagnosis(cause=Cause.OVERFLOW, evidence=evidence, fix=_FIX)


EXPERIMENTS = [
    Experiment(Rank.EDIT, limited),
    Experiment(Rank.EDIT, unshifted),
    Experiment(Rank.RANGE, scaled_down),
]
