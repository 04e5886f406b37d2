"""Fits one number of the reference to the kernel's output."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.failure import FailedOutput

_STEPS = 8
# A number whose change points less toward the errors than this cosine cannot explain them.
_PROMISING = 0.2
# A round number fits as well as the best one if it is within this many standard errors, or, since errors are
# not independent, if it adds no more than this share to their squares.
_DEVIATIONS, _AS_WELL = 4.0, 0.1
# One step divides the number by at most this, so that it does not pass a pole at zero.
_MOST_SHRUNK = 10
# Six digits are shown, and float32 holds no more of a kernel's constant.
_FINEST = 2e-6
# A fit may stop short by this share of the way that it has come.
_BUMPS = 0.05


class Fitted(NamedTuple):
    value: float
    prediction: Floats | None


def roundest(value: float, tolerance: float) -> float:
    """The number of the fewest digits within the tolerance."""
    near = (float(f"{value:.{digits}g}") for digits in range(1, 8))
    return next((x for x in near if abs(x - value) <= max(tolerance, _FINEST * abs(value))), value)


def squared_error(failure: FailedOutput, prediction: Floats | None) -> float:
    return math.inf if prediction is None else np.square(failure.weighted(failure.got - prediction)).sum()


def _rounder(
    failure: FailedOutput, predict: Callable[[float], Floats | None], value: float, start: float
) -> Fitted:
    """A table that is rounded makes the fit bumpy, so a round number nearby gets a replay of its own."""
    best, near = Fitted(value, predict(value)), roundest(value, _BUMPS * abs(value - start))
    other = best if near == value else Fitted(near, predict(near))
    errors = [squared_error(failure, fitted.prediction) for fitted in (other, best)]
    return other if errors[0] <= (1 + _AS_WELL) * errors[1] else best


def fit_number(
    failure: FailedOutput,
    predict: Callable[[float], Floats | None],
    start: float,
    step: float,
    at_start: Floats | None = None,
) -> Fitted | None:
    """By the secant method, keeping the sign. `at_start` is the prediction for a `start` that is new."""
    value, prediction, tolerance = start, failure.unchanged if at_start is None else at_start, 0.0
    for number in range(_STEPS):
        moved = predict(value + step)
        if moved is None or np.isnan(moved).sum() > np.isnan(prediction).sum():
            return None
        slope, left = failure.weighted(moved - prediction) / step, failure.weighted(failure.got - prediction)
        weight, pull, energy = float(slope @ slope), float(slope @ left), float(left @ left)
        if not 0 < weight < math.inf:
            return None
        if not number and at_start is None and pull**2 < _PROMISING**2 * weight * (energy - len(left)):
            return None
        rest = max(energy - pull**2 / weight, 0)
        tolerance = math.sqrt(rest / weight * max(_DEVIATIONS**2 / len(left), _AS_WELL))
        value, prediction, step = value + step, moved, pull / weight - step
        step = value * max(step / value, 1 / _MOST_SHRUNK - 1)
        if not abs(step) > max(tolerance / _DEVIATIONS, _FINEST * abs(value)):
            break
    value += step
    value = roundest(
        value, tolerance if at_start is not None else min(tolerance, abs(value - start) / _DEVIATIONS)
    )
    return None if value == start and at_start is None else _rounder(failure, predict, value, start)
