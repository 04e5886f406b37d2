"""From a failure to a small one, and to the edge where it starts."""

import dataclasses
import math

import numpy as np

from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.trial import Trial
from ulprit._values import editing

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256)
# Twelve halvings place an edge within 1% even in a range of 2^40.
_HALVINGS = 12


def _least(bench: Bench, outcome: Outcome, name: str, high: int) -> Outcome:
    """The failure at the smallest size that doubling and then bisection find."""
    low, size, best = 0, 1, outcome
    while high - low > 1:
        if found := bench.fails(outcome.trial.resized(**{name: size}), outcome):
            best, high = found, size
        else:
            low = size
        size = 2 * size if best is outcome and 2 * size < high else (low + high) // 2
    return best


def smallest(bench: Bench, outcome: Outcome) -> Outcome:
    if outcome.trial.listed is not None:
        name, values = outcome.trial.listed[0], _failing_values(outcome)
        one = dataclasses.replace(outcome.trial, listed=(name, values[:1]))
        outcome = (bench.fails(one) if len(values) else None) or outcome
        if outcome.trial is not one:
            return outcome
    for name, size in outcome.trial.sizes.items():
        outcome = _least(bench, outcome, name, size)
    return outcome


def _failing_values(outcome: Outcome) -> editing.Floats:
    """In the order listed, which is from the mildest."""
    assert outcome.trial.listed is not None
    values = outcome.trial.listed[1]
    found = outcome.judgement.assessments
    places = [np.flatnonzero(one.allowance.detail(one.got)[0] > 1) % len(values) for one in found]
    return np.asarray(values[np.unique(np.concatenate([np.zeros(0, int), *places]))])


def period(bench: Bench, trial: Trial) -> tuple[str, int] | None:
    """A size, and the width whose multiples pass while the sizes beside them fail."""
    for name, size in trial.sizes.items():
        for width in _WIDTHS:
            if size % width == 0 or size == bench.generator.defaults[name]:
                continue
            first = (size // width | 1) * width
            multiples = [first, first + 2 * width]
            if all(bench.passes(trial.resized(**{name: n})) for n in multiples):
                beside = [n + step for n in multiples for step in (1, width - 1)]
                if all(bench.fails(trial.resized(**{name: n})) for n in dict.fromkeys(beside)):
                    return name, width
                break
    return None


def _value_edge(bench: Bench, first: Outcome) -> str | None:
    outcome, trial, change = first, first.trial, first.trial.change
    if change is None or change.kind not in ("scale", "offset", "outlier", "subnormal"):
        return None

    def at(amount: float) -> Trial:
        return dataclasses.replace(trial, change=dataclasses.replace(change, amount=amount))

    failing, passing = change.amount, math.copysign(1, change.amount)
    if bench.fails(at(passing), first):
        return None
    for _ in range(_HALVINGS):
        middle = math.copysign(math.sqrt(failing * passing), failing)
        if found := bench.fails(at(middle), first):
            failing, outcome = middle, found
        else:
            passing = middle
    x = editing.values_of(editing.float_arguments(outcome.call)[change.targets[0]])
    x = x[np.isfinite(x)]
    if change.kind == "offset":
        return f"fails from a mean of about {x.mean():.3g} in {change.targets[0]}"
    way = "from" if abs(change.amount) > 1 else "below"
    return f"fails {way} a largest |x| of about {np.abs(x).max():.3g} in {change.targets[0]}"


def cliff(bench: Bench, first: Outcome, small: Outcome) -> str | None:
    trial = first.trial
    if trial.layout is not None and first.severity > 1:
        return f"fails when the arguments are {trial.layout}"
    if trial.listed is not None and len(values := _failing_values(first)):
        share = f"{len(values):,} of the {len(trial.listed[1]):,} values tried"
        return f"fails for {share}, with |x| from {np.abs(values).min():.6g} to {np.abs(values).max():.6g}"
    if edge := _value_edge(bench, first):
        return edge
    grown = [name for name, size in trial.sizes.items() if size > bench.generator.defaults[name]]
    if trial.family == "lengths" and grown and (size := small.trial.sizes[grown[0]]) > 1:
        return f"fails from about {grown[0]} = {size}"
    return None
