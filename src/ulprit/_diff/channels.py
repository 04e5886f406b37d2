"""Loud rows and channels. Their sums have larger terms, so even their small values have more noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._diff import scanning
from ulprit._diff.alignment import Pair
from ulprit._diff.noise import Floats, Floor
from ulprit._diff.scanning import DifferenceCounts

# This many values give a line's spread to about a fifth, so twice the tensor's scale is no accident.
_PROBES, _SHORTEST, _LOUD = 64, 8, 2
# The 40% quantile of the distances from the median, which is 0.524 standard deviations of a normal variable.
# It is 0 in a line that a mask half fills, where a root mean square would be loud.
_QUANTILE, _DEVIATIONS = 0.4, 0.524
# Each value costs some hundred scattered reads.
_MOST = 1 << 14


class Rejudged(NamedTuple):
    tally: DifferenceCounts
    loudness: float = 1.0
    """How many times the tensor's scale the worst value's line has."""
    note: str | None = None


def _spread(lines: Floats) -> Floats:
    lines = np.sort(np.nan_to_num(lines, posinf=0, neginf=0))
    distances = np.sort(np.abs(lines - lines[:, lines.shape[1] // 2, None]))
    return np.asarray(distances[:, int(_QUANTILE * lines.shape[1])] / _DEVIATIONS)


def loudness(pair: Pair, places: NDArray[np.int64], scale: float) -> tuple[Floats, Floats]:
    """The loudest line through each place, over the tensor's scale; and that times the next loudest."""
    shape = pair.a.array.bits.shape
    factors, stride = [np.ones(len(places))] * 2, 1
    for length in shape[::-1] if scale and len(shape) > 1 and not pair.a.array.format.packed else ():
        if length >= _SHORTEST:
            along = np.linspace(0, length - 1, min(length, _PROBES)).astype(np.int64)
            starts, which = np.unique(places - places // stride % length * stride, return_inverse=True)
            lines = scanning.at(pair, (starts[:, None] + along * stride).ravel())
            # The quieter side's, so that garbage cannot excuse itself.
            factor = (
                np.minimum(*(_spread(side.reshape(len(starts), -1)) for side in (lines.a, lines.b))) / scale
            )
            factors.append(np.where(factor >= _LOUD, factor, 1)[which])
        stride *= length
    *_, second, first = np.sort(factors, 0)
    return first, first * second


def _ratios(
    pair: Pair, places: NDArray[np.int64], floor: Floor, scale: float
) -> tuple[Floats, Floats, Floats]:
    """The differences over the near and the far bound of their lines, and the loudness of those."""
    found, (near, far) = scanning.at(pair, places), loudness(pair, places, scale)
    size = np.maximum(np.abs(found.a), np.abs(found.b))
    excess = np.abs(found.a - found.b) - found.slack_a - found.slack_b
    ratios = [
        excess / (bound.allowed(size) + (factor - 1) * bound.atol)
        for bound, factor in zip(floor, (near, far), strict=True)
    ]
    return ratios[0], ratios[1], near


def rejudge(pair: Pair, tally: DifferenceCounts, floor: Floor, scale: float) -> Rejudged:
    """The values outside the tensor's floor, against the floor of their own lines."""
    if tally.special or not floor.near.atol:
        return Rejudged(tally)
    _, (beyond,), (factor,) = _ratios(pair, np.array([tally.worst]), floor, scale)
    if factor == 1 or beyond > 1:
        return Rejudged(tally)
    places = scanning.outside(pair, floor.near, _MOST)
    near, far, factors = _ratios(pair, places, floor, scale)
    worst = int(near.argmax())
    unexamined = tally.outside - len(places) if tally.outside > _MOST else 0
    tally = tally._replace(
        outside=int((near > 1).sum()) + unexamined, far=int((far > 1).sum()), worst=int(places[worst])
    )
    note = f"Some rows or channels are up to {factors.max():.3g} times louder, and their atol as much larger."
    return Rejudged(tally, float(factors[worst]), note)
