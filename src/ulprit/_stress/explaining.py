"""From the first failure to the one that is reported, with its cause, its smallest form and its cliff."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator

from ulprit._diagnosis import diagnosed, with_causes
from ulprit._results.report import Diagnosis, Report
from ulprit._results.verdict import Cause
from ulprit._stress import history, shrink
from ulprit._stress.bench import FAINT, GROSS, Bench, Outcome, OutOfTimeError
from ulprit._stress.search import Explorer
from ulprit._stress.trial import Stage

# Up to this many allowances a failure is mild: nobody's tolerance would have caught it.
_MILD = 8.0
# How many further failures are looked at for a gross one, and how many for one that names a cause.
_FURTHER, _SECOND_OPINIONS = 8, 2
_OF_RANGE = (Cause.OVERFLOW, Cause.UNDERFLOW, Cause.SPECIAL_VALUES)
# These need no other fault to grow gross on a hostile input.
_OF_PRECISION = (Cause.NARROW_ACCUMULATOR, Cause.NARROW_INTERMEDIATE, Cause.TRUNCATION)


@dataclasses.dataclass
class Explanation:
    report: Report
    first: Outcome
    """The failure that the report's figures are from."""
    small: Outcome
    cliff: str | None = None
    unsteady: history.Unsteady | None = None

    def note(self, text: str) -> None:
        self.report = dataclasses.replace(self.report, notes=(*self.report.notes, text))


def _size(outcome: Outcome) -> str:
    if outcome.severity <= 1:
        return "errors that are within the budget one by one, but not together"
    finite = math.isfinite(outcome.severity)
    return (
        f"errors of up to {outcome.severity:.3g} times the budget" if finite else "a result beyond any budget"
    )


def _follows_from(mild: Cause, cause: Cause | None, gross: Outcome) -> bool:
    """Whether the cause of a gross failure may be only what the mild one comes to on that input."""
    if mild is Cause.NARROW_ACCUMULATOR and gross.trial.family.stage is Stage.LONG:
        # A long sum stalls, and then errs smoothly.
        return True
    if cause is Cause.WRONG_SCALE:
        # Where one error outweighs all else, it is one factor.
        return mild in (Cause.WRONG_FORMULA, Cause.CANCELLATION)
    if (mild, cause) == (Cause.WRONG_SCALE, Cause.SPECIAL_VALUES):
        # A wrong count is zero at some size.
        return not gross.trial.changes
    return cause is None or (mild in _OF_PRECISION and cause in _OF_RANGE + _OF_PRECISION)


class Explainer:
    def __init__(self, bench: Bench, explorer: Explorer, diagnose: bool) -> None:
        self._bench, self._explorer, self._diagnose = bench, explorer, diagnose

    def _diagnosed(self, outcome: Outcome) -> Explanation:
        report, family = outcome.report, outcome.trial.family
        if self._diagnose and family.cause and not report.diagnoses and (shown := family.cause(outcome)):
            report = with_causes(report, [shown])
        elif self._diagnose:
            with self._bench.setting(outcome.trial):
                report = diagnosed(self._bench.kernel_for(outcome.trial), outcome.oracle, outcome.judgement)
        return Explanation(report, outcome, outcome)

    def _unsteady(self, outcome: Outcome) -> Explanation | None:
        if outcome.report.diagnoses:
            return None
        found = None
        with contextlib.suppress(OutOfTimeError):
            found = history.unsteadiness(self._bench, outcome, self._explorer.first_pass)
        if found is None:
            return None
        if found.diagnosis is None:
            explanation = self._diagnosed(outcome)
        else:
            report = with_causes(outcome.report, [found.diagnosis] * self._diagnose)
            explanation = Explanation(report, outcome, outcome)
        explanation.unsteady = found
        return explanation

    def _grosser(self, mild: Explanation, later: Iterator[Outcome]) -> Explanation:
        self._bench.gross_only = True
        gross = next((o for o in itertools.islice(later, _FURTHER) if o.severity > GROSS), None)
        self._bench.gross_only = False
        if gross is None:
            return mild
        other = self._unsteady(gross) or self._diagnosed(gross)
        cause, own = (next(iter(e.report.causes), None) for e in (other, mild))
        if own is Cause.NARROW_INTERMEDIATE and cause in _OF_RANGE and mild.first.severity <= FAINT:
            # A value that is kept in too few bits has too narrow a range as well, which does far more harm.
            other.report = with_causes(other.report, [other.report.diagnoses[0], mild.report.diagnoses[0]])
        elif own is not None and _follows_from(own, cause, gross):
            mild.note(f"It gets worse: the input {gross.trial} gives {_size(gross)}.")
            return mild
        named = f" ({own})" * (own is not None)
        other.note(
            f"A milder failure{named} came first: the input {mild.first.trial} gives {_size(mild.first)}."
        )
        return other

    def _clearest(self, first: Outcome, later: Iterator[Outcome]) -> Explanation:
        found = self._diagnosed(first)
        if not first.judgement.assessments:
            return found
        if self._diagnose and not found.report.diagnoses:
            for outcome in itertools.islice(later, _SECOND_OPINIONS):
                other = self._diagnosed(outcome)
                if other.report.diagnoses or (found.first.severity <= _MILD and outcome.severity > GROSS):
                    found = other
                if found.report.diagnoses:
                    break
        return self._grosser(found, later) if found.first.severity <= _MILD else found

    def _with_period(self, found: Explanation) -> None:
        trial, report = found.first.trial, found.report
        period = None if trial.changes else shrink.period(self._bench, trial)
        if period is None:
            return
        name, width = period
        found.cliff = f"fails when {name} % {width} != 0"
        # A tail that is summed in too few bits has this period too, and is found by its own experiment.
        proven = {Cause.WRONG_REGION, Cause.NARROW_ACCUMULATOR, Cause.UNWRITTEN_OUTPUT, Cause.OUT_OF_BOUNDS}
        if self._diagnose and found.first.judgement.assessments and not proven & set(report.causes[:1]):
            evidence = (
                f"the kernel passes when {name} is a multiple of {width}, and fails beside those sizes."
            )
            tail = Diagnosis(
                cause=Cause.WRONG_REGION, evidence=evidence, fix="handle the last, partial block."
            )
            slip = list(report.diagnoses[:1]) if report.causes[:1] == (Cause.WRONG_FORMULA,) else []
            found.report = with_causes(report, [*slip, tail, *report.diagnoses])

    def explain(self, first: Outcome, later: Iterator[Outcome]) -> Explanation:
        found = self._unsteady(first) or self._clearest(first, later)
        # What fails by chance or by history would lead the shrinking anywhere.
        if found.unsteady is None:
            with contextlib.suppress(OutOfTimeError):
                for found.small in shrink.smaller(self._bench, found.first):  # noqa: B020
                    pass
                self._with_period(found)
                found.cliff = found.cliff or shrink.cliff(self._bench, found.first, found.small)
        found.note(f"These figures are from the input {found.first.trial}.")
        return found
