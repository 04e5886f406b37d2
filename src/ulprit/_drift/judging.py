"""Judges what two runs made of their inputs, each against the exact value on its own inputs."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ulprit._aten import ops, trace
from ulprit._budget.allowance import SIGMAS, Floats, as_bits
from ulprit._diff.results import against
from ulprit._drift import yardstick
from ulprit._drift.expressions import Expression
from ulprit._drift.results import Kind
from ulprit._drift.runs import Step
from ulprit._drift.yardstick import Yardstick, distance, flat, relative, rms
from ulprit._results import text
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import Array

# Two formulas are one function if they agree to this, which lets a constant be rounded to float32 twice.
_SAME_FUNCTION = 2.0**-22
# The budget of one element is about 5 honest errors wide. A formula whose typical error is 4 budgets of the
# other's has lost over 4 bits, more than a few extra roundings can.
_COARSER = 4.0
# Errors whose sizes are within 5% do not tell the sides apart.
_TIE = 1.05
# One more rounding makes an error about 1.4 times as large.
_ALIKE = 2.0
# A by-product's error may be this share of one rounding of the main result.
_BY_PRODUCT = 0.25
_SEVERITY = {Verdict.ROUNDING: 0, Verdict.INCONCLUSIVE: 1, Verdict.BUG: 2}
_BOTH_OFF = "Both runs are about as far from the exact value, which is further than its budget allows."
_ESTIMATE = "There is no exact value for it here, so rounding was estimated from its dtype and scale."


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    kind: Kind
    notes: tuple[str, ...] = ()
    inherited: float | None = None
    added: float | None = None
    error_a: float | None = None
    error_b: float | None = None
    nearer: str | None = None
    equivalent: bool = False
    """Whether the two sides are the same function, which is more than being within rounding."""

    def but(self, verdict: Verdict, kind: Kind, *notes: str) -> "Judgement":
        return dataclasses.replace(self, verdict=verdict, kind=kind, notes=(*notes, *self.notes))


def _recorded(expression: Expression) -> list[Array]:
    return [expression.run.array(value) for value in expression.results]


def _worst(judgements: Sequence[Judgement]) -> Judgement:
    found = max(judgements, key=lambda j: (_SEVERITY[j.verdict], bool(j.added)))
    return dataclasses.replace(found, equivalent=all(j.equivalent for j in judgements))


def _place(at: int, array: Array) -> str:
    shape = array.bits.shape if not array.format.packed else (2 * array.bits.size,)
    return f"At {text.index_text(tuple(map(int, np.unravel_index(at, shape))))}, " if shape else ""


def _largest(a: Array, b: Array, added: Floats, truth: Floats | None = None, whose: str = "") -> str:
    at = int(np.argmax(np.nan_to_num(np.abs(added), nan=np.inf)))
    inputs = f" for {whose}'s inputs" if whose else ""
    exact = "" if truth is None else f"; the exact value{inputs} is {truth[at]:.9g}"
    first, second = against(flat(a)[at], flat(b)[at]).split(" against ")
    return f"{_place(at, a)}A has {first} and B has {second}{exact}."


def by_estimate(a: Sequence[Array], b: Sequence[Array]) -> Judgement:
    found = []
    for first, second in zip(a, b, strict=True):
        if first.shape != second.shape or first.complex != second.complex:
            return different_shapes(first.shape, second.shape)
        verdict, gap = yardstick.estimated(first, second), distance(flat(first), flat(second))
        notes = () if verdict == Verdict.ROUNDING else (_largest(first, second, gap),)
        kind = Kind.ROUNDING if verdict == Verdict.ROUNDING else Kind.KERNEL
        found.append(Judgement(verdict, kind, notes, added=relative(gap, flat(first))))
    return _worst(found)


def different_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> Judgement:
    note = f"The result is {text.shape_text(a)} in A and {text.shape_text(b)} in B."
    return Judgement(Verdict.BUG, Kind.SHAPE, (note,))


def _reproduced(expression: Expression, here: list[Array] | None) -> bool:
    recorded = _recorded(expression)
    return here is not None and all(
        x.format == y.format and np.array_equal(x.bits, y.bits) for x, y in zip(here, recorded, strict=True)
    )


def _may_round_terms(step: Step) -> bool:
    """An op such as x + alpha * y may round each term to 16 bits: PyTorch's kernels without FMA do."""
    narrow = step.outputs[0].dtype in ("float16", "bfloat16")
    return narrow and len(step.inputs) > 1 and trace.is_pointwise(step.op)


