"""wrong-formula: another function is computed."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection, observations, roughness
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.dependencies import dependencies
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import fit_number
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref
from ulprit._values import editing

# A constant is fitted, so it must fit better than a change with nothing free.
_FITTED = 0.1
# Of two that fit alike, a value out of range is likelier than an op that was forgotten.
_OMITTED = 0.02
# Among this many elements, chance gives a correlation below that one.
_MANY, _RELATED = 128, 0.25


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
    if (guards or (node.rule.absorbs and node.kind is Kind.MOVE)) and failure.without_numbers:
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


def _kept_operands(node: Node) -> Iterator[tuple[str, Ref]]:
    """Those that may come out unchanged where the kernel lacks the op."""
    either = (node.rule.addition or node.rule.scales) and not (node.rule.subtracts or node.rule.divides)
    first = "grad_output" if node.rule.backward else "self"
    for name in (first, "other") if either or node.rule.replaces else (first,):
        kept, made = node.arguments.get(name), node.outputs[0]
        if isinstance(kept, Ref) and kept.real and (kept.dtype, kept.shape) == (made.dtype, made.shape):
            yield name, kept


def omissions(failure: FailedOutput) -> Iterator[Hypothesis]:
    """The reference with one op left out, in one place or in every turn of a loop."""
    nodes = [
        node
        for node in failure.program.nodes
        if node.kind is not Kind.CAST and len(node.outputs) == 1 and not node.rule.duplicates
    ]
    loops = [site for site in injection.by_line(nodes) if len(site) > 2]
    for site in [*loops, *([node] for node in nodes)]:
        node = site[0]
        for name, kept in _kept_operands(node):
            if all(name in dict(_kept_operands(other)) for other in site):
                cause, fix, penalty = _left_out(failure, node, kept)
                result = failure.replay(site, functools.partial(_passing_through, name))
                said = f"leaving {node.title} out of the reference"
                yield Hypothesis(cause, said, fix, result, node.location, penalty)


def terms(failure: FailedOutput) -> Iterator[Hypothesis]:
    """One term of an addition with the other sign, or with a weight once too often."""
    floats = editing.float_arguments(failure.call)
    weights = {
        name: torch.from_numpy(editing.values_of(a)) for name, a in floats.items() if len(a.shape) == 1
    }
    fix = "compare that term with the reference's."
    for site in injection.sites(failure):
        node = site[0]
        for name, which in (("other", "second"), ("self", "first")) if node.rule.addition else ():
            if not all(isinstance(each.arguments[name], Ref) for each in site):
                continue
            factors: dict[str, Tensor | float] = {"-1": -1.0}
            factors |= {
                failure.named(k): w for k, w in weights.items() if w.shape == node.outputs[0].shape[-1:]
            }
            for what, factor in factors.items():
                result = injection.on_operand(failure, site, name, functools.partial(torch.mul, other=factor))
                said = f"multiplying the {which} term of {node.title} by {what}"
                yield Hypothesis(Cause.WRONG_FORMULA, said, fix, result, node.location, _OMITTED)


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
    """An argument that no element follows, although some should."""
    push = failure.once(dependencies).ignored
    if push is None:
        return
    rng = np.random.default_rng(0)
    outputs = failure.outputs_on(
        failure.edit(lambda x: x + rng.uniform(0.5, 1, x.shape) * (np.abs(x) + 1), [push.name])
    )
    if outputs is not None and np.array_equal(outputs[0], failure.got, equal_nan=True):
        evidence = (
            f"changing all of {failure.named(push.name)} changes the answer, but not the kernel's output."
        )
        yield Diagnosis(cause=Cause.WRONG_FORMULA, evidence=evidence, fix="add the term that is missing.")


def _is_unrelated(failure: FailedOutput) -> bool:
    """Whether the output has nothing of the answer in it, as when it is made of other elements."""
    usable = failure.bad & np.isfinite(failure.got + failure.truth)
    got, truth = failure.got[usable], failure.truth[usable]
    if len(got) < _MANY or usable.mean() < 1 / 2 or not (got.std() and truth.std()):
        return False
    return bool(abs(np.corrcoef(got, truth)[0, 1]) < _RELATED)


def smooth(failure: FailedOutput) -> Iterator[Diagnosis]:
    """By now no argument is ignored or misplaced, and no range, factor or region explains the errors."""
    if failure.without_numbers or not roughness.is_smooth(failure) or roughness.is_noisy(failure):
        return
    if not _is_unrelated(failure):
        evidence = (
            "the errors hardly change with the last bits of the inputs, so another function is computed."
        )
        yield Diagnosis(
            cause=Cause.WRONG_FORMULA,
            evidence=" ".join([evidence, *observations.which_inputs(failure)]),
            fix="compare the kernel's formula and constants with the reference's.",
        )


EXPERIMENTS = [
    Experiment(Rank.EDIT, omissions),
    Experiment(Rank.EDIT, terms),
    Experiment(Rank.FITTED, constants),
    Experiment(Rank.TERM, missing_term),
    Experiment(Rank.SMOOTH, smooth),
]
