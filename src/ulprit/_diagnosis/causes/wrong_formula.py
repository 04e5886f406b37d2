"""wrong-formula: another function is computed."""

import functools
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._diagnosis import injection, roughness
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.dependencies import dependencies
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import fit_number
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref

# A constant is fitted, so it must fit better than a change with nothing free.
_FITTED = 0.1
# Of two that fit alike, a value out of range is likelier than an op that was forgotten.
_OMITTED = 0.02


def _passing_through(name: str, node: Node, arguments: Arguments) -> list[Tensor]:
    return [arguments[name].expand(node.outputs[0].shape).clone()]


def _is_factor(node: Node, kept: Ref) -> bool:
    """Whether the node multiplies `kept` by one number, or by one for each row."""
    others = [ref for ref in node.inputs if ref is not kept]
    return node.rule.scales and all(ref.shape[-1:] in ((), (1,)) for ref in others)


def _left_out(failure: FailedOutput, node: Node, kept: Ref) -> tuple[Cause, str, float]:
    """What it means that the kernel lacks this op: the cause, the fix and the penalty."""
    if node.rule.saturates and failure.allowance.format.bits <= 8:
        return Cause.OVERFLOW, "clamp to the output's range before the cast.", _OMITTED
    guards = node.rule.addition or node.rule.replaces or node.kind is Kind.KINK
    if guards and failure.bad.any() and not np.isfinite(failure.got + failure.truth)[failure.bad].any():
        # A guard that underflows to zero cannot be told from one that is missing, so both are named.
        return (
            Cause.SPECIAL_VALUES,
            f"guard against that case with {node.name}, as the reference does.",
            -_OMITTED,
        )
    cause = (
        Cause.WRONG_REGION
        if node.rule.masks_region
        else Cause.WRONG_SCALE
        if _is_factor(node, kept)
        else Cause.WRONG_FORMULA
    )
    return cause, f"apply {node.name} as the reference does.", _OMITTED


def omissions(failure: FailedOutput) -> Iterator[Hypothesis]:
    """The reference with one op left out."""
    for node in failure.program.nodes:
        if node.kind is Kind.CAST or len(node.outputs) != 1 or node.rule.duplicates:
            continue
        either = (node.rule.addition or node.rule.scales) and not (node.rule.subtracts or node.rule.divides)
        for name in ("self", "other") if either or node.rule.replaces else ("self",):
            kept, made = node.arguments.get(name), node.outputs[0]
            if (
                not isinstance(kept, Ref)
                or not kept.real
                or (kept.dtype, kept.shape) != (made.dtype, made.shape)
            ):
                continue
            cause, fix, penalty = _left_out(failure, node, kept)
            result = failure.replay([node], functools.partial(_passing_through, name))
            yield Hypothesis(
                cause, f"leaving {node.title} out of the reference", fix, result, node.location, penalty
            )


def constants(failure: FailedOutput) -> Iterator[Hypothesis]:
    """The reference with another value for one constant."""
    for site in injection.sites(failure):
        node = site[0]
        for name, stated in injection.scalars(node).items():
            if any(injection.scalars(other).get(name) != stated for other in site):
                continue
            predict = functools.partial(injection.on_scalar, failure, site, name)
            if (fitted := fit_number(failure, predict, stated, stated / 8)) is not None:
                cause = Cause.WRONG_SCALE if node.rule.scales else Cause.WRONG_FORMULA
                said = f"changing the constant {stated:.6g} to {fitted.value:.6g}"
                if node.rule.scales:
                    factor = (fitted.value / stated) ** (-1 if node.rule.divides and name == "other" else 1)
                    said += f", which multiplies the result of {node.title} by {factor:.4g},"
                fix = "use the reference's constant."
                yield Hypothesis(cause, said, fix, fitted.prediction, node.location, _FITTED)


def missing_term(failure: FailedOutput) -> Iterator[Diagnosis]:
    found = failure.once(dependencies)
    if found.ignored is not None and found.whole_axis:
        evidence = (
            f"wherever {failure.named(found.ignored.name)} is changed along axis {found.ignored.axis}, "
            "bad elements that depend on it stay as they are."
        )
        yield Diagnosis(cause=Cause.WRONG_FORMULA, evidence=evidence, fix="add the term that is missing.")


def smooth(failure: FailedOutput) -> Iterator[Diagnosis]:
    if roughness.is_smooth(failure):
        yield Diagnosis(
            cause=Cause.WRONG_FORMULA,
            evidence="the errors hardly change with the inputs' last bits, so they are not rounding.",
            fix="compare the kernel's formula and constants with the reference's.",
        )


EXPERIMENTS = [
    Experiment(Rank.EDIT, omissions),
    Experiment(Rank.FITTED, constants),
    Experiment(Rank.TERM, missing_term),
    Experiment(Rank.SMOOTH, smooth),
]
