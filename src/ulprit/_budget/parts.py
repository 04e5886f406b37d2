"""Which parts of a large output get noisy runs: a sample, and the tiles that hold suspect elements."""

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ulprit._tape.tiling import Tiling, Units

Grid = NDArray[np.float64]
"""One dimension for each axis, and one number for each unit."""
# A budget costs about 25 float64 runs, so a sample with this share of the work costs a tenth of one.
_SHARE = 1 / 256
# Yet it has this many elements of the largest result, which give a mean to 0.01 standard errors,
_ELEMENTS = 1 << 13
# and this many units, since the errors of one may be shared.
_UNITS = 16
# The most work in one part, which takes a few hundred MiB.
MOST = 1 << 22
# To set a part up takes about as long as this much work.
_OVERHEAD = 1 << 17
# Each further sample is this many halvings larger than the last.
_GROWTH = 2


def _spread(count: int, size: int, rng: random.Random) -> NDArray[np.int64]:
    """One at random from each of `size` stretches, so that neither a region nor a period is missed."""
    return np.array([rng.randrange(i * count // size, (i + 1) * count // size) for i in range(size)])


def samples(tiling: Tiling) -> list[Units]:
    """Ever larger ones."""
    largest = max(math.prod(ref.shape) for ref in tiling.tape.results)
    whole, sizes = tiling.work(tiling.counts), [tiling.counts]
    for extents in tiling.halvings():
        units = math.prod(extents)
        enough = units >= _UNITS and largest * units >= _ELEMENTS * math.prod(tiling.counts)
        if (last := tiling.work(sizes[-1])) <= MOST and (not enough or last <= _SHARE * whole):
            break
        sizes.append(extents)
    first, *later = sizes[::-_GROWTH]
    later = [extents for extents in later if extents != tiling.counts and tiling.work(extents) <= MOST]
    rng = random.Random(0)
    return [
        [_spread(count, size, rng) for count, size in zip(tiling.counts, extents, strict=True)]
        for extents in (first, *later)
    ]


def joined(units: Units, more: Sequence[int]) -> Units:
    return [np.union1d(own, [unit]) for own, unit in zip(units, more, strict=True)]


def _marked(suspicion: Grid, within: Units) -> Units:
    """The smallest part that holds all the suspects among these units."""
    marked, axes = suspicion[np.ix_(*within)] > 1, range(len(within))
    return [own[marked.any(tuple(a for a in axes if a != axis))] for axis, own in enumerate(within)]


def _work(tiling: Tiling, units: Units) -> float:
    return tiling.work([len(own) for own in units]) + _OVERHEAD


def covering(tiling: Tiling, suspicion: Grid, within: Units | None = None) -> Iterator[Units]:
    """Parts that hold each unit of the grid whose suspicion is over 1, the most suspect first."""
    units = _marked(suspicion, within or [np.arange(count) for count in tiling.counts])
    if not len(units[0]):
        return
    extents, work = [len(own) for own in units], _work(tiling, units)
    half = next(tiling.halvings(extents), extents)
    lower = [own[:n] for own, n in zip(units, half, strict=True)]
    upper = [own[n:] if n < len(own) else own for own, n in zip(units, half, strict=True)]
    halves = [_marked(suspicion, lower), _marked(suspicion, upper)]
    # Scattered suspects span many more combinations of units than they are.
    if half == extents or work <= min(MOST, sum(_work(tiling, one) for one in halves)):
        yield units
        return
    for one in sorted(halves, key=lambda one: -suspicion[np.ix_(*one)].max()):
        yield from covering(tiling, suspicion, one)
