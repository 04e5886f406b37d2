"""A report as text for people."""

import math
from typing import TYPE_CHECKING

from ulprit._results import model, text
from ulprit._results.verdict import Level, Verdict

if TYPE_CHECKING:
    from ulprit._results.report import Diagnosis, Element, Output, Report, Search


def _element(worst: "Element") -> str:
    got, exact = text.apart(worst.got, worst.exact, 4)
    return (
        f"Worst at {text.index_text(worst.index)}: got {got}, exact {exact}, allowed +-{worst.allowed:.2g}."
    )


def output_lines(output: "Output") -> list[str]:
    lines = list(output.reasons)
    if output.verdict == Verdict.ROUNDING:
        budget = "budget of working precision" if output.level == Level.WORKING else "rounding budget"
        lines.append(f"All {math.prod(output.shape):,} elements are within the {budget}.")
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


def diagnosis_lines(diagnosis: "Diagnosis") -> list[str]:
    lines = [f"Evidence: {diagnosis.evidence}"]
    if diagnosis.location:
        lines.append(f"In the reference: {diagnosis.location}")
    lines.append(f"Fix: {diagnosis.fix}")
    if diagnosis.contract:
        lines.append(f"If this is intended: contract=ulprit.{diagnosis.contract}")
    return lines


def search_lines(search: "Search") -> list[str]:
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


def _cause_lines(diagnoses: "tuple[Diagnosis, ...]") -> list[str]:
    others = [f"Less likely, {other.cause}: {other.evidence}" for other in diagnoses[1:]]
    return [*diagnosis_lines(diagnoses[0]), *others] if diagnoses else []


def _model_lines(facts: model.ModelFacts) -> list[str]:
    lines = []
    for fault in model.told(facts.faults):
        grounds = [*model.fault_lines(fault), *output_lines(model.without_asides(fault.output))]
        lines.append(f"{model.layer_title(fault.layer)}:")
        lines += [f"  {line}" for line in (*grounds, *_cause_lines(fault.diagnoses))]
    lines += model.untold_lines(facts.faults) + model.doubt_lines(facts.depths)
    return lines if facts.faults else lines + model.resolution_lines(facts.depths)


def render(report: "Report") -> str:
    if report._model is not None:
        return text.message(report._headline(), [*_model_lines(report._model), *report.notes])
    lines = []
    for output in report.outputs:
        if len(report.outputs) == 1:
            lines += output_lines(output)
        else:
            lines += [
                f"{text.title(output)}: {output.verdict}",
                *(f"  {line}" for line in output_lines(output)),
            ]
    lines += _cause_lines(report.diagnoses)
    lines += report.notes
    if report.search is not None:
        lines += search_lines(report.search)
    return text.message(f"{report.verdict}: {report.summary}", lines)
