"""Which arrays the native loops may touch, and how their results are stored."""

import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ulprit import _native, formats
from ulprit._errors import UnsupportedTypeError
from ulprit._values import arrays
from ulprit.formats import Format

if TYPE_CHECKING:
    import torch


def format_of(x: Any, function: str) -> Format:
    """The format of a real, dense PyTorch or NumPy array; anything else is refused."""
    if arrays.is_torch(x):
        if x.is_nested or x.layout is not sys.modules["torch"].strided:
            raise UnsupportedTypeError(f"safe.{function} takes dense tensors, not sparse or nested ones.")
    elif not isinstance(x, (np.ndarray, np.generic)):
        raise UnsupportedTypeError(
            f"safe.{function} takes a PyTorch tensor or a NumPy array, not {type(x).__name__}."
        )
    elif "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray):
        raise UnsupportedTypeError(f"safe.{function} would ignore the mask. Pass x.filled(...) instead.")
    format, is_complex = arrays.describe(x.dtype)
    if is_complex or format.packed:
        raise UnsupportedTypeError(f"safe.{function} takes one real number per element, not {x.dtype}.")
    return format


def float_format(dtype: object, what: str) -> Format:
    format = formats.get(dtype)
    if not format.is_float:
        raise UnsupportedTypeError(f"{what} must be of a floating-point type, not {format}.")
    return format


def dtype_like(x: object, format: Format) -> Any:
    """The format's dtype in the framework of `x`."""
    return arrays.torch_dtype(format) if arrays.is_torch(x) else _numpy_dtype(format)


@functools.cache
def _numpy_dtype(format: Format) -> Any:
    if format.name in ("float16", "float32", "float64"):
        return np.dtype(format.name)
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        raise UnsupportedTypeError(f"NumPy has no {format} arrays without the ml_dtypes package.") from None
    if not hasattr(ml_dtypes, format.name):
        raise UnsupportedTypeError(f"NumPy has no {format} arrays.")
    return np.dtype(getattr(ml_dtypes, format.name))


def in_host_memory(x: "torch.Tensor") -> bool:
    """Whether to work on the tensor's memory: it is on the CPU, and nothing traces or transforms its ops."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or type(x) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return bool(
        x.is_cpu
        and not x.is_neg()
        and not torch.jit.is_tracing()
        # PyTorch has no public way to ask either of these.
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad.unpack_dual(x).tangent is None
    )


def needs_gradient(x: "torch.Tensor") -> bool:
    return x.requires_grad and bool(sys.modules["torch"].is_grad_enabled())


def memory_order(bits: NDArray[Any]) -> list[int]:
    """The axes from the outermost in memory to the innermost. Broadcast axes come first."""
    return sorted(range(bits.ndim), key=lambda axis: -(abs(bits.strides[axis]) or sys.maxsize))


@functools.cache
def encoding(format: Format) -> tuple[int, int, int, int, int, bool, bool, float]:
    """A signed float format of at most 32 bits, as `Encoding` in native/safe/encode.hpp reads it."""
    return (
        format.bits,
        format.precision - 1,
        int(np.log2(format.smallest_normal)),
        int(format._encode(np.inf)),
        int(format._encode(np.nan)) if format.has_nan else 0,
        format.has_infinity,
        bool(np.signbit(format.round(-0.0))),
        format.max,
    )


def narrow_into(bits: NDArray[Any], values: NDArray[np.float64], format: Format) -> None:
    """Round once, as `Format.round` does, and store the codes in the contiguous `bits`."""
    if format.bits == 64:
        bits[...] = values.view(np.uint64)
    elif format.signed and format.has_nan:
        _native.core.safe_narrow(np.asarray(values, order="C"), encoding(format), bits)
    else:
        bits[...] = format._encode(values)
