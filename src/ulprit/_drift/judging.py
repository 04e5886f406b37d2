"""Judges what two runs made of their inputs, each against the exact value on its own inputs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import SIGMAS, Floats, as_bits
from ulprit._budget.doubts import DoubtKind
from ulprit._contract import Contract
from ulprit._drift import differences, estimates, exact
from ulprit._drift.differences import SEVERITY, Difference, largest
from ulprit._drift.exact import ExactValue, Operands, Ruling, own_operands
from ulprit._drift.expressions import Expression
from ulprit._drift.results import DriftKind
from ulprit._drift.sizes import distance, flat, relative, rms
from ulprit._results.verdict import Verdict, loosest
from ulprit._values.arrays import Array

# Two formulas are one function if they agree to this, which lets a constant be rounded to float32 twice.
SAME_FUNCTION = 2.0**-22
# Errors whose sizes are within 5% do not tell the sides apart.
_TIE = 1.05
# Errors this many times as large have lost two bits, which a few more roundings do not explain.
_COARSER = 4.0
_BOTH_OFF = "Both runs are outside the budget in the same way. What differs between them is rounding."
_ESTIMATE = "It has no budget here, so rounding was estimated from its dtype and scale."
TOO_LARGE = differences.unjudged(f"It has more than {exact.MOST_ELEMENTS:,} elements, too many for a budget.")


class _Sides(NamedTuple):
    """The exact values that two results are held to."""

    own: tuple[ExactValue, ExactValue]
    """Each run's ops on its own inputs."""
    carried: ExactValue | None = None
    """Where the ops differ: A's on B's inputs."""
    other: Callable[[int], ExactValue | None] | None = None
    """Where the ops or their dtypes differ: for a side, the other side's ops on its inputs."""


def same_op(a: Expression, b: Expression, same_inputs: bool, contract: Contract) -> Difference | None:
    """None if the op added nothing: one kernel, this PyTorch's, gives both results from their inputs."""
    here = [] if same_inputs else [exact.run_here(side) for side in (a, b)]
    if here and exact.is_reproduced(a, here[0]) and exact.is_reproduced(b, here[1]):
        return None
    for x, y in zip(a.results, b.results, strict=True):
        if x.shape != y.shape:
            found = differences.of_shapes(x.shape, y.shape)
            return found if same_inputs else found.but(Verdict.INCONCLUSIVE, DriftKind.SHAPE)
    same_types = [v.dtype for v in a.results] == [v.dtype for v in b.results]
    first = ExactValue.of(a, own_operands(a), contract)
    second = first if same_inputs and same_types else ExactValue.of(b, own_operands(b), contract)
    if not (first and second and first.has_budget and second.has_budget):
        return _same_op_by_estimate(a, b, here)

    def other(side: int) -> ExactValue | None:
        found = ExactValue.of((b, a)[side], own_operands((a, b)[side]), contract)
        return found if found and found.has_budget else None

    # Dtypes that differ already in the inputs were judged where they parted.
    types = [[value.dtype for value in side.leaves.values()] for side in (a, b)]
    narrows = types[0] == types[1] and not same_types
    return _outputs(a, b, _Sides((first, second), None, functools.cache(other) if narrows else None))


def _same_op_by_estimate(a: Expression, b: Expression, here: list[list[Array] | None]) -> Difference:
    """`here` has this PyTorch's results on each run's inputs, or is empty if those are the same."""
    found = estimates.difference(a.recorded(), b.recorded())
    found = dataclasses.replace(found, added=None) if here else found
    if found.verdict == Verdict.ROUNDING:
        return found.but(Verdict.ROUNDING, DriftKind.ROUNDING, _ESTIMATE)
    if here and here[0] is not None and here[1] is not None:
        sides = estimates.difference(here[0], a.recorded()), estimates.difference(here[1], b.recorded())
        if (own := differences.worst(sides)).verdict == Verdict.ROUNDING:
            return own.but(Verdict.ROUNDING, DriftKind.ROUNDING, _ESTIMATE)
    if a.ordered[0].rule.ambiguous:
        why = "Its result is defined only up to a sign or an order."
    elif here:
        why = "Its inputs differ and it has no exact value here, so what it added is unknown."
    else:
        return found.but(found.verdict, found.kind, _ESTIMATE)
    return found.but(Verdict.INCONCLUSIVE, DriftKind.UNJUDGED, why)


def _formulas_apart(carried: Floats, own: Floats) -> float:
    """The relative difference of two formulas' exact values on the same inputs."""
    changed = distance(carried, own)
    return relative(changed, own) if np.isfinite(changed).all() else math.inf


