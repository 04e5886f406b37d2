"""The sizes of differences between flat float64 arrays."""

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diff import noise
from ulprit._values.arrays import Array


def flat(array: Array) -> Floats:
    return array.values().reshape(-1)


def distance(a: Floats, b: Floats) -> Floats:
    """b - a, and 0 where both are the same infinity or NaN."""
    with np.errstate(all="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, b - a)


def rms(values: Floats) -> float:
    size = np.abs(values[np.isfinite(values)])
    top = float(size.max(initial=0))
    return top * float(np.sqrt(np.mean(np.square(size / top)))) if top else 0.0


def relative(difference: Floats, values: Floats) -> float:
    """The ratio of their norms. A mask of -1e9 is left out, because it would hide every difference."""
    counted = noise.without_masks(values) | (values >= 0)
    size, scale = rms(difference[counted]), rms(values[counted])
    return size / scale if scale else float(size > 0)
