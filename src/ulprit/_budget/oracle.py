"""The one place that says whether numbers are within their budget. Every feature asks here."""

from dataclasses import dataclass, replace

import numpy as np

from ulprit._budget import doubts
from ulprit._budget.allowance import Allowance, Measure, as_bits
from ulprit._budget.basis import Basis, Decided, Mask, OwnRun
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import Doubt
from ulprit._budget.expected import Expected
from ulprit._budget.resemblance import Flaw, Objection
from ulprit._budget.stages import GROSS, Measured, measured
from ulprit._errors import UnfollowableError
from ulprit._results.verdict import Level, Verdict
from ulprit._values.arrays import Array

# An objection of this many times its limit is beyond what the first stage's 12 runs can have misjudged.
_CERTAIN = 3.0
# An outcome of chance p that none of 48 runs meets holds for p (1 - p)^48 of the elements: under 1 in 128.
_UNMET = 1 / 16
_ANOTHER_SCALE = Objection(
    Flaw.BIASED, "the codes are made with a scale that is rounded to it, but another scale is returned"
)


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The oracle's answer for one numeric output."""

    index: int
    """Its place among the numeric outputs."""
    expected: Expected
    got: Array
    allowance: Allowance
    """The budget of the level that it reached; if it reached none, of the first level."""
    measure: Measure
    own_run: OwnRun
    oracle: "Oracle | None" = None
    """Where the kernel's decisions are taken as made: the oracle of the reference that makes the same."""
    level: Level | None = None
    """The first level whose budget it is within."""
    doubt: Doubt | None = None
    resolution: float | None = None
    """The smallest relative error of the whole output that would have been seen."""
    working_dtype: str | None = None
    """Set where the second level was asked."""
    excess: float | None = None
    """At the second level: how many times the first level's budget the errors are."""
    objection: Objection | None = None
    """Why the second level does not admit it."""
    sampled: float = 1.0
    """The share of the elements that the mean and the root mean square are of."""

    @property
    def verdict(self) -> Verdict:
        if self.doubt is not None:
            return Verdict.INCONCLUSIVE
        return Verdict.BUG if self.level is None else Verdict.ROUNDING