def other_ops(
    a: Expression, b: Expression, crossed: Sequence[Operands], contract: Contract, within: float = math.inf
) -> Difference | None:
    """`crossed` has, for each expression, the other run's values of its inputs.

    None, without the cost of any budget, if the formulas are further apart than `within`.
    """
    sides = a, b

    @functools.cache
    def own(side: int) -> ExactValue | None:
        return ExactValue.of(sides[side], own_operands(sides[side]), contract)

    @functools.cache
    def other(side: int) -> ExactValue | None:
        expression, operands = sides[1 - side], crossed[1 - side]
        if operands == own_operands(expression):
            return own(1 - side)
        return ExactValue.of(expression, operands, contract)

    def other_with_budget(side: int) -> ExactValue | None:
        return found if (found := other(side)) and found.has_budget else None

    if (second := own(1)) and (carried := other(1)):
        if max(map(_formulas_apart, carried.truths, second.truths)) > within:
            return None
        if (first := own(0)) and first.has_budget and second.has_budget and carried.has_budget:
            return _outputs(a, b, _Sides((first, second), carried, other_with_budget))
    found = estimates.difference(a.recorded(), b.recorded())
    if found.verdict == Verdict.ROUNDING:
        return found.but(Verdict.ROUNDING, DriftKind.ROUNDING, _ESTIMATE)
    return found.but(Verdict.INCONCLUSIVE, DriftKind.UNJUDGED, "There is no exact value for these ops here.")


def _outputs(a: Expression, b: Expression, sides: _Sides) -> Difference:
    ours, theirs, found = a.recorded(), b.recorded(), []
    rough = any(step.rule.rough_statistics for step in a.ordered[-1:])
    for k, (x, y) in enumerate(zip(ours, theirs, strict=True)):
        if rough and x.format != ours[0].format:
            added = distance(
                distance(sides.own[0].truths[k], sides.own[1].truths[k]), distance(flat(x), flat(y))
            )
            verdict = estimates.against_floor(ours[0].format, flat(x), flat(x) + added)
            if verdict == Verdict.ROUNDING:
                continue
        one = _output(k, x, y, sides)
        named = k and one.verdict != Verdict.ROUNDING
        found.append(one.but(one.verdict, one.kind, f"This is about its output {k}.") if named else one)
    return differences.worst(found)


def _with_errors(found: Difference, errors: Sequence[Floats], truths: Sequence[Floats]) -> Difference:
    sizes = [relative(error, truth) for error, truth in zip(errors, truths, strict=True)]
    lost = [int((~np.isfinite(error)).sum()) for error in errors]
    ranks = lost if lost[0] != lost[1] else sizes
    nearer = None if max(ranks) <= _TIE * min(ranks) else "a" if ranks[0] < ranks[1] else "b"
    error_a, error_b = (math.inf if count else size for count, size in zip(lost, sizes, strict=True))
    return dataclasses.replace(found, error_a=error_a, error_b=error_b, nearer=nearer)


def _ruled(found: Difference, ruling: Ruling, kind: DriftKind, *notes: str) -> Difference:
    doubt = [ruling.doubt.text] if ruling.doubt else []
    return found.but(ruling.verdict, kind, *notes, *doubt)


