"""Allowances that get better in stages, and the rule for how many stages a verdict needs."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from ulprit._budget.allowance import Allowance, Measure
from ulprit._errors import UnfollowableError
from ulprit._values.arrays import Array

T = TypeVar("T")
# An error this many times its allowance is beyond what an estimated rule can have misjudged.
GROSS = 16.0
# And this is beyond what 16 runs can have, unless a decision flips: Student's t passes 24 once in 1e13.
_CERTAIN = 3.0
# Fewer elements than this may all follow from one rare flip.
_MANY = 256


class Measured(NamedTuple):
    allowance: Allowance
    measure: Measure

    @property
    def admitted(self) -> bool:
        return self.allowance.admits(self.measure)

    @property
    def is_widespread(self) -> bool:
        """Too much is outside for rare flips. One that moves so much is no rare one, and few runs find it."""
        return self.measure.outside > max(_MANY, len(self.allowance.truth) / 4)

    @property
    def excess(self) -> float:
        """How many times the budget the errors are, by the test that they miss most."""
        limits, measure = self.allowance.limits(self.measure.counted), self.measure
        return max(measure.worst, measure.rms / limits.rms, abs(measure.bias) / limits.bias)


def measured(allowance: Allowance, got: Array) -> Measured:
    allowance = allowance.no_finer_than(got.format)
    return Measured(allowance, allowance.measure(got))


class Stages(Generic[T]):
    """Each stage has one budget for each numeric output, and is made when it is first needed."""

    def __init__(self, stages: Iterable[list[T]]) -> None:
        self._made: list[list[T]] = []
        self._later, self._lock = iter(stages), threading.Lock()
        self._failure: UnfollowableError | None = None

    def stage(self, number: int) -> list[T] | None:
        with self._lock:
            if number == len(self._made):
                self._make_next()
            return self._made[number] if number < len(self._made) else None

    def _make_next(self) -> None:
        # A generator that has raised looks finished, and a later verdict would rest on too few runs.
        if self._failure is None:
            try:
                self._made += itertools.islice(self._later, 1)
                return
            except UnfollowableError as error:
                self._failure = error
        raise self._failure

    def __iter__(self) -> Iterator[list[T]]:
        number = 0
        while (stage := self.stage(number)) is not None:
            yield stage
            number += 1

    @property
    def first(self) -> list[T]:
        return self.stage(0) or []

    @property
    def latest(self) -> list[T]:
        return self._made[-1] if self._made else self.first

    @property
    def final(self) -> list[T]:
        return list(self)[-1]


class AllowanceStages(Stages[Allowance]):
    def __init__(self, stages: Iterable[list[Allowance]], jumps: bool = False) -> None:
        super().__init__(stages)
        self._jumps = jumps

    def settle(self, gots: list[Array]) -> list[Measured]:
        """Measure against ever better estimates, until the outcome is certain."""
        for number, stage in enumerate(self):
            found = [measured(allowance, got) for allowance, got in zip(stage, gots, strict=True)]
            failed = [m for m in found if not (m.admitted or m.allowance.format.name == "float64")]
            certain = (m.measure.worst > _CERTAIN and (m.is_widespread or not self._jumps) for m in failed)
            if not failed or (number and all(certain)):
                break
        return found
