"""Runs a tape on float64 shadows of its storages."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments, is_real
from ulprit._aten.schemas import invoke
from ulprit._errors import UnfollowableError
from ulprit._tape import backend, rounding
from ulprit._tape.nodes import Node, Ref, Slot, stored_view, wide, widen

Policy = Callable[[Node, Arguments], list[Tensor]]
"""Gives a node's results, and changes none of its arguments."""
_PROMOTING = (Kind.ARITHMETIC, Kind.LIBRARY, Kind.JUMP, Kind.KINK, Kind.FFT)
# Of an input with more elements than this, such as a paged cache, an op that reads under that share has only
# what it reads widened.
_LARGE, _SPARSE = 1 << 20, 1 / 4


class ShapeChangedError(Exception):
    """The shadow took another path than the recording, so the reference must be run along with it."""


def reinterpret(node: Node, arguments: Arguments) -> list[Tensor]:
    source, target = node.inputs[0], node.outputs[0]
    values = arguments["self"]
    stored = rounding.quantize(values, source.format).to(source.dtype) if source.real else values
    raw = stored.contiguous().view(torch.uint8)[: target.shape[0] * target.dtype.itemsize]
    return [widen(raw.view(target.dtype))]


def to_python(node: Node, arguments: Arguments) -> list[Tensor]:
    if arguments["op"] is None:
        return [arguments["self"]]
    value = invoke(arguments["op"], arguments)
    return [
        torch.tensor(value, dtype=wide(node.inputs[0].dtype) if isinstance(value, (float, complex)) else None)
    ]


def _view(base: Tensor, ref: Ref) -> Tensor:
    if ref.dtype.is_complex:
        stride = (*(2 * step for step in ref.stride), 1)
        view = torch.view_as_complex(
            base.as_strided((*ref.shape, 2), stride, base.storage_offset() + 2 * ref.offset)
        )
    else:
        view = base.as_strided(ref.shape, ref.stride, base.storage_offset() + ref.offset)
    view = view.conj() if ref.conj else view
    return torch._neg_view(view) if ref.neg else view


def _is_as_stored(result: Tensor, ref: Ref) -> bool:
    if ref.conj or ref.neg or result.dtype != wide(ref.dtype) or result.is_conj() or result.is_neg():
        return False
    strides = result.stride()
    return strides == ref.stride or all(
        a == b or n == 1 for n, a, b in zip(ref.shape, ref.stride, strides, strict=True)
    )


def _blank(slot: Slot) -> Tensor:
    return torch.full((slot.size,), torch.nan if is_real(slot.dtype) else 0, dtype=wide(slot.dtype))


def fetched(nodes: list[Node]) -> dict[Slot, Tensor]:
    """A `Machine`'s `stored`, so that many runs on a device bring the inputs there once."""
    slots = {ref.slot for node in nodes for ref in node.inputs} if backend.device() != backend.HOST else ()
    return {slot: backend.fetch(slot.initial) for slot in slots if slot.initial is not None}


def with_last_uses(nodes: list[Node], results: Iterable[Ref]) -> Iterable[tuple[Node, list[Slot]]]:
    """Each node, with the slots that nothing needs after it."""
    last_use = {ref.slot: node for node in nodes for ref in (*node.inputs, *node.outputs)}
    for ref in results:
        last_use.pop(ref.slot, None)
    ended: dict[Node, list[Slot]] = {node: [] for node in nodes}
    for slot, node in last_use.items():
        ended[node].append(slot)
    return ended.items()


