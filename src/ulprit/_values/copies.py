"""A call's arguments, kept apart from the caller's and handed out as copies."""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._errors import UsageError
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, as_call

# The widest vector loads care for an address only modulo this.
_ALIGNMENT = 64


def _copy_tensor(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    if tensor.is_meta:
        raise UsageError("A meta tensor has no values. Create the arguments on a real device.")
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return tensor.detach().clone()
    storage = tensor.untyped_storage()
    if storage._cdata not in storages:
        storages[storage._cdata] = storage.clone()
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    copy.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
    copy = copy.conj() if tensor.is_conj() else copy
    copy = torch._neg_view(copy) if tensor.is_neg() else copy
    return copy.requires_grad_(tensor.requires_grad)


def _copy_ndarray(array: NDArray[Any]) -> NDArray[Any]:
    if not array.size or array.dtype.hasobject:
        return array.copy()
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    below, span = -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + array.itemsize
    memory = np.zeros(span + _ALIGNMENT, np.uint8)
    shift = (array.ctypes.data - below - memory.ctypes.data) % _ALIGNMENT
    copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory.data, below + shift, array.strides)
    copy[...] = array
    return copy


def _copies(tree: Any, as_torch: bool) -> Any:
    """Tensors that shared a storage still do, and an array that was given twice is copied once."""
    storages: dict[int, torch.UntypedStorage] = {}
    made: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item() if as_torch else value
        if not arrays.is_array(value):
            return value
        if id(value) not in made:
            if isinstance(value, Tensor):
                made[id(value)] = _copy_tensor(value, storages)
            elif as_torch:
                made[id(value)] = arrays.to_torch(value)
            elif isinstance(value, np.ndarray):
                made[id(value)] = _copy_ndarray(value)
            else:
                made[id(value)] = sys.modules["jax"].numpy.array(value, copy=True)
        return made[id(value)]

    return trees.transform(copy, tree)


class Inputs:
    def __init__(self, args: object, kwargs: object = None) -> None:
        self.call: Call = _copies(as_call(args, kwargs), as_torch=False)
        """Never handed to the user's code, so never changed."""

    def for_kernel(self) -> Call:
        call: Call = _copies(self.call, as_torch=False)
        return call

    def for_reference(self) -> Call:
        call: Call = _copies(self.call, as_torch=True)
        return call
