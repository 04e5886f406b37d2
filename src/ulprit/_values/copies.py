"""A call's arguments, kept apart from the caller's and handed out as copies."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._errors import UsageError
from ulprit._values import arrays, compaction, fillers, memory, trees
from ulprit._values.calls import Call, arrays_of, as_call
from ulprit._values.memory import Footprint, Replica

# A recording holds a storage several times in float64, so this many bytes of it become about 16 GiB.
_LARGEST_WHOLE = 1 << 30
# Up to this many times the bytes of its views, a storage is recorded as it is: q, k and v in one, say.
_ROOMY = 4

Views = dict[str, Any]
"""Arrays that lie in one memory, by label."""


class WholeStorageError(BaseException):
    """The reference must start again, on whole storages. It passes through the reference's own `except`."""


def _is_view(value: Any) -> bool:
    """Whether an array is no more than strides over some memory."""
    if isinstance(value, np.ndarray):
        return bool(value.size) and not value.dtype.hasobject
    if not isinstance(value, Tensor):
        return False
    if value.is_meta:
        raise UsageError("A meta tensor has no values. Create the arguments on a real device.")
    plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and value.layout is torch.strided and not (value.is_nested or value.is_quantized)


def _by_memory(call: Call) -> list[Views]:
    groups: dict[int, Views] = {}
    for name, array in arrays_of(call).items():
        if _is_view(array):
            key = array.untyped_storage()._cdata if isinstance(array, Tensor) else id(array)
            groups.setdefault(key, {})[name] = array
    return list(groups.values())


def _first_byte(array: Any) -> int:
    """Where the first element lies in its memory. For NumPy, that memory starts at the lowest element."""
    if isinstance(array, Tensor):
        return int(array.storage_offset()) * array.itemsize
    return -sum((n - 1) * step for n, step in zip(array.shape, array.strides, strict=True) if step < 0)


def _footprint(array: Any) -> Footprint:
    if isinstance(array, Tensor):
        steps = tuple(step * array.itemsize for step in array.stride())
        return Footprint.of(_first_byte(array), tuple(array.shape), steps, array.itemsize)
    return Footprint.of(0, array.shape, array.strides, array.itemsize)


def _footprints(views: Views) -> list[Footprint]:
    return [_footprint(array) for array in views.values() if 0 not in array.shape]


