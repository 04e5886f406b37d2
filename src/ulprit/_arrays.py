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


def is_torch(value: object) -> "TypeGuard[torch.Tensor]":
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) or is_torch(value) or is_jax(value)


def as_array(value: object) -> Array:
    """View an array or number as bits. Device, sparse and lazily negated tensors are copied to dense host memory."""
    if is_torch(value):
        return _from_torch(value)
    if isinstance(value, Array):
        return value
    if not (is_array(value) or isinstance(value, (int, float, complex))):
        raise UnsupportedTypeError(
            f"Expected a PyTorch, NumPy or JAX array or a number, but got {type(value).__name__}."
        )
    array = np.asarray(value)
    format, is_complex = describe(array.dtype)
    holder = np.dtype(f"u{format.itemsize}").newbyteorder(array.dtype.byteorder)
    return Array((array[..., None] if is_complex else array).view(holder), format, is_complex)


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy()` would mark the storage as fixed in size for good."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: object, interface: dict[str, object]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def _from_torch(tensor: "torch.Tensor") -> Array:
    if tensor.is_meta:
        raise UsageError("A meta tensor has no values. Create it on a real device.")
    if tensor.is_nested:
        raise UnsupportedTypeError("A nested tensor has no single shape. Pass tensor.unbind() instead.")
    format, is_complex = describe(tensor.dtype)
    if tensor.layout is not sys.modules["torch"].strided:
        tensor = tensor.detach().to_dense()
    if not tensor.is_cpu or tensor.is_neg() or (is_complex and tensor.is_conj()):
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    size = format.itemsize
    step = size * 2 if is_complex else size
    shape, strides = tuple(tensor.shape), tensor.stride()
    tail = (2,) if is_complex else ()
    if 0 in shape:
        return Array(np.empty(shape + tail, f"u{size}"), format, is_complex)
    last = tensor.storage_offset() + sum([(n - 1) * s for n, s in zip(shape, strides, strict=True)])
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
    except (RuntimeError, NotImplementedError):
        held = 0
    if (last + 1) * step > held:
        raise UnsupportedTypeError(
            f"This {type(tensor).__name__} holds no memory of its own to read (it is a wrapper, a fake "
            "tensor, or its storage was freed). Pass a plain tensor."
        )
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"=u{size}",
        "shape": shape + tail,
        "strides": tuple([s * step for s in strides]) + (size,) * is_complex,
    }
    return Array(np.asarray(_Memory(storage, interface)), format, is_complex)


def torch_dtype(dtype: object) -> "torch.dtype":
    """PyTorch's dtype for a name, a format or another framework's dtype."""
    import torch

    format, is_complex = describe(dtype)
    name = f"complex{2 * format.bits}" if is_complex else format.name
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
