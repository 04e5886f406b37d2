"""The words of a judgement."""

from collections.abc import Iterable
from enum import StrEnum


class _Word(StrEnum):
    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    ROUNDING = "rounding"
    BUG = "bug"
    INCONCLUSIVE = "inconclusive"


class Level(_Word):
    """How much rounding a pass needed; the stricter comes first."""

    AS_WRITTEN = "as-written"
    WORKING = "working-precision"


class Cause(_Word):
    NARROW_ACCUMULATOR = "narrow-accumulator"
    NARROW_INTERMEDIATE = "narrow-intermediate"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    CANCELLATION = "cancellation"
    TRUNCATION = "truncation"
    WRONG_SCALE = "wrong-scale"
    WRONG_REGION = "wrong-region"
    WRONG_LAYOUT = "wrong-layout"
    WRONG_FORMULA = "wrong-formula"
    SPECIAL_VALUES = "special-values"
    OUTSIDE_SUPPORT = "outside-support"
    WRONG_DISTRIBUTION = "wrong-distribution"
    UNWRITTEN_OUTPUT = "unwritten-output"
    OUT_OF_BOUNDS = "out-of-bounds"
    STALE_STATE = "stale-state"
    NONDETERMINISTIC = "nondeterministic"


EXIT_STATUS = {Verdict.ROUNDING: 0, Verdict.BUG: 1, Verdict.INCONCLUSIVE: 3}
EXIT_MISUSE = 2


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A bug anywhere is a bug. Of no verdicts nothing is known."""
    seen = set(verdicts)
    if Verdict.BUG in seen:
        return Verdict.BUG
    return Verdict.ROUNDING if seen == {Verdict.ROUNDING} else Verdict.INCONCLUSIVE


def loosest(levels: Iterable[Level | None]) -> Level | None:
    """The level that several passes reach together."""
    return max(filter(None, levels), key=list(Level).index, default=None)
