"""A report as text for people."""

import math
from typing import TYPE_CHECKING

from ulprit._results.verdict import Verdict

if TYPE_CHECKING:
    from ulprit._results.report import Diagnosis, Element, Output, Report, Search


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def index_text(index: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, index))}]"


def title(output: "Output") -> str:
    return f"{output.name} ({output.dtype}, {shape_text(output.shape)})"


def _element(worst: "Element") -> str:
    # Enough digits to tell the two values apart.
    digits = next((d for d in range(4, 17) if f"{worst.got:.{d - 2}e}" != f"{worst.exact:.{d - 2}e}"), 4)
    return (
        f"Worst at {index_text(worst.index)}: got {worst.got:.{digits}g}, exact {worst.exact:.{digits}g}, "
        f"allowed +-{worst.allowed:.2g}."
    )


def _output(output: "Output") -> list[str]:
    lines = list(output.reasons)
    if output.verdict == Verdict.ROUNDING:
        lines.append(f"All {math.prod(output.shape):,} elements are within the rounding budget.")
    if output.worst is not None:
        lines.append(_element(output.worst))
    if output.reference_verdict == Verdict.BUG:
        count = f" ({output.reference_outside:,} elements)" if output.reference_outside else ""
        lines.append(
            f"The reference's own run is outside the budget{count}; the verdict does not rest on it."
        )
    elif output.reference_verdict is not None:
        lines.append("The reference's own run is within the budget.")
    if output.resolution is not None and math.isfinite(output.resolution):
        lines.append(
            f"The smallest relative error that this check could have seen is {output.resolution:.2g}."
        )
    return lines


def _diagnosis(diagnosis: "Diagnosis") -> list[str]:
    lines = [f"Evidence: {diagnosis.evidence}"]
    if diagnosis.location:
        lines.append(f"In the reference: {diagnosis.location}")
    lines.append(f"Fix: {diagnosis.fix}")
    if diagnosis.contract:
        lines.append(f"If this is intended: contract=ulprit.{diagnosis.contract}")
    return lines


def _search(search: "Search") -> list[str]:
    lines = []
    if search.cliff:
        lines.append(f"Cliff: {search.cliff}.")
    if search.failing_input:
        lines.append(f"Smallest failing input: {search.failing_input}, seed {search.seed}")
    skipped = f", skipped {len(search.skipped)}" if search.skipped else ""
    lines.append(
        f"Inputs judged: {search.judged}{skipped}. Covered: {', '.join(search.covered) or 'nothing'}."
    )
    return lines


def render(report: "Report") -> str:
    lines = []
    for output in report.outputs:
        if len(report.outputs) == 1:
            lines += _output(output)
        else:
            lines += [f"{title(output)}: {output.verdict}", *(f"  {line}" for line in _output(output))]
    if report.diagnoses:
        lines += _diagnosis(report.diagnoses[0])
        lines += [f"Less likely, {other.cause}: {other.evidence}" for other in report.diagnoses[1:]]
    lines += report.notes
    if report.search is not None:
        lines += _search(report.search)
    body = "".join(f"\n  {line}" for line in lines)
    return f"{report.verdict}: {report.summary}" + (f"\n{body}" if body else "")
