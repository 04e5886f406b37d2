"""What overflow and underflow share: how far each value reaches, and the test by a power of two."""

import functools
import math

import numpy as np
from torch import Tensor

from ulprit._diagnosis import injection, observations, roughness
from ulprit._diagnosis.failure import FailedOutput
from ulprit._tape import rounding
from ulprit._tape.nodes import Node
from ulprit._values import editing
from ulprit._values.calls import Call
from ulprit.formats import Format

_SHIFTS = (1, 2, 4, 6, 8, 12, 16, 24, 40, 64, 96)
_EXACT_SHIFTS = (-2, 2, -4, 4, -8, 8)
# Answers below this that come out as zero have more likely vanished than been divided by infinity.
_TINY = 2.0**-10


def terms_in(node: Node) -> float:
    """A mean holds a sum that is this many times larger."""
    return math.prod(node.inputs[0].shape) / max(math.prod(node.outputs[0].shape), 1) if node.rule.mean else 1


def limit(format: Format, x: Tensor, terms: float = 1, rounded: bool = False) -> Tensor:
    return rounding.quantize(x * terms, format, rounded=rounded) / terms


def extents(failure: FailedOutput) -> list[tuple[list[Node], float, float]]:
    """Each site, with the smallest nonzero and the largest finite magnitude in it."""
    found = []
    for site in injection.sites(failure):
        values = [failure.tape.result(node) for node in site]
        sizes = [value.abs().nan_to_num(0, 0) for value in values if value is not None and value.numel()]
        if sizes:
            low = min(float(size.where(size > 0, math.inf).min()) for size in sizes)
            found.append((site, low, max(float(size.max()) for size in sizes) * terms_in(site[0])))
    return found


def _times(failure: FailedOutput, shift: int) -> Call | None:
    """None if most values of an input would leave its format, and so be other values."""
    call = failure.edit(functools.partial(np.multiply, 2.0**shift))
    scaled = editing.float_arguments(call)
    for name, array in editing.float_arguments(failure.call).items():
        meant, held = editing.values_of(array) * 2.0**shift, editing.values_of(scaled[name])
        if shift > 0 and 2 * np.count_nonzero(np.abs(held) < np.abs(meant)) > held.size:
            return None
    return call


def _passing_shift(failure: FailedOutput, sign: int, zeros: bool) -> int | None:
    format, lost = failure.allowance.format, failure.lost
    for shift in _SHIFTS:
        call = _times(failure, sign * shift)
        outputs = call and failure.outputs_on(call)
        if call is None or not outputs:
            break
        got, truth = outputs
        # Losing an answer that the output's format holds is the symptom; see where it ends.
        holds = (np.abs(truth) >= format.smallest_normal) & (np.abs(truth) < format.max)
        if (holds & ((got == 0) | ~(np.abs(got) < format.max)) & lost).any():
            continue
        if zeros and 2 * (holds & lost).sum() < lost.sum() and sign < 0:
            break
        scaled = failure.rerun(call)
        if scaled is not None and scaled.passes:
            return sign * shift
        if scaled is None or 2 * scaled.lost.sum() <= scaled.bad.sum():
            break
    return None


def _by_exact_scaling(failure: FailedOutput) -> tuple[int, str]:
    """Where the answer is merely scaled with the inputs, no formula and no rounding can tell their size."""
    at = int(np.argmax(np.nan_to_num(np.abs(failure.truth), posinf=0)))
    for shift in _EXACT_SHIFTS if failure.bad.any() and failure.repeatable else ():
        call = failure.edit(functools.partial(np.multiply, 2.0**shift))
        outputs = failure.outputs_on(call)
        if outputs is None:
            break
        factor = outputs[1][at] / failure.truth[at]
        got, truth = (values / factor for values in outputs)
        if np.frexp(factor)[0] != 0.5 or not np.allclose(truth, failure.truth, 1e-9, 0, equal_nan=True):
            continue
        if np.array_equal(got, failure.got, equal_nan=True):
            break
        # An eps that the reference lacks also fades on larger inputs, but its errors are smooth.
        scaled = None if shift > 0 and roughness.is_smooth(failure) else failure.rerun(call)
        if (
            scaled is not None
            and scaled.passes
            and scaled.allowed.max() <= 2 * factor * failure.allowed.max()
        ):
            return shift, f"the kernel passes on the inputs times 2^{shift}, which only scales the answer."
    return 0, ""


def by_scaling(failure: FailedOutput) -> tuple[int, str]:
    """A power of two changes no bit of precision, so a failure that it removes is one of range.

    Gives its exponent, or 0 if there is none, and the evidence.
    """
    lost = failure.lost
    if 2 * lost.sum() <= failure.bad.sum():
        return _by_exact_scaling(failure)
    zeros = 2 * (failure.got[lost] == 0).sum() > lost.sum()
    for sign in (1, -1) if zeros and np.median(np.abs(failure.truth[lost])) < _TINY else (-1, 1):
        if (shift := _passing_shift(failure, sign, zeros)) and not (
            zeros and shift < 0 and failure.once(observations.assumes_a_sign)
        ):
            return shift, (
                f"{lost.sum():,} of the bad elements are zero, saturated or not finite, and the kernel "
                f"passes on the inputs times 2^{shift}."
            )
    return 0, ""
