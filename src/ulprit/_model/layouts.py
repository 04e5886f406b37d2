"""The ways in which a dumped tensor can hold the values of a tensor of the model."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._model.graph import View
from ulprit._results import text
from ulprit._values.arrays import Array
from ulprit.formats import Format

Shape = tuple[int, ...]
_RAW = tuple(map(formats.get, ("float32", "bfloat16", "float16", "float64", "int32", "int64", "uint8")))
_MOST_AXES = 4
# Queries, keys and values make a tensor at most this many times as wide as one of them.
_MOST_PARTS = 18


@dataclass(frozen=True)
class Layout:
    """Applied to the dumped tensor without its axes of length 1, in the order of the fields."""

    shape: Shape
    """Of the values that it gives."""
    said: str = ""
    """For people. It describes the dumped tensor; empty for the same shape."""
    format: Format | None = None
    """For raw bytes."""
    axes: Shape | None = None
    crop: tuple[tuple[int, int], ...] | None = None
    part: tuple[int, int] | None = None
    """If it gives only a part of the model's tensor: the axis, and where on it the part starts."""

    @property
    def is_whole(self) -> bool:
        """Whether both tensors have the same number of values."""
        return self.crop is None and self.part is None

    def _unpadded(self, array: Array) -> tuple[NDArray[Any], tuple[slice, ...]]:
        bits = array.bits if self.format is None else array.bits.view(f"<u{self.format.itemsize}")
        bits = bits.reshape(_squeezed(bits.shape[: bits.ndim - array.complex]) + (2,) * array.complex)
        if self.axes is not None:
            bits = bits.transpose(*self.axes, *range(len(self.axes), bits.ndim))
        return bits, tuple(itertools.starmap(slice, self.crop or ()))

    def take(self, array: Array) -> Array:
        bits, inside = self._unpadded(array)
        shaped = (bits[inside] if inside else bits).reshape(self.shape + (2,) * array.complex)
        return Array(shaped, self.format or array.format, array.complex)

    def has_blank_padding(self, array: Array) -> bool:
        bits, inside = self._unpadded(array)
        outside = np.ones(bits.shape, bool)
        outside[inside] = False
        return len(np.unique(bits[outside])) == 1

    def within(self, view: View) -> View:
        if self.part is None:
            return view
        axis, start = self.part
        return replace(view, shape=self.shape, offset=view.offset + start * view.stride[axis])


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _regroups(a: Shape, b: Shape) -> bool:
    """Whether one is the other with some neighbouring axes merged."""
    first, second = (set(itertools.accumulate(shape, operator.mul)) for shape in (a, b))
    return math.prod(a) == math.prod(b) and (first <= second or second <= first)


def _whole(given: Shape, wanted: Shape) -> Iterator[Layout]:
    own, other = _squeezed(given), _squeezed(wanted)
    if own == other:
        lacks = "without the batch axis" if len(given) < len(wanted) else "with other axes of length 1"
        yield Layout(wanted, lacks * (given != wanted))
    elif _regroups(own, other):
        yield Layout(wanted, "flat" if len(own) == 1 else f"reshaped from {text.shape_text(wanted)}")
    orders = itertools.permutations(range(len(own))) if len(own) <= _MOST_AXES else iter([()])
    for axes in itertools.islice(orders, 1, None):
        if _regroups(tuple(own[axis] for axis in axes), other):
            said = "transposed" if len(own) == 2 else f"transposed, from the order {axes}"
            yield Layout(wanted, said, axes=axes)


def _padded(given: Shape, wanted: Shape) -> Iterator[Layout]:
    own, other = _squeezed(given), _squeezed(wanted)
    if len(own) != len(other) or own == other or any(map(operator.lt, own, other)):
        return
    said = f"padded from {text.shape_text(wanted)}"
    ends = tuple((0, m) for m in other)
    yield Layout(wanted, said, crop=ends)
    for axis in range(len(own) - 1):
        if own[axis] > other[axis]:
            crop = (*ends[:axis], (own[axis] - other[axis], own[axis]), *ends[axis + 1 :])
            yield Layout(wanted, f"{said}, at the start", crop=crop)


def _parts(given: Shape, wanted: Shape) -> Iterator[Layout]:
    own = _squeezed(given)
    for axis, length in enumerate(wanted[:-1]):
        shape = (*wanted[:axis], 1, *wanted[axis + 1 :])
        if length > 1 and own == _squeezed(shape):
            for word, start in (("last", length - 1), ("first", 0)):
                yield Layout(shape, f"only the {word} position on axis {axis}", part=(axis, start))


def _slices(given: Shape, wanted: Shape) -> Iterator[Layout]:
    own, rows = _squeezed(given), _squeezed(wanted[:-1])
    if not wanted or own[: len(rows)] != rows or len(own) == len(rows):
        return
    width, whole = math.prod(own[len(rows) :]), wanted[-1]
    if width < whole <= _MOST_PARTS * width:
        for start in dict.fromkeys(s for s in (0, whole - 2 * width, whole - width) if s >= 0):
            said = f"columns {start} to {start + width - 1} of a tensor that the model has fused"
            yield Layout((*wanted[:-1], width), said, part=(len(wanted) - 1, start))


@functools.lru_cache(1 << 12)
def layouts(given: Shape, wanted: Shape, raw: bool = False, named: bool = True) -> tuple[Layout, ...]:
    """The plainest first. What is `named` as a module's output holds whole rows of it."""
    if not raw:
        found = (*_whole(given, wanted), *_padded(given, wanted), *_parts(given, wanted))
        return found if named else (*found, *_slices(given, wanted))
    return tuple(
        replace(layout, format=format, said=f"raw {format}" + f", {layout.said}" * (not layout.is_whole))
        for find in (_whole, _parts)
        for format in _RAW
        if not given[0] % format.itemsize
        for layout in find((given[0] // format.itemsize,), wanted)
    )
