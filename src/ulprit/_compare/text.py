"""A comparison as text for people."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ulprit._results.text import index_text, shape_text

if TYPE_CHECKING:
    from ulprit._compare.result import Comparison, Failure, Mismatch

# The first leaves are explained, further ones get a line each, and beyond a few screens they are counted.
_EXPLAINED, _LISTED = 5, 200
_POINTER = "A fixed tolerance cannot tell rounding from a bug; ulprit.check(kernel, reference, args) can."


def render(comparison: "Comparison") -> str:
    if comparison.failures:
        return render_failures(comparison.failures)
    vacuous = ", but zeros would have passed too" if comparison.vacuous else ""
    return (
        f"close: {comparison.size:,} elements, largest error {comparison.max_abs:.3g} "
        f"({comparison.max_ulp:.3g} ULP){vacuous}"
    )


def render_failures(failures: Sequence["Failure"]) -> str:
    if len(failures) == 1:
        lines = [f"not close: {_headline(failures[0])}", "", *_body(failures[0], "  ")]
    else:
        lines = [f"not close: {len(failures):,} differences", ""]
        for number, failure in enumerate(failures[:_LISTED]):
            lines.append(f"  {_headline(failure)}")
            lines += _body(failure, "    ") if number < _EXPLAINED else ()
        if len(failures) > _LISTED:
            lines.append(
                f"  And {len(failures) - _LISTED:,} more; ulprit.compare(...).failures has them all."
            )
    if any(failure.problem is None for failure in failures):
        lines.append(f"  {_POINTER}")
    return "\n".join(lines).rstrip()


def render_vacuous(leaves: list[tuple[str, float, float, float]]) -> str:
    path, largest, atol, rtol = leaves[0]
    at = f" at {path}" if path else ""
    others = f" and {len(leaves) - 1:,} more" if len(leaves) > 1 else ""
    return (
        f"This comparison passed, but all zeros would have passed too{at}{others}: no expected value is "
        f"larger than {largest:.3g}, with atol={atol:g}, rtol={rtol:g}. Scale the inputs up, tighten the "
        "tolerance, or use ulprit.check."
    )


def _headline(failure: "Failure") -> str:
    at = f"at {failure.path}, " if failure.path else ""
    if failure.problem is not None:
        return at + failure.problem
    size = math.prod(failure.shape)
    return (
        f"{at}{failure.mismatches:,} of {size:,} elements ({100 * failure.mismatches / size:.3g}%) "
        f"are outside atol={failure.atol:g}, rtol={failure.rtol:g} "
        f"({failure.dtype}, {shape_text(failure.shape)})"
    )


def _body(failure: "Failure", indent: str) -> list[str]:
    if failure.problem is not None:
        return []
    lines = [f"{'Next ' if i else 'Worst'}{_element(one, failure)}" for i, one in enumerate(failure.worst)]
    if failure.where:
        lines.append(f"Where: {failure.where}.")
    if failure.max_abs:
        lines.append(f"Largest finite error: {failure.max_abs:.4g}; in ULPs: {failure.max_ulp:.4g}.")
    if bins := [f"{label}: {count:,}" for label, count in failure.ulp_histogram if count]:
        lines.append(f"Mismatches by ULPs: {' | '.join(bins)}")
    lines += failure.notes
    passing = []
    if failure.passing_atol is not None:
        passing.append(f"atol={failure.passing_atol!r}, rtol={failure.rtol!r}")
    if failure.passing_rtol is not None:
        passing.append(f"atol={failure.atol!r}, rtol={failure.passing_rtol!r}")
    lines.append(
        f"It would pass with {' or with '.join(passing)}." if passing else "No finite tolerance would pass."
    )
    return [indent + line for line in lines]


def _element(one: "Mismatch", failure: "Failure") -> str:
    got, wanted = (complex(*side) if isinstance(side, tuple) else side for side in (one.actual, one.expected))
    at = f" at {index_text(one.index)}" if one.index else ""
    gap = got - wanted
    error, size = math.hypot(gap.real, gap.imag), math.hypot(wanted.real, wanted.imag)
    if not error < math.inf:
        return f"{at}: got {got:.6g}, expected {wanted:.6g}."
    # Enough digits to show the first three of the difference.
    digits = (
        min(17, max(4, 3 + math.ceil(math.log10(size) - math.log10(error))))
        if 0 < size < math.inf and error
        else 4
    )
    ours, theirs = (f"{side}" if isinstance(side, int) else f"{side:.{digits}g}" for side in (got, wanted))
    allowed = failure.atol + (failure.rtol * size if size else 0)
    return f"{at}: got {ours}, expected {theirs}, off by {error:.3g}, allowed {allowed:.3g}."
