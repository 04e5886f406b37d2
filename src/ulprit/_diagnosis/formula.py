"""wrong-scale, wrong-formula and cancellation."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.case import Case
from ulprit._diagnosis.hypotheses import Hypothesis
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node
from ulprit._values import editing

# Factors are fitted to this many elements at least, or they would fit anything.
_LEAST = 4
# Enough to change every rounding at 8 bits, and too little to change a smooth error.
_JITTER = 2.0**-7
# A formula's error changes by about as much as the inputs do. A narrow sum that stalls errs mostly one way,
# so only a part of its error changes; other rounding errors change by all of themselves.
SMOOTH, ROUGH = 0.06, 0.3
# The median distance between two honest errors, in standard errors.
_HONEST_CHANGE = 1.0
_FIT_STEPS = 5
_STABLE_FIX = "use a stable formula: subtract the mean before squaring, and use log1p and expm1 near zero."


def _factors(case: Case, axes: tuple[int, ...]) -> Floats:
    """Least squares in standard errors, over the given axes."""
    usable = np.isfinite(case.got) & np.isfinite(case.truth) & (case.unit < math.inf)
    got, truth = (np.where(usable, x / case.unit, 0).reshape(case.shape) for x in (case.got, case.truth))
    factors = (got * truth).sum(axes, keepdims=True) / (truth * truth).sum(axes, keepdims=True)
    return np.asarray(np.nan_to_num(factors, nan=1))


def scale(case: Case) -> Iterator[Hypothesis]:
    rank = len(case.shape)
    choices = {
        "": tuple(range(rank)),
        "row": (rank - 1,),
        "column": tuple(range(rank - 1)),
        "slice": tuple(range(1, rank)),
    }
    for part, axes in choices.items():
        length = math.prod(case.shape[axis] for axis in axes) if rank else 1
        if (part and rank < 2) or len(case.got) - len(case.got) // max(length, 1) < _LEAST - 1:
            continue
        factors = _factors(case, axes)
        # Rows that are lost, or a few that are wrong among right ones, are another fault.
        if (factors == 0).any() or (
            part
            and 2 * case.bad.any() * np.mean(np.abs(factors - 1) > 0.01 * np.abs(factors - 1).max())
            < case.bad.any()
        ):
            continue
        low, high = f"{factors.min():.6g}", f"{factors.max():.6g}"
        by = f"a factor for each {part}, from {low} to {high}" if low != high else low
        diagnosis = Diagnosis(
            cause=Cause.WRONG_SCALE,
            evidence=f"the kernel's output is the right answer times {by}.",
            fix=(
                "check the divisor and the scale: the count, an eps, n against "
                "n - 1, padding that is counted."
            ),
        )
        spread = np.broadcast_to(factors, case.shape).reshape(-1)
        yield Hypothesis(diagnosis, case.truth * spread, 0.3 if factors.size > 1 else 0.03, np.abs(spread))


def _passing_through(name: str, node: Node, arguments: Arguments) -> list[Tensor]:
    return [arguments[name].double().expand(node.outputs[0].shape).clone()]


def omissions(case: Case) -> Iterator[Hypothesis]:
    """The reference with one op left out."""
    for node in case.program.nodes:
        source = node.arguments.get("self")
        if node.kind is Kind.CAST or len(node.outputs) != 1 or source not in node.inputs or node.within:
            continue
        if not (
            source.real and source.dtype == node.outputs[0].dtype and source.shape == node.outputs[0].shape
        ):
            continue
        result = injection.replace(case, [node], functools.partial(_passing_through, "self"))
        cause, fix = Cause.WRONG_FORMULA, f"apply {node.name} as the reference does."
        if node.rule.masks_region:
            cause = Cause.WRONG_REGION
        elif node.rule.saturates and case.allowance.format.bits <= 8:
            cause, fix = Cause.OVERFLOW, "clamp to the output's range before the cast."
        evidence = f"leaving {node.name} out of the reference reproduces the kernel's output."
        yield Hypothesis(Diagnosis(cause=cause, evidence=evidence, fix=fix, location=node.location), result)


def constants(case: Case) -> Iterator[Hypothesis]:
    """The reference with another value for one constant, found by the secant method."""
    for site in injection.sites(case):
        for name, stated in injection.scalars(site[0]).items():
            value, prediction, step = stated, case.truth, stated / 8
            for _ in range(_FIT_STEPS):
                moved = injection.on_scalar(case, site, name, value + step)
                if moved is None:
                    break
                slope, left = (
                    np.nan_to_num(x / case.unit, posinf=0, neginf=0)
                    for x in (moved - prediction, case.got - moved)
                )
                value, prediction = value + step, moved
                step *= float(slope @ left / (slope @ slope))
                if not 1e-9 * abs(value) < abs(step) < math.inf:
                    break
            diagnosis = Diagnosis(
                cause=Cause.WRONG_FORMULA,
                evidence=f"changing the constant {stated:.6g} to {value:.4g} reproduces the kernel's output.",
                fix="use the reference's constant.",
                location=site[0].location,
            )
            yield Hypothesis(diagnosis, prediction, 0.1)


def _is_staircase(case: Case) -> bool:
    """Whether the bad elements lie on a grid too coarse for a small change to leave."""
    telling = case.bad & np.isfinite(case.got) & np.isfinite(case.truth) & (case.got != 0)
    got, truth = case.got[telling], case.allowance.nearest(case.truth)[telling]
    steps = len(np.unique(got))
    if steps <= 2 or case.allowance.discrete:
        return False

    def lowest_bit(values: Floats) -> float:
        units = (values / case.allowance.format.ulp(values)).astype(np.int64)
        return float(np.median(units & -units))

    return 4 * steps < len(np.unique(truth)) or lowest_bit(got) >= 4 * max(lowest_bit(truth), 1)


def roughness(case: Case) -> float | None:
    """The share of the errors that a small change of the inputs alters; see `SMOOTH`."""
    rng = np.random.default_rng(0)
    if _is_staircase(case):
        return 1.0

    def jitter(format_eps: float, x: Floats) -> Floats:
        spread = np.std(x[np.isfinite(x)]) or math.inf
        step = np.maximum(_JITTER * np.minimum(np.abs(x), spread), format_eps * np.abs(x))
        return np.where(
            np.isfinite(x), x + step * rng.uniform(0.5, 1.5, x.shape) * rng.choice((-1, 1), x.shape), x
        )

    call = case.call
    for name, array in editing.float_arguments(call).items():
        call = editing.edited(call, functools.partial(jitter, editing.format_of(array).eps), [name])
    outputs = case.outputs_on(call)
    if outputs is None or not case.errors.any():
        return None
    again = np.nan_to_num((outputs[0] - outputs[1]) / case.unit, nan=0, posinf=0, neginf=0)
    telling = case.bad & (case.errors != 0)
    if telling.sum() >= _LEAST:
        change = np.maximum(np.abs(again - case.errors)[telling] - _HONEST_CHANGE, 0)
        return float(np.median(change / np.abs(case.errors[telling])))
    # Faint errors are mixed with honest noise, of energy 1 at most, which does not come back.
    before = float(np.mean(case.errors**2))
    changed = 1 - float(np.mean(again * case.errors)) / max(before - 1, before / 20)
    # This estimate is too coarse to tell a little from none.
    return changed if changed >= ROUGH else 0.0


def other_formula() -> Diagnosis:
    return Diagnosis(
        cause=Cause.WRONG_FORMULA,
        evidence=(
            "the errors are smooth in the inputs, which rounding errors are not, and no "
            "factor, region or narrowed value reproduces them."
        ),
        fix="compare the kernel's formula and constants with the reference's.",
    )


def offset_cancellation(case: Case) -> Diagnosis | None:
    """The answer does not depend on an offset, but the error does."""
    arrays = {name: editing.values_of(array) for name, array in editing.float_arguments(case.call).items()}
    offsets = {
        name: float(np.median(x))
        for name, x in arrays.items()
        if x.size > 1 and abs(np.median(x)) > np.std(x) / 2
    }
    for names in [[name] for name in offsets] + [list(offsets)] * (len(offsets) > 1):
        offset = offsets[names[0]]
        centred = case.rerun(case.edit(functools.partial(np.add, -offset), names))
        if centred is None or not centred.passes:
            continue
        if np.median(np.abs(centred.truth - case.truth) / case.allowed) < 4 and 2 * case.lost.sum() <= len(
            case.got
        ):
            evidence = (
                f"taking {offset:.3g} off {' and '.join(names)} leaves the answer "
                "as it is, and removes the errors."
            )
            return Diagnosis(cause=Cause.CANCELLATION, evidence=evidence, fix=_STABLE_FIX)
    return None


def small_answer_cancellation(case: Case, smooth: bool) -> Diagnosis | None:
    """Errors of one absolute size, that matter only where the answer is small."""
    error, size = np.abs(case.got - case.truth), np.abs(case.truth)
    bad = case.bad & np.isfinite(error)
    # An answer that is cancelled whole is off by all of itself, which is smooth.
    if not bad.any() or (smooth and 2 * (case.got[bad] == 0).sum() <= bad.sum()):
        return None
    step = float(error[bad].max())
    ordinary = case.rerun(case.edit(lambda x: np.sign(x) * np.random.default_rng(0).uniform(0.5, 1, x.shape)))
    large = size > max(4 * np.median(size[bad]), np.nanquantile(size, 0.9))
    fine_when_large = large.any() and not case.bad[large].any()
    if fine_when_large or (ordinary is not None and ordinary.passes and step < np.median(ordinary.allowed)):
        evidence = (
            f"the errors are at most {step:.2g} whatever the answer, and matter only where it "
            "is small: it is the difference of larger values."
        )
        return Diagnosis(cause=Cause.CANCELLATION, evidence=evidence, fix=_STABLE_FIX)
    return None
