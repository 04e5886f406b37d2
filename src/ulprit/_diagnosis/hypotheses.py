"""A hypothesis predicts the kernel's output. The kernel is then judged against the prediction."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.case import Case, Fit
from ulprit._results.report import Diagnosis

# An honest kernel's mean squared error is about 1, or up to 2 with one more rounding.
_HONEST_ENERGY = 1.3
# A narrowed value that the kernel computes in another way lands on the other side of a tie now and then.
_LEFT_OVER = 0.1
# Rounding errors are as good as random, so a prediction that removes this much of many did not guess them.
_PARTLY, _MANY = 0.6, 32
# A hypothesis whose energy is this near the best one's is named too.
_RIVAL = 0.25


class Hypothesis(NamedTuple):
    diagnosis: Diagnosis
    prediction: Floats | None
    penalty: float = 0.0
    """Added to the energy in ranking: a hypothesis with free parameters must fit better to win."""
    spread: Floats | float = 1.0
    """The factor by which it changes the standard errors."""


def _explains(case: Case, fit: Fit) -> bool:
    before = case.baseline
    if fit.outside > _LEFT_OVER / 2 * before.outside:
        return False
    if before.outside:
        return fit.energy <= max(2 * _HONEST_ENERGY, 1 + _LEFT_OVER * before.energy)
    return fit.energy <= min(_HONEST_ENERGY, 0.95 * before.energy)


class Contest:
    """Keeps the hypotheses that explain the failure, and the one that explains the most of it in part."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._whole: list[tuple[float, int, Diagnosis]] = []
        # Among the good elements a prediction gains by merely rounding, which explains nothing.
        self._telling = case.bad if case.bad.any() else case.errors != 0
        self._least = _PARTLY * self._left(case.truth)
        self.partial: Diagnosis | None = None

    def enter(self, hypotheses: Iterable[Hypothesis], partly: bool = False) -> None:
        case = self._case
        # Each kind gets a share of its own, so that a long tape starves none.
        case.replays_left = case.replays // 2
        for diagnosis, prediction, penalty, spread in hypotheses:
            if prediction is None or np.array_equal(prediction, case.truth, equal_nan=True):
                continue
            fit = case.fit(prediction, spread)
            if _explains(case, fit):
                self._whole.append((fit.energy + penalty, len(self._whole), diagnosis))
            elif partly and self._telling.sum() >= _MANY and (left := self._left(prediction)) < self._least:
                self._least, self.partial = left, diagnosis

    def _left(self, prediction: Floats) -> float:
        case = self._case
        errors = (case.got - case.allowance.nearest(np.ascontiguousarray(prediction))) / case.unit
        return float(np.square(errors[self._telling]).sum())

    @property
    def winners(self) -> list[Diagnosis]:
        ranked = sorted(self._whole)
        return [diagnosis for score, _, diagnosis in ranked if score <= ranked[0][0] + _RIVAL]
