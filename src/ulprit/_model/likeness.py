"""How alike two tensors are. This decides only which is which, and never a verdict."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Floats
from ulprit._values.arrays import Array

_SAMPLE = 384
# Unrelated normal values are 0.72 apart, and two honest runs of a deep model in bfloat16 up to 0.06.
CLOSE, RELATED = 0.1, 0.5
# Beyond any activation, so that a mask's filling counts as one value in every dtype.
_HUGE = 3e4


@functools.lru_cache(1 << 10)
def _picks(shape: tuple[int, ...]) -> tuple[NDArray[np.intp], ...]:
    count = math.prod(shape)
    flat = np.arange(count) if count <= _SAMPLE else np.random.default_rng(0).integers(count, size=_SAMPLE)
    return np.unravel_index(flat, shape)


def picked_bits(array: Array) -> NDArray[Any]:
    """The same elements of every array of this shape."""
    bits = np.atleast_1d(array.bits)
    return bits[_picks(bits.shape)]


def picked(array: Array) -> Floats:
    return Array(picked_bits(array), array.format).values()


def sample(array: Array) -> Floats:
    return np.asarray(np.nan_to_num(picked(array), nan=_HUGE).clip(-_HUGE, _HUGE))


def distances(rows: Floats, own: Floats, exact: bool = False) -> Floats:
    """From 0 to 1, for each row. Every element counts alike, so that a few huge channels do not decide."""
    if exact:
        return np.asarray((rows != own).mean(-1))
    centre = np.median(own)
    sizes = np.abs(rows - centre) + np.abs(own - centre)
    shares = np.abs(rows - own) / np.maximum(sizes, np.finfo(float).tiny)
    return np.asarray(shares.sum(-1) / np.maximum(np.count_nonzero(sizes, axis=-1), 1))


def squared_error(array: Array, own: Array) -> float:
    """Over all elements."""
    a, b = (np.nan_to_num(x.values().reshape(-1), nan=_HUGE).clip(-_HUGE, _HUGE) for x in (array, own))
    return float(np.square(a - b).sum())