class Machine:
    def __init__(
        self,
        policy: Policy,
        known: dict[Slot, Tensor] | None = None,
        reads: Callable[[Node], bool] = bool,
        stored: dict[Slot, Tensor] | None = None,
    ) -> None:
        """`known` gives slots their values. `reads` says whether the policy needs a node's arguments.

        `stored` stands in for the slots' initial values, in their own dtype or widened, and is not changed.
        """
        self.policy, self._reads, self._stored = policy, reads, stored or {}
        self.memory: dict[Slot, Tensor] = dict(known or {})
        self._made: dict[Slot, tuple[Tensor, Ref, Tensor]] = {}
        """Results as their ops gave them, each with the base that it is a view of. Most are read just so."""

    def _base(self, slot: Slot) -> Tensor:
        base = self.memory.get(slot)
        if base is None:
            base = self._stored.get(slot, slot.initial)
            if base is None:
                base = _blank(slot)
            elif slot.mutable or base is slot.initial or base.dtype != wide(slot.dtype):
                base = widen(base)
            self.memory[slot] = base
        if base.shape[0] < slot.size:
            base = self.memory[slot] = torch.cat([base, _blank(slot)[len(base) :]])
        return base

    def held(self, slot: Slot, widened: bool = False) -> Tensor:
        """A slot's values, in their stored dtype if they are not `widened` and nothing has needed them so."""
        stored = None if widened or slot in self.memory else self._stored.get(slot, slot.initial)
        return self._base(slot) if stored is None or len(stored) < slot.size else backend.fetch(stored)

    def _unwidened(self, ref: Ref, read: Ref) -> Tensor | None:
        """The stored view of a large input, if an op needs only as few of its elements as `read` has."""
        slot = ref.slot
        if slot.size <= _LARGE or slot in self.memory or ref.dtype.is_complex or ref.neg:
            return None
        return stored_view(self.held(slot), ref) if math.prod(read.shape) <= _SPARSE * slot.size else None

    def read(self, ref: Ref) -> Tensor:
        made = self._made.get(ref.slot)
        if made is not None and made[1].layout == ref.layout and made[0] is self.memory.get(ref.slot):
            return made[2]
        stored = self._unwidened(ref, ref)
        return _view(self._base(ref.slot), ref) if stored is None else widen(stored)

    def _resolved(self, node: Node, value: Any) -> Any:
        if not isinstance(value, Ref):
            return (
                [self._resolved(node, item) for item in value] if isinstance(value, (list, tuple)) else value
            )
        # Left alone, PyTorch would promote integers to float32.
        promoted = not value.real and node.kind in _PROMOTING and any(ref.real for ref in node.outputs)
        return self.read(value).double() if promoted else self.read(value)

    def _arguments(self, node: Node) -> Arguments:
        arguments = node.arguments.copy()
        for name in node.tensors:
            gathers = name == node.rule.gathers and not node.written
            stored = self._unwidened(arguments[name], node.outputs[0]) if gathers else None
            arguments[name] = self._resolved(node, arguments[name]) if stored is None else stored
        return arguments

    def step(self, node: Node) -> list[Tensor]:
        arguments = self._arguments(node) if self._reads(node) else {}
        try:
            results = self.policy(node, arguments)
        except (RuntimeError, IndexError, NotImplementedError) as error:
            reason = str(error).partition("\n")[0]
            raise UnfollowableError(f"calls {node.title}, which fails in float64: {reason}") from error
        for ref, result in zip(node.outputs, results, strict=False):
            if result.shape != ref.shape:
                raise ShapeChangedError
            self.store(node, ref, result)
        return results

    def store(self, node: Node, ref: Ref, result: Tensor) -> None:
        slot = ref.slot
        whole = ref.offset == 0 and result.numel() * (1 + ref.dtype.is_complex) == slot.size
        if (
            whole
            and _is_as_stored(result, ref)
            and not (slot.mutable or any(r.slot.mutable for r in node.inputs))
        ):
            flat = torch.view_as_real(result) if ref.dtype.is_complex else result
            base = flat if flat.ndim == 1 and result.stride() == (1,) else flat.as_strided((slot.size,), (1,))
            self.memory[slot], self._made[slot] = base, (base, ref, result)
            return
        if slot not in self.memory and whole:
            self.memory[slot] = torch.empty(slot.size, dtype=wide(slot.dtype))
        elif any(r.slot is slot for r in node.inputs):
            result = result.clone()
        _view(self._base(slot), ref).copy_(result)

    def run(
        self, nodes: list[Node], results: Iterable[Ref], after: Callable[[Node], None] | None = None
    ) -> None:
        """Free each slot after its last use, unless a result lies in it."""
        for node, ended in with_last_uses(nodes, results):
            self.step(node)
            if after is not None:
                after(node)
            for slot in ended:
                self.free(slot)

    def free(self, slot: Slot) -> None:
        self.memory.pop(slot, None)
        self._made.pop(slot, None)
