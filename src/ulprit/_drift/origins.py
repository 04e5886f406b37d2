"""Judges values that no arithmetic made: random draws, and tensors from outside PyTorch."""

from ulprit._drift import estimates
from ulprit._drift.differences import NOT_KEPT, Difference
from ulprit._drift.escapes import ArgumentChange, Escapes
from ulprit._drift.results import DriftKind
from ulprit._drift.runs import NotKeptError, RecordedOp, Run, Value
from ulprit._results.verdict import Verdict

_OUTSIDE = "It reads a tensor that no PyTorch op made: from a file, NumPy, a list or a kernel's raw writes."


def from_outside(runs: tuple[Run, Run], x: Value, y: Value, escapes: Escapes) -> Difference:
    if x.shape != y.shape:
        escapes.fork = escapes.fork or "The runs read inputs of different shapes, which may be why."
    try:
        found = estimates.difference([runs[0].array(x)], [runs[1].array(y)])
    except NotKeptError:
        found = NOT_KEPT
    if found.verdict == Verdict.ROUNDING and x.dtype == y.dtype and x.is_float:
        why = "It differs by no more than an estimate of rounding."
        return found.but(Verdict.ROUNDING, DriftKind.ROUNDING, _OUTSIDE, why)
    if escapes.unseeded:
        why = f"The runs drew different numbers from {escapes.unseeded}. Seed it."
        return found.but(Verdict.INCONCLUSIVE, DriftKind.RANDOM, _OUTSIDE, why)
    types = [f"It is {x.dtype} in A and {y.dtype} in B."] * (x.dtype != y.dtype)
    return found.but(Verdict.INCONCLUSIVE, DriftKind.INPUTS, _OUTSIDE, *types)


def drawn(
    runs: tuple[Run, Run],
    steps: tuple[RecordedOp, RecordedOp],
    changes: list[ArgumentChange],
    inherits: bool,
    escapes: Escapes,
) -> Difference:
    """`inherits` is whether the op's input tensors differ."""
    (a, b), notes = steps, [str(change) for change in changes]
    if a.generator != b.generator and not any(change.typed for change in changes):
        why = "The generator was in another state. Seed it (torch.manual_seed), and draw alike before this."
        return Difference(Verdict.INCONCLUSIVE, DriftKind.RANDOM, (*notes, why))
    count = min(len(a.outputs), len(b.outputs))
    try:
        found = estimates.difference(
            *([r.array(v) for v in s.outputs[:count]] for r, s in zip(runs, steps, strict=True))
        )
    except NotKeptError:
        return NOT_KEPT.but(Verdict.INCONCLUSIVE, DriftKind.UNJUDGED, *notes)
    if found.verdict == Verdict.ROUNDING and a.outputs[0].is_float:
        why = "The same random bits became values that differ by no more than an estimate of rounding."
        return found.but(Verdict.ROUNDING, DriftKind.ROUNDING, *notes, why)
    if changes and (doubt := escapes.doubt(changes, False)):
        return found.but(Verdict.INCONCLUSIVE, DriftKind.ARGUMENTS, *notes, doubt)
    if changes:
        return found.but(Verdict.BUG, DriftKind.ARGUMENTS, *notes)
    why = (
        "Its inputs differ, and so do its draws."
        if inherits
        else "The same generator state gave other draws."
    )
    return found.but(Verdict.INCONCLUSIVE, DriftKind.RANDOM, why)
