"""Distributions over numbers, as rounded to a format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._samplers import frequencies
from ulprit._samplers.frequencies import Cells, Floats, Indices
from ulprit.formats import Format

_FLOAT32 = formats.get("float32")
# The error of a standard variate computed in float32: a few ULPs each for a logarithm, a root and a cosine.
_FLOAT32_ERROR = 4 * _FLOAT32.eps
# Quantiles can be slow to compute, so there are few, and cells are cut evenly between them. 128 * 128 cells
# leave 256 of the default 2^22 draws in each.
_KNOTS = 128
# Infinity is a possible draw only if this much of the distribution overflows. Below it, 1e9 draws meet none.
_OVERFLOW_MASS = 1e-18


@dataclass(frozen=True)
class Numeric:
    """A frozen SciPy distribution, with what else is known of the family."""

    truth: Any
    loc: float
    scale: float
    parameters: Format
    """The format in which the sampler is given the parameters."""
    discrete: bool = False
    open_below: bool = False
    """Zero is no draw of an exponential distribution."""
    open_above: bool = False
    """The upper limit is no draw of a uniform distribution."""

    def impossible(self, ordered: Floats, format: Format) -> NDArray[np.bool_]:
        low, high = map(float, self.truth.support())
        above = ordered > low if self.open_below else ordered >= min(low, float(format.round(low)))
        below = ordered < high if self.open_above else ordered <= max(high, float(format.round(high)))
        possible = above & below
        for beyond, limit in ((self.truth.cdf, format.min), (self.truth.sf, format.max)):
            infinite = ordered == np.copysign(np.inf, limit)
            if infinite.any() and beyond(limit) < _OVERFLOW_MASS:
                possible &= ~infinite
        if self.discrete:
            values = np.unique(ordered[possible & np.isfinite(ordered)])
            values = values[~(self.truth.logpmf(values) > -np.inf)]
            reach = format.ulp(values) / 2
            missing = values[self.truth.cdf(values + reach) <= self.truth.cdf(values - reach)]
            # A format that saturates gives its limits for all that lies beyond.
            possible &= ~np.isin(ordered, missing[(missing > format.min) & (missing < format.max)])
        return ~possible

    def advice(self, value: float, format: Format) -> str:
        low, high = self.truth.support()
        if self.open_below and value == low:
            return (
                f"a tiny sample rounds to {low:g} in {format}. Keep it above: ulprit.safe.exponential_ and "
                "safe.cast_no_underflow give the smallest subnormal instead of zero."
            )
        if self.open_above and value == high:
            return (
                f"a sample just below {high:g} rounds up to it in {format}. "
                "After narrowing, clamp to the value below."
            )
        if not np.isfinite(value):
            return "keep the uniform number strictly between 0 and 1, and transform it in float32 or wider."
        return "check how the parameters are applied, and clamp to the support after narrowing."

    def cells(self, format: Format) -> Cells:
        edges = self._edges(format)
        following = _next_above(edges, format)
        ties = edges + (following - edges) / 2
        if self.discrete:
            first, last = np.maximum(edges, np.nextafter(ties, -np.inf)), ties
        else:
            first, last = ties, ties
            if self.open_above:
                # Rounding down or toward zero is a sound way to stay below the limit.
                first, last = np.where(edges < 0, edges, ties), following
            # Zero may be avoided, as `cast_no_underflow` does.
            first, last = np.where(edges == 0, 0, first), np.where(following == 0, 0, last)
            play = self._play(ties, format)
            first, last = first - play, last + play
        below, middle, above = (np.concatenate([[0], self.truth.cdf(x), [1]]) for x in (first, ties, last))
        spill, size = self._spill(format), len(edges) + 1

        def bounds(starts: Indices, stops: Indices) -> tuple[Floats, Floats]:
            # What would round onto an open end may be clamped to the cell beside it, drawn again, or
            # (as PyTorch's uniform does) sent to the lower end.
            least = (
                below[stops] - above[starts] - spill * ((starts == 0) | ((stops == size) & self.open_above))
            )
            most = (above[stops] - below[starts]) / max(1 - spill, frequencies.UNIFORM_GRID)
            return least, most + spill * ((starts == 0) & self.open_above)

        def describe(start: int, stop: int) -> str:
            if start == 0 or stop == size:
                return f"above {edges[start - 1]:.7g}" if start else f"at or below {edges[stop - 1]:.7g}"
            if following[start - 1] == edges[stop - 1]:
                return f"on {edges[stop - 1]:.7g}"
            return f"in [{following[start - 1]:.7g}, {edges[stop - 1]:.7g}]"

        masses = np.diff(middle)
        return Cells(edges, masses, (frequencies.runs(masses, bounds, describe),))

    def _edges(self, format: Format) -> Floats:
        """Values of the format, at even steps of probability and ever closer to each end."""
        # SciPy may find a discrete quantile by summing term by term, which a heavy tail makes endless.
        depth, parts = (16, 8) if self.discrete else (-np.log2(frequencies.UNIFORM_GRID), _KNOTS)
        tails = 2.0 ** np.arange(-depth, -np.log2(_KNOTS), 0.5)
        knots = self.truth.ppf(np.concatenate([tails, np.arange(1, _KNOTS) / _KNOTS, 1 - tails[::-1]]))
        knots = knots[np.isfinite(knots)]
        places = np.interp(np.arange(len(knots) * parts) / parts, np.arange(len(knots)), knots)
        if self.discrete:
            places = np.concatenate([knots, np.floor(places)])
        edges = np.unique(format.round(places, overflow="saturate"))
        edges = edges[edges < format.max]
        low, high = self.truth.support()
        if self.discrete:
            return edges
        # A value that is on or beyond a limit shares a cell with its neighbour, to which it may be clamped.
        return np.asarray(edges[(edges > low) & (_next_above(edges, format) < high)])

    def _spill(self, format: Format) -> float:
        """The probability of rounding onto or past the limits, where the sampler has to avoid that."""
        low, high = self.truth.support()
        if self.open_below:
            return float(self.truth.cdf(low + format.ulp(low) / 2))
        if not self.open_above:
            return 0.0
        # It may happen to the standard variate, or to the result.
        return float(min(1, format.unit_roundoff + format.ulp([low, high]).sum() / 2 / self.scale))

    def _play(self, x: Floats, format: Format) -> Floats:
        """How far from x honest rounding in loc + scale * z can put a sample, before the last rounding."""
        offset = np.abs(x - self.loc)
        work = format if format.is_float and format.bits >= 16 else _FLOAT32
        play = _FLOAT32_ERROR * (offset + self.scale) + abs(float(work.round(self.loc)) - self.loc)
        if work.bits > 16:
            return np.asarray(play + work.ulp(x) + self._scale_error(self.parameters) * offset)
        # Each step may be rounded to the 16-bit format, except that scaling by a power of two is exact.
        variate = work.ulp(offset / self.scale) * self.scale
        exact = (self.loc == 0) & (variate == work.ulp(x))
        steps = (
            variate
            + work.ulp(offset) / 2
            + (self._scale_error(work) + self._scale_error(self.parameters)) * offset
        )
        return np.asarray(play + _FLOAT32.ulp(x) + np.where(exact, 0, steps))

    def _scale_error(self, format: Format) -> float:
        return 0.0 if np.frexp(self.scale)[0] == 0.5 else format.unit_roundoff


def _next_above(values: Floats, format: Format) -> Floats:
    # The gap above a negative value is that of the magnitudes just below its own.
    return values + format.ulp(np.where(values < 0, np.nextafter(values, 0), values))
