"""Pushes one slice of an input at a time, and sees which bad elements move in truth and in the kernel."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.effort import ExhaustedError
from ulprit._diagnosis.failure import FailedOutput, Mask
from ulprit._values import editing
from ulprit._values.calls import Call

# The ends, the borders of the usual vectors and tiles, and then the first few, as of heads or experts.
_PLACES = (-1, 0, 31, 32, 63, 64, 7, 8, 15, 16, 127, 128, 255, 256, 1, 2, 3, 4, 5, 6, *range(9, 15))
_MOST_PROBES = 96
# A change of this many allowances cannot be rounding, nor be absorbed by it.
_CLEAR = 8.0
# A slice is ignored if this share of the elements that it should move stays put, or a row of this many.
_MOST, _ROW = 0.9, 4
# Equal values that are moved by up to this share of themselves come apart, even in float8_e4m3fn.
_JITTER = 0.25


class Push(NamedTuple):
    """What changing one slice of an input did to the bad elements."""

    name: str
    axis: int
    place: int
    matters: Mask
    ignored: Mask
    leaked: Mask

    @property
    def mostly_ignored(self) -> bool:
        return bool(self.ignored.sum() >= _MOST * max(self.matters.sum(), 1))

    def where(self, failure: FailedOutput) -> str:
        return failure.slice_of(self.name, self.axis, self.place)


class Dependencies(NamedTuple):
    ignored: Push | None = None
    leak: Push | None = None


def _pushed(axis: int, place: int, sign: int, x: Floats) -> Floats:
    size = 4 * (np.abs(x[np.isfinite(x)]).max(initial=0) or 1.0)
    pushed = x.copy()
    part = np.moveaxis(pushed, axis, 0)[place : place + 1]
    part[...] = sign * size * np.random.default_rng(0).uniform(0.5, 1, part.shape)
    return pushed


def _push(failure: FailedOutput, name: str, axis: int, place: int) -> Push:
    bad, clear = failure.bad, _CLEAR * failure.allowed
    unmoved = bad & np.isfinite(failure.got)
    matters, leaked = np.zeros_like(unmoved), np.zeros_like(unmoved)
    for sign in (1, -1):
        outputs = failure.outputs_on(failure.edit(functools.partial(_pushed, axis, place, sign), [name]))
        if outputs is None:
            break
        got, truth = outputs
        unmoved &= got == failure.got
        matters |= bad & (np.abs(truth - failure.truth) > clear)
        leaked |= bad & (truth == failure.truth) & (np.abs(got - failure.got) > clear)
        if not unmoved.any():
            break
    return Push(name, axis, place, matters, matters & unmoved, leaked)


def _nearby(failure: FailedOutput) -> tuple[Call, Floats | None]:
    call = failure.edit(lambda x: x * np.random.default_rng(0).uniform(1 - _JITTER, 1, x.shape))
    return call, failure.truth_on(call)


def _real_leak(failure: FailedOutput, push: Push) -> Push | None:
    """On equal values an answer can stand still although it depends on the slice, as a covariance does."""
    if not push.leaked.any():
        return None
    nearby, before = failure.once(_nearby)
    pushed = editing.edited(nearby, functools.partial(_pushed, push.axis, push.place, 1), [push.name])
    after = failure.truth_on(pushed)
    if before is None or after is None:
        return push
    leaked = push.leaked & (before == after)
    return push._replace(leaked=leaked) if leaked.any() else None


def _in_whole_rows(failure: FailedOutput, push: Push) -> bool:
    """A few elements stay put by chance, but not a whole row of them."""
    length = (failure.shape or (1,))[-1]
    ignored, matters = (mask.reshape(-1, length).sum(1) for mask in (push.ignored, push.matters))
    return bool(((ignored >= _ROW) & (ignored == matters)).any())


def dependencies(failure: FailedOutput) -> Dependencies:
    arrays, leak = editing.float_arguments(failure.call), None
    probes = dict.fromkeys(
        (name, axis, place % length)
        for place in _PLACES
        for name, array in arrays.items()
        for axis, length in enumerate(array.shape)
        if place < length and length > 1
    )
    with contextlib.suppress(ExhaustedError):
        for name, axis, place in (
            list(probes)[:_MOST_PROBES] if failure.repeatable and failure.bad.any() else ()
        ):
            push = _push(failure, name, axis, place)
            leak = leak or _real_leak(failure, push)
            if push.mostly_ignored or _in_whole_rows(failure, push):
                return Dependencies(push, leak)
    return Dependencies(leak=leak)
