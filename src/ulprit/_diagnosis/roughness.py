"""Tells errors that are random, as rounding makes them, from errors that follow the inputs."""

import functools
import math

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.effort import ExhaustedError
from ulprit._diagnosis.failure import FailedOutput
from ulprit._values import editing
from ulprit.formats import Format

# Enough to change every rounding at 8 bits, and too little to change a smooth error.
_JITTER = 2.0**-7
# A formula's error changes by about as much as the inputs do. A narrow sum that stalls errs mostly one way,
# so only a part of its error changes; other rounding errors change by all of themselves.
_SMOOTH, _ROUGH = 0.06, 0.3
# The median distance between two honest errors, in standard errors.
_HONEST_CHANGE = 1.0
# A median of fewer elements says little.
_LEAST = 4


def _is_staircase(failure: FailedOutput) -> bool:
    """Whether the bad elements lie on a grid too coarse for a small change to leave."""
    telling = failure.bad & np.isfinite(failure.got) & np.isfinite(failure.truth) & (failure.got != 0)
    got, truth = failure.got[telling], failure.allowance.nearest(failure.truth)[telling]
    steps = len(np.unique(got))
    if steps <= 2 or failure.allowance.discrete:
        return False

    def lowest_bit(values: Floats) -> float:
        units = (values / failure.allowance.format.ulp(values)).astype(np.int64)
        return float(np.median(units & -units))

    return 4 * steps < len(np.unique(truth)) or lowest_bit(got) >= 4 * max(lowest_bit(truth), 1)


def _roughness(failure: FailedOutput) -> float | None:
    """The share of the errors that a small change of the inputs alters; see `_SMOOTH`."""
    rng = np.random.default_rng(0)
    if _is_staircase(failure):
        return 1.0

    def jitter(format_eps: float, x: Floats) -> Floats:
        spread = np.std(x[np.isfinite(x)]) or math.inf
        step = np.maximum(_JITTER * np.minimum(np.abs(x), spread), format_eps * np.abs(x))
        return np.where(
            np.isfinite(x), x + step * rng.uniform(0.5, 1.5, x.shape) * rng.choice((-1, 1), x.shape), x
        )

    call = failure.call
    for name, array in editing.float_arguments(call).items():
        call = editing.edited(call, functools.partial(jitter, editing.format_of(array).eps), [name])
    try:
        outputs = failure.outputs_on(call) if call is not failure.call and failure.repeatable else None
    except ExhaustedError:
        return None
    if outputs is None or not failure.errors.any():
        return None
    again = np.nan_to_num((outputs[0] - outputs[1]) / failure.unit, nan=0, posinf=0, neginf=0)
    telling = failure.bad & (failure.errors != 0)
    if telling.sum() >= _LEAST:
        change = np.maximum(np.abs(again - failure.errors)[telling] - _HONEST_CHANGE, 0)
        return float(np.median(change / np.abs(failure.errors[telling])))
    # Faint errors are mixed with honest noise, of energy 1 at most, which does not come back.
    before = float(np.mean(failure.errors**2))
    changed = 1 - float(np.mean(again * failure.errors)) / max(before - 1, before / 20)
    # This estimate is too coarse to tell a little from none.
    return changed if changed >= _ROUGH else 0.0


def is_smooth(failure: FailedOutput) -> bool:
    share = failure.once(_roughness)
    return share is not None and share < _ROUGH


def is_noisy(failure: FailedOutput) -> bool:
    """Errors may be both: those of a sum that stalls are."""
    share = failure.once(_roughness)
    return share is not None and share > _SMOOTH


def fitting_values(failure: FailedOutput) -> Format | None:
    """The 16-bit format in which a stable algorithm that keeps its values would make such errors."""
    fitting = (
        f for f in injection.suspects(failure) if failure.passes_under(strict=False, working_dtype=f.name)
    )
    return next(fitting, None)
