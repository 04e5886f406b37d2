"""Other numbers, flags and members of enumerations, and None for an optional argument."""

import dataclasses
import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ulprit._error_model.program import Program
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, Raising, SkipError, Stage, Trial
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, arrays_of

# A number below this is a guard, such as eps, and shows only once it is near the values.
_TINY, _VISIBLE = 2e-3, 0.03


def _scalars(call: Call) -> dict[str, Any]:
    return {
        trees.label("argument", path): value
        for path, value in trees.leaves(call[0], objects=False)
        if isinstance(value, (int, float, enum.Enum, np.integer, np.floating, np.bool_))
    }


@dataclasses.dataclass(frozen=True)
class Assignment:
    name: str
    value: Any

    def __str__(self) -> str:
        return (
            f"{self.name} = {self.value:.4g}"
            if isinstance(self.value, float)
            else f"{self.name} = {self.value}"
        )

    def __call__(self, call: Call, _: np.random.Generator) -> Call:
        def visit(value: Any, path: trees.Path) -> Any:
            if path and trees.label("argument", path) == self.name:
                return self.value
            container = trees.opened(value, objects=False)
            if container is None:
                return value
            return container.rebuild(
                {key: visit(item, (*path, key)) for key, item in container.items.items()}
            )

        return visit(call[0], ()), call[1]


def _other_floats(value: float) -> list[float]:
    """Of the same sign, below 1 if it is, and whole if it is: it may be a probability or a top code."""
    size = abs(value)
    if not math.isfinite(value) or not value:
        return [0.25] if not value else [math.copysign(3.0, value)] * (not math.isnan(value))
    if size < _TINY:
        others = [_VISIBLE, size * 64]
    elif size <= 1:
        others = [size * 0.375, (1 + size) / 2]
    else:
        others = [max(1.5, size * 0.375), max(1.25, size / 16)]
        others = [float(math.ceil(other)) for other in others] if size == round(size) else others
    return [math.copysign(other, value) for other in others]


def _other_integers(value: int) -> list[int]:
    """Mostly smaller ones, since a larger one may reach past an array. A power of two stays one."""
    if value <= 1:
        return [0, 1, 2, 5]
    return [value // 2, value // 16, 2, 1] if value & (value - 1) == 0 else [value - 1, value // 2, 3, 1]


def _others(value: Any) -> list[Any]:
    if isinstance(value, enum.Enum):
        return list(type(value))
    if isinstance(value, (bool, np.bool_)):
        return [type(value)(not value)]
    whole = isinstance(value, (int, np.integer))
    others = _other_integers(int(value)) if whole else _other_floats(float(value))
    return [type(value)(other) for other in others if other or value < 0]


def _states_a_size(scope: Scope, name: str, value: Any) -> bool:
    """An integer that is the length of an axis, or a size that the arrays are made for, must stay so."""

    def matches(call: Call) -> bool:
        given = _scalars(call).get(name)
        return any(given in (*a.shape, math.prod(a.shape)) for a in arrays_of(call).values())

    def is_the_size(size: str) -> bool:
        call = scope.generator.make(Trial(scope.sizes | {size: 2 * value}))
        larger, usual = ([a.shape for a in arrays_of(one).values()] for one in (call, scope.call))
        return bool(_scalars(call).get(name) == 2 * value and larger != usual)

    if isinstance(value, (bool, enum.Enum)) or not isinstance(value, (int, np.integer)) or value < 2:
        return False
    try:
        if any(is_the_size(size) for size, n in scope.sizes.items() if n == value):
            return True
        halved = Trial({size: max(1, n // 2) for size, n in scope.sizes.items()})
        return matches(scope.call) and matches(scope.generator.make(halved))
    except SkipError:
        return True


def _ops(program: Program) -> list[str]:
    return [node.name for node in program.nodes]


def _has_meaning(scope: Scope, trial: Trial, special: bool) -> bool:
    """A value that changes no answer is one that the reference ignores, or that is beyond its range.

    Kernels take 0 for "none". Before a softmax it is that only if the reference has a branch for it too.
    """
    try:
        program = scope.bench.program(trial)
    except SkipError:
        return False
    usual = scope.program
    if special and _ops(program) == _ops(usual) and any(node.rule.maximum for node in usual.nodes):
        return False
    same = len(program.truth) == len(usual.truth) and all(map(torch.equal, program.truth, usual.truth))
    return program.obstacle is None and not same


def _trials(scope: Scope) -> Iterator[Trial]:
    for name, value in _scalars(scope.call).items():
        if _states_a_size(scope, name, value):
            continue
        specials = [type(value)(0), type(value)(1)] if isinstance(value, (float, np.floating)) else []
        specials += [0] * (type(value) is int and value > 0)
        for other in dict.fromkeys([*_others(value), *specials]):
            trial = scope.trial(Assignment(name, other))
            special = other == 0 and not isinstance(other, (bool, np.bool_, enum.Enum)) and value > 0
            if other != value and _has_meaning(scope, trial, special):
                yield trial
    for place, value in enumerate(scope.call[0]):
        name = trees.label("argument", (place,))
        if place and value is not None and (arrays.is_array(value) or name in _scalars(scope.call)):
            edit = Assignment(name, None)
            if _is_optional(scope, edit):
                yield scope.trial(edit)


def _is_optional(scope: Scope, edit: Assignment) -> bool:
    """`x[None]` works too, but is no way to leave an index out."""
    if edit.name in scope.arrays and scope.uses(edit.name).indexes:
        return False
    try:
        trial = scope.trial(edit)
        without = scope.answer(scope.generator.make(trial))
    except InvalidError:
        return False
    on_device = scope.answer(scope.call) is None
    return (without is not None or on_device) and _has_meaning(scope, trial, False)


FAMILIES = [Family("scalars", Stage.ARGUMENTS, _trials, Raising.REFUSAL, tentative=True)]
