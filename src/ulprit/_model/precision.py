"""A port in a narrower dtype than the model's is held to the model as it is written in that dtype."""

import collections
import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulprit import formats
from ulprit._budget.allowance import Floats
from ulprit._model import likeness
from ulprit._values import arrays, conversion, trees
from ulprit._values.arrays import Array
from ulprit._values.calls import Call
from ulprit.formats import Format

_WORKING = tuple(map(formats.get, ("bfloat16", "float16", "float32")))
_TOO_COARSE = formats.get("float8_e5m2")
# Under autocast about half of the modules give 16 bits. One module that does so is a fault, not a dtype.
_SHARE = 1 / 4


def dtype_of(model: Module) -> torch.dtype | None:
    """That of most of its weights."""
    sizes = collections.Counter[torch.dtype]()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.itemsize > 1:
            sizes[weight.dtype] += weight.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def call_in(call: Call, dtype: torch.dtype | None, device: torch.device | None = None) -> Call:
    def cast(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if dtype is None or not x.is_floating_point():
            return x.to(device)
        # An additive mask hides with the lowest value of its dtype.
        limits = torch.finfo(x.dtype), torch.finfo(dtype)
        return x.to(device, dtype).masked_fill((x == limits[0].min).to(device), limits[1].min)

    changed: Call = trees.transform(cast, call)
    return changed


def call_for(port: Module, model: Module, call: Call) -> Call:
    """The model's arguments, in the dtype and on the device of the port's weights."""
    own, weight = dtype_of(port), next(port.parameters(), None)
    return call_in(call, own if own != dtype_of(model) else None, None if weight is None else weight.device)


def narrowed(model: Module, dtype: torch.dtype) -> Module:
    """A copy whose checkpoint is cast. Other buffers, such as RoPE's frequencies, stay wide."""
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    made: dict[int, Any] = {}
    for x in (*model.parameters(), *model.buffers()):
        casts = x.is_floating_point() and x.itemsize >= dtype.itemsize and id(x) in stored
        value = x.detach().to(dtype) if casts else x.detach()
        made[id(x)] = torch.nn.Parameter(value, False) if isinstance(x, torch.nn.Parameter) else value
    return copy.deepcopy(model, made)


def is_coarser(dtype: torch.dtype | None, other: torch.dtype | None) -> bool:
    return dtype is not None and other is not None and torch.finfo(dtype).eps > torch.finfo(other).eps


def _glance(array: Array) -> Array:
    return arrays.as_array(likeness.picked(array))


def dtype_shown(tensors: Iterable[tuple[Array, Format, Floats | None]]) -> torch.dtype | None:
    """The dtype that the port works in, if it is coarser than the model's.

    Each of the port's tensors comes with the model's format and a sample of the model's values. Values
    decide, since NumPy has no bfloat16.
    """
    votes, total = collections.Counter[Format](), 0
    for port, format, sample in tensors:
        if sample is None or not port.format.is_float or port.format.packed:
            continue
        own, seen = arrays.as_array(sample), _glance(port)
        coarser = [f for f in _WORKING if f.precision < format.precision and not conversion.fits(own, f)]
        # The sample is float32, and fits that whatever the model's values were.
        coarser += [_WORKING[-1]] * (format.bits == 64)
        total += bool(coarser)
        # Zeros fit any format, and say nothing.
        telling = not conversion.fits(seen, _TOO_COARSE)
        votes.update([f for f in coarser if f == port.format or (telling and conversion.fits(seen, f))][:1])
    best = max(votes, key=votes.__getitem__, default=None)
    return arrays.torch_dtype(best) if best is not None and votes[best] >= _SHARE * total else None


def is_finer(tensors: list[tuple[Array, Format]]) -> bool:
    """Whether the port's tensors hold more bits than the 16 that the model's format for each has."""
    narrow = [(port, format) for port, format in tensors if format in _WORKING[:2] and port.format.bits > 16]
    finer = sum(not any(conversion.fits(_glance(port), f) for f in _WORKING[:2]) for port, _ in narrow)
    return finer > (1 - _SHARE) * len(tensors)
