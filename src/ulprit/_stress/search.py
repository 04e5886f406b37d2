"""The search itself: tries inputs until one fails, and keeps the record."""

import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator

from ulprit._diagnosis import diagnosed, with_causes
from ulprit._error_model.program import Program
from ulprit._results.report import Diagnosis, Report
from ulprit._results.verdict import Cause
from ulprit._stress import exhaustive, plan, shrink
from ulprit._stress.bench import FAINT, GROSS, Bench, Outcome
from ulprit._stress.trial import SkipError, Trial

_HOSTILE = ("scales", "zeros", "subnormals", "constants", "lengths")
_OF_RANGE = (Cause.OVERFLOW, Cause.UNDERFLOW, Cause.SPECIAL_VALUES)
# How many further failures are looked into when the first names no cause.
_SECOND_OPINIONS = 3


class Explorer:
    def __init__(
        self,
        bench: Bench,
        program: Program,
        without: frozenset[str],
        limit: int,
        seconds: float | None,
        diagnose: bool,
    ) -> None:
        self._seconds, self._start, self._diagnoses = seconds or math.inf, time.monotonic(), diagnose
        self._bench, self._program, self._without, self.limit = bench, program, without, limit
        self._sizes = plan.usual_sizes(bench, program)
        self._fixed = [t for t in plan.fixed_trials(bench, program, self._sizes) if t.family not in without]
        self.judged: collections.Counter[str] = collections.Counter()
        self.skipped: list[tuple[str, str]] = []
        self.listed: collections.Counter[str] = collections.Counter()
        """How many of its format's values each argument took."""
        self.last_pass: Outcome | None = None
        self.cut_short: str | None = None
        self._only: tuple[str, ...] | None = None

    @property
    def expected_trials(self) -> int:
        return min(self.limit, len(self._fixed) + 9 * len(self._sizes) + 2)

    def _trials(self) -> Iterator[Trial]:
        yield Trial(self._bench.generator.defaults)
        yield from self._fixed
        if "lengths" not in self._without:
            for trial, affordable in plan.long_trials(self._bench, self._sizes):
                if affordable:
                    yield trial
                else:
                    self.skipped.append((str(trial), "it would take too much time and memory"))
        if "every-value" not in self._without:
            for name in exhaustive.arguments(self._bench, self._program):
                yield from exhaustive.trials(self._bench, name)

    def _try(self, trial: Trial) -> Outcome | None:
        try:
            outcome = self._bench.run(trial, pictures=True)
            # A search judges so many inputs that a faint failure must recur under an independent budget.
            if (
                outcome.failed
                and outcome.severity < GROSS
                and not self._bench.run(trial, self._bench.seed + 1).failed
            ):
                raise SkipError("it is on the edge of the budget")
        except SkipError as reason:
            self.skipped.append((str(trial), str(reason)))
            return None
        self.judged[trial.family] += 1
        if trial.listed is not None:
            self.listed[trial.listed[0]] += len(trial.listed[1])
        if outcome.failed:
            return outcome
        self.last_pass = self.last_pass or outcome
        return None

    def failures(self, advance: Callable[[float], None]) -> Iterator[Outcome]:
        for count, trial in enumerate(self._trials()):
            if count == self.limit or (count and time.monotonic() - self._start > self._seconds):
                self.cut_short = (
                    f"{self.limit} trials" if count == self.limit else f"{self._seconds:g} seconds"
                )
                return
            if (self._only is None or trial.family in self._only) and (outcome := self._try(trial)):
                yield outcome
            advance(1)

    def _diagnose(self, outcome: Outcome) -> Report:
        return diagnosed(self._bench.kernel, outcome.oracle, outcome.judgement)

    def _clearest(self, first: Outcome, later: Iterator[Outcome]) -> tuple[Outcome, Report]:
        report = self._diagnose(first)
        if not report.diagnoses and first.judgement.assessments:
            for outcome in itertools.islice(later, _SECOND_OPINIONS):
                if (other := self._diagnose(outcome)).diagnoses:
                    return outcome, other
        elif report.causes[:1] == (Cause.NARROW_INTERMEDIATE,) and first.severity <= FAINT:
            # A value that is kept in too few bits has too narrow a range as well, which does far more harm.
            self._only = _HOSTILE
            for outcome in itertools.islice((o for o in later if o.severity > GROSS), _SECOND_OPINIONS):
                other = self._diagnose(outcome)
                if other.causes and other.causes[0] in _OF_RANGE:
                    return outcome, with_causes(other, [other.diagnoses[0], report.diagnoses[0]])
        return first, report

    def explain(self, first: Outcome, later: Iterator[Outcome]) -> tuple[Report, Outcome, str | None]:
        """The diagnosed report, the smallest failure, and the cliff."""
        outcome, report = self._clearest(first, later) if self._diagnoses else (first, first.report)
        small = shrink.smallest(self._bench, outcome)
        cliff = shrink.cliff(self._bench, outcome, small)
        if outcome.trial.family in ("sizes", "lengths") and (
            period := shrink.period(self._bench, outcome.trial)
        ):
            cliff = f"fails when {period[0]} % {period[1]} != 0"
            # A tail that is summed in too few bits has this period too, and is found by its own experiment.
            if (
                self._diagnoses
                and outcome.judgement.assessments
                and not {Cause.WRONG_REGION, Cause.NARROW_ACCUMULATOR} & set(report.causes[:1])
            ):
                evidence = (
                    f"the kernel passes when {period[0]} is a multiple of {period[1]}, "
                    "and fails beside those sizes."
                )
                tail = Diagnosis(
                    cause=Cause.WRONG_REGION, evidence=evidence, fix="handle the last, partial block."
                )
                report = with_causes(report, [tail, *report.diagnoses])
        notes = (*report.notes, f"These figures are from the input {outcome.trial}.")
        return dataclasses.replace(report, notes=notes), small, cliff
