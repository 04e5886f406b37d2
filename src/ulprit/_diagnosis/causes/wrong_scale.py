"""wrong-scale: the right answer, or one value on the way to it, times a factor."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ulprit._aten.ops import Kind
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection, roughness
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import Fitted, fit_number
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._diagnosis.reordering import running_sums
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node

_FIX = "check the divisor and the scale: the count, an eps, n against n - 1, padding that is counted."
# Factors are fitted to this many elements at least, or they would fit anything.
_LEAST = 4
# The more that is fitted, or the more places are tried, the better it must fit to win.
_ONE, _INNER, _MANY = 0.03, 0.15, 0.3
_STEP = 2.0**-6
# Each split or rank adds it. These are too far from 1 for a fit to find behind an activation.
_TIMES = (2, 3, 4, 8)
# The share of the rows that must have a factor of their own.
_MOST = 0.7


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
            # Whatever goes wrong in a sum of the whole tensor, such as its norm, gives one factor too.
            alike = len(np.unique(failure.truth)) < _LEAST
            whole = any(alike or math.prod(node.outputs[0].shape) == 1 for node in running_sums(failure))
            yield Hypothesis(
                Cause.WRONG_SCALE, said, _FIX, fitted.prediction, None, _INNER if whole else _ONE
            )


def of_each_part(failure: FailedOutput) -> Iterator[Hypothesis]:
    rank, size = len(failure.shape), len(failure.got)
    choices = {"row": (rank - 1,), "column": tuple(range(rank - 1)), "slice": tuple(range(1, rank))}
    # A narrow sum, too, puts a factor on each row, but another one each time that the last bits change.
    random = failure.kernel is not None and roughness.is_noisy(failure) and not roughness.is_smooth(failure)
    for part, axes in choices.items() if rank > 1 and not random else ():
        if size - size // max(math.prod(failure.shape[axis] for axis in axes), 1) < _LEAST - 1:
            continue
        factors = _factors(failure, axes)
        # Rows that are lost, or a few that are wrong among right ones, are another fault.
        few = np.mean(np.abs(factors - 1) > 0.01 * np.abs(factors - 1).max()) < _MOST
        if factors.size == 1 or (factors == 0).any() or (few and failure.bad.any()):
            continue
        said = f"multiplying each {part} by its own factor, from {factors.min():.6g} to {factors.max():.6g},"
        result = failure.unchanged * np.broadcast_to(factors, failure.shape).reshape(-1)
        yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, result, None, _MANY)


def _scaled(failure: FailedOutput, site: list[Node], factor: float) -> Floats | None:
    return injection.on_results(failure, site, lambda x: x * factor)


def _with_term_scaled(failure: FailedOutput, site: list[Node], name: str, factor: float) -> Floats | None:
    return injection.on_operand(failure, site, name, lambda x: x * factor)


def of_a_value(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A factor passes through a product or a cast, so it is tried only where it would stop. Last first."""
    # Any factor that is small enough gives zeros.
    sites = injection.sites(failure) if failure.got[failure.bad].any() or not failure.bad.any() else []
    for site in sorted(sites, key=lambda site: (not site[0].rule.product, -site[0].index)):
        node = site[0]
        if node.kind is Kind.CAST or not (node.rule.product or node.rule.scales or node.kind is Kind.SUM):
            continue
        fitted = fit_number(failure, functools.partial(_scaled, failure, site), 1.0, _STEP)
        if fitted is not None:
            said = f"multiplying the result of {node.title} by {fitted.value:.6g}"
            yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, fitted.prediction, node.location, _INNER)


def of_a_term(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A bias or a residual that is added more than once."""
    additions = injection.by_line(node for node in injection.computing(failure) if node.rule.addition)
    for site, name in itertools.product(additions, ("other", "self")):
        if all(injection.is_given(failure, node, node.arguments.get(name)) for node in site):
            predict = functools.partial(_with_term_scaled, failure, site, name)
            whole = (Fitted(times, predict(times)) for times in _TIMES)
            for value, result in itertools.chain(
                whole, filter(None, [fit_number(failure, predict, 1.0, _STEP)])
            ):
                said = f"multiplying the input that {site[0].title} takes by {value:.6g}"
                yield Hypothesis(Cause.WRONG_SCALE, said, _FIX, result, site[0].location, _INNER)


EXPERIMENTS = [
    Experiment(Rank.FITTED, of_the_output),
    Experiment(Rank.FACTORS, of_each_part),
    Experiment(Rank.FITTED, of_a_value),
    Experiment(Rank.FITTED, of_a_term),
]
