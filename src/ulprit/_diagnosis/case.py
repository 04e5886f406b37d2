"""A failure, and the means to experiment on it."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Floats, as_bits
from ulprit._budget.derivation import derive, program_of
from ulprit._budget.estimate import flat
from ulprit._budget.expected import pair_outputs
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._budget.running import call_kernel, run_kernel
from ulprit._results.verdict import Verdict
from ulprit._tape.machine import Policy
from ulprit._tape.nodes import UnfollowableError
from ulprit._values import editing
from ulprit._values.arrays import Array
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs

Mask = NDArray[np.bool_]
# Replays may compute this many elements in all (a few seconds), but no case gets fewer than this many.
_REPLAY_WORK, _LEAST_REPLAYS = 1 << 28, 16
# The cost of one node's bookkeeping, in elements.
NODE_WORK = 20_000


class Fit(NamedTuple):
    """How the kernel's output fares against some other truth."""

    energy: float
    """The mean squared error, in standard errors."""
    outside: int


class Case:
    """The first output that is outside its budget. All its arrays are flat."""

    def __init__(self, kernel: Callable[..., Any], oracle: Oracle, assessment: Assessment) -> None:
        program = program_of(oracle)
        assert program is not None
        self.kernel, self.oracle, self.program, self.assessment = kernel, oracle, program, assessment
        self.index, self.expected, self.allowance = (
            assessment.index,
            assessment.expected,
            assessment.allowance,
        )
        self.got, self.truth = assessment.got.values().reshape(-1), self.allowance.truth
        self.ratios, self.allowed = self.allowance.detail(as_bits(self.got))
        self.bad: Mask = self.ratios > 1
        self.call: Call = self.program.inputs.call
        self.replays_left = self.replays = max(
            _LEAST_REPLAYS, _REPLAY_WORK // (self.program.work + NODE_WORK * len(self.program.nodes) + 1)
        )

    @property
    def passes(self) -> bool:
        return self.assessment.verdict == Verdict.ROUNDING

    @property
    def shape(self) -> tuple[int, ...]:
        return self.expected.flat_shape

    @cached_property
    def unit(self) -> Floats:
        """Each element's whole standard error."""
        return np.hypot(self.allowance.sigma, self.allowance.format.ulp(self.truth) / math.sqrt(12))

    @cached_property
    def errors(self) -> Floats:
        """In standard errors; zero where that has no meaning."""
        return np.nan_to_num((self.got - self.truth) / self.unit, nan=0, posinf=0, neginf=0)

    @cached_property
    def lost(self) -> Mask:
        """The bad elements that are not just off, but infinite, NaN, saturated or zero."""
        ends = (self.got == 0) | (np.abs(self.got) >= self.allowance.format.max) | np.isnan(self.got)
        lost: Mask = self.bad & ends
        return lost

    @cached_property
    def baseline(self) -> Fit:
        return self.fit(self.truth)

    def fit(self, truth: Floats, spread: Floats | float = 1.0) -> Fit:
        """The better of that truth as it is, and as an honest last rounding leaves it."""
        truth = np.ascontiguousarray(truth)
        flips = (
            None
            if self.allowance.other is None
            else np.where(truth == self.truth, self.allowance.other, truth)
        )
        other = dataclasses.replace(
            self.allowance, truth=truth, sigma=self.allowance.sigma * spread, other=flips, whole=None
        )
        plain = other.measure(as_bits(self.got))
        if truth is self.truth:
            return Fit(plain.rms**2, plain.outside)
        rounded = dataclasses.replace(other, truth=other.nearest(truth)).measure(as_bits(self.got))
        return Fit(min(plain.rms, rounded.rms) ** 2, min(plain.outside, rounded.outside))

    def replay(self, policy: Policy) -> Floats | None:
        """The output under a policy; None if that cannot be had, or the allowance of replays is spent."""
        if self.replays_left <= 0:
            return None
        self.replays_left -= 1
        try:
            return flat(self.program.replay(policy)[self.index], self.allowance.format)
        except UnfollowableError:
            return None

    def edit(self, change: Callable[[Floats], Floats], names: list[str] | None = None) -> Call:
        return editing.edited(self.call, change, names)

    def rerun(self, call: Call, **contract: Any) -> "Case | None":
        """The whole check on other arguments or under a wider contract; None where either side refuses."""
        try:
            oracle = derive(self.program.on(call, **contract), self.oracle.conventions)
            found = run_kernel(self.kernel, oracle, pictures=False).assessments
        except Exception:
            return None
        same = (
            one for one in found if one.index == self.index and len(one.allowance.truth) == len(self.truth)
        )
        return next((Case(self.kernel, oracle, one) for one in same), None)

    @cached_property
    def repeatable(self) -> bool:
        outputs = self.outputs_on(self.call)
        return outputs is None or np.array_equal(outputs[0], self.got, equal_nan=True)

    def outputs_on(self, call: Call) -> tuple[Floats, Floats] | None:
        """The kernel's output and the truth on other arguments, without the cost of a budget."""
        try:
            truth = flat(self.program.on(call).truth[self.index], self.allowance.format)
            copy = Inputs(*call).for_kernel()
            output, expected = call_kernel(self.kernel, copy), self.oracle.basis.expected
            values = dict(
                zip([e.name for e in expected], pair_outputs(expected, output), strict=False)
            ) | arrays_of(copy)
            got: Array | None = self.expected.take(values[self.expected.name])
        except Exception:
            return None
        return None if got is None or len(truth) != len(self.truth) else (got.values().reshape(-1), truth)
