"""Laying two tensors over each other, where text shows only some values or only hints at a shape."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._readers import FileTensor
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import Array


class Side(NamedTuple):
    array: Array
    dtype: str | None
    slack: NDArray[np.float64] | None
    """Shaped like `array.bits`; None for a binary file."""


@dataclass(frozen=True, kw_only=True)
class Pair:
    """The values that both sides show, in arrays of one shape."""

    a: Side
    b: Side
    shape: tuple[int | None, ...]
    unseen: int | None = 0
    indices: NDArray[np.int64] | None = None
    """Each value's index in the tensor, a row each, where the arrays hold only a selection."""
    notes: tuple[str, ...] = ()

    @property
    def components(self) -> int:
        return 1 + self.a.array.complex

    @property
    def count(self) -> int:
        return self.a.array.bits.size * (1 + self.a.array.format.packed) // self.components

    def index(self, flat: int) -> tuple[int, ...]:
        flat //= self.components
        if self.indices is not None:
            return tuple(self.indices[flat].tolist())
        return tuple(map(int, np.unravel_index(flat, [n or 1 for n in self.shape])))


class ShapeConflict(NamedTuple):
    verdict: Verdict
    reason: str


def unpacked(array: Array) -> Array:
    if not array.format.packed:
        return array
    codes = np.stack([array.bits & 15, array.bits >> 4], -1)
    shape = (*array.bits.shape[:-1], 2 * math.prod(array.bits.shape[-1:]))
    return Array(codes.reshape(shape), formats.get("float4_e2m1fn"))


def lengths(tensor: FileTensor) -> tuple[int | None, ...]:
    return tensor.printed.lengths if tensor.printed else tensor.shape


def _whole(tensor: FileTensor) -> bool:
    return tensor.printed is None or tensor.printed.whole


def _side(tensor: FileTensor, shape: tuple[int, ...]) -> Side:
    array = unpacked(tensor.load())
    bits = array.bits.reshape(shape + (2,) * array.complex)
    slack = tensor.printed.slack.reshape(bits.shape) if tensor.printed else None
    return Side(array._replace(bits=bits), tensor.dtype, slack)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _is_layout_of(printed: FileTensor, other: FileTensor) -> bool:
    """Whether text may show `other` flattened, with its leading axes run together, or wrapped."""
    if printed.printed is None or math.prod(printed.shape) != math.prod(other.shape):
        return False
    shown, real = _squeezed(printed.shape), _squeezed(other.shape)
    in_rows = not printed.printed.bracketed and (len(real) < 2 or shown[-1:] == real[-1:])
    return len(shown) < 2 or shown == real or in_rows


def _wholes(a: FileTensor, b: FileTensor) -> Pair | None:
    if a.shape == b.shape and a.printed is None and b.printed is None:
        x, y = a.load(), b.load()
        if x.format.packed == y.format.packed:
            return Pair(a=Side(x, a.dtype, None), b=Side(y, b.dtype, None), shape=a.shape)
    if a.shape == b.shape:
        return Pair(a=_side(a, a.shape), b=_side(b, a.shape), shape=a.shape)
    if not (_is_layout_of(a, b) or _is_layout_of(b, a)):
        return None
    shape = max((a, b), key=lambda tensor: (tensor.printed is None, len(tensor.shape))).shape
    note = f"The shapes {a.shape} and {b.shape} were taken as layouts of the same values, in row order."
    return Pair(a=_side(a, shape), b=_side(b, shape), shape=shape, notes=(note,))


def _shown(tensor: FileTensor, axes: int) -> tuple[tuple[int | None, ...], NDArray[np.int64] | None] | None:
    """The lengths in this many axes, and the indices of the values at hand; None for those if it is whole."""
    if tensor.printed is None or tensor.printed.whole:
        shape = tensor.shape
        if len(shape) != axes:
            shape = (math.prod(shape),) if axes == 1 else _squeezed(shape) if len(shape) > axes else shape
        return ((1,) * (axes - len(shape)) + shape, None) if len(shape) <= axes else None
    stated, indices = tensor.printed.lengths, tensor.printed.indices()
    extra = len(stated) - axes
    return (stated[extra:], indices[:, extra:]) if all(n == 1 for n in stated[:extra]) else None


