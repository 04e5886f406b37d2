"""Cuts a tape along an axis that its ops do not mix, into tapes that each give a part of the results.

The cut is traced back from the results. A slot is *split* if all who use it take it apart in the same way.
Any other is *shared*: it is computed whole, and a split op reads its own window of it. So every cut is
right, and a poor one merely shares most of the tape.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import describe, substitute
from ulprit._tape.following import followers
from ulprit._tape.nodes import Node, Ref, Slot, as_integers, row_major, stored_view

_SELECT = torch.ops.aten.index_select.default


class Tape(NamedTuple):
    nodes: list[Node]
    results: list[Ref]


class UnitPlace(NamedTuple):
    """Where a tensor has a cut's units: its axis `dim` runs through all of them `rounds` times."""

    dim: int
    rounds: int = 1


class UncuttableError(Exception):
    """An op that is cut would read a shared tensor that is changed in place afterwards."""


class Feed(NamedTuple):
    """A slot of a piece that holds the piece's units of `source`, in row-major order."""

    slot: Slot
    source: Ref
    place: UnitPlace


def positions(length: int, place: UnitPlace, count: int, units: Tensor) -> Tensor:
    """The indices of these units on an axis of `length` that has `count` of them."""
    width = length // (place.rounds * count)
    rounds, within = (torch.arange(n, device=units.device) for n in (place.rounds, width))
    return ((rounds[:, None, None] * count + units[:, None]) * width + within).reshape(-1)


