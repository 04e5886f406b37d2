"""The axes along which a large tape is best cut, and the sizes of its tiles.

*Work* is counted in float64 elements, over all the slots that a tape holds at one time or another.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._tape.cutting import Tape, TapeCut, UncuttableError, UnitPlace, without_shape_arguments
from ulprit._tape.nodes import Node, Ref, Slot, as_integers, wide

Units = Sequence[NDArray[np.int64]]
"""For each axis, the sorted numbers of some of its units. A part is all their combinations."""
# A unit of this little work needs no further axis.
_FINE = 1 << 16
# An axis must shrink the smallest part by this factor. A halving must save this share of a tile's work.
_GAIN, _SAVING = 1.5, 1 / 8
# With a smaller share of the work in common, no better way to cut the same dimension is looked for.
_CLEAN = 1 / 8
# Each of these costs a pass over the tape.
_MOST_FACTORS, _MOST_RESULTS = 6, 16


class TileAxis(NamedTuple):
    count: int  # type: ignore[assignment]
    places: tuple[UnitPlace | None, ...]
    """One for each result."""


def weights(tape: Tape) -> dict[Slot, float]:
    """Each slot's work. Of an input, only what is read counts."""
    made = {ref.slot for node in tape.nodes for ref in node.outputs} | {ref.slot for ref in tape.results}
    sizes = {slot: float(slot.size) for slot in made}
    for node in tape.nodes:
        source = node.arguments.get(node.rule.gathers or "")
        for ref in node.inputs:
            read = math.prod((node.outputs[0] if ref is source else ref).shape)
            sizes[ref.slot] = min(ref.slot.size, sizes.get(ref.slot, 0) + read)
    return {slot: size * wide(slot.dtype).itemsize / 8 for slot, size in sizes.items()}


def needed(nodes: list[Node], results: list[Ref]) -> Tape:
    slots, kept = {ref.slot for ref in results}, []
    for node in reversed(nodes):
        if any(ref.slot in slots for ref in node.outputs):
            slots.update(ref.slot for ref in node.inputs)
            kept.append(node)
    return Tape(kept[::-1], results)


