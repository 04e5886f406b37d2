"""The cast that keeps nonzero values nonzero."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ulprit import _native
from ulprit._errors import UsageError
from ulprit._values import arrays
from ulprit.formats import Format
from ulprit.safe import _storage

if TYPE_CHECKING:
    import torch


def cast_no_underflow(x: Any, dtype: object) -> Any:
    """`x.to(dtype)` or `x.astype(dtype)`, except that a nonzero value never becomes zero.

    It becomes the smallest subnormal of its sign instead. Every other value has the bits that the
    ordinary cast gives it, and the gradient is the ordinary cast's.
    """
    source = _storage.format_of(x, "cast_no_underflow")
    target = _storage.float_format(dtype, "The result of safe.cast_no_underflow")
    stored = _storage.dtype_like(x, target)
    # The one unsigned format has no zero.
    can_underflow = target.signed and source.smallest_subnormal < target.smallest_subnormal
    if not arrays.is_torch(x):
        if not can_underflow:
            return x.astype(stored)
        array = np.asarray(x)
        out = np.empty_like(array, dtype=stored)
        if not _cast_in_one_pass(array, out, source, target):
            with np.errstate(under="ignore"):
                out = array.astype(stored)
            _native.core.safe_repair(*_operands(array, out, source, target))
        return out[()] if isinstance(x, np.generic) else out

    import torch

    if target.packed:
        return _pack(x, target).view(stored)
    if not can_underflow:
        return x.to(stored)
    if not _storage.in_host_memory(x):
        return _on_device(x, target).to(stored)
    if not _storage.needs_gradient(x):
        tensor = torch.empty_like(x, dtype=stored)
        if _cast_in_one_pass(x, tensor, source, target):
            return tensor
        del tensor
    tensor = x.to(stored)
    _native.core.safe_repair(*_operands(x, tensor, source, target))
    return tensor


def _operands(x: Any, out: Any, source: Format, target: Format) -> tuple[Any, ...]:
    codes = arrays.as_array(out).bits
    order = _storage.memory_order(codes)
    bits = arrays.as_array(x).bits
    return bits.transpose(order), _native.codec(source), _storage.encoding(target), codes.transpose(order)


def _cast_in_one_pass(x: Any, out: Any, source: Format, target: Format) -> bool:
    """False where the frameworks' casts differ: for NaN, overflow without an infinity, and float64."""
    return source.bits <= 32 and bool(_native.core.safe_cast(*_operands(x, out, source, target)))


def _on_device(x: "torch.Tensor", target: Format) -> "torch.Tensor":
    """`x` with every nonzero value below the target's smallest subnormal raised to it."""
    import torch

    x = x.float() if x.element_size() == 1 else x
    fixed, tiny = x.detach(), target.smallest_subnormal
    # x - fixed is zero, and carries the gradient.
    return torch.where((fixed != 0) & (fixed.abs() < tiny), fixed.sign() * tiny + (x - fixed), x)


def _pack(x: "torch.Tensor", target: Format) -> "torch.Tensor":
    """PyTorch has no cast to fp4. This one rounds to nearest even, saturates and pairs the last axis."""
    import torch

    if x.ndim == 0 or x.shape[-1] % 2:
        raise UsageError(
            f"{target} packs pairs, so the last axis must be even: the shape is {tuple(x.shape)}."
        )
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    if x.isnan().any():
        raise UsageError(f"{target} has no code for NaN.")
    sign_bit = 1 << (target.bits - 1)
    values = target.decode(np.arange(sign_bit))[::2].tolist()
    size = x.abs()
    codes = (size > 0).to(torch.uint8) + x.signbit().to(torch.uint8) * sign_bit
    for code in range(2, sign_bit):
        tie = (values[code - 1] + values[code]) / 2
        codes += size > tie if code % 2 else size >= tie
    return (codes[..., ::2] | codes[..., 1::2] << target.bits).contiguous()
