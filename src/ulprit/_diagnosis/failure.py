"""An output that is outside its budget, and the means to experiment on it."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._budget.allowance import Floats, as_bits
from ulprit._budget.derivation import derive, program_of
from ulprit._budget.expected import Expected, pair_outputs
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._budget.running import run_kernel
from ulprit._budget.spread import flat
from ulprit._calling.invocation import call_kernel
from ulprit._diagnosis.effort import Effort, work_of_replay
from ulprit._diagnosis.replays import Compute, Replays
from ulprit._errors import UnfollowableError
from ulprit._results.verdict import Verdict
from ulprit._tape.machine import ShapeChangedError
from ulprit._tape.nodes import Node, Slot, widen
from ulprit._values import arrays, editing, trees
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs

Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
Kernel = Callable[..., Any]
_Found = TypeVar("_Found")
# What these cost in replays: recording the reference, and a check with its noisy runs.
_RECORDING, _CHECK = 4, 24
# Passes over the output that weighing one prediction takes.
_WEIGHING = 8
# A prediction may widen a standard error by so little of its own change that this explains nothing.
_OF_THE_MOVE = 1 / 32


class Fit(NamedTuple):
    """How the kernel's output fares against some other truth."""

    energy: float
    """The mean squared error, in standard errors."""
    outside: int


class Surroundings(NamedTuple):
    """How a failure lies in the caller's check, of which it may be a part."""

    name: str
    call: Call
    kernel_within: Callable[[Call], Kernel | None]
    """The failure's kernel, if the rest of the arguments is taken from this whole call."""
    work: int
    """Of one replay of the whole, which is what a run of the kernel is taken to cost."""
    output: dict[int, Indices]
    """For each axis that is cut, the indices that are kept."""
    arguments: dict[str, dict[int, Indices]]
    notes: list[str]


def output_of(oracle: Oracle, item: Expected, output: Any, call: Call) -> Any:
    """One output, or one changed argument, from all that a call left behind."""
    expected = oracle.basis.expected
    values = dict(zip([e.name for e in expected], pair_outputs(expected, output), strict=False))
    return (values | arrays_of(call))[item.name]


def passes_under(oracle: Oracle, assessments: Sequence[Assessment], **change: Any) -> bool:
    """Whether these outputs all pass under a changed contract."""
    program = program_of(oracle)
    assert program is not None
    given = {one.index: one.got for one in assessments}
    try:
        wider = derive(program.on(program.inputs.call, **change), oracle.conventions)
        found = wider.assess([given.get(i) or wider.truth(i) for i in range(len(wider.numeric))])
    except UnfollowableError:
        return False
    wrong = (one.index for one in assessments if one.verdict == Verdict.BUG)
    return all(found[index].verdict == Verdict.ROUNDING for index in wrong)


