"""Copies of the memory under some views: the same strides and alignment, at the cost of the views alone."""

import math
import mmap
import sys
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit import _native
from ulprit._values import arrays

# Scattered views are copied in blocks of the usual page, since the system gives no less.
_BLOCK = 4096
# No device promises more of an allocation's address than this, so no kernel can care for more.
_ALIGNMENT = 256
# Bytes on each side of a copy: a block of 4,096 float32 lanes stored without its mask still ends here.
GUARD = 16384
# To leave out fewer bytes than this saves less time than the rest of a check takes.
NEGLIGIBLE = 1 << 20
# Devices on which a storage's address is a plain pointer, so that a part of a storage is a storage.
ADDRESSABLE = ("cpu", "cuda", "xpu")
# Without it, Linux refuses more address space than it has memory. Python names it only from 3.13 on.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Footprint(NamedTuple):
    """The bytes of a view: runs of `run` adjacent bytes, on a grid that starts at `start`."""

    start: int
    counts: tuple[int, ...]
    steps: tuple[int, ...]
    """From the largest down, and all positive."""
    run: int

    @classmethod
    def of(cls, start: int, shape: tuple[int, ...], steps: tuple[int, ...], itemsize: int) -> "Footprint":
        """`start` is the lowest byte, and `steps` are strides in bytes."""
        axes = sorted((abs(step), n) for n, step in zip(shape, steps, strict=True) if n > 1 and step)
        return cls(start, tuple(n for _, n in axes[::-1]), tuple(s for s, _ in axes[::-1]), itemsize).joined(
            0
        )

    def joined(self, gap: int) -> "Footprint":
        """With the runs that are at most `gap` bytes apart made one."""
        counts, steps, run = list(self.counts), list(self.steps), self.run
        while steps and steps[-1] <= run + gap:
            run += steps.pop() * (counts.pop() - 1)
        return Footprint(self.start, tuple(counts), tuple(steps), run)

    @property
    def end(self) -> int:
        return self.start + sum((n - 1) * s for n, s in zip(self.counts, self.steps, strict=True)) + self.run

    @property
    def size(self) -> int:
        return math.prod(self.counts) * self.run

    def starts(self) -> NDArray[np.int64]:
        starts = np.array([self.start], np.int64)
        for count, step in zip(self.counts, self.steps, strict=True):
            starts = np.add.outer(starts, np.arange(count) * step).reshape(-1)
        return starts

    def within(self, memory: Tensor) -> Tensor:
        return memory.as_strided(
            (*self.counts, self.run), (*self.steps, 1), memory.storage_offset() + self.start
        )


def disjoint(footprints: list[Footprint]) -> bool:
    """Whether no byte is in two runs."""
    starts = [footprint.starts() for footprint in footprints]
    ends = [first + footprint.run for first, footprint in zip(starts, footprints, strict=True)]
    return bool((np.sort(np.concatenate(ends))[:-1] <= np.sort(np.concatenate(starts))[1:]).all())


def _blocks_near(footprints: list[Footprint]) -> NDArray[np.int64]:
    """The numbers of the blocks that the views touch, and of their neighbours."""
    coarse = [footprint.joined(_BLOCK) for footprint in footprints]
    near = [
        np.add.outer(f.starts() // _BLOCK, np.arange(-1, f.run // _BLOCK + 3)).reshape(-1) for f in coarse
    ]
    return np.unique(np.concatenate(near))


def address_space(size: int) -> Tensor:
    """Zeros that take memory only where they are touched."""
    if sys.platform != "linux":
        return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=torch.uint8)


def copy_bytes(source: Tensor, target: Tensor) -> None:
    if source.is_cpu and len(source) > NEGLIGIBLE:
        _native.core.copy_bytes(arrays.as_array(source).bits, arrays.as_array(target).bits)
    else:
        target.copy_(source)


