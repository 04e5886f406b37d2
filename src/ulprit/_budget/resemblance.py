"""The second level's rule: errors beyond the first level's budget pass only if they look like rounding.

They must be no larger than a stable algorithm's in the working dtype, which bounds their growth with the
length of a sum and their amplification. They must not be biased, smooth in the inputs, or confined to a few
elements.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import BIAS, Allowance, Floats
from ulprit._budget.stages import Measured, measured
from ulprit._values.arrays import Array

# Statistics are taken on about this many elements, which gives a mean to 0.008 standard errors.
_SAMPLE = 1 << 14
_GLANCE = 256
# Keeps a flipped decision from ruling the statistics. Each element has a test of its own.
CLIP = 4.0
# A pattern explains the errors if it accounts for this share of them.
_EXPLAINS = 0.8
# If honest runs put less than this share of their errors into a pattern, that takes 16 or more independent
# roundings, which put `_EXPLAINS` into it once in a million. It must also span that many elements.
_BY_CHANCE = 0.04
# And this many groups of elements that err together.
_INDEPENDENT = 8
# A pattern's weight is proof at this many times its honest scatter: 6 of a kernel's own, which stores less.
_PROVEN = 5.0
# Where a pattern is all that the first level does not explain, this many times its honest scatter will do.
SUSPICIOUS = 3.5
# Errors in standard errors of the first level are cut off here, so that no few elements decide.
_FIRST_CLIP = 16.0
# A function's argument is cut into this many bins, each with two halves of at least so many elements. A
# smooth error is over one standard error in several of them.
BINS, _IN_A_HALF, _SMOOTH_BINS = 48, 4, 3
# An element is held against at least this many peers, which are within this factor as sensitive as it is.
_PEERS, _AS_SENSITIVE = 128, 2.0
# Among honest errors, over 15% are an eighth of the largest. Of a confined error's peers, under 1% are.
_COMPARABLE, _CONFINED = 1 / 8, 0.01


class Flaw(Enum):
    NOT_FINITE = auto()
    LARGE = auto()
    BIASED = auto()
    SMOOTH = auto()
    CONFINED = auto()


class Objection(NamedTuple):
    flaw: Flaw
    text: str
    """Completes "Nor do the errors pass as rounding to float16:"."""
    severity: float = 1.0
    """How many times its limit."""


def sampled(size: int) -> slice:
    return slice(None, None, size // _SAMPLE | 1)


def whole_error(allowance: Allowance) -> Floats:
    """Each element's standard error, with that of the last rounding."""
    if allowance.discrete:
        return allowance.sigma
    with np.errstate(all="ignore"):
        last = np.nan_to_num(allowance.format.ulp(allowance.truth), nan=math.inf) / math.sqrt(12)
    return np.asarray(np.hypot(allowance.sigma, last))


