"""overflow, underflow and special-values."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.case import Case, Mask
from ulprit._diagnosis.hypotheses import Hypothesis
from ulprit._diagnosis.injection import FLOAT16, FLOAT32
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape import rounding
from ulprit._tape.nodes import Node
from ulprit._values.editing import float_arguments, values_of
from ulprit.formats import Format

_FIXES = {
    Cause.OVERFLOW: (
        "keep that value in a wider format, or scale it first (subtract the maximum, divide by the largest)."
    ),
    Cause.UNDERFLOW: "keep that value in a wider format, or scale it up first, and do not flush subnormals.",
}
_GUARD = "handle that case as the reference does: guard the division or the maximum, and let NaN through."
_SHIFTS = (1, 2, 4, 6, 8, 12, 16, 24, 40, 64, 96)
# An error this many times its allowance does not come and go by chance.
_CLEAR = 4.0
_SPECIAL: dict[str, Callable[[Floats], Mask]] = {
    "infinities and NaNs": lambda x: ~np.isfinite(x),
    "zeros": lambda x: x == 0,
}


def _left_range(
    cause: Cause, evidence: str, location: str | None = None, contract: str | None = None
) -> Diagnosis:
    return Diagnosis(cause=cause, evidence=evidence, fix=_FIXES[cause], location=location, contract=contract)


def _extents(case: Case) -> dict[int, tuple[float, float]]:
    """The smallest nonzero and the largest finite magnitude in each node. A mean holds a sum."""
    extents = {}

    def measure(node: Node, arguments: Arguments) -> list[Tensor]:
        results = node.call(arguments)
        if node.outputs and node.outputs[0].real and results[0].numel():
            size = results[0].abs().nan_to_num(0, 0)
            extents[node.index] = (
                float(size.where(size > 0, math.inf).min()),
                float(size.max()) * _count(node),
            )
        return results

    case.replay(measure)
    return extents


def _count(node: Node) -> float:
    return math.prod(node.inputs[0].shape) / max(math.prod(node.outputs[0].shape), 1) if node.rule.mean else 1


def _limit(format: Format, count: float, rounded: bool, x: Tensor) -> Tensor:
    return rounding.quantize(x * count, format, rounded=rounded) / count


def _saturate(format: Format, x: Tensor) -> Tensor:
    return x if x.is_complex() else x.clamp(-format.max, format.max)


def _flush(format: Format, x: Tensor) -> Tensor:
    return x.where(x.abs() >= format.smallest_normal, 0)


def _without_maximum(format: Format, node: Node, arguments: Arguments) -> list[Tensor]:
    results = node.call(arguments)
    if node.rule.maximum:
        return [torch.zeros_like(result) for result in results]
    return [_limit(format, 1, False, results[0])]


def range_limits(case: Case) -> Iterator[Hypothesis]:
    extents, sites, output = _extents(case), injection.sites(case), case.allowance.format
    flushing = "Contract(flush_subnormals=True)"
    if not case.allowance.discrete:
        evidence = (
            f"setting the subnormal values of {case.expected.name} to zero reproduces the kernel's output."
        )
        yield Hypothesis(
            _left_range(Cause.UNDERFLOW, evidence, None, flushing),
            _flush(output, torch.from_numpy(case.truth)).numpy(),
        )
    for site in sites:
        node, found = site[0], [extents[n.index] for n in site if n.index in extents]
        low, high = min((e[0] for e in found), default=1), max((e[1] for e in found), default=1)
        what = f"the sum inside {node.title}" if node.rule.mean else f"the result of {node.title}"
        for format in (FLOAT16, FLOAT32):
            if high > format.max:
                evidence = (
                    f"{what} reaches {high:.3g}, beyond {format}'s {format.max:.5g}; limiting "
                    "it so reproduces the kernel's output."
                )
                changes = [
                    functools.partial(_limit, format, _count(node), rounded) for rounded in (False, True)
                ]
                for change in (*changes, functools.partial(_saturate, format)):
                    yield Hypothesis(
                        _left_range(Cause.OVERFLOW, evidence, node.location),
                        injection.on_results(case, site, change),
                    )
            elif low < format.smallest_normal:
                evidence = (
                    f"the result of {node.title} falls to {low:.3g}, below {format}'s normal range from "
                    f"{format.smallest_normal:.3g}; limiting it so reproduces the kernel's output."
                )
                for change, contract in (
                    (functools.partial(_limit, format, 1, False), None),
                    (functools.partial(_flush, format), flushing),
                ):
                    diagnosis = _left_range(Cause.UNDERFLOW, evidence, node.location, contract)
                    yield Hypothesis(diagnosis, injection.on_results(case, site, change))
        for name, value in injection.scalars(node).items():
            if abs(value) < FLOAT16.smallest_subnormal / 2 and FLOAT16 in injection.suspects(case):
                evidence = (
                    f"the constant {value:.3g} is zero in float16; making it "
                    "zero reproduces the kernel's output."
                )
                yield Hypothesis(
                    _left_range(Cause.UNDERFLOW, evidence, node.location),
                    injection.on_scalar(case, site, name, 0.0),
                )
    guarded = [
        node
        for site in sites
        for node in site
        if node.rule.maximum or node.rule.exponential or node.kind is Kind.SUM
    ]
    if case.lost.any() and (exp := next((node for node in guarded if node.rule.exponential), None)):
        for format in (FLOAT32, FLOAT16):
            evidence = (
                f"taking exp in {format} without subtracting the maximum first "
                "reproduces the kernel's output."
            )
            result = injection.replace(case, guarded, functools.partial(_without_maximum, format))
            yield Hypothesis(_left_range(Cause.OVERFLOW, evidence, exp.location), result)


def by_scaling(case: Case) -> Diagnosis | None:
    """A power of two changes no bit of precision, so a failure that it removes is one of range."""
    if 2 * case.lost.sum() <= case.bad.sum():
        return None
    zeros = 2 * (case.got[case.lost] == 0).sum() > case.lost.sum()
    tiny = np.median(np.abs(case.truth[case.lost])) < 2.0**-10
    ways = [(Cause.OVERFLOW, -1), (Cause.UNDERFLOW, 1)]
    for cause, sign in ways[::-1] if zeros and tiny else ways:
        for shift in _SHIFTS:
            call = case.edit(functools.partial(np.multiply, 2.0 ** (sign * shift)))
            outputs = case.outputs_on(call)
            if outputs is None:
                break
            got, truth = outputs
            # Losing an answer that the output's format holds is the symptom; see where it ends.
            holds = (np.abs(truth) >= case.allowance.format.smallest_normal) & (
                np.abs(truth) < case.allowance.format.max
            )
            if (holds & ((got == 0) | ~(np.abs(got) < case.allowance.format.max)) & case.lost).any():
                continue
            if zeros and 2 * (holds & case.lost).sum() < case.lost.sum() and cause == Cause.OVERFLOW:
                break
            scaled = case.rerun(call)
            if scaled is not None and scaled.passes:
                symptom = "zero" if zeros else "not finite, or saturated,"
                evidence = (
                    f"the bad elements are {symptom} although the answer fits, and the kernel "
                    f"passes on the inputs times 2^{sign * shift}."
                )
                return _left_range(cause, evidence)
            if scaled is None or 2 * scaled.lost.sum() <= scaled.bad.sum():
                break
    return None


def _ordinary(test: Callable[[Floats], Mask], x: Floats) -> Floats:
    rng, usual = np.random.default_rng(0), x[np.isfinite(x) & (x != 0)]
    return np.where(test(x), rng.choice(usual, x.shape) if usual.size else rng.uniform(0.5, 1, x.shape), x)


def special_values(case: Case) -> Diagnosis | None:
    if case.ratios.max(initial=0) < _CLEAR:
        return None
    if np.isnan(case.truth[case.bad]).all():
        return Diagnosis(
            cause=Cause.SPECIAL_VALUES,
            evidence="the kernel is wrong only where the reference is NaN.",
            fix=_GUARD,
        )
    for kind, test in _SPECIAL.items():
        names = [name for name, array in float_arguments(case.call).items() if test(values_of(array)).any()]
        other = case.rerun(case.edit(functools.partial(_ordinary, test), names)) if names else None
        if other is not None and other.passes:
            evidence = (
                f"the kernel passes once the {kind} in {' and '.join(names)} are replaced by ordinary values."
            )
            return Diagnosis(cause=Cause.SPECIAL_VALUES, evidence=evidence, fix=_GUARD)
    return None


def empty_rows(case: Case) -> Diagnosis | None:
    """For a failure that no scaling removes."""
    got, truth = case.got[case.bad], case.truth[case.bad]
    if not len(got) or not ((np.isnan(got) & (truth == 0)) | np.isinf(truth)).all():
        return None
    evidence = (
        "the kernel is wrong only where the answer is exactly zero or "
        "infinite, as on an empty row, at any scale."
    )
    return Diagnosis(cause=Cause.SPECIAL_VALUES, evidence=evidence, fix=_GUARD)
