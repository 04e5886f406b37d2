"""Masks: -inf among scores, and other patterns in the arguments that the reference uses as masks."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._aten.ops import Kind
from ulprit._stress.changes import Way, changed, rows_of, varied
from ulprit._stress.families.integers import is_mask, is_whole
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, Raising, Stage, Trial
from ulprit._values import editing
from ulprit._values.calls import Call, arrays_of
from ulprit._values.editing import Floats

Flags = NDArray[np.bool_]
Rng = np.random.Generator
# An additive mask holds 0 and something at least this far below it.
_BLOCKED = -1000.0


def _kept(shape: tuple[int, ...], where: float, rng: Rng) -> Flags:
    """At random (0), the start of each row (1) or its end (-1); at least one element of each."""
    places = np.arange(shape[1]) if where else rng.permuted(np.indices(shape)[1], axis=1)
    kept: Flags = (places[::-1] if where < 0 else places) < rng.integers(1, shape[1] + 1, size=(shape[0], 1))
    return kept


def _partly_masked(x: Floats, where: float, rng: Rng) -> Floats:
    rows = rows_of(x)
    return np.where(_kept(rows.shape, where, rng), rows, -math.inf)


def _with_row(flag: bool) -> Callable[[Flags, Rng], Flags]:
    def pattern(rows: Flags, _: Rng) -> Flags:
        rows[len(rows) // 2] = flag
        return rows

    return pattern


_MINUS_INFINITY = Way("partly -inf", _partly_masked)
# Which of its two values masks is not known, so each pattern comes both ways.
_PATTERNS: dict[str, Callable[[Flags, Rng], Flags]] = {
    "set at the start of each row": lambda rows, rng: _kept(rows.shape, 1, rng),
    "unset at the start of each row": lambda rows, rng: ~_kept(rows.shape, 1, rng),
    "set at random": lambda rows, rng: _kept(rows.shape, 0, rng),
    "with a whole row set": _with_row(True),
    "with a whole row unset": _with_row(False),
    "set everywhere": lambda rows, _: np.ones_like(rows),
    "set nowhere": lambda rows, _: np.zeros_like(rows),
}


@dataclasses.dataclass(frozen=True)
class MaskPattern:
    name: str
    text: str
    set_value: float

    def __str__(self) -> str:
        return f"{self.name} {self.text}"

    def __call__(self, call: Call, rng: Rng) -> Call:
        array = arrays_of(call)[self.name]
        before = rows_of(editing.values_of(array)) != 0
        rows = _PATTERNS[self.text](before.copy(), rng)
        # Padding on one side only is a promise that a kernel may rely on.
        steps, new_steps = (set(np.unique(np.diff(x.astype(int)))) - {0} for x in (before, rows))
        if np.array_equal(rows, before) or (len(steps) == 1 and not new_steps <= steps):
            raise InvalidError("it changes nothing that may change")
        values = np.where(rows, self.set_value, 0.0).reshape(tuple(array.shape))
        return editing.replaced(call, {self.name: editing.with_values(array, values)})


def _set_value(scope: Scope, name: str, array: Any) -> float | None:
    """The mask's value beside 0, or None if the argument is no mask."""
    format, uses = editing.format_of(array), scope.uses(name)
    if format.packed or 0 in array.shape or not uses.read:
        return None
    if not format.is_float:
        return 1.0 if not is_whole(array) or is_mask(scope, name) else None
    values = set(np.unique(editing.values_of(array)).tolist())
    if values <= {0.0, 1.0} and (len(values) == 2 or (uses.compared and not uses.computed_on)):
        return 1.0
    return min(values) if len(values) == 2 and max(values) == 0 and min(values) <= _BLOCKED else None


def mask_arguments(scope: Scope) -> dict[str, float]:
    found = {name: _set_value(scope, name, array) for name, array in scope.arrays.items()}
    return {name: value for name, value in found.items() if value is not None}


def _trials(scope: Scope) -> Iterator[Trial]:
    for name, value in scope.once(mask_arguments).items():
        yield from (scope.trial(MaskPattern(name, text, value)) for text in _PATTERNS)
    takes_maximum = any(node.rule.maximum or node.kind is Kind.SELECT for node in scope.program.nodes)
    if takes_maximum and any(editing.format_of(scope.arrays[n]).has_infinity for n in varied(scope)[:1]):
        yield from changed(scope, _MINUS_INFINITY, (0, 1, -1), stage=Stage.EXTREME)


FAMILIES = [Family("masks", Stage.ARGUMENTS, _trials, Raising.REFUSAL_IF_MEANT, tentative=True)]
