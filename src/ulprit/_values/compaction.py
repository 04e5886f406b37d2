"""Small stand-ins for views of a large storage, since a recording widens each storage whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulprit._values import trees

# Rows are padded to a multiple of this many elements, so that they can still be viewed in a wider dtype.
_PADDING = 8
# The functions that can reach memory outside a view, or that give another answer on other strides.
_ADDRESSING = frozenset(
    {
        "as_strided",
        "as_strided_",
        "as_strided_copy",
        "as_strided_scatter",
        "set_",
        "storage",
        "untyped_storage",
    }
)


def compact(tensor: Tensor) -> Tensor:
    """The same values with small gaps in place of large ones.

    The order of the axes, the broadcast axes and the axes that can be merged are kept, so `view`, `reshape`
    and `contiguous` alias and copy as they did.
    """
    strides, old, new = list(tensor.stride()), 1, 1
    for step, axis in sorted((step, axis) for axis, step in enumerate(strides) if step):
        if tensor.shape[axis] > 1:
            strides[axis] = new if step == old else 2 if new == 1 else (new // _PADDING + 1) * _PADDING
            old, new = step * tensor.shape[axis], strides[axis] * tensor.shape[axis]
    memory = torch.zeros(new * tensor.itemsize, dtype=torch.uint8, device=tensor.device)
    copy = memory.view(tensor.dtype).as_strided(tensor.shape, strides)
    once = tuple(slice(None if step else 1) for step in strides)
    copy[once] = tensor[once]
    return copy


class AddressWatch(TorchFunctionMode):
    """Calls `notice` when one of some storages is addressed directly, and not through its views."""

    def __init__(self, storages: set[int], notice: Callable[[], None]) -> None:
        super().__init__()
        self._storages, self._notice = storages, notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in _ADDRESSING:
            tensors = [value for _, value in trees.leaves((args, kwargs)) if isinstance(value, Tensor)]
            if any(
                t.layout is torch.strided and t.untyped_storage()._cdata in self._storages for t in tensors
            ):
                self._notice()
        return func(*args, **(kwargs or {}))
