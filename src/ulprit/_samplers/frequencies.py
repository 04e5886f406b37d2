"""Tests of counts against bounds on their probabilities.

Outcomes are sorted into cells. Every test is of one run of cells, by the exact binomial tail, and the tests
share the false-alarm rate by Bonferroni's inequality. So the stated rate is a bound, at any number of draws.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

# A sound sampler may start from a uniform number of 23 bits, which moves each end of a run by 2^-23.
UNIFORM_GRID = 2.0**-22
# How many evenly spaced places cut the cells in two, besides those that close in on each end.
_CUTS = 32


@dataclass(frozen=True)
class Runs:
    """Runs of cells [start, stop), each with the least and most probability that a sound sampler gives it."""

    starts: Indices
    stops: Indices
    least: Floats
    most: Floats
    shares: Floats
    """Of the false-alarm rate; they sum to 1."""
    describe: Callable[[int, int], str]
    order: Indices | None = None
    """The arrangement of the cells in which these are runs."""

    def findings(self, counts: Indices, rate: float) -> Iterator[str]:
        """The largest run that is never reached, and the run that is furthest off."""
        totals = np.concatenate([[0], np.cumsum(counts if self.order is None else counts[self.order])])
        seen, n = totals[self.stops] - totals[self.starts], int(totals[-1])
        fraction = seen / n
        nearest = np.clip(fraction, self.least, self.most)
        surprise = n * (special.rel_entr(fraction, nearest) + special.rel_entr(1 - fraction, 1 - nearest))
        levels = rate * self.shares / 2
        # A binomial tail is at least exp(-surprise) / sqrt(8 k (1 - k / n)), so few need the exact sum.
        floor = np.exp(-surprise) / np.sqrt(np.maximum(1, 8 * seen * (1 - fraction)))
        suspects = np.flatnonzero((nearest != fraction) & (floor <= levels))
        k, p = seen[suspects], nearest[suspects]
        tails = np.where(k > n * p, stats.binom.sf(k - 1, n, p), stats.binom.cdf(k, n, p))
        failed = suspects[tails <= levels[suspects]]
        worst = [
            int(group[surprise[group].argmax()])
            for group in (failed[seen[failed] == 0], failed)
            if group.size
        ]
        for i in dict.fromkeys(worst):
            where, expected = self.describe(int(self.starts[i]), int(self.stops[i])), n * nearest[i]
            bound = "at most" if seen[i] > expected else "at least"
            amount = f"{expected:,.0f}" if expected >= 100 else f"{expected:.2g}"
            count = f"{seen[i]:,}" if seen[i] else "None"
            yield f"{count} of {n:,} draws fell {where}; {bound} {amount} were expected."


def runs(
    masses: Floats,
    bounds: Callable[[Indices, Indices], tuple[Floats, Floats]],
    describe: Callable[[int, int], str],
    order: Indices | None = None,
) -> Runs:
    """Runs of every power-of-two length, for local faults, and first parts, for shifts and tails.

    `masses` only steers the choice of runs. `bounds(starts, stops)` gives their least and most probability.
    """
    size = len(masses)
    tails = 2.0 ** np.arange(math.log2(UNIFORM_GRID), -math.log2(_CUTS))
    places = np.concatenate([tails, np.arange(1, _CUTS) / _CUTS, 1 - tails])
    cuts = np.unique(np.clip(np.searchsorted(np.cumsum(masses), places) + 1, 1, max(1, size - 1)))
    starts, stops, shares = [np.zeros_like(cuts)], [cuts], [np.full(len(cuts), 0.5 / len(cuts))]
    lengths = [1 << level for level in range(max(1, (size - 1).bit_length()))]
    for length in lengths:
        starts.append(np.arange(0, size, length))
        stops.append(np.minimum(starts[-1] + length, size))
        shares.append(np.full(len(starts[-1]), 0.5 / len(lengths) / len(starts[-1])))
    first, last = np.concatenate(starts), np.concatenate(stops)
    least, most = bounds(first, last)
    least, most = np.clip(least - UNIFORM_GRID, 0, 1), np.clip(most + UNIFORM_GRID, 0, 1)
    return Runs(first, last, least, most, np.concatenate(shares), describe, order)


@dataclass(frozen=True)
class Trend:
    """The mean of each draw's quantile, which is 1/2. It sees a slight tilt sooner than any one run does."""

    masses: Floats
    slack: float

    def findings(self, counts: Indices, rate: float) -> Iterator[str]:
        scores = np.cumsum(self.masses) - self.masses / 2 - 0.5
        n = int(counts.sum())
        tilt = float((counts * scores).sum()) / n
        excess = abs(tilt) - self.slack
        if excess <= 0:
            return
        # Bernstein's inequality, for scores within 1 of their mean.
        surprise = n * excess**2 / (2 * (float((self.masses * scores**2).sum()) + self.slack + excess / 3))
        if surprise >= math.log(2 / rate):
            side = "low indices, as when ties go to the first" if tilt < 0 else "high indices"
            yield f"The draws lean toward {side}: the mean quantile of {n:,} is {0.5 + tilt:.4f}, not 0.5."


@dataclass(frozen=True)
class Cells:
    """A distribution as rounded to one format. Cell i holds the values in (edges[i - 1], edges[i]]."""

    edges: Floats
    """One fewer than the cells: the last has no upper edge."""
    masses: Floats
    tests: tuple[Runs | Trend, ...]

    def count(self, ordered: Floats) -> Indices:
        return np.diff(np.searchsorted(ordered, self.edges, "right"), prepend=0, append=len(ordered))

    def findings(self, counts: Indices, rate: float) -> list[str]:
        """What is wrong with these counts. For a sound sampler, empty with probability 1 - `rate` or more."""
        return [found for test in self.tests for found in test.findings(counts, rate / len(self.tests))]
