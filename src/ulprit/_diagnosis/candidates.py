"""A hypothesis predicts the kernel's output. The kernel is then judged against the prediction."""

import math
import sys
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
# But not one of a higher penalty than this: a factor on some value also fits a narrow sum that stalls.
_SPECIFIC = 0.1
# A kernel with another table or algorithm has other rounding errors too, which the budget does not hold. So a
# prediction also counts if most bad elements keep this little of their error, and right ones stay within this
# many allowances. It ranks behind any that fits the budget.
_NEARLY, _MOST, _SPOILT, _BEHIND = 0.02, 0.9, 16.0, 1e4
# Energies that agree to this many decimals are a tie, which goes to the hypothesis that came first.
_DIGITS = 3
# Any other fault gives NaN or infinity only by the way, so that to predict those shows nothing of it.
_GIVE_NO_NUMBER = (Cause.OVERFLOW, Cause.UNDERFLOW, Cause.SPECIAL_VALUES, Cause.NARROW_ACCUMULATOR)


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
    of_rounding: bool = False
    """It predicts rounding errors, which cannot be matched by chance, so a part of them is evidence too."""
    argument: str | None = None

    def diagnosis(self, outcome: str) -> Diagnosis:
        return Diagnosis(
            cause=self.cause,
            evidence=f"{self.change} {outcome}.",
            fix=self.fix,
            location=self.location,
            _argument=self.argument,
        )


def _outcome(fit: Fit, size: int) -> str:
    if fit.outside:
        return f"reproduces all but {fit.outside:,} of the kernel's {size:,} values"
    if fit.energy > 2 * _HONEST_ENERGY:
        return f"reproduces the kernel's output to within {math.sqrt(fit.energy):.2g} standard errors"
    return "reproduces the kernel's output"


class Candidates:
    """Keeps the hypotheses that explain the failure, and the one that explains the most of it in part."""

    def __init__(self, failure: FailedOutput) -> None:
        self._failure = failure
        self._whole: list[tuple[float, int, Diagnosis]] = []
        # Among the good elements a prediction gains by merely rounding, which explains nothing.
        self._telling = failure.bad if failure.bad.any() else failure.errors != 0
        self._before = min(self._left(failure.truth), self._left(failure.unchanged))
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

    def _left_of_each(self, prediction: Floats) -> float:
        """The share of its error that a bad element keeps, at most, in `_MOST` of them."""
        failure, bad = self._failure, self._failure.bad
        if bad.sum() < _MANY:
            return 1.0
        # Nor may it spoil the elements that were right.
        spoilt = ~bad & (np.abs(prediction - failure.truth) > _SPOILT * failure.allowed)
        if spoilt.sum() > (1 - _MOST) * bad.sum():
            return 1.0
        shares = np.abs(failure.got[bad] - prediction[bad]) / np.abs(failure.got[bad] - failure.truth[bad])
        return float(np.quantile(np.nan_to_num(shares, nan=1), _MOST, method="higher"))

    def enter(self, hypothesis: Hypothesis) -> None:
        failure, prediction = self._failure, hypothesis.prediction
        if prediction is None or np.array_equal(prediction, failure.unchanged, equal_nan=True):
            return
        if failure.without_numbers and hypothesis.cause not in _GIVE_NO_NUMBER:
            return
        before = failure.baseline
        fit = failure.fit(prediction, moves=not hypothesis.of_rounding)
        if self._explains(fit):
            score = round(fit.energy, _DIGITS) + hypothesis.penalty
            self._whole.append(
                (score, len(self._whole), hypothesis.diagnosis(_outcome(fit, len(prediction))))
            )
            exact = not fit.outside and fit.energy <= _HONEST_ENERGY and hypothesis.penalty <= _SPECIFIC
            self.settled |= exact and before.energy >= _UNMISTAKABLE
        elif hypothesis.penalty < _RIVAL and (share := self._left_of_each(prediction)) < _NEARLY:
            outcome = (
                f"takes over {1 - _NEARLY:.0%} off the error of at least {_MOST:.0%} of the bad elements"
            )
            score = _BEHIND + math.log(max(share, sys.float_info.min)) + hypothesis.penalty
            self._whole.append((score, len(self._whole), hypothesis.diagnosis(outcome)))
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
