"""The rows that an index picks lie at the end of a table of over 2^31 elements, where 32-bit offsets wrap."""

import math
from collections.abc import Iterator

import torch

from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._stress import wrappers
from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.families import integers
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Raising, Stage, Trial, Wrapper
from ulprit._values import trees

# The tables grow by these steps, and only while the kernel leaves their unused rows alone: those take no
# memory until they are touched.
_POWERS = (10, 24, 28, 31)
# The smallest in which a pass over the table shows in the time, where huge pages hide it from the memory.
_SHOWS_IN_TIME, _SECONDS = 28, 0.015


def _wrapper(index: int, tables: tuple[int, ...], power: int) -> Wrapper:
    names = " and ".join(trees.label("argument", (place,)) for place in tables)
    text = f"the rows of {names} behind 2^{power} unused elements"
    return Wrapper(text, wrappers.in_larger_tables, (index, tables, 1 << power))


def _indexed_tables(scope: Scope) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Those whose rows can move, with their index, and leave the reference's answer as it is."""
    args = scope.call[0]
    tensors = {trees.label("argument", (i,)): i for i, a in enumerate(args) if isinstance(a, torch.Tensor)}
    for argument in scope.once(integers.whole_arguments):
        index = tensors.get(argument.names[0])
        if index is None or argument.format.bits < 32 or not (argument.uses.indexes or argument.uses.escapes):
            continue
        rows = argument.span(scope.call).high + 1
        tables = tuple(
            i for i in tensors.values() if i != index and args[i].ndim > 1 and len(args[i]) == rows
        )
        if tables and all(args[i].is_cpu and math.prod(args[i].shape[1:]) > 1 for i in tables):
            moved = wrappers.in_larger_tables(scope.bench.standard.reference, index, tables, 1 << _POWERS[0])
            if scope.answer(scope.call, function=moved) == scope.answer(scope.call) is not None:
                yield index, tables


def _trials(scope: Scope) -> Iterator[Trial]:
    meter = scope.bench.meter
    for index, tables in () if scope.bench.standard.gradients else _indexed_tables(scope):
        usual = math.inf
        for power in _POWERS:
            yield scope.trial(wrapper=_wrapper(index, tables, power), same_answer=True)
            usual = min(usual, meter.seconds)
            touches = power > _POWERS[0] and meter.memory > (1 << power) / 2
            if (
                scope.last_skip
                or touches
                or (power == _SHOWS_IN_TIME and meter.seconds > 2 * usual + _SECONDS)
            ):
                break


def _distance(failure: Outcome) -> int:
    assert failure.trial.wrapper is not None
    return int(failure.trial.wrapper.extra_for(failure.trial.sizes)[-1])


def _needs_small_indices(_: Bench, failure: Outcome) -> str | None:
    return "the kernel computes with the index itself" if _distance(failure) == 1 << _POWERS[0] else None


def _wrapped_offset(failure: Outcome) -> Diagnosis | None:
    if _distance(failure) != 1 << _POWERS[-1]:
        return None
    evidence = (
        f"the kernel passes on the same rows behind 2^{_POWERS[-2]} elements, and fails behind "
        f"2^{_POWERS[-1]}, which a 32-bit offset cannot reach."
    )
    fix = "widen the index to 64 bits before it is multiplied by a stride."
    return Diagnosis(cause=Cause.OVERFLOW, evidence=evidence, fix=fix)


FAMILIES = [
    Family(
        "far-indices",
        Stage.LAST,
        _trials,
        Raising.REFUSAL_IF_MEANT,
        tentative=True,
        excuse=_needs_small_indices,
        cause=_wrapped_offset,
    )
]
