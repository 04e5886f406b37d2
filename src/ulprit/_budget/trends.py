"""From the standard errors of a sample of an output to those of its other elements.

They mostly go with each element's own size, or with that of its neighbours. Where the sample shows that one
of these holds closely, its least ratio gives a floor for the rest. Otherwise the floor is zero.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import Allowance, Floats

# A neighbourhood is up to this many elements of a row, whose mean size is then known to a tenth.
_NEIGHBOURS = 64
# In the mean size of a neighbourhood, an outlier counts as this many times that mean.
_OUTLIER = 4.0
# The share of the sample that may lie beyond a trend's least or greatest ratio.
_TAIL = 0.01
# A trend holds closely on one side if its ratios there stay within this factor of the usual one. Estimates
# from four runs scatter by 2, and sizes that have nothing to do with each other by 60.
_CLOSE = 3.0


class _SizeTrend(NamedTuple):
    sizes: Callable[[], Floats]
    least: float
    usual: float
    greatest: float

    @property
    def bounds_below(self) -> bool:
        return 0 < self.usual <= _CLOSE * self.least

    @property
    def overshoot(self) -> float:
        return self.greatest / self.usual if self.usual else math.inf


def _sizes(values: Floats) -> Floats:
    sizes: Floats = np.abs(values)
    return sizes if np.isfinite(sizes.sum()) else np.nan_to_num(sizes, copy=False, posinf=0)


def _around(truth: Floats, shape: tuple[int, ...]) -> Floats:
    """The mean size of each element's neighbours, and less in a column that is small in every row."""
    width = (shape or (1,))[-1]
    sizes, starts = (
        _sizes(truth).reshape(-1, width),
        np.arange(0, width, -(-width // -(-width // _NEIGHBOURS))),
    )
    counts = np.diff(starts, append=width)

    def means() -> Floats:
        return np.repeat(np.add.reduceat(sizes, starts, 1) / counts, counts, 1)

    np.minimum(sizes, _OUTLIER * means(), out=sizes)
    around = means()
    columns = np.divide(sizes, around, out=sizes, where=around > 0).mean(0)
    around *= np.minimum(columns / max(float(np.median(columns)), math.ulp(0)), 1)
    return around.reshape(-1)


class Trends:
    """`take` gives the sample's elements of a flat array like `truth`."""

    def __init__(
        self, truth: Floats, shape: tuple[int, ...], sample: Allowance, take: Callable[[Floats], Floats]
    ) -> None:
        self._truth, self._shape, self._sample, self._take = truth, shape, sample, take

    def _fit(self, sampled: Floats, sizes: Callable[[], Floats]) -> _SizeTrend:
        known = (sampled > 0) & np.isfinite(self._sample.sigma)
        ratios = self._sample.sigma[known] / sampled[known] if known.any() else np.zeros(1)
        return _SizeTrend(sizes, *map(float, np.quantile(ratios, (_TAIL, 0.5, 1 - _TAIL), method="lower")))

    def _candidates(self) -> list[_SizeTrend]:
        with np.errstate(all="ignore"):
            own = self._fit(_sizes(self._take(self._truth)), lambda: _sizes(self._truth))
            if own.overshoot <= _CLOSE:
                return [own]
            around = _around(self._truth, self._shape)
            return [own, self._fit(self._take(around), lambda: around)]

    @property
    def nothing(self) -> Floats:
        return np.broadcast_to(np.float64(0), self._truth.shape)

    @cached_property
    def floor(self) -> Floats:
        """About the least that each standard error can be."""
        trends = [] if self._sample.discrete else self._candidates()
        floors = [trend.sizes() * trend.least for trend in trends if trend.bounds_below]
        return reduce(np.maximum, floors) if floors else self.nothing

    def estimate(self) -> Floats:
        """Enough for an honest error to be within it. For counts and pictures, and for no verdict."""
        trend = min(self._candidates(), key=lambda trend: trend.overshoot)
        return trend.sizes() * (trend.usual if trend.overshoot <= _CLOSE else trend.greatest)
