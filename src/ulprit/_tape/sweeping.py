"""Runs a whole tape tile by tile, so that no more than its results and one tile are in memory."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._runtime import terminal
from ulprit._tape import backend, row_loops
from ulprit._tape.cutting import Piece, Tape, TapeCut
from ulprit._tape.machine import Machine, Policy, fetched
from ulprit._tape.nodes import Node, Slot, stored_view, wide
from ulprit._tape.tiling import TileAxis, Tiling, UnitLayout

# A shared input of up to so many elements is widened once, and a larger one by each tile that reads it.
_WIDENED_ONCE = 1 << 22
# A tile of this much work stays in the processor's cache. Each node needs that much to outweigh its call.
_CACHED, _FOR_EACH_NODE = 1 << 20, 1 << 16
# Tiles are not made so small that together they have this many times the tape's work, unless to get below
# that size.
_REPEATED, _LARGEST = 1.25, 1 << 23
# A device needs this much work to outweigh the launch of each op.
ON_A_DEVICE = 1 << 26


class _Loop:
    """The tiles of one axis. All but the last have one tape, and one loop over the next axis."""

    def __init__(self, tape: Tape, axes: Sequence[TileAxis], extents: Sequence[int], level: int) -> None:
        while level < len(axes) and extents[level] == axes[level].count:
            level += 1
        self.tape, self.level = tape, level
        self.cut = TapeCut(tape, *axes[level]) if level < len(axes) else None
        self.inner: dict[int, tuple[Piece, _Loop]] = {}
        if self.cut is not None:
            self.extent = extents[level]
            for size in {self.extent, self.cut.count % self.extent} - {0}:
                piece = self.cut.piece(size)
                self.inner[size] = piece, _Loop(piece.tape, axes, extents, level + 1)

    @cached_property
    def chained(self) -> tuple[Tape, Policy]:
        """For one that has no further cut."""
        if backend.device() != backend.HOST:
            return self.tape, Node.call
        return (policy := row_loops.Chained(self.tape)).tape, policy


def _extents(tiling: Tiling, device: torch.device) -> list[int]:
    extents, whole = tiling.counts, tiling.work(tiling.counts)
    for half in tiling.halvings():
        work, tiles = tiling.work(extents), math.prod(tiling.counts) / math.prod(half)
        fits = work <= max(_CACHED, _FOR_EACH_NODE * len(tiling.tape.nodes))
        enough = work <= _LARGEST and (fits or tiling.work(half) * tiles > _REPEATED * whole)
        if enough or (device != backend.HOST and work <= ON_A_DEVICE):
            break
        extents = half
    return extents


class _Sweep(NamedTuple):
    layouts: list[UnitLayout]
    tile_done: Callable[[], None]

    def run(self, loop: _Loop, stored: dict[Slot, Tensor], targets: list[Tensor]) -> None:
        cut = loop.cut
        tape, policy = loop.chained if cut is None else (loop.tape, Node.call)
        machine = Machine(policy, stored=stored)
        if cut is None:
            machine.run(tape.nodes, tape.results)
            for target, ref in zip(targets, loop.tape.results, strict=True):
                target.copy_(machine.read(ref).reshape(target.shape))
            self.tile_done()
            return
        machine.run(cut.shared, cut.borrowed)
        shared = {
            ref.slot: machine.held(ref.slot, ref.slot not in cut.divided and ref.slot.size <= _WIDENED_ONCE)
            for ref in cut.borrowed
        }
        for start in range(0, cut.count, loop.extent):
            size = min(loop.extent, cut.count - start)
            piece, inner = loop.inner[size]
            fed = {}
            for slot, source, (dim, rounds) in piece.feeds:
                units = torch.unflatten(
                    stored_view(machine.held(source.slot), source), dim, (rounds, cut.count, -1)
                )
                fed[slot] = units.narrow(dim + 1, start, size).contiguous().view(-1)
            narrowed = [
                target.narrow(layout.dims[loop.level], start, size) if loop.level in layout.dims else target
                for target, layout in zip(targets, self.layouts, strict=True)
            ]
            self.run(inner, shared | fed, narrowed)


def sweep(tiling: Tiling, device: torch.device = backend.HOST) -> list[Tensor]:
    """The tape's exact results, on that device."""
    with backend.replaying():
        if device == backend.HOST and (chained := row_loops.results_of(tiling.tape)) is not None:
            return chained
    tape, axes, extents = tiling.tape, tiling.axes, _extents(tiling, device)
    layouts = [UnitLayout(axes, number, ref.shape) for number, ref in enumerate(tape.results)]
    share = 1 / math.prod(-(-axis.count // n) for axis, n in zip(axes, extents, strict=True))

    with (
        backend.replaying(device),
        terminal.progress("Computing the exact answer", 1, patient=True) as advance,
    ):
        results = [backend.empty(ref.shape, wide(ref.dtype)) for ref in tape.results]
        spread = [result.view(layout.shape) for result, layout in zip(results, layouts, strict=True)]
        tiles = _Sweep(layouts, lambda: advance(share))
        tiles.run(_Loop(tape, axes, extents, 0), fetched(tape.nodes), spread)
    return results