def _from_start(indices: NDArray[np.int64], shape: tuple[int | None, ...]) -> NDArray[np.int64] | None:
    """The indices counted from the start where the length is known, or None if they do not fit it."""
    for along, length in zip(indices.T, shape, strict=True):
        if length is not None and along.max(initial=-1) + 1 - along.min(initial=0) > length:
            return None
    return np.where(indices < 0, indices + np.array([n or 0 for n in shape], np.int64), indices)


def _taken(tensor: FileTensor, shape: tuple[int, ...], index: tuple[NDArray[np.int64], ...]) -> Side:
    side = _side(tensor, shape)
    array = side.array._replace(bits=side.array.bits[index])
    return Side(array, side.dtype, None if side.slack is None else side.slack[index])


def _lists_all(a: FileTensor, b: FileTensor, shared: int) -> bool:
    """Indexed lines give no length. Two gapless lists of the same indices are taken to be complete."""
    return all(t.printed and t.printed.may_be_whole and math.prod(t.shape) == shared for t in (a, b))


def _parts(a: FileTensor, b: FileTensor) -> Pair | None:
    axes = min(len(lengths(tensor)) for tensor in (a, b) if not _whole(tensor))
    first, second = _shown(a, axes), _shown(b, axes)
    if not (first and second) or any(len({*ns} - {None}) > 1 for ns in zip(first[0], second[0], strict=True)):
        return None
    shape = tuple(m if n is None else n for n, m in zip(first[0], second[0], strict=True))
    rows: list[dict[tuple[int, ...], int] | None] = []
    for _, indices in (first, second):
        if indices is not None and (indices := _from_start(indices, shape)) is None:
            return None
        rows.append(None if indices is None else {tuple(row): i for i, row in enumerate(indices.tolist())})
    partial = [found for found in rows if found is not None]
    common = [index for index in partial[0] if index in partial[-1]]
    shared = np.array(common, np.int64).reshape(len(common), axes)
    x, y = (
        _taken(tensor, tuple(n or 0 for n in shape), tuple(shared.T))
        if found is None
        else _taken(tensor, (math.prod(tensor.shape),), (np.array([found[i] for i in common], np.int64),))
        for tensor, found in zip((a, b), rows, strict=True)
    )
    notes = tuple(
        f"The shape {tensor.shape} was taken as {shape}, as the other side prints it."
        for tensor in (a, b)
        if _whole(tensor) and tensor.shape != shape
    )
    shape = a.shape if _lists_all(a, b, len(common)) else shape
    unseen = None if None in shape else math.prod(n or 0 for n in shape) - len(common)
    return Pair(a=x, b=y, shape=shape, unseen=unseen, indices=shared, notes=notes)


def _shape_text(tensor: FileTensor) -> str:
    if _whole(tensor) or tensor.printed is None:
        return str(tensor.shape)
    least = [max(len(p), int(p.max(initial=-1)) + 1) for p in tensor.printed.positions]
    sizes = [f"at least {m}" if n is None else str(n) for n, m in zip(lengths(tensor), least, strict=True)]
    return f"({', '.join(sizes)})"


def align(a: FileTensor, b: FileTensor) -> Pair | ShapeConflict:
    readings = [[t for t in (tensor, tensor.other_reading) if t is not None] for tensor in (a, b)]
    for x, y in itertools.product(*readings):
        if pair := _wholes(x, y) if _whole(x) and _whole(y) else _parts(x, y):
            if pair.a.array.complex != pair.b.array.complex:
                return ShapeConflict(Verdict.BUG, "One side is complex and the other is real.")
            return replace(pair, notes=tuple(dict.fromkeys((*x.notes, *y.notes, *pair.notes))))
    reason = f"The shapes differ: {_shape_text(a)} against {_shape_text(b)}."
    if len(a.shape) == 2 and a.shape == b.shape[::-1]:
        reason += " One may be the transpose of the other."
    if any(tensor.printed and not tensor.printed.bracketed for tensor in (a, b)):
        return ShapeConflict(
            Verdict.INCONCLUSIVE, f"{reason} Text without brackets may be cut or laid out otherwise."
        )
    return ShapeConflict(Verdict.BUG, reason)
