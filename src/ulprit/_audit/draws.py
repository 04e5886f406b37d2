"""Random ops have no exact value. What can be judged is whether each draw is possible at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Draw
from ulprit._aten.schemas import Schema
from ulprit._aten.sites import CallSite
from ulprit._audit import scans
from ulprit._audit.ledger import Harm, Ledger, Story
from ulprit._audit.step import Execution, format_of
from ulprit._audit.zeros import Zeros
from ulprit._results.verdict import Cause

_REDRAW = "draw in float32, and narrow only the result of what is computed from the draws."
_FIXES = {
    Draw.EXPONENTIAL: "draw in float32, or with ulprit.safe.exponential_, which never gives zero.",
    Draw.CATEGORY: "draw from float32 probabilities, or with ulprit.safe.multinomial.",
}


def is_draw(op: Schema, arguments: Arguments) -> bool:
    """Attention and recurrent ops are marked as random for their dropout, even where it is off."""
    dropout = arguments.get("dropout_p", arguments.get("dropout", 1))
    trains = arguments.get("train", arguments.get("training")) is not False
    return op.seeded and not op.rule.given_draws and dropout != 0 and trains


def _parameter(value: Any) -> Any:
    return scans.values(value) if isinstance(value, Tensor) else value


def _uniform(step: Execution, x: Tensor) -> Tensor:
    low, high = step.arguments.get("from", 0), step.arguments.get("to", 1)
    # A bound that the dtype cannot hold is reached by rounding alone.
    lowest, highest = map(float, format_of(step.outputs[0]).round([low, high]))
    inside: Tensor = (x >= lowest) & (x <= highest) & ((x != high) | (lowest == highest))
    return inside


def _bernoulli(step: Execution, x: Tensor) -> Tensor:
    p = _parameter(step.arguments.get("p", step.arguments["self"]))
    possible: Tensor = ((x == 0) & (p < 1)) | ((x == 1) & (p > 0))
    return possible


def _multinomial(step: Execution, x: Tensor) -> Tensor:
    weights = scans.values(step.arguments["self"])
    drawn = weights.gather(-1, x.long()) > 0
    if step.arguments["replacement"]:
        return drawn
    # Without replacement, a row may have been asked for more categories than it has.
    return drawn | (torch.arange(x.shape[-1], device="cpu") >= (weights > 0).sum(-1, keepdim=True))


def _count(step: Execution, x: Tensor) -> Tensor:
    return (x >= 0) & (x == x.round())


_SUPPORTS: dict[Draw, tuple[str, Callable[[Execution, Tensor], Tensor]]] = {
    Draw.EXPONENTIAL: ("above zero and finite", lambda _, x: x > 0),
    Draw.POSITIVE: ("above zero and finite", lambda _, x: x > 0),
    Draw.SHARE: ("above zero and at most 1", lambda _, x: (x > 0) & (x <= 1)),
    Draw.TRIALS: ("a whole number from 1 up", lambda step, x: _count(step, x - 1)),
    Draw.COUNT: ("a whole number from 0 up", _count),
    Draw.UNIFORM: ("at least its lower bound and below its upper one", _uniform),
    Draw.REAL: ("finite", lambda _, x: x == x),
    Draw.BIT: ("0 or 1, whichever has a probability above zero", _bernoulli),
    Draw.CATEGORY: ("a category whose probability is above zero", _multinomial),
}


def judge(ledger: Ledger, zeros: Zeros, site: CallSite, step: Execution, tainted: bool) -> bool:
    """Says whether the op could be judged. `tainted`: its parameters are known not to be finite."""
    output, draw = step.outputs[0], step.rule.draw
    zeros.forget(output)
    if draw is Draw.INTEGER or tainted or not output.numel():
        return True
    if draw is None:
        ledger.cannot_judge(site, step.op.title, "it is random, so it has no exact value")
        return False
    if output.is_floating_point() and _plainly_inside(step):
        return True
    (support, holds), x = _SUPPORTS[draw], scans.values(output)
    impossible = ~(holds(step, x) & x.isfinite())
    if count := int(impossible.sum()):
        summary = f"It draws a value that the distribution cannot give: each must be {support}."
        story = Story(summary, step.example(scans.first(impossible), x, None), _FIXES.get(draw, _REDRAW))
        group = ledger.group(site, step, Harm.IMPOSSIBLE_DRAW, Cause.OUTSIDE_SUPPORT, lambda: story)
        group.add(count)
        if output.is_floating_point():
            zeros.remember(output, group, impossible & (x == 0))
    return True


def _plainly_inside(step: Execution) -> bool:
    """Weights are drawn by the hundred million, so their two distributions get a look without a copy."""
    draw, output = step.rule.draw, step.outputs[0]
    if draw is Draw.REAL:
        return not scans.census(output).special
    if draw is Draw.UNIFORM:
        return bool(_uniform(step, scans.values(torch.stack(output.aminmax()))).all())
    return False