def _output(k: int, a: Array, b: Array, sides: _Sides) -> Difference:
    (first, second), gots = sides.own, (a, b)
    truths = first.truths[k], second.truths[k]
    # What A's function gives on B's inputs: up to there the difference is inherited.
    carried = truths[1] if sides.carried is None else sides.carried.truths[k]
    inherited, changed = distance(truths[0], carried), distance(carried, truths[1])
    added = distance(inherited, distance(flat(a), flat(b)))
    found = Difference(
        Verdict.ROUNDING,
        DriftKind.ROUNDING,
        inherited=relative(inherited, truths[0]),
        added=relative(added, truths[0]),
        equivalent=_formulas_apart(carried, truths[1]) <= SAME_FUNCTION,
    )
    passes = []
    if sides.carried is not None:
        passes.append(_formulas(k, changed, sides.carried, second))
        if passes[0].verdict != Verdict.ROUNDING:
            found = dataclasses.replace(found, diagnose=sides.carried.diagnosis_of(k, b))
            return _ruled(found, passes[0], DriftKind.OPS, largest(a, b, changed))

    errors = distance(truths[0], flat(a)), distance(truths[1], flat(b))
    # In float64 the truth is only one more rounded result, which cannot rank two that are as good.
    unranked, found = found, _with_errors(found, errors, truths)
    shown = None if inherited.any() else truths[0]
    rulings = first.rule(k, a), second.rule(k, b)
    # The side that fares worse, or else the one that is further off.
    side = max((0, 1), key=lambda i: (SEVERITY[rulings[i].verdict], rms(errors[i])))
    found = dataclasses.replace(found, diagnose=sides.own[side].diagnosis_of(k, gots[side]))
    notes: tuple[str, ...]
    if (special := _special_changes(k, a, b, first, second)).any():
        count = f"{special.sum():,} of {special.size:,} values changed between a number, an infinity and NaN."
        doubt = rulings[side].doubt
        excused = doubt is not None and doubt.kind in (DoubtKind.UNSTABLE, DoubtKind.RANGE)
        ruling = rulings[side] if excused else Ruling(Verdict.BUG)
        notes = count, largest(a, b, special * 1.0, shown)
        return _ruled(dataclasses.replace(found, added=math.inf), ruling, DriftKind.SPECIAL_VALUES, *notes)

    notes = ()
    if rulings[side].verdict == Verdict.ROUNDING:
        passes += rulings
    elif shared := _shared_flaw(k, errors, second):
        passes, notes = [*passes, shared], (_BOTH_OFF,)
    else:
        outside = [name for name, one in zip("AB", rulings, strict=True) if one.verdict != Verdict.ROUNDING]
        why = f"{' and '.join(outside)} {'are' if len(outside) > 1 else 'is'} outside the rounding budget."
        excess, whose = sides.own[side].excess(k, gots[side]), "AB"[side] * (shown is None)
        notes = (_ESTIMATE,) * (rulings[side].verdict != Verdict.BUG and rulings[side].doubt is None)
        worst = largest(a, b, excess, truths[side], whose)
        return _ruled(found, rulings[side], DriftKind.KERNEL, why, worst, *notes)

    # B is held to A's ops as a kernel is to its reference, which it may improve on. So A is held to B's ops
    # only if it is far coarser: the precision has then changed all the same.
    for side in (1, 0) if rms(errors[0]) > _COARSER * rms(errors[1]) else (1,):
        if not (sides.other and a.format.is_float and not notes and (reference := sides.other(side))):
            continue
        # Its errors alone are judged, since the formulas have been compared.
        passes.append(reference.rule(k, as_bits(reference.truths[k] + errors[side])))
        if passes[-1].verdict != Verdict.ROUNDING:
            notes = (f"{'AB'[side]} rounds more coarsely than the other run's dtypes and formula allow.",)
            notes += (f"The result is {a.dtype_name} in A and {b.dtype_name} in B.",) * (a.format != b.format)
            found = dataclasses.replace(found, diagnose=reference.diagnosis_of(k, gots[side]))
            return _ruled(found, passes[-1], DriftKind.PRECISION, *notes, largest(a, b, added, shown))
    if not found.equivalent:
        notes += (
            f"The formulas are {relative(changed, truths[1]):.2g} apart, which their rounding can hide.",
        )
    level = loosest(one.level for one in passes)
    found = dataclasses.replace(
        unranked if first.double and second.double else found, level=level, diagnose=None
    )
    return found.but(Verdict.ROUNDING, DriftKind.ROUNDING, *notes, *[_ESTIMATE] * (level is None))


def _shared_flaw(k: int, errors: tuple[Floats, Floats], second: ExactValue) -> Ruling | None:
    """A flaw that both runs have is no drift, so B's error is also judged with A's taken off."""
    own = distance(*errors)
    if not (np.isfinite(own).all() and rms(own) <= min(map(rms, errors))):
        return None
    ruling = second.rule(k, as_bits(second.truths[k] + own))
    return ruling if ruling.verdict == Verdict.ROUNDING else None


def _formulas(k: int, changed: Floats, carried: ExactValue, second: ExactValue) -> Ruling:
    """Whether the exact values of two formulas on the same inputs are within either one's rounding."""
    size = np.nan_to_num(np.abs(second.truths[k]), posinf=0)
    if (np.abs(changed) <= SAME_FUNCTION * size * (not second.double)).all():
        return Ruling(Verdict.ROUNDING)
    forward = carried.rule(k, as_bits(second.truths[k]))
    if forward.verdict == Verdict.ROUNDING:
        return forward
    return min(forward, second.rule(k, as_bits(carried.truths[k])), key=lambda one: SEVERITY[one.verdict])


def _special_changes(k: int, a: Array, b: Array, first: ExactValue, second: ExactValue) -> np.ndarray:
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
