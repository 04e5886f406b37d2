"""Adapters: an array of any framework becomes its bits, with strides and a format, and is not copied."""

import functools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ulprit import _native, formats
from ulprit._errors import UnsupportedTypeError, UsageError
from ulprit.formats import Format

if TYPE_CHECKING:
    import torch

_COMPONENTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Array(NamedTuple):
    """Unsigned integers of the format's width, in any strides and byte order.

    A complex array has one more axis, of length 2, and the format of a component. A packed array
    has its stored shape, with two values in each byte.
    """

    bits: NDArray[Any]
    format: Format
    complex: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape[:-1] if self.complex else self.bits.shape

    @property
    def dtype_name(self) -> str:
        return f"complex{2 * self.format.bits}" if self.complex else self.format.name

    def values(self) -> NDArray[np.float64]:
        """A float64 copy, shaped like `bits`; unpacking doubles the last axis."""
        if self.format.packed:
            return self.format.decode(self.bits)
        out = np.empty(self.bits.shape)
        _native.core.decode(np.asarray(self.bits, order="C"), _native.codec(self.format), out)
        return out


@functools.cache
def describe(dtype: object) -> tuple[Format, bool]:
    """The format of a dtype, or of its components, and whether it is complex."""
    name = formats._dtype_name(dtype)
    try:
        return formats.get(_COMPONENTS.get(name, name)), name in _COMPONENTS
    except UsageError:
        raise UnsupportedTypeError(f"Arrays of dtype {dtype} are not supported.") from None


@functools.cache
def dtype_name(dtype: object) -> str:
    """The one name that a dtype has in every framework."""
    format, is_complex = describe(dtype)
    return f"complex{2 * format.bits}" if is_complex else format.name


def is_torch(value: object) -> "TypeGuard[torch.Tensor]":
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) or is_torch(value) or is_jax(value)


def as_array(value: object) -> Array:
    """View an array or number as bits. Only device, sparse and lazily negated tensors are copied."""
    if is_torch(value):
        return _from_torch(value)
    if isinstance(value, Array):
        return value
    if not (is_array(value) or isinstance(value, (int, float, complex))):
        raise UnsupportedTypeError(
            f"Expected a PyTorch, NumPy or JAX array or a number, but got {type(value).__name__}."
        )
    if type(value) is not np.ndarray:
        require_values(value)
    format, is_complex = describe(value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype)
    array = np.asarray(value)
    holder = np.dtype(f"u{format.itemsize}").newbyteorder(array.dtype.byteorder)
    return Array((array[..., None] if is_complex else array).view(holder), format, is_complex)


def _from_torch(tensor: "torch.Tensor") -> Array:
    require_values(tensor)
    if tensor.is_nested:
        raise UnsupportedTypeError("A nested tensor has no single shape. Pass tensor.unbind() instead.")
    format, is_complex = describe(tensor.dtype)
    if tensor.layout is not sys.modules["torch"].strided:
        tensor = tensor.detach().to_dense()
    if tensor._is_zerotensor():
        # Autograd gives some gradients as zeros without memory.
        tensor = tensor.clone()
    return Array(np.asarray(borrow(tensor, format.itemsize, is_complex)), format, is_complex)


def require_values(value: Any) -> None:
    """Refuse an array that only stands for values."""
    if is_torch(value):
        if value.is_meta:
            raise UsageError("A meta tensor has no values. Create it on a real device.")
    elif is_jax(value):
        if isinstance(value, sys.modules["jax"].core.Tracer):
            raise UsageError("A traced JAX array has no values yet. Pass the function's result.")
        if value.is_deleted():
            raise UsageError("This JAX array was deleted or donated, so it has no values.")
    elif "numpy.ma" in sys.modules and np.ma.is_masked(value):
        raise UnsupportedTypeError("A masked element has no value. Pass array.filled(...) instead.")


def borrow(tensor: "torch.Tensor", itemsize: int, is_complex: bool) -> Any:
    """A strided tensor's bits as a buffer. `Tensor.numpy()` would fix the storage's size for good."""
    if not tensor.is_cpu or tensor.is_neg() or (is_complex and tensor.is_conj()):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        storage = tensor.untyped_storage()
        return _native.core.borrow(
            storage,
            storage.data_ptr(),
            storage.nbytes(),
            tensor.storage_offset(),
            tensor.shape,
            tensor.stride(),
            itemsize,
            is_complex,
        )
    except (RuntimeError, ValueError) as error:
        raise UnsupportedTypeError(
            f"This {type(tensor).__name__} holds no memory of its own to read (it is a wrapper, a fake "
            "tensor, or its storage was freed). Pass a plain tensor."
        ) from error


def torch_dtype(dtype: object) -> "torch.dtype":
    """PyTorch's dtype for a name, a format or another framework's dtype."""
    import torch

    name = dtype_name(dtype)
    found = getattr(torch, name, None)
    # PyTorch's int4 and uint4 are placeholders that no op takes.
    if not isinstance(found, torch.dtype) or name in ("int4", "uint4"):
        raise UnsupportedTypeError(f"PyTorch has no {name} tensors.")
    return found


def to_torch(value: object) -> "torch.Tensor":
    """A new, contiguous CPU tensor with the same bits."""
    import torch

    array = as_array(value)
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype_name), device="cpu")
    as_array(tensor).bits[...] = array.bits
    return tensor


def same_bits(a: Any, b: Any) -> bool:
    first, second = as_array(a), as_array(b)
    if first.format != second.format or first.bits.shape != second.bits.shape:
        return False
    if (
        first.bits.dtype == second.bits.dtype
        and first.bits.flags.c_contiguous
        and second.bits.flags.c_contiguous
    ):
        return bool(_native.core.same_bytes(first.bits, second.bits))
    return np.array_equal(first.bits, second.bits)
