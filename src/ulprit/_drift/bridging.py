"""Compares values that the two runs reached by different ops, from the last steps that they share."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from typing import NamedTuple

from ulprit._budget.allowance import Floats
from ulprit._contract import Contract
from ulprit._drift import differences, estimates, judging
from ulprit._drift.differences import NOT_KEPT, Difference
from ulprit._drift.exact import Operands, TooLargeError
from ulprit._drift.expressions import Expression
from ulprit._drift.results import DriftKind
from ulprit._drift.runs import NotKeptError, RecordedOp, Run, Value, same
from ulprit._drift.sizes import distance, relative
from ulprit._results.verdict import Verdict

# Attention written out, with its masks and its gradient, is about 40 ops.
_MOST_STEPS = 96
# How many shared steps may be opened to bring both sides back to the same inputs.
_MOST_OPENED = 8
# A few roundings in bfloat16. It only picks what to judge, from this many elements.
_LOOKS_ALIKE, _SAMPLE = 2.0**-5, 256
_UNLIKE = Difference(Verdict.BUG, DriftKind.OPS)


class Bridge(NamedTuple):
    difference: Difference
    a: Expression
    b: Expression
    judge: Callable[[], Difference] | None = None
    """Set if the sides are only known to be other functions. Most such bridges are steps on the way to one
    that holds, so they count as bugs until the few that remain are judged in full."""


class SharedSteps(NamedTuple):
    """The steps that the runs are known to share, by their numbers."""

    forward: Mapping[int, int]
    backward: Mapping[int, int]
    faulty: Set[int]
    """A's numbers of those that differ by more than rounding. Opened, they would be found again."""
    unlike: set[Hashable]
    """The stretches that are known to be other functions, which each later op would ask about again."""


def bridge(
    runs: tuple[Run, Run],
    a: list[Value],
    b: list[Value],
    pairing: SharedSteps,
    contract: Contract,
    is_tentative: Callable[[Expression], bool],
) -> Bridge:
    """`is_tentative` says, from A's side, whether all that matters for now is if the sides are equivalent."""
    first = Expression(runs[0], a, pairing.forward.__contains__)
    second = Expression(runs[1], b, pairing.backward.__contains__)
    first.grow(a, _MOST_STEPS)
    second.grow(b, _MOST_STEPS)
    for x, y in zip(a, b, strict=True):
        if x.shape != y.shape:
            return Bridge(differences.of_shapes(x.shape, y.shape), first, second)
    within = judging.SAME_FUNCTION if is_tentative(first) else _LOOKS_ALIKE
    own = dict(first.steps), dict(second.steps)
    _open(first, second, pairing)
    judge = _judging(first.frozen(), second.frozen(), pairing, contract)
    key = (
        frozenset(first.steps),
        frozenset(second.steps),
        *(_ends(runs, *pair) for pair in zip(a, b, strict=True)),
    )
    first.steps, second.steps = own
    if not (within == judging.SAME_FUNCTION and key in pairing.unlike) and (found := judge(within)):
        if not found.equivalent and found.kind == DriftKind.OPS:
            pairing.unlike.add(key)
        return Bridge(found, first, second)
    pairing.unlike.add(key)
    return Bridge(_UNLIKE, first, second, lambda: judge(math.inf) or _UNLIKE)


def _ends(runs: tuple[Run, Run], x: Value, y: Value) -> Hashable:
    """The same for two steps' results and for views that show all of them alike."""
    if x.source is None or y.source is None:
        return x, y
    p, q = runs[0].output(x.source), runs[1].output(y.source)
    alike = all((v.shape, v.steps) == (w.shape, w.steps) for v, w in ((x, y), (p, q)))
    whole = x.lies_in(p) and y.lies_in(q) and (x.digest, y.digest) == (p.digest, q.digest)
    return (x.source, y.source) if alike and whole else (x, y)


def meeting_points(made: Bridge) -> list[tuple[RecordedOp, RecordedOp]]:
    """Steps inside a bridge whose results look alike, the latest first. The runs may be one again there."""

    def samples(side: Expression) -> Iterator[tuple[RecordedOp, Floats]]:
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
        and relative(distance(x, y), x) <= _LOOKS_ALIKE
    ]


def _open(a: Expression, b: Expression, pairing: SharedSteps) -> None:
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


def _unshared_inputs(side: Expression, other: Run) -> list[Value]:
    """The inputs that come from no shared step, and whose values the other run never had."""
    loose = [key for key in side.leaves if isinstance(key, Value)]
    return [value for value in loose if value.digest is not None and value.digest not in other.digests]


def _crossed(
    side: Expression, other: Run, partners: Mapping[int, int], alike: Mapping[Value, Value]
) -> tuple[Operands, bool]:
    """The other run's values for the inputs of `side`, and whether each shared step gave one that fits."""
    operands, fits = [], True
    for key, value in side.leaves.items():
        theirs = alike.get(value) if isinstance(key, Value) else None
        if isinstance(key, tuple):
            outputs = other.steps[partners[key[0]]].outputs[key[1] : key[1] + 1]
            theirs = next((v for v in outputs if (v.dtype, v.shape) == (value.dtype, value.shape)), None)
            fits &= theirs is not None
        if theirs is None or same(side.run, value, other, theirs):
            operands.append((side.run, value))
        else:
            operands.append((other, theirs))
    return operands, fits


def _alike_inputs(a: Run, ours: list[Value], b: Run, theirs: list[Value]) -> dict[Value, Value]:
    """Pairs inputs that differ by no more than rounding."""
    alike: dict[Value, Value] = {}
    for value in filter(a.keeps, ours):
        for other in filter(b.keeps, theirs):
            fits = (value.dtype, value.shape) == (other.dtype, other.shape) and other not in alike.values()
            if fits and estimates.verdict(a.array(value), b.array(other)) == Verdict.ROUNDING:
                alike[value] = other
                break
    return alike


def _judging(
    a: Expression, b: Expression, pairing: SharedSteps, contract: Contract
) -> Callable[[float], Difference | None]:
    """`judging.other_ops` for a given `within`, with the steps paired as they are now."""
    ours, theirs = _unshared_inputs(a, b.run), _unshared_inputs(b, a.run)
    try:
        alike = _alike_inputs(a.run, ours, b.run, theirs)
    except NotKeptError:
        return lambda _: NOT_KEPT
    theirs = [value for value in theirs if value not in alike.values()]
    # A lone number on one side is a constant of its formula.
    unknown = any(
        v not in alike and (v.source or math.prod(v.shape) > 1 or (ours and theirs)) for v in ours + theirs
    )
    forward, fits = _crossed(a, b.run, pairing.forward, alike)
    backward, _ = _crossed(b, a.run, pairing.backward, {y: x for x, y in alike.items()})
    certain = fits and not unknown

    def judge(within: float) -> Difference | None:
        try:
            found = judging.other_ops(a, b, (forward, backward), contract, within if certain else math.inf)
        except NotKeptError:
            return NOT_KEPT
        except TooLargeError:
            return judging.TOO_LARGE
        if found is not None and not certain and found.kind == DriftKind.OPS:
            why = "The ops start from values that the other run lacks, and whose making cannot be followed."
            return found.but(Verdict.INCONCLUSIVE, DriftKind.UNJUDGED, why)
        return found

    return judge
