"""Arguments that the reference broadcasts: with an axis of length 1, and expanded with a stride of 0."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, Raising, Stage, Trial
from ulprit._stress.uses import uses_of
from ulprit._values import editing
from ulprit._values.calls import Call, arrays_of

# The last arguments come first: biases and masks stand there.
_MOST_SHAPES, _MOST_EXPANDED = 8, 2
# A residual has at most this many axes. With more, it is a bias or a mask of attention's scores.
_ACTIVATIONS = 3


@dataclasses.dataclass(frozen=True)
class Broadcast:
    name: str
    axes: tuple[int, ...]
    expanded: bool = False

    def __str__(self) -> str:
        axes = f"{'axes' if self.axes[1:] else 'axis'} {' and '.join(map(str, self.axes))}"
        return f"{self.name} " + (f"expanded along {axes}" if self.expanded else f"of length 1 along {axes}")

    def __call__(self, call: Call, _: np.random.Generator) -> Call:
        array = arrays_of(call)[self.name]
        if any(array.shape[axis] < 2 for axis in self.axes):
            raise InvalidError("there is nothing to broadcast")
        part = array[tuple(slice(1 if axis in self.axes else None) for axis in range(array.ndim))]
        if isinstance(array, Tensor):
            # A kernel that takes it for the full shape still reads only memory that is there.
            room = array.detach().flatten().clone()
            part = room[: math.prod(part.shape)].view(part.shape).copy_(part.detach())
            part = (part.expand(array.shape) if self.expanded else part).requires_grad_(array.requires_grad)
        return editing.replaced(call, {self.name: part})


def _shapes(name: str, array: Any, multiplied: bool) -> list[Broadcast]:
    """A matrix of one row is another matrix, though a later op may happen to broadcast the product."""
    last = array.ndim - (2 if multiplied else array.ndim > 2)
    axes = [axis for axis, n in enumerate(array.shape[: max(0, last)]) if n > 1]
    leading = tuple(axis for axis in axes if axis < array.ndim - 2)
    chosen = [leading] * (len(leading) > 1) + [(axis,) for axis in axes]
    return [Broadcast(name, found) for found in chosen] if array.ndim > 1 else []


def _output_shapes(scope: Scope, call: Call) -> list[tuple[int, ...]] | None:
    answer = scope.answer(call)
    return None if answer is None else [shape for shape, _ in answer]


def _taken(scope: Scope) -> Iterator[list[Broadcast]]:
    """For each argument, the shapes that the reference takes without giving other shapes."""
    usual, rng = _output_shapes(scope, scope.call), np.random.default_rng(0)
    for name, array in list(scope.arrays.items())[:0:-1]:
        format = editing.format_of(array)
        if (
            usual
            and (format.is_float or format.bits == 1)
            and scope.uses(name).read
            and name not in scope.changed
            and not scope.bench.standard.conventions.is_scratch(name)
        ):
            shapes = _shapes(name, array, scope.uses(name).multiplied)
            yield [b for b in shapes if _output_shapes(scope, b(scope.call, rng)) == usual]


def _may_be_a_buffer(scope: Scope, name: str) -> bool:
    """A kernel may write a whole result into its copy of such an argument, past the end of a small one."""
    shape = tuple(scope.arrays[name].shape)
    return len(shape) <= _ACTIVATIONS and shape in (_output_shapes(scope, scope.call) or ())


def _trials(scope: Scope) -> Iterator[Trial]:
    taken = list(_taken(scope))
    # One shape alone could never be held against the kernel.
    several = (
        b for found in taken if len(found) > 1 and not _may_be_a_buffer(scope, found[0].name) for b in found
    )
    for edit in itertools.islice(several, _MOST_SHAPES):
        yield scope.trial(edit)
    if "layouts" in scope.families:
        first = [found[0] for found in taken if found and isinstance(scope.arrays[found[0].name], Tensor)]
        yield from (scope.trial(dataclasses.replace(edit, expanded=True)) for edit in first[:_MOST_EXPANDED])


def _never_broadcasts(bench: Bench, failure: Outcome) -> str | None:
    """A reference broadcasts whatever it gets. A kernel claims to only if it gets one such shape right."""
    edit = failure.trial.edits[0]
    assert isinstance(edit, Broadcast)
    array = arrays_of(bench.generator.make(failure.trial.plain))[edit.name]
    shapes = _shapes(edit.name, array, uses_of(bench.own, edit.name).multiplied)
    others = (dataclasses.replace(failure.trial, edits=(b,)) for b in shapes if b != edit)
    return None if edit.expanded or any(map(bench.passes, others)) else "the kernel does not broadcast it"


FAMILIES = [
    Family("broadcasts", Stage.ARGUMENTS, _trials, Raising.REFUSAL, tentative=True, excuse=_never_broadcasts)
]
