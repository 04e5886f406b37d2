"""A hypothesis predicts the kernel's output. The kernel is then judged against the prediction."""

import math
from dataclasses import dataclass

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.failure import FailedOutput, Fit
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause

# An honest kernel's mean squared error is about 1, or up to 2 with one more rounding.
_HONEST_ENERGY = 1.3
# A narrowed value that the kernel computes in another way lands on the other side of a tie now and then.
_LEFT_OVER = 0.1
# Rounding errors are as good as random, so a prediction that removes this much of many did not guess them.
_PARTLY, _MANY = 0.6, 32
# A hypothesis whose energy is this near the best one's is named too.
_RIVAL = 0.25
# Two unrelated faults do not both reproduce errors of this energy, so the first that does ends the search.
_UNMISTAKABLE = 16.0


@dataclass(frozen=True)
class Hypothesis:
    cause: Cause
    change: str
    """What was done to the reference. It is the subject of "... reproduces the kernel's output"."""
    fix: str
    prediction: Floats | None
    location: str | None = None
    penalty: float = 0.0
    """Added to the energy in ranking: a hypothesis with free parameters must fit better to win."""
    spread: Floats | float | None = 1.0
    """The factor by which it changes the standard errors; None if it moves values to other places."""
    of_rounding: bool = False
    """It predicts rounding errors, which cannot be matched by chance, so a part of them is evidence too."""
    contract: str | None = None

    def diagnosis(self, outcome: str) -> Diagnosis:
        return Diagnosis(
            cause=self.cause,
            evidence=f"{self.change} {outcome}.",
            fix=self.fix,
            location=self.location,
            contract=self.contract,
        )


def _moved_spread(failure: FailedOutput, prediction: Floats) -> Floats:
    """An element that holds another's value may have that one's error: allow the usual one of its size."""
    sigma = failure.allowance.sigma
    typical = np.median(sigma) + np.abs(prediction) * np.median(np.nan_to_num(sigma / np.abs(failure.truth)))
    return np.nan_to_num(np.maximum(typical / sigma, 1), nan=1, posinf=1)


class Candidates:
    """Keeps the hypotheses that explain the failure, and the one that explains the most of it in part."""

    def __init__(self, failure: FailedOutput) -> None:
        self._failure = failure
        self._whole: list[tuple[float, int, Diagnosis]] = []
        # Among the good elements a prediction gains by merely rounding, which explains nothing.
        self._telling = failure.bad if failure.bad.any() else failure.errors != 0
        self._before = self._left(failure.truth)
        # Nor does it by merely leaning the same way, as a narrow sum that stalls does with any loss.
        errors, truth = failure.errors[self._telling], failure.in_units(failure.truth)[self._telling]
        leaning = float(np.nan_to_num((errors @ truth) ** 2 / (truth @ truth)))
        self._least = _PARTLY * (self._before - leaning)
        self.partial: Diagnosis | None = None
        self.settled = False
        """Whether a hypothesis fits so well that no other needs to be tried."""

    def _explains(self, fit: Fit) -> bool:
        before = self._failure.baseline
        if fit.outside > _LEFT_OVER / 2 * before.outside:
            return False
        if before.outside:
            return fit.energy <= max(2 * _HONEST_ENERGY, 1 + _LEFT_OVER * before.energy)
        return fit.energy <= min(_HONEST_ENERGY, 0.95 * before.energy)

    def _left(self, prediction: Floats) -> float:
        failure = self._failure
        errors = failure.in_units(failure.got - failure.allowance.nearest(np.ascontiguousarray(prediction)))
        return float(np.square(errors[self._telling]).sum())

    def enter(self, hypothesis: Hypothesis) -> None:
        failure, prediction, spread = self._failure, hypothesis.prediction, hypothesis.spread
        if prediction is None or np.array_equal(prediction, failure.truth, equal_nan=True):
            return
        before = failure.baseline
        fit = failure.fit(prediction, _moved_spread(failure, prediction) if spread is None else spread)
        if self._explains(fit):
            outcome = (
                f"reproduces all but {fit.outside:,} of the kernel's {len(prediction):,} values"
                if fit.outside
                else "reproduces the kernel's output"
            )
            score = fit.energy + hypothesis.penalty
            self._whole.append((score, len(self._whole), hypothesis.diagnosis(outcome)))
            exact = not fit.outside and fit.energy <= _HONEST_ENERGY and hypothesis.penalty < _RIVAL
            self.settled |= exact and before.energy >= _UNMISTAKABLE
        elif hypothesis.of_rounding and self._telling.sum() >= _MANY and fit.outside <= before.outside:
            finite = np.isfinite(failure.got).all() and np.isfinite(prediction).all()
            if finite and (left := self._left(prediction)) < self._least:
                share = math.floor(100 * (1 - left / self._before))
                outcome = f"accounts for {share}% of the squared error where the kernel is wrong"
                self._least, self.partial = left, hypothesis.diagnosis(outcome)

    @property
    def winners(self) -> list[Diagnosis]:
        ranked = sorted(self._whole)
        return [diagnosis for score, _, diagnosis in ranked if score <= ranked[0][0] + _RIVAL]