def same_op(a: Expression, b: Expression, same_inputs: bool) -> Judgement | None:
    """None if the op added nothing: one kernel, this PyTorch's, gives both results from their inputs."""
    here = [] if same_inputs else [yardstick.run_here(side) for side in (a, b)]
    if here and _reproduced(a, here[0]) and _reproduced(b, here[1]):
        return None
    gots_a, gots_b = _recorded(a), _recorded(b)
    for x, y in zip(gots_a, gots_b, strict=True):
        if x.shape != y.shape:
            found = different_shapes(x.shape, y.shape)
            return found if same_inputs else found.but(Verdict.INCONCLUSIVE, Kind.SHAPE)
    same_types = [v.dtype for v in a.results] == [v.dtype for v in b.results]
    first = Yardstick.of(a, a.tensors())
    second = first if same_inputs and same_types else Yardstick.of(b, b.tensors())
    if first is not None and second is not None:
        # Dtypes that differ already in the inputs were judged where they parted.
        types = [[value.dtype for value in side.leaves.values()] for side in (a, b)]
        found = _outputs(gots_a, gots_b, first, second, None, types[0] == types[1] and not same_types)
        if found.kind == Kind.KERNEL and _may_round_terms(a.ordered[0]):
            first, second = (Yardstick.of(side, side.tensors(), round_inputs=True) for side in (a, b))
            if (
                first
                and second
                and _outputs(gots_a, gots_b, first, second, None, False).kind == Kind.ROUNDING
            ):
                return dataclasses.replace(found, verdict=Verdict.ROUNDING, kind=Kind.ROUNDING, notes=())
        return found
    found = (
        dataclasses.replace(by_estimate(gots_a, gots_b), added=None) if here else by_estimate(gots_a, gots_b)
    )
    if found.verdict == Verdict.ROUNDING:
        return found.but(Verdict.ROUNDING, Kind.ROUNDING, _ESTIMATE)
    if here and here[0] is not None and here[1] is not None:
        own = _worst([by_estimate(here[0], gots_a), by_estimate(here[1], gots_b)])
        if own.verdict == Verdict.ROUNDING:
            return own.but(Verdict.ROUNDING, Kind.ROUNDING, _ESTIMATE)
    if a.ordered[0].name in ops.AMBIGUOUS:
        return found.but(
            Verdict.INCONCLUSIVE, Kind.UNJUDGED, "Its result is defined only up to a sign or an order."
        )
    if not same_inputs:
        why = "Its inputs differ and it has no exact value here, so what it added is unknown."
        return found.but(Verdict.INCONCLUSIVE, Kind.UNJUDGED, why)
    return found.but(found.verdict, found.kind, _ESTIMATE)


def other_ops(a: Expression, b: Expression, crossed: Sequence[Tensor] | None) -> Judgement:
    """`crossed` has B's values for the inputs of `a`, or is None if they are the same as A's."""
    gots_a, gots_b = _recorded(a), _recorded(b)
    first, second = Yardstick.of(a, a.tensors()), Yardstick.of(b, b.tensors())
    cross = first if crossed is None else Yardstick.of(a, crossed)
    if first is None or second is None or cross is None:
        found = by_estimate(gots_a, gots_b)
        if found.verdict == Verdict.ROUNDING:
            return found.but(Verdict.ROUNDING, Kind.ROUNDING, _ESTIMATE)
        return found.but(Verdict.INCONCLUSIVE, Kind.UNJUDGED, "There is no exact value for these ops here.")
    return _outputs(gots_a, gots_b, first, second, cross, True)


