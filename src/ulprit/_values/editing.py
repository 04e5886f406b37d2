"""Other values and layouts for a call's arrays, each staying in its own framework, dtype and device."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._values import trees
from ulprit._values.arrays import as_array, describe
from ulprit._values.calls import Call, arrays_of
from ulprit.formats import Format

Floats = NDArray[np.float64]


def format_of(array: Any) -> Format:
    return describe(array.dtype)[0]


def float_arguments(call: Call) -> dict[str, Any]:
    """The arguments whose values can be varied freely. Integers may be indices, and stay as they are."""
    arrays = {name: (array, format_of(array)) for name, array in arrays_of(call).items()}
    return {
        name: a
        for name, (a, f) in arrays.items()
        if f.is_float and f.signed and not f.packed and 0 not in a.shape
    }


def values_of(array: Any) -> Floats:
    """A complex array gets a last axis of length 2."""
    return as_array(array).values()


def with_values(array: Any, values: Floats) -> Any:
    """An array like this one, strides too, with other values; finite ones are kept within its range."""
    format, is_complex = describe(array.dtype)
    with np.errstate(invalid="ignore"):
        kept = np.isinf(values) & format.has_infinity
        wide: NDArray[Any] = np.array(
            np.where(kept, values, np.clip(values, format.min, format.max)), order="C"
        )
    wide = wide.view(np.complex128)[..., 0] if is_complex else wide
    if isinstance(array, Tensor):
        overlaps = any(step == 0 and n > 1 for n, step in zip(array.shape, array.stride(), strict=True))
        strides = torch.empty(array.shape, device="meta").stride() if overlaps else array.stride()
        made = torch.empty_strided(array.shape, strides, dtype=array.dtype, device=array.device)
        return made.copy_(torch.from_numpy(wide)).requires_grad_(array.requires_grad)
    if isinstance(array, np.ndarray):
        copy = np.empty_like(array)
        copy[...] = wide
        return copy
    return sys.modules["jax"].numpy.asarray(wide.astype(array.dtype))


def replaced(call: Call, arrays: dict[str, Any]) -> Call:
    present = arrays_of(call)
    by_identity = {id(present[name]): array for name, array in arrays.items()}
    result: Call = trees.transform(lambda value: by_identity.get(id(value), value), call)
    return result


def edited(call: Call, edit: Callable[[Floats], Floats], names: list[str] | None = None) -> Call:
    """The call with `edit` applied to the named float arguments, or to all of them."""
    floats = float_arguments(call)
    with np.errstate(all="ignore"):
        arrays = {name: with_values(floats[name], edit(values_of(floats[name]))) for name in names or floats}
    return replaced(call, arrays)


def is_plain(array: Any) -> bool:
    """Contiguous, and at the start of its memory."""
    if isinstance(array, Tensor):
        return array.is_contiguous() and not array.storage_offset()
    return not isinstance(array, np.ndarray) or (array.flags.c_contiguous and array.ctypes.data % 16 == 0)


def plain_copy(array: Any) -> Any:
    if isinstance(array, Tensor):
        return array.detach().clone(memory_format=torch.contiguous_format).requires_grad_(array.requires_grad)
    return np.array(array, order="C") if isinstance(array, np.ndarray) else array
