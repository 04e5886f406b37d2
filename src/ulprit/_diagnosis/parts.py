"""Cuts a large failure down to some rows, heads or columns around its worst element.

The reference runs on cut arguments, and a cut counts only if that gives the same truth. The kernel may be
built for its shapes, so it always gets whole arguments, with the cut ones written into them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulprit._budget.derivation import derive, program_of
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._budget.spread import flat
from ulprit._diagnosis.effort import Effort, work_of_replay
from ulprit._diagnosis.failure import FailedOutput, Indices, Kernel, Surroundings, output_of
from ulprit._error_model.program import Program
from ulprit._errors import UnfollowableError
from ulprit._results import text
from ulprit._results.verdict import Verdict
from ulprit._values import arrays, editing
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs

# A replay of more work than the first is cut, if possible to the second: some 50,000 elements in ten ops.
_LARGE, _SMALL = 1 << 22, 1 << 20
# A cut must save this factor, or it only hides a part of the failure.
_GAIN = 1.5
# Ways to pair an axis of the output with axes of the arguments. Each costs a small run of the reference.
_MOST_WAYS = 12
# Blocks are no shorter than this on an axis of at least four of them, so that vectors and groups stay whole.
_BLOCK = 8
# A float64 sum in another order differs by far less than this share of the output's size.
_SAME = 1e-9

Cuts = dict[int, Indices]
"""For some of an array's axes, the indices that are kept."""


class _Part(NamedTuple):
    program: Program
    output: Cuts
    arguments: dict[str, Cuts]


def _index(array: Any, cuts: Cuts) -> tuple[Any, ...]:
    axes = range(max(cuts, default=-1) + 1)
    return np.ix_(*(cuts.get(axis, np.arange(array.shape[axis])) for axis in axes))


def _bits(array: Any) -> Any:
    """A view that can be indexed in any dtype."""
    if not isinstance(array, Tensor) or array.is_complex():
        return array
    return array.detach().view(getattr(torch, f"int{8 * array.itemsize}"))


def _taken(array: Any, cuts: Cuts) -> Any:
    part = _bits(array)[_index(array, cuts)]
    return part.view(array.dtype).requires_grad_(array.requires_grad) if isinstance(part, Tensor) else part


