"""Allowances that get better in stages, and the rule for how many stages a verdict needs."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from ulprit._budget.allowance import Allowance, Measure
from ulprit._values.arrays import Array

# An error this many times its allowance is beyond what 16 runs can have misjudged, unless a decision flips.
GROSS = 16.0


class Measured(NamedTuple):
    allowance: Allowance
    measure: Measure

    @property
    def admitted(self) -> bool:
        return self.allowance.admits(self.measure)


def measured(allowance: Allowance, got: Array) -> Measured:
    allowance = allowance.no_finer_than(got.format)
    return Measured(allowance, allowance.measure(got))


class Stages:
    """Each stage has one allowance for each numeric output, and is made when it is first needed."""

    def __init__(self, stages: Iterable[list[Allowance]], jumps: bool = False) -> None:
        self._made: list[list[Allowance]] = []
        self._later, self._jumps, self._lock = iter(stages), jumps, threading.Lock()

    def stage(self, number: int) -> list[Allowance] | None:
        with self._lock:
            if number == len(self._made) and (stage := next(self._later, None)) is not None:
                self._made.append(stage)
            return self._made[number] if number < len(self._made) else None

    @property
    def first(self) -> list[Allowance]:
        return self.stage(0) or []

    @property
    def latest(self) -> list[Allowance]:
        return self._made[-1] if self._made else self.first

    @property
    def final(self) -> list[Allowance]:
        while self.stage(len(self._made)) is not None:
            pass
        return self._made[-1]

    def settle(self, gots: list[Array]) -> list[Measured]:
        """Measure against ever better estimates, until the outcome is certain."""
        number = 0
        while (stage := self.stage(number)) is not None:
            found = [measured(allowance, got) for allowance, got in zip(stage, gots, strict=True)]
            failed = [m.measure for m in found if not (m.admitted or m.allowance.format.name == "float64")]
            if not failed or (number and not self._jumps and all(m.worst > GROSS for m in failed)):
                break
            number += 1
        return found
