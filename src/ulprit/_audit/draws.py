"""Random ops have no exact value. What can be judged is whether each draw is possible at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.schemas import Arguments
from ulprit._aten.sites import Site
from ulprit._aten.watch import Op
from ulprit._audit import scans
from ulprit._audit.ledger import Harm, Ledger, Story
from ulprit._audit.step import Step, format_of, names
from ulprit._audit.zeros import Zeros
from ulprit._results.verdict import Cause

_WHOLE_NUMBERS = names("randint randint_like randperm random")
_REDRAW = "draw in float32, and narrow only the result of what is computed from the draws."
_FIXES = {
    "exponential": "draw in float32, or with ulprit.safe.exponential_, which never gives zero.",
    "multinomial": "draw from float32 probabilities, or with ulprit.safe.multinomial.",
}


def is_draw(op: Op, arguments: Arguments) -> bool:
    """Attention and recurrent ops are marked as random for their dropout, even where it is off."""
    dropout = arguments.get("dropout_p", arguments.get("dropout", 1))
    trains = arguments.get("train", arguments.get("training")) is not False
    return op.seeded and op.name != "native_dropout" and dropout != 0 and trains


def _parameter(value: Any) -> Any:
    return scans.values(value) if isinstance(value, Tensor) else value


def _uniform(step: Step, x: Tensor) -> Tensor:
    low, high = step.arguments.get("from", 0), step.arguments.get("to", 1)
    # A bound that the dtype cannot hold is reached by rounding alone.
    lowest, highest = map(float, format_of(step.outputs[0]).round([low, high]))
    inside: Tensor = (x >= lowest) & (x <= highest) & ((x != high) | (lowest == highest))
    return inside


def _bernoulli(step: Step, x: Tensor) -> Tensor:
    p = _parameter(step.arguments.get("p", step.arguments["self"]))
    possible: Tensor = ((x == 0) & (p < 1)) | ((x == 1) & (p > 0))
    return possible


def _multinomial(step: Step, x: Tensor) -> Tensor:
    weights = scans.values(step.arguments["self"])
    drawn = weights.gather(-1, x.long()) > 0
    if step.arguments["replacement"]:
        return drawn
    # Without replacement, a row may have been asked for more categories than it has.
    return drawn | (torch.arange(x.shape[-1], device="cpu") >= (weights > 0).sum(-1, keepdim=True))


def _count(step: Step, x: Tensor) -> Tensor:
    return (x >= 0) & (x == x.round())


_Support = tuple[str, Callable[[Step, Tensor], Tensor]]
_SUPPORTS: dict[str, _Support] = {
    name: support
    for text, support in {
        "exponential log_normal _standard_gamma": ("above zero and finite", lambda _, x: x > 0),
        "_sample_dirichlet": ("above zero and at most 1", lambda _, x: (x > 0) & (x <= 1)),
        "geometric": ("a whole number from 1 up", lambda step, x: _count(step, x - 1)),
        "poisson binomial": ("a whole number from 0 up", _count),
        "uniform rand rand_like": ("at least its lower bound and below its upper one", _uniform),
        "normal normal_functional randn randn_like cauchy": ("finite", lambda _, x: x == x),
        "bernoulli": ("0 or 1, whichever has a probability above zero", _bernoulli),
        "multinomial": ("a category whose probability is above zero", _multinomial),
    }.items()
    for name in text.split()
}


def judge(ledger: Ledger, zeros: Zeros, site: Site, step: Step, tainted: bool) -> bool:
    """Says whether the op could be judged. `tainted`: its parameters are known not to be finite."""
    output = step.outputs[0]
    zeros.forget(output)
    if step.name in _WHOLE_NUMBERS or tainted or not output.numel():
        return True
    if step.name not in _SUPPORTS:
        ledger.cannot_judge(site, step.op.title, "it is random, so it has no exact value")
        return False
    if output.is_floating_point() and step.name != "bernoulli" and _plainly_inside(step):
        return True
    (support, holds), x = _SUPPORTS[step.name], scans.values(output)
    impossible = ~(holds(step, x) & x.isfinite())
    if count := int(impossible.sum()):
        summary = f"It draws a value that the distribution cannot give: each must be {support}."
        story = Story(summary, step.example(scans.first(impossible), x, None), _FIXES.get(step.name, _REDRAW))
        group = ledger.group(site, step, Harm.IMPOSSIBLE_DRAW, Cause.OUTSIDE_SUPPORT, lambda: story)
        group.add(count)
        if output.is_floating_point():
            zeros.remember(output, group, impossible & (x == 0))
    return True


def _plainly_inside(step: Step) -> bool:
    """Weights are drawn by the hundred million, so their two distributions get a look without a copy."""
    support, output = _SUPPORTS[step.name], step.outputs[0]
    if support is _SUPPORTS["normal"]:
        return not scans.census(output).special
    if support is _SUPPORTS["uniform"]:
        return bool(_uniform(step, scans.values(torch.stack(output.aminmax()))).all())
    return False
