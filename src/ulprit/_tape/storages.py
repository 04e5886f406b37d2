"""Which slot stands for which of PyTorch's storages while a reference is recorded."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ulprit._aten.watch import is_subclass
from ulprit._errors import UnfollowableError, UsageError
from ulprit._tape import backend
from ulprit._tape.nodes import Ref, Slot, component
from ulprit._values import arrays


def identity(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise UnfollowableError("uses a sparse, nested, quantized or meta tensor")
    if is_subclass(type(tensor)):
        raise UnfollowableError(f"uses the tensor subclass {type(tensor).__name__}")
    try:
        arrays.describe(tensor.dtype)
    except UsageError:
        raise UnfollowableError(f"uses a tensor of {tensor.dtype}") from None
    return int(tensor.untyped_storage()._cdata)


def raw(tensor: Tensor) -> Tensor:
    """The bytes of a tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _view_of(slot: Slot, tensor: Tensor) -> Ref:
    layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return Ref(slot, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    # On the host, `torch.equal` takes one byte at a time.
    return arrays.same_bits(a, b) if a.is_cpu else torch.equal(a, b)


@dataclass
class _Entry:
    pin: StorageWeakRef
    """Keeps the storage's address from being reused, but not its memory."""
    slots: dict[torch.dtype, Slot] = field(default_factory=dict)
    """The slots that hold its present content, by dtype."""
    seen: Tensor | None = None
    changed: bool = False


class Storages:
    """With `verify`, keeps a copy of every storage, to notice writes that no op made."""

    def __init__(self, reinterpret: Callable[[Slot, Slot], None], verify: bool) -> None:
        self._entries: dict[int, _Entry] = {}
        self._reinterpret, self._verify = reinterpret, verify
        self.outside: dict[int, tuple[Tensor, Tensor]] = {}
        """For each storage that is neither an argument nor an op's result: its bytes, and what they were."""

    def knows(self, tensor: Tensor) -> bool:
        return identity(tensor) in self._entries

    def has_met(self, key: int) -> bool:
        return key in self._entries

    def is_outside(self, tensor: Tensor) -> bool:
        return identity(tensor) in self.outside

    def as_first_read(self, tensor: Tensor) -> Tensor | None:
        """A tensor such as a weight, with the values that the reference read. None if it read none."""
        with contextlib.suppress(UnfollowableError, KeyError):
            before = self.outside[identity(tensor)][1].untyped_storage()
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.detach().new_empty(0).set_(before, *layout)
        return None

    def changed(self, tensor: Tensor) -> bool:
        return self._entries[identity(tensor)].changed

    def create(self, tensor: Tensor, initial: Tensor | None = None) -> Ref:
        """Give a tensor's storage a new slot; `initial` is its bytes, unless an op made it."""
        dtype = component(tensor.dtype)
        size = tensor.untyped_storage().nbytes() // dtype.itemsize
        held = None if initial is None else backend.fetch(initial[: size * dtype.itemsize]).view(dtype)
        slot = Slot(dtype, size, held)
        self._entries[identity(tensor)] = _Entry(StorageWeakRef(tensor.untyped_storage()), {dtype: slot})
        self.remember(tensor)
        return _view_of(slot, tensor)

    def read(self, tensor: Tensor) -> Ref:
        key, dtype = identity(tensor), component(tensor.dtype)
        if key not in self._entries:
            self.outside[key] = raw(tensor), raw(tensor).clone()
            return self.create(tensor, self.outside[key][1])
        entry = self._entries[key]
        if entry.seen is not None and not _same_bytes(entry.seen, raw(tensor)[: len(entry.seen)]):
            raise UnfollowableError("has a tensor changed by a raw memory write or by another thread")
        size = tensor.untyped_storage().nbytes() // dtype.itemsize
        if dtype not in entry.slots:
            source = next(iter(entry.slots.values()))
            entry.slots[dtype] = Slot(dtype, size)
            self._reinterpret(source, entry.slots[dtype])
        slot = entry.slots[dtype]
        slot.size = max(slot.size, size)
        return _view_of(slot, tensor)

    def write(self, tensor: Tensor) -> Ref:
        """Call after an op has changed the tensor."""
        self.remember(tensor)
        ref = self.read(tensor)
        entry = self._entries[identity(tensor)]
        entry.slots, entry.changed, ref.slot.mutable = {ref.slot.dtype: ref.slot}, True, True
        return ref

    def remember(self, tensor: Tensor) -> None:
        if self._verify:
            self._entries[identity(tensor)].seen = raw(tensor).clone()

    def restore(self) -> None:
        """Undo the reference's writes to tensors that are not its own, such as a module's buffers."""
        for key, (present, before) in self.outside.items():
            if self._entries[key].changed:
                present.copy_(before)
