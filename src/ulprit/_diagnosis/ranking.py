"""Names the cause of a failure, by experiment. Where nothing fits, it names nothing."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit._budget.derivation import program_of
from ulprit._budget.judging import Judgement, place
from ulprit._budget.oracle import Oracle
from ulprit._diagnosis import accumulator, formula, placement, precision, ranges
from ulprit._diagnosis.case import Case
from ulprit._diagnosis.hypotheses import Contest
from ulprit._results.report import Diagnosis, Report
from ulprit._results.verdict import Cause


def _predicted(case: Case, contest: Contest) -> list[Diagnosis]:
    """Faults whose very output can be predicted. A match is the strongest evidence, and names the line."""
    contest.enter(precision.last_truncation(case))
    contest.enter(ranges.range_limits(case))
    contest.enter(precision.narrow_intermediate(case), partly=True)
    contest.enter(accumulator.simulated(case), partly=True)
    contest.enter(placement.shuffles(case))
    contest.enter(precision.inner_truncation(case))
    if contest.winners:
        # A factor near 1 can pass for a rounding; let it compete.
        contest.enter(formula.scale(case))
    return contest.winners


def _causes(case: Case) -> list[Diagnosis]:
    """From the experiments that leave the least room for doubt to those that leave the most."""
    if found := placement.strides(case):
        return [found]
    contest = Contest(case)
    predicted, special = _predicted(case, contest), ranges.special_values(case)
    if special is not None:
        # A guard that underflows to zero cannot be told from one that is missing.
        return [special, *(found for found in predicted[:1] if found.cause == Cause.UNDERFLOW)]
    if predicted:
        return predicted
    if found := formula.offset_cancellation(case) or ranges.by_scaling(case) or ranges.empty_rows(case):
        return [found]
    ignored, leak = placement.dependencies(case) if case.repeatable else (None, None)
    if found := ignored or placement.fixed_region(case):
        return [found]
    roughness = formula.roughness(case)
    smooth = roughness is not None and roughness < formula.ROUGH
    noisy = roughness is not None and roughness > formula.SMOOTH
    if noisy and smooth and (found := accumulator.by_contract(case)) and not leak:
        return [found]
    if smooth:
        # A factor is the cause by definition; the op or constant behind it is named beside it.
        formulas = Contest(case)
        contest.enter(formula.scale(case))
        formulas.enter(formula.omissions(case))
        formulas.enter(formula.constants(case))
        if winners := contest.winners + formulas.winners:
            return winners
    found = leak
    if noisy and not smooth:
        found = found or contest.partial or accumulator.by_contract(case)
    found = found or formula.small_answer_cancellation(case, smooth)
    return [found] if found else [formula.other_formula()] if smooth else []


def diagnosed(kernel: Callable[..., Any], oracle: Oracle, judgement: Judgement) -> Report:
    """The judgement's report, with causes if it is a bug. Any other report costs nothing."""
    report = judgement.report
    if not judgement.wrong_numbers or program_of(oracle) is None:
        return report
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        case = Case(kernel, oracle, judgement.wrong_numbers[0])
        found = _causes(case)
        if not case.repeatable:
            note = (
                "The kernel gives other values on a second call: look for a "
                "race, atomics or unwritten memory."
            )
            report = dataclasses.replace(report, notes=(*report.notes, note))
    return with_causes(report, found)


def with_causes(report: Report, found: list[Diagnosis]) -> Report:
    """Keeps the best diagnosis of each cause, and puts the first in the headline."""
    best: dict[Cause, Diagnosis] = {}
    for diagnosis in found:
        best.setdefault(diagnosis.cause, diagnosis)
    if not best:
        return report
    summary = f"{found[0].cause.replace('-', ' ')} in {place(report)}"
    return dataclasses.replace(report, summary=summary, diagnoses=tuple(best.values()))