def _with(values: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def _copy(node: Node, inputs: list[Ref], outputs: list[Ref]) -> Node:
    supply = iter(inputs)

    def replace(value: Any) -> Any:
        return next(supply) if isinstance(value, Ref) else value

    arguments = {name: substitute(replace, value) for name, value in node.arguments.items()}
    if node.rule.constant and "size" in arguments:
        arguments["size"] = list(outputs[0].shape)
    return dataclasses.replace(node, arguments=arguments, outputs=outputs, picked=None)


def without_shape_arguments(node: Node) -> Node:
    """An op that takes only the shape of a tensor gets a stand-in, so that the tensor may be cut."""
    if not (node.inputs and (node.rule.shape_only or node.kind is Kind.EMPTY)) or node.written:
        return node
    shapes = [() if "size" in node.arguments else ref.shape for ref in node.inputs]
    stand_ins = [
        Ref(Slot(ref.slot.dtype, 2), ref.dtype, shape, (0,) * len(shape), 0)
        for ref, shape in zip(node.inputs, shapes, strict=True)
    ]
    return _copy(node, stand_ins, node.outputs)


class TapeCut:
    """`places` say where each result has the `count` units. A result with None is given whole."""

    def __init__(self, tape: Tape, count: int, places: Sequence[UnitPlace | None]) -> None:
        self.tape, self.count, self.places = tape, count, places
        self._whole: set[Slot] = set()
        self.steps: dict[Slot, int] = {}
        """For each split slot: how many elements lie between one unit and the next."""
        self._split: dict[Node, tuple[UnitPlace, list[UnitPlace | None]]] = {}
        while not self._trace():
            pass
        self.shared = [node for node in tape.nodes if node not in self._split]
        self._require_settled_reads()

    def _step(self, ref: Ref, place: UnitPlace | None) -> int | None:
        """The step of its slot, if to cut the view there is to cut the slot."""
        if place is None or ref.dtype.is_complex or ref.shape[place.dim] % (place.rounds * self.count):
            return None
        stride = ref.stride[place.dim]
        step = stride * ref.shape[place.dim] // (place.rounds * self.count)
        if not step or ref.slot.size % (period := step * self.count):
            return None
        others = [
            (n, s) for dim, (n, s) in enumerate(zip(ref.shape, ref.stride, strict=True)) if dim != place.dim
        ]
        reach = ref.offset % period + sum((n - 1) * s for n, s in others if s % period)
        return step if reach < stride else None

    def _place(self, ref: Ref) -> UnitPlace | None:
        step = self.steps.get(ref.slot)
        for dim, (length, stride) in enumerate(zip(ref.shape, ref.stride, strict=True)):
            rounds = stride * length // (step * self.count) if step else 0
            if rounds and self._step(ref, UnitPlace(dim, rounds)) == step:
                return UnitPlace(dim, rounds)
        return None

    def _demand(self, ref: Ref, place: UnitPlace | None) -> None:
        step = self._step(ref, place)
        if step is None or ref.slot in self._whole or self.steps.setdefault(ref.slot, step) != step:
            self.steps.pop(ref.slot, None)
            self._whole.add(ref.slot)

    def _trace(self) -> bool:
        """Says whether it is settled: a slot that is written in place may turn out too late to be shared."""
        self.steps, self._split = {}, {}
        for ref, place in zip(self.tape.results, self.places, strict=True):
            self._demand(ref, place)
        for node in reversed(self.tape.nodes):
            place = next(filter(None, map(self._place, node.outputs)), None)
            dims = None if place is None else followers(node, place.dim)
            for ref in node.outputs:
                self._demand(ref, None if dims is None else place)
            places: list[UnitPlace | None] = [None] * len(node.inputs)
            if place is not None and dims is not None:
                places = [None if dim is None else UnitPlace(dim, place.rounds) for dim in dims]
                if all(self._divides(*pair) for pair in zip(node.inputs, places, strict=True)):
                    self._split[node] = place, places
                else:
                    self._whole.update(ref.slot for ref in node.outputs)
                    return False
            for ref, own in zip(node.inputs, places, strict=True):
                self._demand(ref, own)
        broken = [node for node in self._split if any(ref.slot not in self.steps for ref in node.outputs)]
        self._whole.update(ref.slot for node in broken for ref in node.outputs)
        return not broken

    def _divides(self, ref: Ref, place: UnitPlace | None) -> bool:
        if place is None:
            return True
        return not (ref.shape[place.dim] % (place.rounds * self.count) or ref.dtype.is_complex or ref.neg)

    def _require_settled_reads(self) -> None:
        read: set[Slot] = set()
        for node in self.tape.nodes:
            if node in self._split:
                read.update(ref.slot for ref in node.inputs)
            elif any(ref.slot in read for ref in node.outputs):
                raise UncuttableError
        if not all(self._divides(*pair) for pair in zip(self.tape.results, self.places, strict=True)):
            raise UncuttableError

    @cached_property
    def borrowed(self) -> list[Ref]:
        """The views of shared slots that the split ops and the results read."""
        refs = [*(ref for node in self._split for ref in node.inputs), *self.tape.results]
        return [ref for ref in refs if ref.slot not in self.steps]

    @cached_property
    def divided(self) -> set[Slot]:
        """The slots that shrink with the units: split ones, and inputs that are read only through windows."""
        uses = [(ref, None) for node in self.shared for ref in node.inputs] + [
            *zip(self.tape.results, self.places, strict=True),
            *(use for node, (_, own) in self._split.items() for use in zip(node.inputs, own, strict=True)),
        ]
        entire = {ref.slot for ref, place in uses if place is None or not ref.stride[place.dim]}
        return {ref.slot for ref, _ in uses if ref.slot.initial is not None} - entire | set(self.steps)

    def piece(self, size: int) -> "Piece":
        """The split ops, for any `size` units."""
        return Piece(self, size, self._split)

    def part(self, units: Tensor) -> Tape:
        """A tape that stands alone, and gives these units of the results."""
        piece, windows = self.piece(len(units)), []
        written = {ref.slot for node in self.shared for ref in node.outputs}
        for slot, source, place in piece.feeds:
            index = positions(source.shape[place.dim], place, self.count, units)
            if source.slot.initial is not None and source.slot not in written:
                bits = as_integers(stored_view(source.slot.initial, source))
                slot.initial = bits.index_select(place.dim, index).reshape(-1).view(slot.dtype)
                continue
            slot.initial, shape = None, _with(source.shape, place.dim, len(index))
            indices = Ref(Slot(index.dtype, len(index), index), index.dtype, (len(index),), (1,), 0)
            arguments = {"self": source, "dim": place.dim, "index": indices}
            window = Ref(slot, source.dtype, shape, row_major(shape), 0)
            windows.append(Node(_SELECT, describe(_SELECT).name, Kind.MOVE, arguments, [window]))
        for node, whole in zip(piece.tape.nodes, filter(self._split.get, self.tape.nodes), strict=True):
            if whole.picked is not None:
                place = self._split[whole][0]
                index = positions(whole.picked.shape[place.dim], place, self.count, units)
                node.picked = whole.picked.index_select(place.dim, index)
        nodes = itertools.chain(self.shared, windows, piece.tape.nodes)
        return Tape([dataclasses.replace(node, index=i) for i, node in enumerate(nodes)], piece.tape.results)


class Piece:
    """Its tape reads the cut's shared slots and `feeds`, which whoever runs it must fill."""

    def __init__(
        self, cut: TapeCut, size: int, split: dict[Node, tuple[UnitPlace, list[UnitPlace | None]]]
    ) -> None:
        self._cut, self._size = cut, size
        self._slots: dict[Slot, Slot] = {}
        self._windows: dict[tuple[Ref, UnitPlace], Slot] = {}
        self._made = {ref.slot for node in split for ref in node.outputs}
        """Any other slot is an input, or is made by the shared ops of an earlier cut."""
        self.feeds: list[Feed] = []
        nodes = []
        for node in filter(split.__contains__, cut.tape.nodes):
            place, places = split[node]
            inputs = [self._ref(*pair) for pair in zip(node.inputs, places, strict=True)]
            nodes.append(_copy(node, inputs, [self._ref(ref, place) for ref in node.outputs]))
        self.tape = Tape(nodes, [self._ref(*pair) for pair in zip(cut.tape.results, cut.places, strict=True)])

    def _fed(self, source: Ref, place: UnitPlace, mutable: bool) -> Slot:
        size = math.prod(source.shape) // self._cut.count * self._size
        slot = Slot(source.dtype, size, torch.empty(size, dtype=source.dtype, device="meta"), mutable)
        self.feeds.append(Feed(slot, source, place))
        return slot

    def _slot(self, whole: Slot) -> Slot:
        if whole not in self._slots:
            count, step = self._cut.count, self._cut.steps[whole]
            shape = whole.size // (count * step), count, step
            self._slots[whole] = (
                Slot(whole.dtype, whole.size // count * self._size, None, whole.mutable)
                if whole.initial is None and whole in self._made
                else self._fed(
                    Ref(whole, whole.dtype, shape, row_major(shape), 0), UnitPlace(1), whole.mutable
                )
            )
        return self._slots[whole]

    def _ref(self, ref: Ref, place: UnitPlace | None) -> Ref:
        if place is None:
            return ref
        count, size = self._cut.count, self._size
        shape = _with(ref.shape, place.dim, ref.shape[place.dim] // count * size)
        if ref.slot in self._cut.steps:
            period = self._cut.steps[ref.slot] * count
            stride = tuple(s if s % period else s // count * size for s in ref.stride)
            offset = ref.offset % period + (ref.offset - ref.offset % period) // count * size
            return dataclasses.replace(
                ref, slot=self._slot(ref.slot), shape=shape, stride=stride, offset=offset
            )
        if not ref.stride[place.dim]:
            return dataclasses.replace(ref, shape=shape)
        # A window keeps the order of the axes in memory, and holds what `expand` repeats only once.
        order = sorted((d for d, s in enumerate(ref.stride) if s), key=lambda d: -ref.stride[d])
        source = dataclasses.replace(
            ref, shape=tuple(ref.shape[d] for d in order), stride=tuple(ref.stride[d] for d in order)
        )
        key = source, UnitPlace(order.index(place.dim), place.rounds)
        if key not in self._windows:
            self._windows[key] = self._fed(*key, mutable=False)
        strides = dict(zip(order, row_major([shape[d] for d in order]), strict=True))
        return Ref(
            self._windows[key], ref.dtype, shape, tuple(strides.get(d, 0) for d in range(len(shape))), 0
        )