def fill(integers: Tensor, value: int) -> None:
    large = integers.is_cpu and integers.nbytes > NEGLIGIBLE
    if not (large and integers.is_contiguous() and not (integers.nbytes | integers.data_ptr()) % 8):
        integers.fill_(value)
        return
    bits = arrays.as_array(integers).bits.reshape(-1)
    word = np.full(8 // bits.itemsize, value, bits.dtype).view(np.uint64)
    _native.core.fill_words(bits.view(np.uint64), int(word[0]))


class Stray(NamedTuple):
    """Bytes that were changed outside every view."""

    size: int
    first: int
    """The place of the first one, counted as the footprints are."""


class Replica:
    """A copy of the bytes of `source` that lie in or near some views, between two guard bands."""

    def __init__(self, source: Tensor, footprints: list[Footprint], whole: bool = False) -> None:
        low, high = min(f.start for f in footprints), max(f.end for f in footprints)
        self._blocks: Tensor | None = None
        near = None
        if not whole and high - low - sum(f.size for f in footprints) > NEGLIGIBLE:
            near = _blocks_near(footprints)
            # Gathering blocks takes two passes, so it pays only for less than half of them.
            near = near if 2 * len(near) * _BLOCK < high - low else None
        self.start, end = 0, len(source)
        """Where in `source` the copy starts."""
        if not whole and len(source) - (high - low) > NEGLIGIBLE:
            # An offset that wraps lands up to a whole span away. There, on the host, room costs nothing.
            room = high - low if near is not None and source.is_cpu else GUARD
            self.start, end = max(0, low - room) // _BLOCK * _BLOCK, min(end, high + room)
        self.is_partial = near is not None or end - self.start < len(source)
        self._source, size = source[self.start : end], end - self.start
        self._footprints = [f._replace(start=f.start - self.start) for f in footprints]
        total = size + 2 * GUARD + _ALIGNMENT
        outer = address_space(total) if near is not None and source.is_cpu else source.new_empty(total)
        at = GUARD + (self._source.data_ptr() - outer.data_ptr() - GUARD) % _ALIGNMENT
        self.bytes = outer[at : at + size]
        self.storage = outer.untyped_storage()[at : at + size]
        """Without the guard bands, so that a tensor's offset and its storage's size are as they were."""
        self._bands = outer.as_strided((2, GUARD), (size + GUARD, 1), at - GUARD)
        self._pattern: Tensor | None = None
        if near is None:
            copy_bytes(self._source, self.bytes)
            return
        near -= self.start // _BLOCK
        self._blocks = torch.from_numpy(near[(near >= 0) & (near < size // _BLOCK)]).to(source.device)
        (blocks, tail), (theirs, their_tail) = self._in_blocks(self.bytes), self._in_blocks(self._source)
        blocks[self._blocks] = theirs[self._blocks]
        tail.copy_(their_tail)

    @staticmethod
    def _in_blocks(memory: Tensor) -> tuple[Tensor, Tensor]:
        even = len(memory) // _BLOCK * _BLOCK
        return memory[:even].view(-1, _BLOCK), memory[even:]

    def guard(self, element: bytes) -> None:
        """Fills the guard bands with copies of one element."""
        pattern = torch.frombuffer(bytearray(element * (GUARD // len(element))), dtype=torch.uint8)
        self._pattern = pattern.to(self.bytes.device).expand(2, -1)
        self._bands.copy_(self._pattern)

    def _changes(self) -> list[Tensor]:
        """The places of the copied bytes that differ from the source's."""
        if self._blocks is None:
            return (
                []
                if torch.equal(self.bytes, self._source)
                else [(self.bytes != self._source).nonzero()[:, 0]]
            )
        (blocks, tail), (theirs, their_tail) = self._in_blocks(self.bytes), self._in_blocks(self._source)
        row, column = (blocks[self._blocks] != theirs[self._blocks]).nonzero(as_tuple=True)
        return [self._blocks[row] * _BLOCK + column, (tail != their_tail).nonzero()[:, 0] + blocks.numel()]

    def _changes_in_gaps(self) -> list[Tensor]:
        if any(f.run == len(self.bytes) for f in self._footprints):
            return []
        # With the views' own bytes put back for a moment, any change that is left is outside them.
        views = [(f.within(self.bytes), f.within(self._source)) for f in self._footprints]
        written = [(view, view.clone(), before) for view, before in views if not torch.equal(view, before)]
        for view, _, before in written:
            view.copy_(before)
        changes = self._changes()
        for view, after, _ in written:
            view.copy_(after)
        return changes

    def stray(self, in_gaps: bool) -> Stray | None:
        """What was changed in the guard bands and, with `in_gaps`, between and around the views."""
        assert self._pattern is not None
        changes = self._changes_in_gaps() if in_gaps else []
        if not torch.equal(self._bands, self._pattern):
            side, place = (self._bands != self._pattern).nonzero(as_tuple=True)
            changes.append(side * (len(self.bytes) + GUARD) + place - GUARD)
        count = sum(map(len, changes))
        return Stray(count, self.start + int(torch.cat(changes).min())) if count else None