class Tiling:
    """`axes` is empty for a tape that cannot be cut. Values that the tape hands to Python are left out."""

    def __init__(self, tape: Tape) -> None:
        self.tape = needed(list(map(without_shape_arguments, tape.nodes)), tape.results)
        self._weights = weights(self.tape)
        self.axes: list[TileAxis] = []
        self._divided: list[set[Slot]] = []
        self._lead = max(range(len(tape.results)), key=lambda i: math.prod(tape.results[i].shape))
        while len(tape.results) <= _MOST_RESULTS and self.work([1] * len(self.axes)) > _FINE:
            if not self._add_axis():
                break

    @property
    def counts(self) -> list[int]:
        return [axis.count for axis in self.axes]

    def _shares(self, extents: Sequence[int]) -> Iterator[tuple[Slot, float]]:
        cuts = [
            (divided, n / axis.count)
            for divided, n, axis in zip(self._divided, extents, self.axes, strict=True)
        ]
        for slot, weight in self._weights.items():
            yield slot, weight * math.prod(share for divided, share in cuts if slot in divided)

    def work(self, extents: Sequence[int]) -> float:
        """Of a part with so many units of each axis."""
        return sum(weight for _, weight in self._shares(extents))

    def _divides(self, tape: Tape, count: int, places: Sequence[UnitPlace | None]) -> set[Slot]:
        with contextlib.suppress(UncuttableError):
            return TapeCut(tape, count, places).divided
        return set()

    def _free_dims(self, number: int) -> list[int]:
        taken = {place.dim for axis in self.axes if (place := axis.places[number])}
        return [dim for dim, n in enumerate(self.tape.results[number].shape) if n > 1 and dim not in taken]

    def _axis(self, count: int, lead: UnitPlace) -> TileAxis:
        """The other results are cut where that shares least with the largest one."""
        places: list[UnitPlace | None] = []
        for number, ref in enumerate(self.tape.results):
            if number == self._lead:
                places.append(lead)
                continue
            pair = needed(self.tape.nodes, [self.tape.results[self._lead], ref])
            options = [
                UnitPlace(dim, rounds)
                for dim in self._free_dims(number)
                for rounds in sorted({1, lead.rounds, max(ref.shape[dim] // count, 1)})
                if ref.shape[dim] % (rounds * count) == 0
            ]
            saved = {
                place: sum(self._weights[slot] for slot in self._divides(pair, count, [lead, place]))
                for place in (None, *options)
            }
            places.append(max(saved, key=saved.__getitem__))
        return TileAxis(count, tuple(places))

    def _ways(self, dim: int) -> Iterator[TileAxis]:
        """A dimension may merge several, such as a batch and its rows."""
        length = self.tape.results[self._lead].shape[dim]
        yield self._axis(length, UnitPlace(dim))
        seen = {n for node in self.tape.nodes for ref in node.outputs for n in ref.shape}
        for factor in sorted((n for n in seen if 1 < n < length and length % n == 0), reverse=True)[
            :_MOST_FACTORS
        ]:
            yield self._axis(factor, UnitPlace(dim))
            yield self._axis(factor, UnitPlace(dim, length // factor))

    def _add_axis(self) -> bool:
        """Takes the axis that shares least, so that the outer loops of a replay repeat least."""
        unit = dict(self._shares([1] * len(self.axes)))
        total, options = sum(unit.values()), []
        for dim in self._free_dims(self._lead):
            found = []
            for axis in self._ways(dim):
                divided = self._divides(self.tape, axis.count, axis.places)
                shared = total - sum(unit[slot] for slot in divided)
                found.append((shared + (total - shared) / axis.count, shared, axis, divided))
                if shared <= _CLEAN * total:
                    break
            left, shared, axis, divided = min(found, key=lambda way: way[0])
            if _GAIN * left <= total:
                options.append((shared, axis, divided))
                if not shared:
                    break
        if options:
            _, axis, divided = min(options, key=lambda option: option[0])
            self.axes.append(axis)
            self._divided.append(divided)
        return bool(options)

    def halvings(self, extents: Sequence[int] | None = None) -> Iterator[list[int]]:
        """Ever smaller tiles, each the half of the last that has least work."""
        last = list(extents or self.counts)
        while halves := [[*last[:i], -(-n // 2), *last[i + 1 :]] for i, n in enumerate(last) if n > 1]:
            half = min(halves, key=self.work)
            if self.work(half) > (1 - _SAVING) * self.work(last):
                return
            yield (last := half)

    def part(self, units: Units) -> Tape:
        tape = self.tape
        for axis, own in zip(self.axes, units, strict=True):
            if len(own) < axis.count:
                tape = TapeCut(tape, axis.count, axis.places).part(torch.from_numpy(own))
        return tape


class UnitLayout:
    """An array of one result, seen with a dimension of its own for the units of each axis."""

    def __init__(self, axes: Sequence[TileAxis], number: int, shape: Sequence[int]) -> None:
        cuts = {place.dim: (i, place) for i, axis in enumerate(axes) if (place := axis.places[number])}
        self.shape: list[int] = []
        self.dims: dict[int, int] = {}
        """By the number of each axis that cuts this result."""
        self._whole, self._cuts = list(shape), cuts
        for dim, length in enumerate(shape):
            if dim in cuts:
                i, place = cuts[dim]
                self.dims[i] = len(self.shape) + 1
                self.shape += [place.rounds, axes[i].count, length // (place.rounds * axes[i].count)]
            else:
                self.shape.append(length)

    def _index(self, units: Units) -> tuple[Any, ...]:
        own = {dim: units[i] for i, dim in self.dims.items()}
        runs = {dim: slice(u[0], u[-1] + 1) for dim, u in own.items() if u[-1] - u[0] + 1 == len(u)}
        if len(own) - len(runs) > 1:
            return np.ix_(*(own.get(dim, np.arange(n)) for dim, n in enumerate(self.shape)))
        return (*((own | runs).get(dim, slice(None)) for dim in range(len(self.shape))), ...)

    def part_shape(self, units: Units) -> list[int]:
        shape = list(self._whole)
        for dim, (i, _) in self._cuts.items():
            shape[dim] = shape[dim] // self.shape[self.dims[i]] * len(units[i])
        return shape

    def take(self, array: NDArray[Any], units: Units) -> NDArray[Any]:
        part = np.ascontiguousarray(array.reshape(self.shape)[self._index(units)])
        return part.reshape(self.part_shape(units))

    def take_tensor(self, tensor: Tensor, units: Units) -> Tensor:
        if not self.dims:
            return tensor
        part = as_integers(tensor.resolve_neg()).reshape(self.shape)
        for i, dim in self.dims.items():
            part = part.index_select(dim, torch.from_numpy(units[i]).to(part.device))
        return part.reshape(self.part_shape(units)).view(tensor.dtype)

    def place(self, at: int, units: Units) -> int:
        """The flat index in the whole of a part's element."""
        own = {dim: units[i] for i, dim in self.dims.items()}
        index = np.unravel_index(at, [len(own[dim]) if dim in own else n for dim, n in enumerate(self.shape)])
        whole = [own[dim][i] if dim in own else i for dim, i in enumerate(index)]
        return int(np.ravel_multi_index(whole, self.shape)) if whole else 0

    def put(self, tensor: Tensor, units: Units, values: Tensor) -> None:
        lengths = {dim: len(units[i]) for i, dim in self.dims.items()}
        shape = [lengths.get(dim, n) for dim, n in enumerate(self.shape)]
        index = (
            torch.from_numpy(i).to(tensor.device) if isinstance(i, np.ndarray) else i
            for i in self._index(units)
        )
        tensor.view(self.shape)[tuple(index)] = values.to(tensor.device).reshape(shape)

    def units_of(self, flat: Any, count: int) -> list[Any]:
        """For each of the `count` axes, the units of these elements: the first, where all hold them."""
        places = np.unravel_index(flat, self.shape or [1])
        return [places[self.dims[i]] if i in self.dims else places[0] * 0 for i in range(count)]

    def units_with(self, marks: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
        """A grid with one dimension for each axis, of length 1 for one that does not cut this result."""
        kept = sorted(self.dims.values())
        others = tuple(dim for dim in range(len(self.shape)) if dim not in kept)
        grid = np.asarray(marks.reshape(self.shape).any(others))
        grid = grid.transpose([kept.index(self.dims[i]) for i in sorted(self.dims)])
        return np.expand_dims(grid, [i for i in range(count) if i not in self.dims])
