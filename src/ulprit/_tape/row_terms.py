"""One result of a tape as a `Term` over its rows, where pointwise ops and reductions of rows make it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import each
from ulprit._aten.terms import Term
from ulprit._tape.nodes import Node, Ref, Slot


class RowWalk(NamedTuple):
    """How a loop goes through a slot. The last axis is that along a row, and a stride of 0 stays in place."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int) -> "RowWalk":
        return cls(tuple(shape), tuple(s * (n > 1) for n, s in zip(shape, strides, strict=True)), offset)


def _index(ref: Ref, distance: int) -> list[int]:
    """The index in `ref` of the element that lies so far from its first."""
    index = [0] * len(ref.shape)
    for dim in sorted(range(len(index)), key=lambda dim: -ref.stride[dim]):
        if ref.shape[dim] > 1 and ref.stride[dim]:
            index[dim], distance = divmod(distance, ref.stride[dim])
    if distance:
        raise NotImplementedError
    return index


def _carried(walk: RowWalk, written: Ref, strides: Sequence[int], offset: int) -> RowWalk:
    """The walk that meets the same indices in another view as this one does in `written`."""
    first, steps = _index(written, walk.offset - written.offset), [_index(written, s) for s in walk.strides]
    for dim, length in enumerate(written.shape):
        last = first[dim] + sum((n - 1) * step[dim] for n, step in zip(walk.shape, steps, strict=True))
        if first[dim] < 0 or last >= length:
            raise NotImplementedError
    start, *moves = (sum(i * s for i, s in zip(index, strides, strict=True)) for index in (first, *steps))
    return RowWalk(walk.shape, tuple(moves), offset + start)


def _broadcast_strides(ref: Ref, rank: int) -> list[int]:
    return [0] * (rank - len(ref.shape)) + list(RowWalk.of(ref.shape, ref.stride, 0).strides)


class RowTerms:
    """Its methods raise NotImplementedError for what a loop over rows cannot compute."""

    def __init__(self, nodes: list[Node], most: int, between: bool = False) -> None:
        """It gives up after so many terms. `between` other ops, it loads what those have made."""
        self._nodes, self._most, self._between = nodes, most, between
        self._found: dict[tuple[Slot, int | None, RowWalk], Term] = {}

    def writer(self, slot: Slot, before: int) -> int | None:
        """The place of the last node that writes the slot."""
        places = reversed(range(before))
        return next((at for at in places if any(ref.slot is slot for ref in self._nodes[at].outputs)), None)

    def read(self, ref: Ref, walk: RowWalk, before: int) -> Term:
        """The values of a slot along a walk, as the node in the place `before` finds them."""
        if ref.dtype.is_complex or ref.neg or ref.format.packed or len(self._found) > self._most:
            raise NotImplementedError
        at = self.writer(ref.slot, before)
        key = ref.slot, at, walk
        if key not in self._found:
            self._found[key] = self._term(ref, walk, at)
        return self._found[key]

    def _term(self, ref: Ref, walk: RowWalk, at: int | None) -> Term:
        slot = ref.slot
        if at is not None:
            try:
                return self._made(at, walk)
            except NotImplementedError:
                if not self._between:
                    raise
        if slot.mutable if self._between else slot.initial is None or len(slot.initial) < slot.size:
            raise NotImplementedError
        return Term("load", detail=Ref(slot, ref.dtype, *walk))

    def _made(self, at: int, walk: RowWalk) -> Term:
        node = self._nodes[at]
        out, rule = node.outputs[0], node.rule
        if len(node.outputs) > 1 or not out.real or out.neg or out.dtype.is_complex:
            raise NotImplementedError

        def operand(ref: Ref) -> Term:
            strides = _broadcast_strides(ref, len(out.shape))
            return self.read(ref, _carried(walk, out, strides, ref.offset), at)

        if node.kind is Kind.CAST:
            return operand(node.arguments["self"])
        if node.kind is Kind.SUM or (node.kind is Kind.KINK and rule.maximum):
            return self._reduced(at, walk)
        if rule.loop is None or node.kind is Kind.JUMP:
            raise NotImplementedError
        given = {name: value for name, value in node.arguments.items() if name != "out"}
        terms = {name: operand(value) for name, value in given.items() if isinstance(value, Ref)}
        return Term.of(rule.loop(given | terms))

    def _reduced(self, at: int, walk: RowWalk) -> Term:
        node = self._nodes[at]
        source, dims = node.arguments["self"], list(each(int, node.arguments.get("dim")))
        if len(dims) != 1 or not source.shape or walk.strides[-1] or not source.shape[dims[0]]:
            raise NotImplementedError
        strides, length = _broadcast_strides(source, len(source.shape)), source.shape[dims[0]]
        step = strides[dims[0]] if node.arguments["keepdim"] else strides.pop(dims[0])
        rows = _carried(walk, node.outputs[0], strides, source.offset)
        along = RowWalk((*rows.shape[:-1], length), (*rows.strides[:-1], step), rows.offset)
        total = Term("sum" if node.kind is Kind.SUM else "largest", (self.read(source, along, at),), length)
        return total / length if node.rule.mean else total

    def walks(self, result: Ref) -> list[RowWalk]:
        """Ways to go through a result's elements in their order."""
        own = RowWalk.of(result.shape, result.stride, result.offset)
        found = [own, RowWalk((*own.shape, 1), (*own.strides, 0), own.offset)]
        if (at := self.writer(result.slot, len(self._nodes))) is not None:
            made = self._nodes[at].outputs[0]
            if made.is_row_major and result.is_row_major and math.prod(made.shape) == math.prod(result.shape):
                found.append(RowWalk.of(made.shape, made.stride, result.offset))
        return [walk for walk in found if walk.shape]
