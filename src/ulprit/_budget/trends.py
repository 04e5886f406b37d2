"""From the standard errors of a sample of an output to those of its other elements.

They mostly go with each element's own size, or with that of its neighbours. Where the sample shows that one
of these holds closely, its least ratio gives a floor for the rest. Otherwise the floor is zero.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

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
    sizes: Callable[[], Tensor]
    least: float
    usual: float
    greatest: float

    @property
    def bounds_below(self) -> bool:
        return 0 < self.usual <= _CLOSE * self.least

    @property
    def overshoot(self) -> float:
        return self.greatest / self.usual if self.usual else math.inf


def _sizes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num_(0, 0)


def _around(truth: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The mean size of each element's neighbours, and less in a column that is small in every row."""
    width = (shape or (1,))[-1]
    group = -(-width // -(-width // _NEIGHBOURS))
    sizes, counts = _sizes(truth).view(-1, width), truth.new_full((-(-width // group), 1), group)
    if padding := -width % group:
        sizes, counts[-1] = F.pad(sizes, (0, padding)), group - padding
    sizes = sizes.view(len(sizes), -1, group)
    sizes.clamp_(max=_OUTLIER * sizes.sum(2, True) / counts)
    around = sizes.sum(2, True) / counts
    columns = sizes.div_(around.where(around > 0, 1)).mean(0)
    usual = columns.view(-1)[:width].median().clamp_min(math.ulp(0))
    return torch.mul(around, (columns / usual).clamp_(max=1), out=sizes).flatten(1)[:, :width].reshape(-1)


class Trends:
    """`take` gives the sample's elements of a flat tensor like `truth`."""

    def __init__(
        self, truth: Tensor, shape: tuple[int, ...], sample: Allowance, take: Callable[[Tensor], Floats]
    ) -> None:
        self._truth, self._shape, self._sample, self._take = truth, shape, sample, take

    def _fit(self, sampled: Floats, sizes: Callable[[], Tensor]) -> _SizeTrend:
        known = (sampled > 0) & np.isfinite(self._sample.sigma)
        ratios = self._sample.sigma[known] / sampled[known] if known.any() else np.zeros(1)
        return _SizeTrend(sizes, *map(float, np.quantile(ratios, (_TAIL, 0.5, 1 - _TAIL), method="lower")))

    def _candidates(self) -> list[_SizeTrend]:
        with np.errstate(all="ignore"):
            own = self._fit(
                np.nan_to_num(np.abs(self._take(self._truth)), posinf=0), lambda: _sizes(self._truth)
            )
            if own.overshoot <= _CLOSE:
                return [own]
            around = _around(self._truth, self._shape)
            return [own, self._fit(self._take(around), lambda: around)]

    @property
    def nothing(self) -> Tensor:
        return self._truth.new_zeros(()).expand(self._truth.shape)

    @cached_property
    def floor(self) -> Tensor:
        """About the least that each standard error can be."""
        trends = [] if self._sample.discrete else self._candidates()
        floors = [trend.sizes() * trend.least for trend in trends if trend.bounds_below]
        return reduce(torch.maximum, floors) if floors else self.nothing

    def estimate(self) -> Tensor:
        """Enough for an honest error to be within it. For counts and pictures, and for no verdict."""
        trend = min(self._candidates(), key=lambda trend: trend.overshoot)
        return trend.sizes() * (trend.usual if trend.overshoot <= _CLOSE else trend.greatest)
