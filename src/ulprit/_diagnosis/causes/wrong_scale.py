"""wrong-scale: the right answer, or one value on the way to it, times a factor."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ulprit._aten.ops import Kind
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import fit_number
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node

_FIX = "check the divisor and the scale: the count, an eps, n against n - 1, padding that is counted."
# Factors are fitted to this many elements at least, or they would fit anything.
_LEAST = 4
# The more that is fitted, or the more places are tried, the better it must fit to win.
_ONE, _INNER, _MANY = 0.03, 0.15, 0.3
_STEP = 2.0**-6


def _factors(failure: FailedOutput, axes: tuple[int, ...]) -> Floats:
    """Least squares in standard errors, over the given axes."""
    usable = np.isfinite(failure.got) & np.isfinite(failure.unchanged)
    got, truth = (
        failure.weighted(np.where(usable, x, 0)).reshape(failure.shape)
        for x in (failure.got, failure.unchanged)
    )
    factors = (got * truth).sum(axes, keepdims=True) / (truth * truth).sum(axes, keepdims=True)
    return np.asarray(np.nan_to_num(factors, nan=1))


def of_the_output(failure: FailedOutput) -> Iterator[Hypothesis]:
    factor = _factors(failure, tuple(range(len(failure.shape)))).item()
    if len(failure.got) >= _LEAST and factor not in (0, 1):
        fitted = fit_number(failure, lambda value: failure.unchanged * value, 1.0, factor - 1)
        if fitted is not None:
            said = f"multiplying the right answer by {fitted.value:.7g}"
            yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, fitted.prediction, None, _ONE)


def of_each_part(failure: FailedOutput) -> Iterator[Hypothesis]:
    rank, size = len(failure.shape), len(failure.got)
    choices = {"row": (rank - 1,), "column": tuple(range(rank - 1)), "slice": tuple(range(1, rank))}
    for part, axes in choices.items() if rank > 1 else ():
        if size - size // max(math.prod(failure.shape[axis] for axis in axes), 1) < _LEAST - 1:
            continue
        factors = _factors(failure, axes)
        # Rows that are lost, or a few that are wrong among right ones, are another fault.
        few = np.mean(np.abs(factors - 1) > 0.01 * np.abs(factors - 1).max()) < 0.5
        if factors.size == 1 or (factors == 0).any() or (few and failure.bad.any()):
            continue
        said = f"multiplying each {part} by its own factor, from {factors.min():.6g} to {factors.max():.6g},"
        result = failure.unchanged * np.broadcast_to(factors, failure.shape).reshape(-1)
        yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, result, None, _MANY)


def _scaled(failure: FailedOutput, site: list[Node], factor: float) -> Floats | None:
    return injection.on_results(failure, site, lambda x: x * factor)


def of_a_value(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A factor passes through a product or a cast, so it is tried only where it would stop. Last first."""
    for site in sorted(injection.sites(failure), key=lambda site: (not site[0].rule.product, -site[0].index)):
        node = site[0]
        if node.kind is Kind.CAST or not (node.rule.product or node.rule.scales or node.kind is Kind.SUM):
            continue
        fitted = fit_number(failure, functools.partial(_scaled, failure, site), 1.0, _STEP)
        if fitted is not None:
            said = f"multiplying the result of {node.title} by {fitted.value:.6g}"
            yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, fitted.prediction, node.location, _INNER)


EXPERIMENTS = [
    Experiment(Rank.FITTED, of_the_output),
    Experiment(Rank.FITTED, of_each_part),
    Experiment(Rank.FITTED, of_a_value),
]