def _outputs(
    a: Sequence[Array],
    b: Sequence[Array],
    first: Yardstick,
    second: Yardstick,
    cross: Yardstick | None,
    narrowing: bool,
) -> Judgement:
    """`narrowing` is whether one side may have lost precision by its dtypes or its formula."""
    found = [_output(k, a[k], b[k], first, second, cross, narrowing) for k in range(len(a))]
    for k, judgement in enumerate(found):
        # Attention in bfloat16 keeps a float32 log-sum-exp for its gradient, and needs no more bits of it.
        wider = a[0].format.is_float and a[k].format.is_float and a[k].format.bits > a[0].format.bits
        slight = wider and (judgement.added or 0) <= _BY_PRODUCT * a[0].format.unit_roundoff
        if slight and judgement.kind == Kind.KERNEL:
            found[k] = dataclasses.replace(judgement, verdict=Verdict.ROUNDING, kind=Kind.ROUNDING, notes=())
        elif k and judgement.verdict != Verdict.ROUNDING:
            found[k] = judgement.but(judgement.verdict, judgement.kind, f"This is about its output {k}.")
    return _worst(found)


def _with_errors(found: Judgement, errors: Sequence[Floats], truths: Sequence[Floats]) -> Judgement:
    sizes = [relative(error, truth) for error, truth in zip(errors, truths, strict=True)]
    lost = [int((~np.isfinite(error)).sum()) for error in errors]
    ranks = lost if lost[0] != lost[1] else sizes
    nearer = None if max(ranks) <= _TIE * min(ranks) else "a" if ranks[0] < ranks[1] else "b"
    error_a, error_b = (math.inf if count else size for count, size in zip(lost, sizes, strict=True))
    return dataclasses.replace(found, error_a=error_a, error_b=error_b, nearer=nearer)


