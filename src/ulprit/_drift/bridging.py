"""Compares values that the two runs reached by different ops, from the last steps that they share."""

import math
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from ulprit._budget.allowance import Floats
from ulprit._drift import judging, yardstick
from ulprit._drift.expressions import Expression, to_tensor
from ulprit._drift.judging import Judgement
from ulprit._drift.results import Kind
from ulprit._drift.runs import NotKeptError, Run, Source, Step, Value, same
from ulprit._results.verdict import Verdict

# Attention written out, with its masks and its gradient, is about 40 ops.
_MOST_STEPS = 96
# How many shared steps may be opened to bring both sides back to the same inputs.
_MOST_OPENED = 8
# A few roundings in bfloat16. It only picks what to judge, from this many elements.
_LOOKS_ALIKE, _SAMPLE = 2.0**-5, 256
NOT_KEPT = Judgement(
    Verdict.INCONCLUSIVE,
    Kind.UNJUDGED,
    ("Its tensors are not in both recordings. Record with a larger --max-size.",),
)


class Bridge(NamedTuple):
    judgement: Judgement
    a: Expression
    b: Expression


class Pairing(NamedTuple):
    """The steps that the runs are known to share, by their numbers."""

    forward: Mapping[int, int]
    backward: Mapping[int, int]
    faulty: Set[int]
    """A's numbers of those that differ by more than rounding. Opened, they would be found again."""


def bridge(runs: tuple[Run, Run], a: list[Value], b: list[Value], pairing: Pairing) -> Bridge:
    first = Expression(runs[0], a, pairing.forward.__contains__)
    second = Expression(runs[1], b, pairing.backward.__contains__)
    first.grow(a, _MOST_STEPS)
    second.grow(b, _MOST_STEPS)
    for x, y in zip(a, b, strict=True):
        if x.shape != y.shape:
            return Bridge(judging.different_shapes(x.shape, y.shape), first, second)
    own = dict(first.steps), dict(second.steps)
    _open(first, second, pairing)
    try:
        found = _judge(first, second, pairing)
    except NotKeptError:
        found = NOT_KEPT
    first.steps, second.steps = own
    return Bridge(found, first, second)


def meeting_points(made: Bridge) -> list[tuple[Step, Step]]:
    """Steps inside a bridge whose results look alike, the latest first. The runs may be one again there."""

    def samples(side: Expression) -> Iterator[tuple[Step, Floats]]:
        for step in reversed(side.ordered):
            value = step.outputs[0]
            if value.is_float and side.run.keeps(value):
                array = side.run.array(value)
                every = max(array.bits.size // _SAMPLE, 1) | 1
                yield step, array._replace(bits=array.bits.flat[::every]).values()

    theirs = list(samples(made.b))
    return [
        (a, b)
        for a, x in samples(made.a)
        for b, y in theirs
        if (a.outputs[0].shape, x.shape) == (b.outputs[0].shape, y.shape)
        and yardstick.relative(yardstick.distance(x, y), x) <= _LOOKS_ALIKE
    ]


def _open(a: Expression, b: Expression, pairing: Pairing) -> None:
    """A shared step that only one side reads may be part of what the other does in one op."""
    for _ in range(_MOST_OPENED):
        ours = {key[0] for key in a.leaves if isinstance(key, tuple)}
        theirs = {pairing.backward[key[0]] for key in b.leaves if isinstance(key, tuple)}
        closed = [n for n in ours ^ theirs if n not in pairing.faulty and a.run.steps[n].replayable]
        if not closed:
            return
        number = max(closed)
        side, number = (a, number) if number in ours else (b, pairing.forward[number])
        side.steps[number] = side.run.steps[number]
        side.grow(side.steps[number].inputs, _MOST_STEPS)


def _strangers(side: Expression, other: Run) -> list[Value]:
    """The inputs that come from no shared step, and whose values the other run never had."""
    loose = [key for key in side.leaves if isinstance(key, Value)]
    return [value for value in loose if value.digest is not None and value.digest not in other.digests]


def _judge(a: Expression, b: Expression, pairing: Pairing) -> Judgement:
    swaps: dict[Source | Value, Value] = {}
    ours, theirs = _strangers(a, b.run), _strangers(b, a.run)
    for value in ours:
        for other in theirs:
            alike = (value.dtype, value.shape) == (other.dtype, other.shape)
            if alike and yardstick.estimated(a.run.array(value), b.run.array(other)) == Verdict.ROUNDING:
                swaps[value] = other
                theirs.remove(other)
                break
    # A lone number on one side is a constant of its formula.
    unknown = [
        v
        for v in ours + theirs
        if v not in swaps and (v.source or math.prod(v.shape) > 1 or (ours and theirs))
    ]
    for key, value in a.leaves.items():
        if isinstance(key, tuple):
            outputs = b.run.steps[pairing.forward[key[0]]].outputs
            if key[1] >= len(outputs) or (outputs[key[1]].dtype, outputs[key[1]].shape) != (
                value.dtype,
                value.shape,
            ):
                unknown.append(value)
            elif not same(a.run, value, b.run, outputs[key[1]]):
                swaps[key] = outputs[key[1]]
    crossed = [to_tensor(b.run, swaps[k]) if k in swaps else to_tensor(a.run, v) for k, v in a.leaves.items()]
    found = judging.other_ops(a, b, crossed if swaps else None)
    if unknown and found.kind == Kind.OPS:
        why = "The ops start from values that the other run lacks, and whose making cannot be followed."
        return found.but(Verdict.INCONCLUSIVE, Kind.UNJUDGED, why)
    return found
