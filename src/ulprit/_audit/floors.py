"""Lower bounds on the standard errors that the oracle gives the commonest ops, at a fraction of its cost.

Each keeps some of the terms of `_error_model` and drops the rest, so what is within it is within the budget.
An op without one loses nothing but time: the oracle is asked.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.table.attention import attention_scores
from ulprit._audit.step import Execution, format_of
from ulprit._error_model.sums import FLOAT32_ROUNDOFF as ROUNDOFF
from ulprit._error_model.sums import RANDOM_WALK

# One rounding is uniform over an ULP, which is at least a roundoff of the value.
_ROUNDING = 1 / math.sqrt(12)
# A library function errs by a little over an ULP.
_LIBRARY = 1.0
# The norm of every fourth term is half of the whole, which the blocked sums of real kernels stay well within.
_LONG_SUM, _SHARE = 512, 4

Bounds = Iterator[list[Tensor]]


def _walk(count: Tensor | int) -> Tensor | float:
    """The standard error of a sum, over its size and the norm of its terms together."""
    share: Tensor | float = RANDOM_WALK * ROUNDOFF * count**0.5
    return share


def _single(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32)


def _unless_exact(value: Tensor, share: float) -> Tensor:
    """The error model leaves alone what float32 holds, such as x / 2."""
    return value.abs().mul_(share * ROUNDOFF).masked_fill_(value.float() == value, 0)


def _matrix_product(step: Execution, exact: Tensor) -> Bounds:
    a, b = step.inputs[-2:]
    count, arguments = a.shape[-1], step.arguments
    added = arguments["self"].cpu() * arguments["beta"] if "beta" in arguments else 0
    for terms in (count // _SHARE, count) if count >= _LONG_SUM else (count,):
        norm = (_single(a[..., :terms]).square() @ _single(b[..., :terms, :]).square()).sqrt_()
        yield [(exact - added).abs_().add_(norm, alpha=abs(arguments.get("alpha", 1))).mul_(_walk(count))]


def _sum(step: Execution, exact: list[Tensor]) -> Bounds:
    """For an op that is linear in each float argument: on squares it gives norms, and on ones, counts."""
    floats = {k: _single(v) for k, v in step.arguments.items() if any(v is t for t in step.inputs)}
    rest = step.arguments | {k: v.cpu() for k, v in step.arguments.items() if isinstance(v, Tensor)}
    rest |= {"dtype": None} if "dtype" in rest else {}
    squares = step.results(rest | {name: v.square() for name, v in floats.items()})
    counts = step.results(rest | {name: (v != 0).float() for name, v in floats.items()})
    divisor = step.inputs[0].numel() // exact[0].numel() if step.rule.mean else 1
    counts = [(count * divisor).round_() for count in counts]
    yield [
        (square / divisor).sqrt_().add(result.abs()).mul_(_walk(count * (count > 1)))
        for result, square, count in zip(exact, squares, counts, strict=True)
    ]


def _softmax(step: Execution, exact: Tensor) -> Bounds:
    x, dim = _single(step.arguments["self"]), step.arguments["dim"]
    shifted = x - x.amax(dim, keepdim=True)
    total = _walk((shifted > math.log(torch.finfo(torch.float32).tiny)).sum(dim, keepdim=True) - 1)
    assert isinstance(total, Tensor)
    if step.rule.logarithmic:
        yield [total.double().expand_as(exact)]
        return
    # The exponential's argument is rounded twice, and the exponential and the division are library functions.
    own = shifted.mul_(2 * _ROUNDING).square_().add_(2 * _LIBRARY**2).mul_(ROUNDOFF**2)
    yield [own.add_(total.square()).sqrt_().mul(exact)]


def _layer_norm(step: Execution, exact: list[Tensor]) -> Bounds:
    y, mean, inverse = exact
    weight, bias, count = step.arguments["weight"], step.arguments["bias"], y.numel() // mean.numel()
    spread = (inverse**-2 - step.arguments["eps"]).clamp_min(0).sqrt()
    of_mean = _walk(count - 1) * (mean.abs() + spread / math.sqrt(count))
    # A root halves the relative error of the variance.
    of_scale = ((_walk(count - 1) / 2 * (spread * inverse) ** 2) ** 2 + (_LIBRARY * ROUNDOFF) ** 2).sqrt()
    shift = of_mean * inverse * (1 if weight is None else weight.cpu())
    yield [
        (y - (0 if bias is None else bias.cpu())).mul_(of_scale).hypot_(shift),
        of_mean,
        inverse * of_scale,
    ]


def _attention(step: Execution, exact: list[Tensor]) -> Bounds:
    given = {k: _single(v) if isinstance(v, Tensor) else v for k, v in step.arguments.items()}
    scores, key, value, scale = attention_scores(given)
    weights, out = scores.softmax(-1), exact[0].float()
    squares, narrow = weights.square(), format_of(step.outputs[0]).unit_roundoff
    norm = (squares @ value.square()).sqrt_()
    # The weights are the operands of a product, so they may be rounded to the dtype of the inputs.
    last = (out.abs() + norm).mul_(_walk(scores.shape[-1])).hypot_(norm * (_ROUNDING * narrow))
    # An error e in one score moves the result by e * weight * (value - result).
    moved = squares.mul_(given["query"].square() @ key.square().mT).mul_((scale * _walk(key.shape[-1])) ** 2)
    total = moved.sum(-1, keepdim=True)
    carried = (moved @ value.square() - 2 * out * (moved @ value) + out.square() * total).clamp_min_(0)
    summed = _walk((weights != 0).sum(-1) - 1)
    yield [last.hypot_(carried.sqrt_()).double(), (total[..., 0] + summed**2).sqrt_().double()]


def standard_errors(step: Execution, exact: list[Tensor]) -> Bounds:
    """Ever closer bounds, each with a tensor for every output. What is not finite in them stands for zero."""
    rule, kind = step.rule, step.rule.classify(step.arguments)
    if step.listed and not step.pointwise:
        return
    if not step.inputs or any(t.is_complex() for t in (*step.inputs, *step.outputs)):
        return
    if kind is Kind.LIBRARY:
        exact_at_times = rule.divides or rule.power_of_two
        yield [
            _unless_exact(exact[0], _LIBRARY) if exact_at_times else exact[0].abs() * (_LIBRARY * ROUNDOFF)
        ]
    elif rule.update and step.pointwise and (kind is None or step.arguments.get("alpha", 1) != 1):
        # It adds a term to `self`, and may round that term first.
        if not rule.optimizer:
            yield [_unless_exact(exact[0] - step.arguments["self"].cpu(), _ROUNDING)]
    elif rule.product and not rule.convolution:
        yield from _matrix_product(step, exact[0])
    elif kind is Kind.SUM or rule.convolution or rule.table_gradient:
        yield from _sum(step, exact)
    elif rule.softmax:
        yield from _softmax(step, exact[0])
    elif rule.layer_norm:
        yield from _layer_norm(step, exact)
    elif rule.attention:
        yield from _attention(step, exact)
