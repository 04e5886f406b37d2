"""A quantiser's scale that is inverted, used before it is rounded, or rounded by another MX rule."""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._diagnosis.replays import takes_steps
from ulprit._error_model.survey import decides
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref

# The exponent that each rule takes from log2 of a block's largest magnitude, less the format's own. The
# largest code is 1.75 times a power of two in fp8, and 1.5 times in fp4.
_MX_RULES: dict[str, injection.Change] = {
    "floor (the OCP rule)": torch.floor,
    "ceil": torch.ceil,
    "nearest in the logarithm": torch.round,
    "ceil after dividing by fp8's largest value (rceil)": lambda u: (u - math.log2(1.75)).ceil(),
    "ceil after dividing by fp4's largest value (rceil)": lambda u: (u - math.log2(1.5)).ceil(),
    "floor after rounding to e4m3's precision (even)": lambda u: (u - math.log2(1 - 2**-5)).floor(),
    "floor after rounding to e2m1's precision (even)": lambda u: (u - math.log2(1 - 2**-3)).floor(),
}
# The scale follows the maximum within this many ops, and fewer blocks than this fit several rules.
_NEAR, _LEAST_BLOCKS = 24, 4
# Of two that fit alike, a branch that was left out is likelier.
_INNER = 0.03


def _is_scale(node: Node, name: str) -> bool:
    ref = node.arguments.get(name)
    if not isinstance(ref, Ref):
        return isinstance(ref, (int, float)) and ref not in (0, 1, -1)
    return ref.real and math.prod(ref.shape) < math.prod(node.outputs[0].shape)


def inverted(failure: FailedOutput) -> Iterator[Hypothesis]:
    fix = "check whether the scale is stored as a factor or as a divisor."
    said = f"the scale is inverted: taking the reciprocal of {failure.named()}"
    yield Hypothesis(Cause.WRONG_SCALE, said, fix, 1 / failure.unchanged)
    for site in injection.by_line(node for node in injection.computing(failure) if node.rule.scales):
        for name in ("other", "self"):
            if all(_is_scale(node, name) for node in site):
                divides = site[0].rule.divides and name == "other"
                way = (
                    "multiplying by it where the reference divides"
                    if divides
                    else "dividing by it where the reference multiplies"
                )
                result = injection.on_operand(failure, site, name, lambda x: 1 / x)
                yield Hypothesis(
                    Cause.WRONG_SCALE, f"the scale is inverted: {way}", fix, result, site[0].location, _INNER
                )


def _with_codes_of_unrounded(failure: FailedOutput, cast: Node, steps: list[Node]) -> Floats | None:
    codes = {}

    def keep(node: Node, arguments: Arguments) -> list[Tensor]:
        if node.index == cast.index:
            return node.call(arguments)
        codes[node.index] = [result.clone() for result in failure.tape.call(node, arguments)]
        return codes[node.index]

    if failure.replay([cast, *steps], keep) is None:
        return None
    return failure.replay(steps, lambda node, arguments: codes.get(node.index) or node.call(arguments))


def unrounded(failure: FailedOutput) -> Iterator[Hypothesis]:
    fix = "round the scale to its stored format first, and compute the codes from that."
    for cast in failure.program.nodes:
        if cast.kind is not Kind.CAST or not cast.rounds or cast.last:
            continue
        made = cast.outputs[0]
        later = (node for node in failure.program.nodes if node.index > cast.index and node.outputs)
        steps = [
            n
            for n in later
            if decides(n) or takes_steps(n)
            if math.prod(n.outputs[0].shape) > math.prod(made.shape)
        ]
        if steps and made.format.bits <= 16:
            said = f"the scale is used unrounded: making the codes before its cast to {made.format}"
            yield Hypothesis(
                Cause.WRONG_SCALE, said, fix, _with_codes_of_unrounded(failure, cast, steps), cast.location
            )


def _mx_rule(failure: FailedOutput, at: int) -> str | None:
    """The rule by which a power of two, or its exponent, follows from this maximum."""
    nodes = failure.program.nodes
    top = failure.tape.result(nodes[at])
    if (
        top is None
        or not top.is_floating_point()
        or (usable := (top > 0) & top.isfinite()).sum() < _LEAST_BLOCKS
    ):
        return None
    logarithm = top[usable].log2()
    for node in nodes[at + 1 : at + _NEAR]:
        value = failure.tape.result(node)
        if value is None or value.numel() != top.numel() or value.is_complex():
            continue
        value = value.reshape(top.shape)[usable].double()
        for exponent, (name, rule) in itertools.product((value.log2(), -value.log2()), _MX_RULES.items()):
            rest = exponent - rule(logarithm)
            if rest[0] == rest[0].round() and (rest == rest[0]).all() and rest.isfinite().all():
                return name
    return None


def _by_other_rule(stated: str, other: str, top: Tensor) -> Tensor:
    """The maximum, moved by whole binades so that the reference's rule gives the other rule's exponent."""
    return top * (_MX_RULES[other](top.log2()) - _MX_RULES[stated](top.log2())).nan_to_num(0).exp2()


def mx_rules(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = failure.program.nodes
    rules = {node.index: _mx_rule(failure, at) for at, node in enumerate(nodes) if node.rule.maximum}
    for stated in dict.fromkeys(filter(None, rules.values())):
        site = [node for node in nodes if rules.get(node.index) == stated]
        for other in (name for name in _MX_RULES if name != stated):
            said = f"the MX scale's rounding rule is {other}, not {stated}: using that rule"
            result = injection.on_results(failure, site, functools.partial(_by_other_rule, stated, other))
            yield Hypothesis(
                Cause.WRONG_SCALE,
                said,
                "round the scale's exponent as the reference does.",
                result,
                site[0].location,
            )


EXPERIMENTS = [
    Experiment(Rank.SLIP, mx_rules),
    Experiment(Rank.SLIP, unrounded),
    Experiment(Rank.EDIT, inverted),
]