class FailedOutput:
    """All its arrays are flat. Without a kernel, every experiment that needs one gives None."""

    def __init__(
        self,
        kernel: Kernel | None,
        oracle: Oracle,
        assessment: Assessment,
        others: Sequence[Assessment],
        effort: Effort,
        surroundings: Surroundings,
    ) -> None:
        """`others` are the assessments of all the outputs of the same call."""
        oracle = assessment.oracle or oracle
        program = program_of(oracle)
        assert program is not None
        self.kernel, self.oracle, self.program, self.effort = kernel, oracle, program, effort
        self.assessment, self.others, self.surroundings = assessment, others, surroundings
        self.index, self.expected = assessment.index, assessment.expected
        self.allowance = assessment.allowance
        self.got, self.truth = assessment.got.values().reshape(-1), self.allowance.truth
        self.ratios, self.allowed = self.allowance.detail(as_bits(self.got))
        self.bad: Mask = self.ratios > 1
        self.call: Call = program.inputs.call
        self.tape = Replays(program, effort)
        self.work = work_of_replay(program) + len(self.got)
        self._found: dict[object, Any] = {}

    def once(self, find: Callable[["FailedOutput"], _Found]) -> _Found:
        """For what several experiments need."""
        if find not in self._found:
            self._found[find] = find(self)
        found: _Found = self._found[find]
        return found

    def named(self, *labels: str) -> str:
        return " and ".join(map(self.oracle.conventions.named, labels or [self.surroundings.name]))

    def slice_of(self, name: str, axis: int, place: int) -> str:
        kept = self.surroundings.arguments.get(name, {}).get(axis)
        return f"index {place if kept is None else kept[place]} on axis {axis} of {self.named(name)}"

    def box(self, mask: Mask) -> str:
        """The smallest that holds these elements of the output."""
        found = enumerate(np.nonzero(mask.reshape(self.shape)))
        places = (
            self.surroundings.output[axis][i] if axis in self.surroundings.output else i for axis, i in found
        )
        return f"[{', '.join(f'{i.min()}:{i.max() + 1}' for i in places)}]"

    def passes_under(self, **change: Any) -> bool:
        key = tuple(sorted(change.items()))
        if key not in self._found:
            self.effort.spend(_CHECK * self.work)
            self._found[key] = passes_under(self.oracle, self.others, **change)
        return bool(self._found[key])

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

    def in_units(self, difference: Floats) -> Floats:
        """In standard errors; zero where that has no meaning."""
        return np.nan_to_num(difference / self.unit, nan=0, posinf=0, neginf=0, copy=False)

    @cached_property
    def _wider_unit(self) -> Floats:
        return np.fmax(self.unit, self.allowance.format.ulp(self.got) / math.sqrt(12))

    def weighted(self, difference: Floats) -> Floats:
        """For fitting: an element that is far off is rounded at its own size, and not at the truth's."""
        return np.nan_to_num(difference / self._wider_unit, nan=0, posinf=0, neginf=0, copy=False)

    @cached_property
    def unchanged(self) -> Floats:
        """What a replay without a fault gives. It differs from the truth only behind a quantiser."""
        return flat(self.tape.outputs[self.index], self.allowance.format)

    @cached_property
    def errors(self) -> Floats:
        return self.in_units(self.got - self.truth)

    @cached_property
    def lost(self) -> Mask:
        """The bad elements that are not just off, but infinite, NaN, saturated or zero."""
        ends = (self.got == 0) | (np.abs(self.got) >= self.allowance.format.max) | np.isnan(self.got)
        lost: Mask = self.bad & ends
        return lost

    @cached_property
    def without_numbers(self) -> bool:
        """Whether all that is wrong is NaN or infinite on one side, which many faults would give alike."""
        return bool(self.bad.any() and not np.isfinite(self.got + self.truth)[self.bad].any())

    @cached_property
    def baseline(self) -> Fit:
        same = np.array_equal(self.truth, self.unchanged, equal_nan=True)
        return self.fit(self.truth) if same else min(self.fit(self.truth), self.fit(self.unchanged))

    @cached_property
    def _usual_error(self) -> tuple[float, float]:
        """The median standard error, and the median relative one, of the elements that have any."""
        sigma = self.allowance.sigma
        noisy = (sigma > 0) & np.isfinite(sigma / self.truth) & np.isfinite(self.truth)
        if not noisy.any():
            return 0.0, 0.0
        return float(np.median(sigma[noisy])), float(np.median(np.abs(sigma / self.truth)[noisy]))

    def _sigma_for(self, truth: Floats) -> Floats:
        """An element that is moved far holds another value, and may have the usual error of that one."""
        (absolute, relative), sigma = self._usual_error, self.allowance.sigma
        usual = np.fmin(absolute + relative * np.abs(truth), _OF_THE_MOVE * np.abs(truth - self.truth))
        return np.asarray(np.fmax(sigma, np.where(np.isfinite(truth), usual, 0)))

    def fit(self, truth: Floats, moves: bool = False) -> Fit:
        """The better of that truth as it is, and as an honest last rounding leaves it."""
        self.effort.spend(_WEIGHING * len(truth))
        truth, flips = np.ascontiguousarray(truth), self.allowance.other
        other = dataclasses.replace(
            self.allowance,
            truth=truth,
            sigma=self._sigma_for(truth) if moves else self.allowance.sigma,
            other=None if flips is None else np.where(truth == self.truth, flips, truth),
            whole=None,
        )
        plain = other.measure(as_bits(self.got))
        if truth is self.truth:
            return Fit(plain.rms**2, plain.outside)
        rounded = dataclasses.replace(other, truth=other.nearest(truth)).measure(as_bits(self.got))
        return Fit(min(plain.rms, rounded.rms) ** 2, min(plain.outside, rounded.outside))

    def replay(
        self, nodes: Collection[Node], compute: Compute, changed: dict[Slot, Tensor] | None = None
    ) -> Floats | None:
        """The output when `compute` stands in for `nodes`; None if the reference cannot go on from there."""
        try:
            return flat(self.tape.run(nodes, compute, changed)[self.index], self.allowance.format)
        except (UnfollowableError, ShapeChangedError):
            return None

    def edit(self, change: Callable[[Floats], Floats], names: list[str] | None = None) -> Call:
        return editing.edited(self.call, change, names)

    def _slots(self, call: Call) -> dict[Slot, Tensor] | None:
        """The inputs' slots with these arguments in them; None where the tape might be another."""
        if self.program.live or any(node.kind is Kind.ESCAPE for node in self.program.nodes):
            return None
        pairs = zip(trees.leaves(call), trees.leaves(self.call), strict=True)
        if any(type(new) is int and new != old for (_, new), (_, old) in pairs):
            return None
        slots: dict[Slot, Tensor] = {}
        for (name, new), old in zip(arrays_of(call).items(), arrays_of(self.call).values(), strict=True):
            ref, array = self.program.arguments[name], arrays.as_array(new)
            if new is old:
                continue
            if array.complex or array.format.packed or 0 in ref.stride or ref.slot.initial is None:
                return None
            if ref.slot not in slots:
                slots[ref.slot] = widen(ref.slot.initial)
            view = slots[ref.slot].as_strided(ref.shape, ref.stride, ref.offset)
            view.copy_(widen(arrays.to_torch(array)))
        return slots or None

    def truth_on(self, call: Call) -> Floats | None:
        """The exact output on other arguments of the same shapes."""
        self.effort.require()
        slots = self._slots(call)
        if slots is not None and (truth := self.replay((), Node.call, slots)) is not None:
            return truth
        self.effort.spend(_RECORDING * self.work)
        try:
            truth = flat(self.program.on(call).truth[self.index], self.allowance.format)
        except Exception:
            return None
        return truth if len(truth) == len(self.truth) else None

    def got_on(self, call: Call) -> Floats | None:
        """The kernel's output on other arguments; None if it refuses them."""
        if self.kernel is None:
            return None
        self.effort.require()
        self.effort.spend(self.surroundings.work)
        try:
            copy = Inputs(*call).for_kernel()
            got = self.expected.take(
                output_of(self.oracle, self.expected, call_kernel(self.kernel, copy), copy)
            )
        except Exception:
            return None
        return None if got is None else got.values().reshape(-1)

    def outputs_on(self, call: Call) -> tuple[Floats, Floats] | None:
        """The kernel's output and the truth on other arguments, without the cost of a budget."""
        got = self.got_on(call)
        truth = None if got is None else self.truth_on(call)
        return None if got is None or truth is None else (got, truth)

    def rerun(self, call: Call, kernel: Kernel | None = None) -> "FailedOutput | None":
        """The whole check on other arguments; None where either side refuses."""
        if (kernel := self.kernel if kernel is None else kernel) is None:
            return None
        self.effort.require()
        self.effort.spend(_CHECK * self.work + self.surroundings.work)
        try:
            oracle = derive(self.program.on(call), self.oracle.conventions)
            found = run_kernel(kernel, oracle, pictures=False).assessments
        except Exception:
            return None
        same = (a for a in found if a.index == self.index and len(a.allowance.truth) == len(self.truth))
        return next(
            (FailedOutput(kernel, oracle, one, found, self.effort, self.surroundings) for one in same), None
        )

    @cached_property
    def repeatable(self) -> bool:
        got = self.got_on(self.call)
        return got is None or np.array_equal(got, self.got, equal_nan=True)
