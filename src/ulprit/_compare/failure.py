"""Turns what the native pass gathered about mismatches into a `Failure`."""

import functools
import math
from typing import NamedTuple

from ulprit._compare import places
from ulprit._compare.result import Failure, Mismatch, Value
from ulprit._values import arrays
from ulprit.formats import Format

# For kBinStarts in native/compare_tally.hpp.
_BINS = ("<=1", "<=2", "<=4", "<=16", "<=256", "<=65536", ">65536")
# A lean is named where the counts on its two sides differ by this many standard deviations of a fair coin...
_LEAN_SIGMAS = 3
# ...and the larger side has at least this share, so that a trifle among millions is not.
_LEAN_SHARE = 0.75
_NON_FINITE = (
    "NaN on both sides (equal_nan=True accepts that)",
    "NaN",
    "infinite",
    "finite where the expected value is not",
)

_Number = tuple[float, float, float]
"""(real, what a 64-bit integer has beyond that, imaginary)"""
_Element = tuple[int, _Number, _Number]


class Details(NamedTuple):
    """As `details` in native/compare.cpp gives it."""

    worst: tuple[_Element, ...]
    first_non_finite: tuple[_Element, ...]
    histogram: tuple[int, ...]
    hits: tuple[places.Hits, ...]
    non_finite: tuple[int, int, int, int]
    saturated: int
    smaller: int
    error_sum: float
    needed_atol: float
    needed_rtol: float


def ulp_format(actual: Format, expected: Format) -> Format:
    """The format whose ULPs measure an error: the coarser float, if there is one."""
    return min(
        actual, expected, key=lambda format: (not format.is_float, format.precision, -format.smallest_normal)
    )


@functools.cache
def _kinds(dtypes: tuple[str, str]) -> tuple[type, type, Format, float]:
    (actual, actual_complex), (expected, expected_complex) = map(arrays.describe, dtypes)
    ours = complex if actual_complex else float if actual.is_float else int
    theirs = complex if expected_complex else float if expected.is_float else int
    return ours, theirs, ulp_format(actual, expected), actual.max


def explain(
    details: Details,
    totals: tuple[float, float, int],
    path: str,
    tolerance: tuple[float, float],
    dtypes: tuple[str, str],
    shape: tuple[int, ...],
) -> Failure:
    ours, theirs, unit, limit = _kinds(dtypes)
    max_abs, max_ulp, flushed = totals
    atol, rtol = tolerance
    finite, non_finite = sum(details.histogram), sum(details.non_finite)
    notes = []
    if non_finite:
        counts = zip(details.non_finite, _NON_FINITE, strict=True)
        notes.append(f"Not finite: {'; '.join(f'{count:,} {words}' for count, words in counts if count)}.")
    if flushed and ours is not int:
        notes.append(f"Flushed to zero: {flushed:,} where the expected value is not zero.")
    if details.saturated:
        notes.append(f"Saturated: {details.saturated:,} at the end of {dtypes[0]}'s range ({limit:.6g}).")
    bias = details.error_sum / finite if finite else 0.0
    if finite > 1:
        notes.append(f"Bias: the mismatches are {bias:+.3g} off on average{_lean(details.smaller, finite)}.")
    if unit.is_float and details.worst:
        notes += _too_fine(details, unit, tolerance)
    passing_atol = passing_rtol = None
    if not non_finite:
        whole = ours is theirs is int and rtol == 0 and max_abs < 2**53
        passing_atol = max_abs if whole else _round_up(details.needed_atol)
        passing_rtol = _round_up(details.needed_rtol)
    return Failure(
        path=path,
        dtype=dtypes[0] if dtypes[0] == dtypes[1] else " against ".join(dtypes),
        shape=shape,
        atol=atol,
        rtol=rtol,
        mismatches=finite + non_finite,
        max_abs=max_abs,
        max_ulp=max_ulp,
        flushed=flushed,
        worst=tuple(
            Mismatch(index=_index(position, shape), actual=_value(got, ours), expected=_value(wanted, theirs))
            for position, got, wanted in details.worst + details.first_non_finite
        ),
        ulp_histogram=tuple(zip(_BINS, details.histogram, strict=True)),
        saturated=details.saturated,
        non_finite=non_finite,
        bias=bias,
        where=places.describe(details.hits, shape, finite + non_finite),
        passing_atol=passing_atol,
        passing_rtol=passing_rtol if passing_rtol is not None and passing_rtol < 1 else None,
        notes=tuple(notes),
    )


def _too_fine(details: Details, unit: Format, tolerance: tuple[float, float]) -> list[str]:
    opening = f"The tolerance is finer than {unit} can meet"
    if count := details.histogram[0]:
        return [
            f"{opening}: it rejects errors of one ULP or less ({count:,} here), which one rounding can cause."
        ]
    size = math.hypot(*details.worst[0][2])
    # Format.ulp, without the cost of NumPy for one number.
    gap = math.ldexp(unit.eps, math.frexp(max(size, unit.smallest_normal))[1] - 1)
    if tolerance[0] + tolerance[1] * size < gap:
        return [f"{opening}: its values are {gap:.3g} apart at the worst element, so one rounding can fail."]
    return []


def _index(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    index = []
    for length in reversed(shape):
        position, last = divmod(position, length)
        index.append(last)
    return tuple(index[::-1])


def _value(number: _Number, kind: type) -> Value:
    real, rest, imaginary = number
    return real if kind is float else int(real) + int(rest) if kind is int else (real, imaginary)


def _lean(smaller: int, count: int) -> str:
    most, words = max((smaller, "nearer zero"), (count - smaller, "at least as far from zero"))
    if most < _LEAN_SHARE * count or 2 * most - count < _LEAN_SIGMAS * math.sqrt(count):
        return ""
    return f", and {'all' if most == count else f'{most:,}'} are {words}"


def _round_up(needed: float) -> float | None:
    """To two digits. A need that underflowed is met by the smallest normal float32."""
    if not needed < math.inf:
        return None
    needed = max(needed, 2.0**-126)
    digits, _, exponent = f"{needed:.1e}".partition("e")
    rounded = float(f"{digits}e{exponent}")
    rounded = rounded if rounded >= needed else float(f"{float(digits) + 0.1:.1f}e{exponent}")
    return rounded if rounded < math.inf else None