def _only(oracle: Oracle, wrong: Assessment, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with the failing output as its only one."""

    @functools.wraps(function, updated=())
    def only(*args: Any, **kwargs: Any) -> Any:
        return output_of(oracle, wrong.expected, function(*args, **kwargs), (args, kwargs))

    return only


def _kept(length: int, worst: int, share: float) -> Indices:
    """An aligned block that holds the worst element, and one half an axis away, which may be right."""
    least = _BLOCK if length >= 4 * _BLOCK else 1
    block = max(least, 1 << int(math.log2(max(length * share / 2, 1))))
    blocks = np.arange(length) // block
    return np.flatnonzero((blocks == worst // block) | (blocks == (worst + length // 2) % length // block))


def _ways(call: Call, axis: int, length: int, done: dict[str, Cuts]) -> Iterator[dict[str, int]]:
    """Each says which arguments follow this axis of the output, and with which of their own."""
    choices = {}
    for name, array in arrays_of(call).items():
        alike = [own for own, n in enumerate(array.shape) if n == length and own not in done.get(name, ())]
        if alike and isinstance(array, (Tensor, np.ndarray)):
            choices[name] = [*sorted(alike, key=lambda own: own != axis), None]
    ways = itertools.islice(itertools.product(*choices.values()), _MOST_WAYS**2)
    for way in sorted(ways, key=lambda way: way.count(None))[:_MOST_WAYS]:
        if chosen := {name: own for name, own in zip(choices, way, strict=True) if own is not None}:
            yield chosen


def _further(part: _Part, reference: Callable[..., Any], wrong: Assessment, axis: int) -> _Part | None:
    """The part with one more axis of the output cut."""
    shape, work = wrong.expected.flat_shape, work_of_replay(part.program)
    worst = int(np.unravel_index(max(wrong.measure.worst_at, 0), shape)[axis])
    kept, call = _kept(shape[axis], worst, _SMALL / work), part.program.inputs.call
    if _GAIN * len(kept) > shape[axis]:
        return None
    output, truth = part.output | {axis: kept}, wrong.allowance.truth.reshape(shape)
    truth = truth[_index(truth, output)].reshape(-1)
    tolerance = _SAME * np.abs(truth[np.isfinite(truth)]).max(initial=0)
    for way in _ways(call, axis, shape[axis], part.arguments):
        try:
            cut = {name: _taken(arrays_of(call)[name], {own: kept}) for name, own in way.items()}
            inputs = Inputs(*editing.replaced(call, cut))
            program = Program(reference, inputs, part.program.contract, 0, lambda _: True)
            found = flat(program.truth[0], wrong.allowance.format)
        except Exception:
            continue
        if found.shape == truth.shape and np.allclose(found, truth, _SAME, tolerance, equal_nan=True):
            more = {name: part.arguments.get(name, {}) | {own: kept} for name, own in way.items()}
            smaller = _GAIN * work_of_replay(program) <= work
            return _Part(program, output, part.arguments | more) if smaller else None
    return None


def _within_whole(kernel: Kernel, whole: Callable[[], Call], part: _Part) -> Kernel:
    """The kernel as a function of the cut arguments."""

    def run(*args: Any, **kwargs: Any) -> Any:
        call, given = whole(), arrays_of((args, kwargs))
        for name, cuts in part.arguments.items():
            array = arrays_of(call)[name]
            _bits(array)[_index(array, cuts)] = _bits(given.pop(name))
        args, kwargs = editing.replaced(call, given)
        output = kernel(*args, **kwargs)
        return _taken(output if isinstance(output, Tensor) else np.asarray(output), part.output)

    return run


def _spans(indices: Indices) -> str:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return " and ".join(f"{run[0]}:{run[-1] + 1}" for run in runs)


def _cut(kernel: Kernel | None, oracle: Oracle, wrong: Assessment, effort: Effort) -> FailedOutput | None:
    whole = program_of(oracle)
    assert whole is not None
    part, reference = _Part(whole, {}, {}), _only(oracle, wrong, whole.reference)
    for axis in range(len(wrong.expected.shape) - wrong.allowance.format.packed):
        if work_of_replay(part.program) > 2 * _SMALL:
            part = _further(part, reference, wrong, axis) or part
    if not part.output:
        return None
    labels = tuple({label.partition("[")[0] for label in whole.arguments})
    small = derive(part.program, dataclasses.replace(oracle.conventions, overwrites=labels))
    bits = np.ascontiguousarray(wrong.got.bits[_index(wrong.got.bits, part.output)])
    try:
        found = small.assess([arrays.Array(bits, wrong.got.format, wrong.got.complex)])
    except UnfollowableError:
        return None
    if found[0].verdict != Verdict.BUG:
        return None
    where = text.listed([f"{_spans(kept)} on axis {axis}" for axis, kept in part.output.items()])
    note = f"The experiments looked at a part of {oracle.conventions.named(wrong.expected.name)}: {where}."
    only = None if kernel is None else _only(oracle, wrong, kernel)

    def on(call: Call) -> Kernel | None:
        return only and _within_whole(only, lambda: Inputs(*call).for_kernel(), part)

    call = whole.inputs.call
    surroundings = Surroundings(
        wrong.expected.name, call, on, work_of_replay(whole), part.output, part.arguments, [note]
    )
    return FailedOutput(
        only and _within_whole(only, whole.inputs.for_kernel, part),
        small,
        found[0],
        found,
        effort,
        surroundings,
    )


def failure_of(
    kernel: Kernel | None, oracle: Oracle, wrong: Assessment, others: Sequence[Assessment], effort: Effort
) -> FailedOutput:
    """A part of the output if it is large, can be cut, and fails in that part too. Else the whole."""
    program = program_of(oracle)
    assert program is not None
    work = work_of_replay(program)
    failure = _cut(kernel, oracle, wrong, effort) if work > _LARGE else None
    if failure is None:
        surroundings = Surroundings(
            wrong.expected.name, program.inputs.call, lambda _: kernel, work, {}, {}, []
        )
        failure = FailedOutput(kernel, oracle, wrong, others, effort, surroundings)
    effort.allow_for(failure.work)
    return failure