def _output(
    k: int, a: Array, b: Array, first: Yardstick, second: Yardstick, cross: Yardstick | None, narrowing: bool
) -> Judgement:
    got_a, got_b, truth_a, truth_b = flat(a), flat(b), first.truths[k], second.truths[k]
    # What A's function gives on B's inputs: up to there the difference is inherited.
    carried = truth_b if cross is None else cross.truths[k]
    inherited, changed = distance(truth_a, carried), distance(carried, truth_b)
    added = distance(inherited, distance(got_a, got_b))
    found = Judgement(
        Verdict.ROUNDING,
        Kind.ROUNDING,
        inherited=relative(inherited, truth_a),
        added=relative(added, truth_a),
        equivalent=bool(np.isfinite(changed).all()) and relative(changed, truth_b) <= _SAME_FUNCTION,
    )
    if cross is not None and (verdict := _formulas(k, changed, cross, second)) != Verdict.ROUNDING:
        return found.but(verdict, Kind.OPS, _largest(a, b, changed))

    errors = distance(truth_a, got_a), distance(truth_b, got_b)
    # In float64 the truth is only one more rounded result, which cannot rank two that are as good.
    plain, found = found, _with_errors(found, errors, (truth_a, truth_b))
    passed = plain if first.double and second.double else found
    exact = None if inherited.any() else truth_a
    special = _special_changes(k, a, b, first, second)
    if special.any():
        count = f"{special.sum():,} of {special.size:,} values changed between a number, an infinity and NaN."
        found = dataclasses.replace(found, added=math.inf)
        return found.but(Verdict.BUG, Kind.SPECIAL_VALUES, count, _largest(a, b, special * 1.0, exact))
    if narrowing and a.format.is_float:
        for side, error, other in (("A", errors[0], second), ("B", errors[1], first)):
            if rms(error) > _COARSER * rms(other.allowed(k)):
                notes = [f"{side} rounds far more coarsely than the other run's dtypes and formula allow."]
                if a.format != b.format:
                    notes.append(f"The result is {a.dtype_name} in A and {b.dtype_name} in B.")
                return found.but(Verdict.BUG, Kind.PRECISION, *notes, _largest(a, b, added, exact))

    verdicts = first.verdict(k, a), second.verdict(k, b)
    outside = [side for side, verdict in zip("AB", verdicts, strict=True) if verdict != Verdict.ROUNDING]
    if not outside:
        return passed
    # A flaw that both kernels have is no drift, so B's error is also judged with A's taken off.
    own = distance(*errors)
    shared = np.isfinite(own).all() and rms(own) <= min(map(rms, errors))
    if shared and second.verdict(k, as_bits(truth_b + own)) == Verdict.ROUNDING:
        return passed.but(Verdict.ROUNDING, Kind.ROUNDING, _BOTH_OFF)
    verdict = max(verdicts, key=_SEVERITY.__getitem__)
    if len(outside) == 2 and a.format.is_float and max(map(rms, errors)) <= _ALIKE * min(map(rms, errors)):
        # The contract fits neither kernel, as when both round a factor to the tensor's dtype.
        rough = yardstick.against_floor(a.format, truth_b, truth_b + own)
        if rough != Verdict.BUG:
            kind = Kind.ROUNDING if rough == Verdict.ROUNDING else Kind.KERNEL
            return passed.but(rough, kind, _BOTH_OFF, "Rounding was estimated from its dtype and scale.")
    why = f"{' and '.join(outside)} {'are' if len(outside) > 1 else 'is'} outside the rounding budget"
    why += "." if verdict == Verdict.BUG else ", but not far, and the budget of this op is only an estimate."
    index = "AB".index(outside[0])
    with np.errstate(all="ignore"):
        excess = np.where(errors[index] == 0, 0, errors[index] / (first, second)[index].allowed(k))
    truth = (truth_a, truth_b)[index]
    return found.but(
        verdict, Kind.KERNEL, why, _largest(a, b, excess, truth, "" if exact is truth_a else outside[0])
    )


def _formulas(k: int, changed: Floats, cross: Yardstick, second: Yardstick) -> Verdict:
    """Whether the exact values of two formulas on the same inputs are within either one's rounding."""
    if not changed.any() or (
        not second.double
        and (np.abs(changed) <= _SAME_FUNCTION * np.nan_to_num(np.abs(second.truths[k]), posinf=0)).all()
    ):
        return Verdict.ROUNDING
    verdicts = second.verdict(k, as_bits(cross.truths[k])), cross.verdict(k, as_bits(second.truths[k]))
    return min(verdicts, key=_SEVERITY.__getitem__)


def _special_changes(k: int, a: Array, b: Array, first: Yardstick, second: Yardstick) -> np.ndarray:
    """Where just one run has a number, an infinity or NaN, and neither inputs nor rounding can be why.

    The contract lets a kernel saturate or not, but going from one to the other changes a program's results.
    """

    def sort(values: Floats) -> Floats:
        return np.where(np.isfinite(values), 0.0, values)

    differing = distance(sort(flat(a)), sort(flat(b))) != 0
    if not differing.any():
        return np.asarray(differing)
    format = min(a.format, b.format, key=lambda f: f.max)
    edge = format.max + float(format.ulp(format.max)) / 2 if format.bits < 64 else np.inf
    truth_a, truth_b = first.truths[k], second.truths[k]
    sigma = np.maximum(first.sigma(k), second.sigma(k))
    with np.errstate(all="ignore"):
        alike = (distance(sort(truth_a), sort(truth_b)) == 0) & (
            (abs(truth_a) >= edge) == (abs(truth_b) >= edge)
        )
        in_doubt = np.isinf(sigma) | (abs(abs(truth_a) - edge) < SIGMAS * sigma)
    return np.asarray(differing & alike & ~in_doubt)
