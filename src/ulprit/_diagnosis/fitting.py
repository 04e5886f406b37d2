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
# A round number this many standard errors from the best fit fits as well. Errors are not independent.
_DEVIATIONS = 4.0
# Six digits are shown, and float32 holds no more of a kernel's constant.
_FINEST = 2e-6


class Fitted(NamedTuple):
    value: float
    prediction: Floats | None


def roundest(value: float, tolerance: float) -> float:
    """The number of the fewest digits within the tolerance."""
    near = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 8)))
    return next((x for x in near if abs(x - value) <= max(tolerance, _FINEST * abs(value))), value)


def fit_number(
    failure: FailedOutput,
    predict: Callable[[float], Floats | None],
    start: float,
    step: float,
    at_start: Floats | None = None,
) -> Fitted | None:
    """By the secant method. `at_start` is the prediction for `start`, if that is not the truth."""
    value, prediction, doubt = start, failure.truth if at_start is None else at_start, 0.0
    for number in range(_STEPS):
        moved = predict(value + step)
        if moved is None:
            return None
        if np.isnan(moved).sum() > np.isnan(prediction).sum():
            step /= 2
            continue
        slope, left = failure.in_units(moved - prediction) / step, failure.in_units(failure.got - prediction)
        weight, pull, energy = float(slope @ slope), float(slope @ left), float(left @ left)
        if not 0 < weight < math.inf:
            return None
        if not number and at_start is None and pull**2 < _PROMISING**2 * weight * (energy - len(left)):
            return None
        doubt = math.sqrt(max(energy - pull**2 / weight, 0) / len(left) / weight)
        value, prediction, step = value + step, moved, pull / weight - step
        if not abs(step) > max(doubt, _FINEST * abs(value)):
            break
    value = roundest(value + step, _DEVIATIONS * doubt)
    return None if value == start and at_start is None else Fitted(value, predict(value))
