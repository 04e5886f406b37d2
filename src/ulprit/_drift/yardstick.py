"""The exact value of an expression, and what rounding may do to it."""

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ulprit import formats
from ulprit._budget.allowance import SIGMAS, Floats, as_bits
from ulprit._budget.oracle import Oracle
from ulprit._check import Standard
from ulprit._diff import noise
from ulprit._drift.expressions import Expression
from ulprit._results.verdict import Verdict
from ulprit._tape.nodes import UnfollowableError
from ulprit._values import arrays
from ulprit._values.arrays import Array

# Where the budget is only an estimate, an error must be this many times as large to be a bug, as in `check`.
_GROSS = 16.0
_FLOAT64 = formats.get("float64")
# The noise model adds in float32, and float64's errors are smaller by the ratio of their roundoffs.
_TO_FLOAT64 = _FLOAT64.eps / formats.get("float32").eps
# Nothing is known of float64's rounding inside a formula, so it gets a third of the 29 bits that part it from
# float32. A value that passes through float32 is still half a million times beyond this.
_FLOAT64_SLACK = 2.0**10 * _FLOAT64.eps
# The noise model leaves a value alone if its format holds it. This factor ends that, and is 2^-10 of an ULP.
_OFF_GRID = 1 + 2.0**-20


def flat(array: Array) -> Floats:
    return array.values().reshape(-1)


def distance(a: Floats, b: Floats) -> Floats:
    """b - a, and 0 where both are the same infinity or NaN."""
    with np.errstate(all="ignore"):
        return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, b - a)


def rms(values: Floats) -> float:
    size = np.abs(values[np.isfinite(values)])
    top = float(size.max(initial=0))
    return top * float(np.sqrt(np.mean(np.square(size / top)))) if top else 0.0


def relative(difference: Floats, values: Floats) -> float:
    """The ratio of their norms. A mask of -1e9 is left out, because it would hide every difference."""
    counted = noise.without_masks(values) | (values >= 0)
    size, scale = rms(difference[counted]), rms(values[counted])
    return size / scale if scale else float(size > 0)


def _float64_floor(*sides: Floats) -> noise.Bound:
    return noise.Bound(_FLOAT64_SLACK, _FLOAT64_SLACK * noise.scale(*sides).bulk, _FLOAT64.smallest_normal)


def estimated(a: Array, b: Array) -> Verdict:
    """How `ulprit diff` would judge two tensors, for which there is no exact value."""
    if a.shape != b.shape or a.complex != b.complex:
        return Verdict.BUG
    return against_floor(min(a.format, b.format, key=lambda f: f.bits), flat(a), flat(b))


def against_floor(format: formats.Format, first: Floats, second: Floats) -> Verdict:
    gap, size = np.abs(distance(first, second)), np.nan_to_num(np.maximum(abs(first), abs(second)), posinf=0)
    near, far = noise.estimate(format, noise.scale(first, second))
    if format == _FLOAT64:
        near = _float64_floor(first, second)
        far = noise.Bound(*(_GROSS * part for part in near))
    if (gap <= near.allowed(size)).all():
        return Verdict.ROUNDING
    return Verdict.INCONCLUSIVE if (gap <= far.allowed(size)).all() else Verdict.BUG


def run_here(expression: Expression) -> list[Array] | None:
    """What this PyTorch gives, or None if it cannot run the expression."""
    tensors = expression.tensors()
    try:
        with warnings.catch_warnings(action="ignore"):
            return [arrays.as_array(result) for result in expression(*tensors)]
    except Exception:
        # The op may be another version's or another device's, and then any error can come.
        return None


def _rounded_again(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.element_size() == 2
    return (tensor.float() * _OFF_GRID).to(tensor.dtype) if narrow else tensor


class Yardstick:
    def __init__(self, derived: Oracle, double: bool) -> None:
        self._budget = derived
        self.double = double
        """Whether all of its arithmetic is in float64."""
        self.truths = [allowance.truth for allowance in derived.basis.as_written.first]

    @classmethod
    def of(
        cls, expression: Expression, tensors: Sequence[Tensor], round_inputs: bool = False
    ) -> "Yardstick | None":
        """With `round_inputs`, each 16-bit input may also be rounded once more."""

        def function(*given: Tensor) -> Sequence[Tensor]:
            return expression(*(map(_rounded_again, given) if round_inputs else given))

        try:
            with warnings.catch_warnings(action="ignore"):
                derived = Standard.of(function, (tuple(tensors), {})).oracle((tuple(tensors), {}))
        except Exception:
            return None
        if derived.basis.obstacle is not None:
            return None
        if [item.shape for item in derived.numeric] != [value.shape for value in expression.results]:
            return None
        made = [value for step in expression.ordered for value in step.outputs] + expression.results
        return cls(derived, all(v.dtype in ("float64", "complex128") for v in made if v.is_float))

    def _truth_bits(self) -> list[Array]:
        return [as_bits(a.nearest(a.truth)) for a in self._budget.basis.as_written.first]

    def sigma(self, index: int) -> Floats:
        return self._budget.basis.as_written.latest[index].sigma * (_TO_FLOAT64 if self.double else 1.0)

    def allowed(self, index: int) -> Floats:
        allowance = self._budget.basis.as_written.latest[index]
        if allowance.format != _FLOAT64:
            return allowance.detail(as_bits(allowance.truth))[1]
        floor = _float64_floor(allowance.truth)
        # The truth is a float64 result itself, and so is as far off as the value that it judges.
        return floor.allowed(np.nan_to_num(np.abs(allowance.truth), posinf=0)) + 2 * SIGMAS * self.sigma(
            index
        )

    def verdict(self, index: int, got: Array) -> Verdict:
        estimate = bool(self._budget.basis.estimated_ops)
        if self._budget.basis.as_written.first[index].format == _FLOAT64:
            with np.errstate(all="ignore"):
                gap, allowed = np.abs(distance(self.truths[index], flat(got))), self.allowed(index)
                ratios = np.nan_to_num(np.where((gap == 0) | np.isinf(allowed), 0, gap / allowed), nan=np.inf)
            worst, estimate = float(ratios.max(initial=0)), True
            passed = worst <= 1
        else:
            gots = self._truth_bits()
            gots[index] = got._replace(bits=np.ascontiguousarray(got.bits))
            try:
                found = self._budget.basis.as_written.settle(gots)[index]
            except UnfollowableError:
                return Verdict.INCONCLUSIVE
            passed, worst = found.admitted, found.measure.worst
        if passed:
            return Verdict.ROUNDING
        return Verdict.INCONCLUSIVE if estimate and worst < _GROSS else Verdict.BUG
