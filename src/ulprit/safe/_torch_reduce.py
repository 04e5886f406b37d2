"""The reductions as PyTorch ops, for any device, and the gradients of the native ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ulprit._values import arrays
from ulprit.formats import Format

if TYPE_CHECKING:
    from ulprit.safe._reduce import Plan

# With no more exponent bits than float16, no sum that fits in memory overflows float32.
_SMALL_EXPONENT_BITS = 5


def _widest(x: Tensor) -> torch.dtype:
    return torch.float32 if x.is_mps else torch.float64


def _computable(x: Tensor) -> Tensor:
    """PyTorch has almost no ops for fp8."""
    return x.float() if x.element_size() == 1 else x


def _deviations(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    wide = x.to(_widest(x))
    # Starting from one of the elements keeps the error of the mean in proportion to the spread.
    first = tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(x.ndim))
    wide = wide - wide.detach()[first]
    return wide - wide.mean(axes, keepdim=True)


def on_device(x: Tensor, plan: "Plan") -> Tensor:
    if plan.name in ("min", "max"):
        wide = (torch.amin if plan.name == "min" else torch.amax)(_computable(x), plan.axes)
    elif plan.name == "var":
        wide = _deviations(x, plan.axes).square().sum(plan.axes) / plan.divisor
    else:
        small = plan.source.exponent_bits <= _SMALL_EXPONENT_BITS and plan.target.bits < 64
        total = _computable(x).sum(plan.axes, dtype=torch.float32 if small else _widest(x))
        wide = total.to(_widest(x)) / plan.divisor
    return _narrow(wide, plan.target).reshape(plan.shape)


def _narrow(wide: Tensor, target: Format) -> Tensor:
    """Round as `Format.round` does: once, and saturating where there is no infinity."""
    if wide.dtype == torch.float64 and target.bits < 32:
        # PyTorch narrows through float32. Rounding to odd there leaves the second rounding no false tie.
        near = wide.float()
        exact, fixed = wide.detach(), near.detach()
        truncated = fixed.view(torch.int32) - (fixed.abs() > exact.abs()).int()
        odd = (truncated | (fixed != exact).int()).view(torch.float32)
        wide = torch.where(fixed.isfinite() & (fixed != exact), near + (odd - fixed), near)
    if not target.has_infinity:
        wide = wide.float()
        fixed = wide.detach()
        inside = fixed.clamp(target.min, target.max)
        # Like any rounding, saturation passes the gradient on.
        wide = torch.where(inside == fixed, wide, inside + (wide - fixed).nan_to_num(0.0))
    return wide.to(arrays.torch_dtype(target))


class Differentiable(torch.autograd.Function):
    """Gives a native reduction the gradient of PyTorch's `sum`, `mean`, `var`, `amin` or `amax`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: "Plan", compute: Callable[[], Tensor]) -> Tensor:
        ctx.plan, ctx.shape, ctx.dtype = plan, x.shape, x.dtype
        if plan.name not in ("sum", "mean"):
            ctx.save_for_backward(x)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        plan = ctx.plan
        grad = grad.double().reshape([1 if axis in plan.axes else n for axis, n in enumerate(ctx.shape)])
        grad = grad / plan.divisor
        if plan.name == "var":
            grad = 2 * grad * _deviations(ctx.saved_tensors[0], plan.axes)
        elif plan.name in ("min", "max"):
            x = _computable(ctx.saved_tensors[0].detach())
            winners = x == (torch.amin if plan.name == "min" else torch.amax)(x, plan.axes, keepdim=True)
            grad = grad / winners.sum(plan.axes, keepdim=True) * winners
        return grad.to(ctx.dtype).expand(ctx.shape), None, None
