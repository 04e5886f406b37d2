"""The same values, laid out otherwise in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, Raising, RefusedError, Stage, Trial
from ulprit._values import arrays, editing, memory
from ulprit._values.calls import Call, arrays_of

# What lies between and around a float view's elements: large, so that reading it shows.
_FILL = 77
# The first offset, in elements, that a signed 32-bit integer cannot hold.
_WRAP = 1 << 31


def _blank(array: Any, shape: tuple[int, ...]) -> Any:
    """Around integers lies one of their own values, since it may be taken for an index."""
    fill = _FILL if editing.format_of(array).is_float else array.reshape(-1)[0]
    if isinstance(array, Tensor):
        return array.new_empty(shape).fill_(fill)
    return np.full(shape, fill, array.dtype)


def _transposed(a: Any) -> Any:
    return _blank(a, (*a.shape[:-2], a.shape[-1], a.shape[-2])).swapaxes(-1, -2) if a.ndim > 1 else None


def _permuted(a: Any) -> Any:
    """Channels last, or heads and positions swapped."""
    if a.ndim < 3:
        return None
    blank = _blank(a, (a.shape[0], *a.shape[2:], a.shape[1]))
    return blank.movedim(-1, 1) if isinstance(a, Tensor) else np.moveaxis(blank, -1, 1)


def _far_apart(a: Any) -> Any:
    """It takes only address space, with as much again in front for a wrapped offset to land in."""
    axis = next((axis for axis, n in enumerate(a.shape[:-1]) if n > 2), None)
    if axis is None or not (isinstance(a, Tensor) and a.is_cpu):
        return None
    row = math.prod(a.shape[axis + 1 :])
    # A multiple of 64 keeps each row aligned, and the stride itself still fits in 32 bits.
    stride = -(-(_WRAP // (a.shape[axis] - 1) + row) // 64) * 64
    inner = [math.prod(a.shape[i + 1 :]) for i in range(axis + 1, a.ndim)]
    span = stride * a.shape[axis]
    outer = [math.prod(a.shape[i + 1 : axis]) * span for i in range(axis)]
    try:
        space = memory.address_space((1 + math.prod(a.shape[:axis])) * span * a.itemsize)
    except (OSError, OverflowError) as error:
        raise InvalidError(f"the system has no address space for it: {error}") from error
    return space.view(a.dtype).as_strided(a.shape, (*outer, stride, *inner), span)


_FAR = "in rows that lie over 2^31 elements apart"
_LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "transposed": _transposed,
    "with axis 1 innermost": _permuted,
    "sliced from longer rows": lambda a: (
        _blank(a, (*a.shape[:-1], a.shape[-1] + 8))[..., :-8] if a.ndim > 1 else None
    ),
    "at every other element": lambda a: (
        _blank(a, (*a.shape[:-1], 2 * a.shape[-1]))[..., ::2] if a.ndim else None
    ),
    "unaligned": lambda a: _blank(a, (math.prod(a.shape) + 1,))[1:].reshape(a.shape),
    _FAR: _far_apart,
}


def _view(array: Any, layout: str) -> Any:
    """None where the layout does not apply. JAX arrays have no strides."""
    plain = isinstance(array, (Tensor, np.ndarray)) and 0 not in array.shape
    return _LAYOUTS[layout](array) if plain and not editing.format_of(array).packed else None


@dataclasses.dataclass(frozen=True)
class LaidOut:
    text: str
    targets: tuple[str, ...]

    def __call__(self, call: Call, _: np.random.Generator) -> Call:
        made = {}
        for name, array in arrays_of(call).items():
            view = _view(array, self.text) if name in self.targets else None
            if isinstance(view, Tensor):
                made[name] = view.copy_(array.detach()).requires_grad_(array.requires_grad)
            elif view is not None:
                view[...] = array
                made[name] = view
        return editing.replaced(call, made)

    def __str__(self) -> str:
        return f"{' and '.join(self.targets)} {self.text}"


def _applies(array: Any, layout: str) -> bool:
    try:
        return _view(array, layout) is not None
    except InvalidError:
        return False


def _trials(scope: Scope) -> Iterator[Trial]:
    floats = [name for name, a in scope.arrays.items() if arrays.describe(a.dtype)[0].is_float]
    for group in (floats, [name for name in scope.arrays if name not in floats]):
        for layout in _LAYOUTS:
            names = tuple(name for name in group if _applies(scope.arrays[name], layout))
            # A kernel that takes a far row's offset wrongly may end the process, so all else comes first.
            stage = Stage.LAST if layout == _FAR else None
            if names and (group is floats or not stage):
                yield scope.trial(LaidOut(layout, names), same_answer=True, stage=stage)
            if len(names) > 1 and not stage:
                # One alone shows a kernel that uses one argument's strides for all.
                for name in names if isinstance(scope.last_skip, RefusedError) else names[:1]:
                    yield scope.trial(LaidOut(layout, (name,)), same_answer=True)


def _alone(bench: Bench, outcome: Outcome) -> Outcome:
    layout = outcome.trial.edits[0]
    assert isinstance(layout, LaidOut)
    for name in layout.targets if len(layout.targets) > 1 else ():
        trial = dataclasses.replace(outcome.trial, edits=(LaidOut(layout.text, (name,)),))
        if found := bench.fails(trial, outcome):
            return found
    return outcome


def _cliff(bench: Bench, first: Outcome, small: Outcome) -> str | None:
    layout = small.trial.edits[0]
    assert isinstance(layout, LaidOut)
    if first.severity <= 1 or not bench.passes(first.trial.plain):
        return None
    return (
        f"fails when {'the arguments are' if layout.targets[1:] else f'{layout.targets[0]} is'} {layout.text}"
    )


FAMILIES = [Family("layouts", Stage.MEMORY, _trials, Raising.REFUSAL, shrink=_alone, cliff=_cliff)]
