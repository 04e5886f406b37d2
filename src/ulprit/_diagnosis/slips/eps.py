"""An eps of another size, or on the other side of a root."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import fit_number
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node

_FIX = "use the reference's eps, and add it in the same place."
# A larger constant is a term in its own right.
_LARGEST = 1e-2
# The place has nothing free, so it wins over a size that fits as well; and both win over any other constant.
_FITTED = 0.05


def _is_root(node: Node | None) -> bool:
    return node is not None and injection.computes(node, torch.sqrt, torch.rsqrt)


def _place(failure: FailedOutput, node: Node) -> str | None:
    """For the addition of a small constant beside a root: which side it is on."""
    eps, tape = node.arguments.get("other"), failure.tape
    if not (
        node.rule.addition and not node.rule.subtracts and isinstance(eps, float) and 0 < eps <= _LARGEST
    ):
        return None
    if any(map(_is_root, tape.readers(node))):
        return "inside"
    source = tape.source(node, node.inputs[0])
    while source is not None and (source.kind is Kind.CAST or source.rule.scales):
        source = tape.source(source, source.inputs[0])
    return "outside" if _is_root(source) else None


def _outside(node: Node, a: Arguments) -> list[Tensor]:
    return [(a["self"].sqrt() + a["other"]).square()]


def _inside(node: Node, a: Arguments) -> list[Tensor]:
    return [(a["self"].square() + a["other"]).sqrt()]


def _as_floor(node: Node, a: Arguments) -> list[Tensor]:
    return [a["self"].clamp_min(a["other"])]


def size_and_place(failure: FailedOutput) -> Iterator[Hypothesis]:
    alike: dict[tuple[str, float], list[Node]] = {}
    for node in injection.computing(failure):
        if place := _place(failure, node):
            alike.setdefault((place, node.arguments["other"]), []).append(node)
    for (place, eps), nodes in alike.items():
        other, moved = ("outside", _outside) if place == "inside" else ("inside", _inside)
        changes = {
            f"eps is added {other} the square root, not {place}: adding it there": moved,
            "eps is a lower bound, and is not added: using it so": _as_floor,
        }
        # Where all that is wrong is NaN or infinite, the eps is a guard, and its size cannot be told.
        for site in injection.together_and_apart(nodes) if failure.errors.any() else ():
            location = site[0].location
            for said, compute in changes.items():
                yield Hypothesis(Cause.WRONG_FORMULA, said, _FIX, failure.replay(site, compute), location)
            fitted = fit_number(
                failure, functools.partial(injection.on_scalar, failure, site, "other"), eps, eps / 8
            )
            if fitted is not None:
                said = f"eps is {fitted.value:.6g}, not {eps:.6g}: using that"
                yield Hypothesis(Cause.WRONG_FORMULA, said, _FIX, fitted.prediction, location, _FITTED)


EXPERIMENTS = [Experiment(Rank.SLIP, size_and_place)]