def _bytes_under(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return torch.empty(0, dtype=torch.uint8, device=array.device).set_(array.untyped_storage())
    span = (ctypes.c_uint8 * _footprint(array).end).from_address(array.ctypes.data - _first_byte(array))
    return torch.frombuffer(span, dtype=torch.uint8)


def with_attributes(copy: Tensor, original: Tensor) -> Tensor:
    """`copy` with the class of `original`, its attributes and its `requires_grad`."""
    if type(copy) is not type(original):
        copy = Tensor._make_subclass(type(original), copy)
    vars(copy).update(vars(original) | vars(copy))
    return copy.requires_grad_(original.requires_grad)


def _over(storage: torch.UntypedStorage, tensor: Tensor, start: int = 0) -> Tensor:
    """The same view of another storage, which stands for the tensor's own from byte `start` on."""
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    copy.set_(
        storage, max(0, tensor.storage_offset() - start // tensor.itemsize), tensor.shape, tensor.stride()
    )
    copy = copy.conj() if tensor.is_conj() else copy
    return with_attributes(torch._neg_view(copy) if tensor.is_neg() else copy, tensor)


def _cloned(views: Views) -> dict[int, Any]:
    source = _bytes_under(next(iter(views.values())))
    memory.copy_bytes(source, copy := torch.empty_like(source))
    storage = copy.untyped_storage()
    return {id(tensor): _over(storage, tensor) for tensor in views.values()}


def _in_replica(replica: Replica, array: Any) -> Tensor | NDArray[Any]:
    if isinstance(array, Tensor):
        return _over(replica.storage, array, replica.start)
    return np.ndarray(array.shape, array.dtype, replica.bytes.numpy().data, _first_byte(array), array.strides)


def _rebuilt(call: Call, made: dict[int, Any], other: Callable[[Any], Any]) -> Call:
    """The call with the copies in `made`, which go by `id`. An array that was given twice is copied once."""

    def copy(value: Any) -> Any:
        if arrays.is_array(value) and id(value) not in made:
            made[id(value)] = other(value)
        return made.get(id(value), value)

    rebuilt: Call = trees.transform(copy, call)
    return rebuilt


def plain_copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return with_attributes(value.detach().clone(), value)
    if arrays.is_jax(value):
        return sys.modules["jax"].numpy.array(value, copy=True)
    return value.copy() if isinstance(value, np.ndarray) else value


def _as_torch(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return plain_copy(value) if isinstance(value, Tensor) else arrays.to_torch(value)


def _replicated(call: Call, whole: bool, resizable: bool = False) -> tuple[Call, list[tuple[Views, Replica]]]:
    """Keeps strides, alignment and sharing. A replica cannot grow, so `resizable` makes none."""
    made: dict[int, Any] = {}
    replicas = []
    for views in _by_memory(call):
        first, footprints = next(iter(views.values())), _footprints(views)
        if isinstance(first, Tensor) and not footprints:
            made |= {id(tensor): plain_copy(tensor) for tensor in views.values()}
        elif isinstance(first, Tensor) and (resizable or first.device.type not in memory.ADDRESSABLE):
            made |= _cloned(views)
        else:
            replica = Replica(_bytes_under(first), footprints, whole)
            made |= {id(array): _in_replica(replica, array) for array in views.values()}
            replicas.append((views, replica))
    return _rebuilt(call, made, plain_copy), replicas


def _tensors_by_storage(call: Call) -> Iterator[tuple[Views, torch.UntypedStorage]]:
    for views in _by_memory(call):
        if isinstance(first := next(iter(views.values())), Tensor):
            yield views, first.untyped_storage()


def _is_roomy(views: Views, storage: torch.UntypedStorage) -> bool:
    return storage.nbytes() > _ROOMY * sum(f.size for f in _footprints(views)) + memory.NEGLIGIBLE


def _require_affordable(views: Views, storage: torch.UntypedStorage, why: str) -> None:
    if storage.nbytes() > _LARGEST_WHOLE and _is_roomy(views, storage):
        raise UsageError(
            f"The storage of {' and '.join(views)} has {storage.nbytes() / 2**30:.1f} GiB, and would have "
            f"to be copied whole, since {why}. The limit is {_LARGEST_WHOLE >> 30} GiB: pass views of a "
            "smaller tensor."
        )


def _compacted(views: Views, storage: torch.UntypedStorage) -> dict[int, Any]:
    """Nothing where views overlap, since a write to one must show in the other."""
    layouts = {name: (t.dtype, t.storage_offset(), t.shape, t.stride()) for name, t in views.items()}
    distinct = {layout: views[name] for name, layout in layouts.items()}
    flipped = any(t.is_conj() or t.is_neg() for t in views.values())
    if flipped or not memory.disjoint([_footprint(t) for t in distinct.values() if t.numel()]):
        _require_affordable(views, storage, "its views overlap")
        return {}
    small = {layout: compaction.compact(tensor.detach()) for layout, tensor in distinct.items()}
    return {id(t): with_attributes(small[layouts[name]].detach(), t) for name, t in views.items()}


class StrayWrite(NamedTuple):
    """A change to memory near an argument that belongs to no argument."""

    name: str
    size: int
    """How many bytes differ."""
    first: int
    """The first of them, in bytes from the argument's lowest one."""
    span: int
    """The bytes from the argument's lowest one to its highest."""


class GuardedCall:
    """Copies for one call of a kernel, each between guard bands."""

    def __init__(self, call: Call, whole: bool, resizable: bool) -> None:
        self.call, self._replicas = _replicated(call, whole, resizable)
        self._in_gaps = not whole
        for number, (views, replica) in enumerate(self._replicas):
            replica.guard(fillers.guard(next(iter(views.values())).dtype, number))

    def stray_writes(self) -> list[StrayWrite]:
        found = []
        for views, replica in self._replicas:
            if stray := replica.stray(self._in_gaps):
                places = {name: _footprint(array) for name, array in views.items() if 0 not in array.shape}
                away = {
                    name: max(f.start - stray.first, stray.first - f.end, 0) for name, f in places.items()
                }
                name = min(away, key=away.__getitem__)
                start, end = places[name].start, places[name].end
                found.append(StrayWrite(name, stray.size, stray.first - start, end - start))
        return found


class Inputs:
    def __init__(self, args: object, kwargs: object = None) -> None:
        given = as_call(args, kwargs)
        call, replicas = _replicated(given, whole=False)
        self.call: Call = call
        """Never handed to the user's code, so never changed."""
        self._partial = {name for views, replica in replicas if replica.is_partial for name in views}
        self._given = given if self._partial else call
        self._whole = False
        """Whether the reference addresses storages directly, so that all their bytes are its input."""

    def guarded(self, resizable: bool = False) -> GuardedCall:
        return GuardedCall(self.call, self._whole, resizable)

    def for_kernel(self) -> Call:
        return self.guarded().call

    @cached_property
    def compact(self) -> Call:
        """What the reference gets copies of: `call`, with small stand-ins for views of large storages."""
        made: dict[int, Any] = {}
        for views, storage in _tensors_by_storage(self.call):
            if not self._whole and _is_roomy(views, storage):
                made |= _compacted(views, storage)
        return _rebuilt(self.call, made, lambda value: value) if made else self.call

    def for_reference(self) -> Call:
        made: dict[int, Any] = {}
        for views, _ in _tensors_by_storage(self.compact):
            made |= _cloned(views)
        return _rebuilt(self.compact, made, _as_torch)

    def watching_addresses(self, call: Call) -> contextlib.AbstractContextManager[Any]:
        """For the reference's run on `call`. Raises `WholeStorageError` if it needs what was left out."""
        gapped = {
            storage._cdata
            for views, storage in _tensors_by_storage(call)
            if not self._partial.isdisjoint(views)
            or all(f.run < storage.nbytes() for f in _footprints(views))
        }
        if self._whole or not gapped:
            return contextlib.nullcontext()
        return compaction.AddressWatch(gapped, self._stop_for_whole_storages)

    def _stop_for_whole_storages(self) -> None:
        self._whole = True
        if self._partial or self.compact is not self.call:
            raise WholeStorageError

    def take_whole_storages(self) -> None:
        for views, storage in _tensors_by_storage(self._given):
            _require_affordable(views, storage, "the reference addresses it directly, as as_strided does")
        self.call = self.compact = _replicated(self._given, whole=True)[0]