def noise_share(allowance: Allowance) -> float:
    """How much of the standard error arises before the last rounding."""
    part = allowance.part(slice(None, None, len(allowance.truth) // _GLANCE | 1))
    return math.sqrt(np.square(in_units(part.sigma, whole_error(part))).mean())


def in_units(errors: Floats, unit: Floats, clip: float = CLIP) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(errors / unit, nan=0).clip(-clip, clip))


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkingBudget:
    """One output's second level. The arrays beside `allowance` are of its `sampled` elements."""

    allowance: Allowance
    dtype: str
    unit: Floats
    """The standard error of an honest kernel; infinite where the element tells nothing."""
    rms: float
    """The limit of the errors' root mean square, in that unit."""
    patterns: Floats
    """Each row is a way in which a wrong formula moves the output, in that unit and of length 1."""
    pattern_names: tuple[str, ...]
    scatter: Floats
    """For each pattern: the root mean square of its weight in honest runs,"""
    share: Floats
    """the share of their squared errors that it holds,"""
    drift: Floats
    """and the weight that tensor cores and rounded constants may give it in every run."""
    bins: NDArray[np.uint8]
    """Each row sorts the elements by an elementwise function's argument: twice the bin, plus 0 or 1."""
    steps: bool
    """Whether decisions may flip, which makes honest errors rare and large."""
    near_top: bool
    """Whether an input or an output is so large that a partial sum may overflow."""

    @property
    def resolution(self) -> float:
        """The smallest factor that stands out from an honest kernel's errors."""
        truth = in_units(self.allowance.truth[sampled(len(self.allowance.truth))], self.unit, math.inf)
        with np.errstate(all="ignore"):
            seen = (_PROVEN * self.scatter + self.drift + BIAS * np.abs(self.patterns).sum(1)) / np.abs(
                self.patterns @ truth
            )
        return float(np.nanmin(seen, initial=math.inf))

    def objection(self, got: Array, first: Measured) -> Objection | None:
        """`first` is how the output fares at the first level."""
        values, truth = got.values().reshape(-1), self.allowance.truth
        unexplained = ~np.isfinite(values) & np.isfinite(truth)
        if unexplained.any() and (first.allowance.ratios(got)[unexplained] > 1).any():
            return Objection(Flaw.NOT_FINITE, "some values are not finite", math.inf)
        own = measured(self.allowance, got)
        if own.measure.outside:
            text = f"the worst is {own.measure.worst:.2g} times what such rounding allows"
            return Objection(Flaw.LARGE, text, own.measure.worst)
        at = sampled(len(truth))
        part, values_at = first.allowance.part(at), values[at]
        unit = self.unit if part.format is self.allowance.format else np.hypot(self.unit, whole_error(part))
        with np.errstate(all="ignore"):
            errors = np.where(np.isfinite(unit), np.nan_to_num(values_at - part.truth, posinf=0, neginf=0), 0)
            return (
                self._too_large(errors, unit)
                or self._patterned(errors, unit, part, first.allowance.typical)
                or self._smooth(errors, values_at, part)
                or self._confined(values, first, errors, unit, part)
            )

    def _too_large(self, errors: Floats, unit: Floats) -> Objection | None:
        rms = math.sqrt(np.square(in_units(errors, unit)).sum() / max(np.isfinite(unit).sum(), 1))
        text = f"they are {rms:.2g} times as large as such rounding gives, and the limit is {self.rms:.2g}"
        return Objection(Flaw.LARGE, text, rms / self.rms) if rms > self.rms else None

    def _patterned(self, errors: Floats, unit: Floats, part: Allowance, typical: float) -> Objection | None:
        units, first = in_units(errors, unit), in_units(whole_error(part) * typical, unit)
        best = in_units(np.nan_to_num(part.nearest(part.truth) - part.truth, posinf=0, neginf=0), unit)
        weights = np.abs(self.patterns @ units)
        allowed = self.drift + np.maximum(
            np.abs(self.patterns @ best), BIAS * (np.abs(self.patterns) @ first)
        )
        beyond, left = weights - allowed, units @ units - np.square(weights)
        doubts = beyond / np.maximum(self.scatter, 1e-300)
        # What is left beside the pattern is only the last rounding, or only what the first level allows.
        alone, beside_first = (
            _EXPLAINS * (left - floor @ floor) < (1 - _EXPLAINS) * np.square(weights)
            for floor in (best, first)
        )
        proven = (doubts > _PROVEN) | (beside_first & (doubts > SUSPICIOUS))
        # It must stand out from the last rounding, in which each element has a part of its own.
        clear = beyond > _PROVEN * np.sqrt(np.square(self.patterns) @ np.square(best))
        # Elements that err together, such as a row of attention, count as one.
        share_of_one = (self.patterns**4).sum(1)
        spread = (share_of_one < _BY_CHANCE) & (share_of_one * np.square(self.scatter) < 1 / _INDEPENDENT)
        proven |= alone & clear & spread & (self.share < _BY_CHANCE) & (not self.steps)
        if not proven.any():
            return None
        worst = int(np.argmax(np.where(proven, doubts, -math.inf)))
        return Objection(Flaw.BIASED, f"they go with {self.pattern_names[worst]}", doubts[worst] / _PROVEN)

    def _smooth(self, errors: Floats, values: Floats, part: Allowance) -> Objection | None:
        """Rounding makes a sawtooth of the error, which averages out over a stretch of the argument."""
        if self.steps or part.discrete or part.format.bits <= 8:
            return None
        # A result that is stuck at zero, as 1 + tanh(x) gets, is on one long step of that sawtooth.
        telling = np.isfinite(self.unit) & (values != 0)
        units = in_units(errors * np.sign(part.truth), whole_error(part), _FIRST_CLIP)[telling]
        units = units - np.median(units) if len(units) else units
        for halves in self.bins[:, telling]:
            counts, sums = (np.bincount(halves, w, 2 * BINS).reshape(BINS, 2) for w in (None, units))
            means = np.where(counts.min(1, keepdims=True) >= _IN_A_HALF, sums / counts, 0)
            # Chance does not move both halves of a bin one way.
            agreed = means.prod(1)
            explained = float(agreed @ counts.sum(1))
            rest = float(units @ units) - explained - len(units)
            if (agreed > 1).sum() >= _SMOOTH_BINS and explained * (1 - _EXPLAINS) > _EXPLAINS * max(rest, 0):
                return Objection(Flaw.SMOOTH, "they are a smooth function of the inputs")
        return None

    def _confined(
        self, values: Floats, first: Measured, errors: Floats, unit: Floats, part: Allowance
    ) -> Objection | None:
        """An algorithm that rounds more does so for all elements that are alike, and not just for a few."""
        if self.steps or part.discrete or part.format.bits <= 8 or not first.measure.outside:
            return None
        at = slice(first.measure.worst_at, first.measure.worst_at + 1)
        worst, own_unit = first.allowance.part(at), whole_error(self.allowance.part(at))
        ratios = np.array([unit / own_unit, (unit / whole_error(part)) / (own_unit / whole_error(worst))])
        peers = (np.abs(np.log(ratios)) < math.log(_AS_SENSITIVE)).all(0) & (np.abs(part.truth) > unit)
        if (_beyond_first(errors, part) > part.sigma).mean() > _CONFINED:
            return None
        excess = _beyond_first(errors, part)[peers] / unit[peers]
        alike = excess > _COMPARABLE * _beyond_first(values[at] - worst.truth, worst) / own_unit
        if peers.sum() < _PEERS or alike.sum() - 1 >= _CONFINED * peers.sum():
            return None
        return Objection(Flaw.CONFINED, "they are confined to a few of the elements that are alike")


def _beyond_first(errors: Floats, part: Allowance) -> Floats:
    """The part of each error that neither the last rounding nor ordinary noise before it can make."""
    return np.asarray(np.abs(errors) - part.format.ulp(part.truth) / 2 - 2 * part.sigma)
