"""Changes to the values of float arguments, of which the families of values are made."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Stage, Trial
from ulprit._values import editing
from ulprit._values.calls import Call
from ulprit._values.editing import Floats

# Twelve halvings place an edge within 1% even in a range of 2^40.
_HALVINGS = 12
# Fewer values than this can be whole or of one sign by chance.
_ENOUGH = 8


@dataclass(frozen=True)
class Way:
    """One way to change values, by an amount."""

    text: str
    apply: Callable[[Floats, float, np.random.Generator], Floats]
    edge: Callable[[Floats, float], str] | None = None
    """For an amount that does harm by its distance from 1: words for the values at which it starts to."""


def size_of(x: Floats) -> float:
    """The power of two nearest to the root mean square."""
    finite = x[np.isfinite(x)]
    mean_square = float(np.mean(finite**2)) if finite.size else 0
    return float(2.0 ** round(math.log2(mean_square) / 2)) if 0 < mean_square < math.inf else 1.0


def rows_of(x: Floats) -> Floats:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1).copy()


def of_the_same_kind(x: Floats, before: Floats) -> Floats:
    """Beside the data come scales, logarithms of decays and codes, which must stay what they are."""
    if before.size >= _ENOUGH and (before == np.rint(before)).all():
        x = np.rint(x)
    if (before > 0).all() or (before < 0).all():
        x = np.where(x == 0, before, np.copysign(x, before))
        if before.size >= _ENOUGH and (np.abs(np.frexp(before)[0]) == 0.5).all():
            x = np.copysign(np.exp2(np.rint(np.log2(np.abs(x)))), x)
    return x


@dataclass(frozen=True)
class Change:
    way: Way
    amount: float
    targets: tuple[str, ...]

    def __str__(self) -> str:
        return f"{' and '.join(self.targets)} {self.way.text.format(self.amount)}"

    def __call__(self, call: Call, rng: np.random.Generator) -> Call:
        """Infinities and NaNs that the generator put in, such as a mask's, stay."""
        made = {}
        for place, (name, array) in enumerate(editing.float_arguments(call).items()):
            if name in self.targets:
                before = editing.values_of(array)
                finite = np.isfinite(before)
                x = self.way.apply(np.where(finite, before, 0), self.amount, rng).reshape(before.shape)
                x = of_the_same_kind(x, before) if place else x
                made[name] = editing.with_values(array, np.where(finite, x, before))
        return editing.replaced(call, made)


def varied(scope: Scope) -> tuple[str, ...]:
    """The float arguments that hold data. One with two values is a mask or a constant, unless it is first."""
    floats = editing.float_arguments(scope.call)
    return tuple(
        name
        for place, (name, array) in enumerate(floats.items())
        if not place or (scope.uses(name).read and len(np.unique(editing.values_of(array))) > 2)
    )


def changed(
    scope: Scope,
    way: Way,
    first: Iterable[float],
    together: Iterable[float] = (),
    others: Iterable[float] = (),
    stage: Stage | None = None,
) -> Iterator[Trial]:
    """Trials with amounts for the first float argument, for all of them at once, and for each other one."""
    names = varied(scope)
    targets = [(amount, names[:1]) for amount in first if names]
    targets += [(amount, names) for amount in together if len(names) > 1]
    targets += [(amount, (name,)) for amount in others for name in names[1:]]
    for amount, chosen in targets:
        yield scope.trial(Change(way, amount, chosen), stage=stage)


def largest(x: Floats, amount: float) -> str:
    return f"{'from' if abs(amount) > 1 else 'below'} a largest |x| of about {np.abs(x).max():.3g}"


def edge(bench: Bench, first: Outcome, _: Outcome) -> str | None:
    outcome, trial = first, first.trial
    change = trial.edits[0] if trial.edits else None
    if not isinstance(change, Change) or change.way.edge is None or first.severity <= 1:
        return None

    def at(amount: float) -> Trial:
        return dataclasses.replace(trial, edits=(dataclasses.replace(change, amount=amount),))

    failing, passing = change.amount, math.copysign(1, change.amount)
    if bench.fails(at(passing), first):
        return None
    for _halving in range(_HALVINGS):
        middle = math.copysign(math.sqrt(failing * passing), failing)
        if found := bench.fails(at(middle), first):
            failing, outcome = middle, found
        else:
            passing = middle
    x = editing.values_of(editing.float_arguments(outcome.call)[change.targets[0]])
    return f"fails {change.way.edge(x[np.isfinite(x)], change.amount)} in {change.targets[0]}"


OFFSET = Way(
    "offset by {:.4g} times its size",
    lambda x, a, _: x + a * size_of(x),
    lambda x, _: f"from a mean of about {x.mean():.3g}",
)
CONSTANT = Way("constant at {:.4g} times its size", lambda x, a, _: np.full_like(x, a * size_of(x)))
