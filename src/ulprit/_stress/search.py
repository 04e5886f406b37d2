"""The search itself: tries inputs until one fails, and keeps the record."""

import collections
import itertools
from collections.abc import Callable, Iterator

from ulprit._results.verdict import Level
from ulprit._stress import plan
from ulprit._stress.bench import Bench, Outcome, OutOfTimeError, ScreenedError
from ulprit._stress.scope import Scope
from ulprit._stress.trial import InvalidError, RefusedError, SkipError, Stage, Trial


class Explorer:
    def __init__(self, bench: Bench, families: frozenset[str], limit: int) -> None:
        self.bench, self._families, self._limit = bench, families, limit
        self.scope: Scope | None = None
        self.judged: collections.Counter[str] = collections.Counter()
        self.skipped: list[tuple[Trial, SkipError]] = []
        self.first_pass: Outcome | None = None
        self.levels: dict[Level, Trial] = {}
        """For each level that a pass needed, the first such input."""
        self.stopped_by: str | None = None

    @property
    def lost(self) -> list[tuple[Trial, SkipError]]:
        """The valid inputs that were not judged."""
        return [(trial, why) for trial, why in self.skipped if not isinstance(why, InvalidError)]

    @property
    def refusals(self) -> list[tuple[Trial, SkipError]]:
        return [(trial, why) for trial, why in self.skipped if isinstance(why, RefusedError)]

    def _trials(self) -> Iterator[Trial]:
        yield Trial(self.bench.generator.defaults)
        if self.bench.own.obstacle is None:
            self.scope = Scope(self.bench, self._families)
            yield from plan.trials(self.scope)

    def _judge(self, trial: Trial) -> Outcome:
        early = trial.family.stage is Stage.STATE
        with self.bench.fresh_addresses(early):
            outcome = self.bench.run(trial)
        if outcome.failed and not self.bench.gross_only and not self.bench.is_certain(outcome):
            raise SkipError("its output is on the edge of the budget: outside one estimate, within another")
        return outcome

    def _try(self, trial: Trial) -> Outcome | None:
        skip = outcome = None
        try:
            outcome = self._judge(trial)
        except ScreenedError:
            pass
        except SkipError as reason:
            # Its traceback would keep the trial's arrays alive.
            skip = type(reason)(str(reason))
            if not (trial.family.tentative and isinstance(skip, InvalidError)):
                self.skipped.append((trial, skip))
        if self.scope is not None:
            self.scope.last_skip = skip
        if outcome is not None:
            self.judged[trial.family.name] += 1
            if outcome.report.level is not None:
                self.levels.setdefault(outcome.report.level, trial)
                self.first_pass = self.first_pass or outcome
        return outcome

    def failures(self, deadline: float, advance: Callable[[float], None]) -> Iterator[Outcome]:
        try:
            for trial in itertools.takewhile(lambda _: self._has_trials_left(), self._trials()):
                outcome = self._try(trial)
                # The generator's own input is judged whatever the time.
                self.bench.deadline = deadline
                if outcome is not None and outcome.failed:
                    yield outcome
                advance(1)
        except OutOfTimeError:
            self.stopped_by = "seconds"

    def _has_trials_left(self) -> bool:
        if self.judged.total() + len(self.skipped) >= self._limit:
            self.stopped_by = "trials"
        return self.stopped_by is None