class Oracle:
    def __init__(self, basis: Basis, conventions: Conventions) -> None:
        self.basis, self.conventions = basis, conventions

    @property
    def numeric(self) -> list[Expected]:
        return [item for item in self.basis.expected if item.dtype is not None]

    @property
    def reference_is_unstable(self) -> bool:
        """Whether the reference's own run is outside the budget."""
        return any(own.verdict == Verdict.BUG for own in self.basis.own_runs)

    def require_truth(self) -> None:
        if self.basis.obstacle is not None:
            raise UnfollowableError(self.basis.obstacle)

    def truth(self, index: int) -> Array:
        """An output that is as right as its format allows: a stand-in for one that is not to be judged."""
        self.require_truth()
        allowance = self.basis.as_written.first[index]
        return as_bits(allowance.nearest(allowance.truth))

    def assess(self, gots: list[Array]) -> list[Assessment]:
        """`gots` has one array for each of `numeric`. Raises `UnfollowableError` if there is no truth."""
        self.require_truth()
        if self.reference_is_unstable:
            self.basis.require_visible_work()
        failures: list[list[Assessment]] = []
        unsettled: list[Mask] | None = None
        for reading in self.basis.readings(gots):
            given = Oracle(reading.basis, self.conventions)
            found = [replace(one, oracle=given) for one in given._assess_all(gots)]
            if not any(one.verdict == Verdict.BUG for one in found):
                return found if reading.level == Level.AS_WRITTEN else _decided_coarsely(found, failures[0])
            failures.append(found)
            if unsettled is None and given._fits_elsewhere(found, reading):
                unsettled = reading.unsettled
        if failures and unsettled is None:
            return failures[0]
        found = self._assess_all(gots)
        found = found if unsettled is None else list(map(_excused_by_ties, found, unsettled))
        return list(map(_without_search, found, failures[0])) if failures and not reading.searched else found

    def _assess_all(self, gots: list[Array]) -> list[Assessment]:
        found = self.basis.as_written.settle(gots)
        exact = [index for index, first in enumerate(found) if first.admitted]
        return [self._assess(index, *pair, exact) for index, pair in enumerate(zip(gots, found, strict=True))]

    def _fits_elsewhere(self, found: list[Assessment], reading: Decided) -> bool:
        """Whether only the elements that the reading leaves unsettled make it a bug."""
        pairs = list(zip(found, reading.unsettled, strict=True))
        if not all(mask.any() for one, mask in pairs if one.verdict == Verdict.BUG):
            return False
        rest = [
            as_bits(np.where(mask, self.truth(one.index).values(), one.got.values().reshape(-1)))
            if one.verdict == Verdict.BUG
            else one.got
            for one, mask in pairs
        ]
        return not any(one.verdict == Verdict.BUG for one in self._assess_all(rest))

    def _assess(self, index: int, got: Array, first: Measured, exact: list[int]) -> Assessment:
        outside = Assessment(
            index=index,
            expected=self.numeric[index],
            got=got,
            allowance=first.allowance,
            measure=first.measure,
            own_run=self.basis.own_runs[index],
        )
        if first.allowance.format.name == "float64":
            return replace(outside, doubt=doubts.FLOAT64)
        outside = replace(outside, resolution=self.basis.bluntness.resolution(first.allowance))
        if first.admitted:
            return self._passed(replace(outside, level=Level.AS_WRITTEN), self.basis.blind_spots[index])
        self.basis.require_visible_work()
        second = self._at_working_precision(outside, first)
        codes = first.allowance.format.bits <= 8
        if second.level is not None and codes and self.basis.has_narrowed_scale(index, first, got, exact):
            second = replace(outside, working_dtype=second.working_dtype, objection=_ANOTHER_SCALE)
        if second.level is not None or second.doubt is not None:
            return second
        return replace(second, doubt=self._excuse(index, got, first))

    def _at_working_precision(self, outside: Assessment, first: Measured) -> Assessment:
        if self.basis.working is None:
            return outside
        for stage in self.basis.working:
            budget = stage[outside.index]
            objection = budget.objection(outside.got, first)
            if (
                objection is None
                or objection.flaw is Flaw.NOT_FINITE
                or (objection.severity > _CERTAIN and not budget.steps)
                or (objection.severity > _CERTAIN and measured(budget.allowance, outside.got).is_widespread)
            ):
                break
        outside = replace(outside, working_dtype=budget.dtype, objection=objection)
        if objection is not None:
            overflows = objection.flaw is Flaw.NOT_FINITE and budget.near_top
            return replace(outside, doubt=doubts.near_top(budget.dtype) if overflows else None)
        allowance, measure = measured(budget.allowance, outside.got)
        # An answer of zero is no news to the second level: the first has said whether that matters.
        blind = 2 * allowance.unbounded > len(allowance.truth) or not allowance.zeros.outside
        if blind and first.allowance.zeros.outside:
            return replace(outside, doubt=doubts.ill_conditioned(budget.dtype))
        resolution = outside.resolution and max(outside.resolution, budget.resolution)
        passed = replace(
            outside,
            allowance=allowance,
            measure=measure,
            level=Level.WORKING,
            excess=first.excess,
            resolution=resolution,
        )
        return self._passed(passed, self.basis.blind_spots[outside.index])

    def _passed(self, assessment: Assessment, blindness: Doubt | None) -> Assessment:
        """A pass counts only if a failure was possible."""
        reached, asked = assessment.resolution, self.conventions.resolution
        if blindness is None and asked is not None and reached is not None and reached > asked:
            return replace(assessment, doubt=doubts.blunt(reached, asked))
        return replace(assessment, doubt=blindness)

    def _excuse(self, index: int, got: Array, first: Measured) -> Doubt | None:
        """Why an output that is outside the budget may still be honest."""
        allowance, estimated = first.allowance, self.basis.estimated_ops
        # Only the standard errors are in doubt, not the output's own rounding.
        if estimated and first.measure.worst < GROSS and not allowance.widened(GROSS).measure(got).outside:
            return doubts.estimated(estimated)
        unstable = self.basis.unstable_elements(index, allowance)
        if unstable is None or ((allowance.ratios(got) > 1) & ~unstable).sum() > unstable.sum():
            return None
        return doubts.UNSTABLE


def _decided_coarsely(found: list[Assessment], first: list[Assessment]) -> list[Assessment]:
    """Outputs that fit only decisions made at working precision have reached the second level."""
    return [
        replace(one, level=Level.WORKING, working_dtype=before.working_dtype, excess=before.measure.worst)
        if before.verdict == Verdict.BUG and one.level == Level.AS_WRITTEN
        else one
        for one, before in zip(found, first, strict=True)
    ]


def _excused_by_ties(found: Assessment, unsettled: Mask) -> Assessment:
    """`found` is against a budget that mixes outcomes, which has met only some of them."""
    if found.verdict == Verdict.BUG and 0 < found.measure.outside <= max(_UNMET * unsettled.sum(), 1):
        return replace(found, doubt=doubts.TIES)
    return found


def _without_search(mixed: Assessment, sharp: Assessment) -> Assessment:
    """A budget that mixes the outcomes of decisions can convict, but its pass proves too little."""
    if sharp.verdict != Verdict.BUG:
        return sharp
    return mixed if mixed.verdict == Verdict.BUG else replace(sharp, doubt=doubts.UNFORESEEN)
