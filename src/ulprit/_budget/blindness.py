"""Whether a pass means anything: it does not if an output that ignores the inputs would pass too."""

from collections.abc import Callable

import numpy as np
import torch

from ulprit._aten.rules import is_real
from ulprit._budget.allowance import Allowance, Floats
from ulprit._budget.doubts import Doubt, DoubtKind
from ulprit._budget.spread import flat
from ulprit._error_model.program import Program, exactly
from ulprit._errors import UnfollowableError
from ulprit._tape import backend

# Float64's own rounding is 2^-29 of float32's, so a truth this far inside its standard error is zero.
_ZERO = 2.0**-16
_SAMPLE = 1024
_ADVICE = "Choose inputs on which the answer stands clear of its rounding error."


def _is_zero(truth: Floats, allowance: Allowance) -> bool:
    return bool((np.abs(truth) <= _ZERO * allowance.sigma).all())


def _constant_passes(allowance: Allowance) -> bool:
    sample = allowance.part(slice(None, None, -(-len(allowance.truth) // _SAMPLE)))
    finite = sample.truth[np.isfinite(sample.truth)]
    if not len(finite):
        return False
    value = float(allowance.nearest(np.sort(finite)[len(finite) // 2 :][:1])[0])
    if sample.constant(value).outside or not allowance.admits(allowance.constant(value)):
        return False
    return not _is_zero(allowance.truth - finite[0], allowance)


def zero_on_any_input(program: Program, allowances: list[Allowance]) -> bool:
    """Whether the answer is zero by the mathematics, as x - x is, and not through the choice of inputs."""
    generator = backend.generator(0)
    slots = dict.fromkeys(ref.slot for ref in program.arguments.values() if is_real(ref.slot.dtype))
    changed = {
        slot: torch.randn(slot.size, dtype=torch.float64, generator=generator, device=backend.device())
        for slot in slots
    }
    try:
        results = program.replay(exactly, changed)
    except UnfollowableError:
        return False
    # The inputs are of size 1, so float64's noise is far below float32's unit roundoff.
    return all((np.abs(flat(r, a.format)) < 2.0**-36).all() for r, a in zip(results, allowances, strict=True))


def blind_spots(allowances: list[Allowance], always_zero: Callable[[], bool]) -> list[Doubt | None]:
    """For each output, why a pass would prove nothing, or None."""
    reasons: list[str | None] = []
    weak: list[str | None] = []
    for allowance in allowances:
        size, reason, weakness = len(allowance.truth), None, None
        if not size:
            weakness = "It has no elements."
        elif 2 * allowance.unbounded > size:
            reason = "Rounding within the contract can change most of its elements without bound. " + _ADVICE
        elif not allowance.zeros.outside and _is_zero(allowance.truth, allowance):
            weakness = "The answer cannot be told from zero, so a kernel that does nothing would pass too."
        elif not allowance.zeros.outside:
            reason = "An output of all zeros would pass too: the budget is as large as the answer. " + _ADVICE
        elif not allowance.zeros.counted and np.isnan(allowance.truth).all():
            weakness = "The reference is NaN everywhere on these inputs."
        elif _constant_passes(allowance):
            weakness = "A constant output would pass too. " + _ADVICE
        reasons.append(reason)
        weak.append(weakness)
    # One dull output among others that tell something, such as a gradient of zero, spoils nothing.
    if all(weak) and not (any(len(a.truth) for a in allowances) and always_zero()):
        reasons = weak
    return [Doubt(DoubtKind.BLIND, reason) if reason else None for reason in reasons]
