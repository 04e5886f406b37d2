"""How large the added and the inherited errors are. These figures are for people, and decide nothing."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Floats
from ulprit._budget.oracle import Assessment
from ulprit._budget.resemblance import whole_error
from ulprit._values.arrays import Array

# Whole rows are taken, as many as make about this many values.
_SAMPLE = 1 << 14


class Errors(NamedTuple):
    added: float | None = None
    budget: float | None = None
    truth: Floats | None = None
    """Its sampled rows."""


def _picked(shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Flat indices, a row for each row that is taken."""
    count, length = math.prod(shape), (shape or (1,))[-1]
    return np.arange(0, count, length)[:: count // _SAMPLE | 1, None] + np.arange(min(length, _SAMPLE))


def sample(array: Array) -> Floats | None:
    """The same rows of every array of this shape; None unless it holds plain floats."""
    if not array.format.is_float or array.format.packed:
        return None
    picked = Array(array.bits.reshape(-1)[_picked(array.bits.shape)], array.format)
    return picked.values().astype(np.float32)


def relative(error: Floats, size: Floats) -> float | None:
    """Each row counts alike, since a first token can be a thousand times as large as the others."""
    with np.errstate(all="ignore"):
        known = np.isfinite(size)
        norms = np.square(np.where(known, size, 0), dtype=float).sum(-1)
        shares = np.square(np.where(known, error, 0), dtype=float).sum(-1)[norms > 0] / norms[norms > 0]
        return (
            float(np.sqrt(np.nan_to_num(shares, nan=np.inf, posinf=np.inf).mean())) if len(shares) else None
        )


def errors(found: Assessment) -> Errors:
    if found.allowance.discrete:
        return Errors()
    picked = _picked(found.expected.flat_shape)
    part = found.allowance.part(picked.reshape(-1))
    truth, honest = part.truth.reshape(picked.shape), whole_error(part).reshape(picked.shape)
    got = Array(found.got.bits.reshape(-1)[picked], found.got.format).values()
    limit = found.allowance.limits(found.measure.counted).rms
    with np.errstate(all="ignore"):
        allowed = np.nan_to_num(honest, posinf=0) * (limit if np.isfinite(limit) else 1)
        return Errors(relative(got - truth, truth), relative(allowed, truth), truth.astype(np.float32))
