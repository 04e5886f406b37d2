"""What `compare` gives back."""

from dataclasses import dataclass

from ulprit._compare import text
from ulprit._results.base import PlainResult

Value = int | float | tuple[float, float]


class VacuousComparisonWarning(UserWarning):
    """A comparison passed, but an array of zeros would have passed it too."""


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    """One element that is not close. An integer is exact; a complex number is (real, imaginary)."""

    index: tuple[int, ...]
    actual: Value
    expected: Value


@dataclass(frozen=True, kw_only=True)
class Failure:
    """One leaf that is not close. Where `problem` is set, its values were not compared."""

    path: str
    """Such as "['logits'][0]"; empty for a bare array."""
    problem: str | None = None
    """How the two sides differ in structure or attributes."""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    atol: float = 0.0
    rtol: float = 0.0
    mismatches: int = 0
    max_abs: float = 0.0
    max_ulp: float = 0.0
    flushed: int = 0
    worst: tuple[Mismatch, ...] = ()
    """The finite mismatches that are furthest outside the tolerance, and then one that is not finite."""
    ulp_histogram: tuple[tuple[str, int], ...] = ()
    """(label, count) of the finite mismatches."""
    saturated: int = 0
    """Mismatches whose actual value is at the end of its format's range."""
    non_finite: int = 0
    """Mismatches with a NaN or an infinity on either side."""
    bias: float = 0.0
    """The mean of actual - expected over the finite mismatches."""
    where: str = ""
    passing_atol: float | None = None
    """An atol that would pass with this `rtol`."""
    passing_rtol: float | None = None
    """An rtol below 1 that would pass with this `atol`."""
    notes: tuple[str, ...] = ()
    """Further facts, a sentence each."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(PlainResult):
    """The result of `compare`, over all leaves. `str(comparison)` is the message for people."""

    size: int
    """How many elements were compared."""
    mismatches: int
    """How many of them are not close. A difference in shape or structure fails without adding to this."""
    max_abs: float
    """The largest |actual - expected| where both are finite."""
    max_ulp: float
    """The largest such error in ULPs of the coarser float format, taken at the expected value."""
    flushed: int
    """How many actual values are zero where the expected one is finite and not zero, close or not."""
    vacuous: bool = False
    """It passed, but so would zeros."""
    failures: tuple[Failure, ...] = ()
    _message: str | None = None

    _DERIVED = ("ok",)

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        """`assert compare(...)` must be able to fail."""
        return self.ok

    def __str__(self) -> str:
        return text.render(self) if self._message is None else self._message

    def _headline(self) -> str:
        return text.render(self).splitlines()[0]
