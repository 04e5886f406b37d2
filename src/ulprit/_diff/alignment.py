"""Laying two tensors over each other, where text shows only some values or only hints at a shape."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._readers import FileTensor
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import Array

Positions = tuple[NDArray[np.int64], ...]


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


class Mismatch(NamedTuple):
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


def _shared_axis(
    shown: list[NDArray[np.int64] | None], stated: list[int | None]
) -> tuple[int | None, NDArray[np.int64], list[NDArray[np.int64]]] | None:
    """The axis's length, the positions that both show, and where each side holds them. None shows all."""
    known = {n for n in stated if n is not None}
    if len(known) > 1:
        return None
    length = known.pop() if known else None
    if length is not None:
        if any(p is not None and (len(p) > length or p.max(initial=-1) >= length) for p in shown):
            return None
        shown = [p if p is None else np.where(p < 0, p + length, p) for p in shown]
    partial = [p for p in shown if p is not None]
    common = partial[0][np.isin(partial[0], partial[-1])]
    places = [common if p is None else np.flatnonzero(np.isin(p, common)) for p in shown]
    return length, common, places


def _select(side: Side, places: list[NDArray[np.int64]]) -> Side:
    grid = np.ix_(*places)
    array = side.array._replace(bits=side.array.bits[grid])
    return Side(array, side.dtype, None if side.slack is None else side.slack[grid])


def _flat(side: Side, seen: NDArray[Any]) -> Side:
    array = side.array._replace(bits=side.array.bits[seen])
    return Side(array, side.dtype, None if side.slack is None else side.slack[seen])


def _lists_all(a: FileTensor, b: FileTensor, positions: Positions) -> bool:
    """Indexed lines give no length. Two gapless lists of the same indices are taken to be complete."""
    gapless = all(len(p) and p[0] in (0, 1) and p[-1] - p[0] == len(p) - 1 for p in positions)
    open_ended = all(n is None for n in (*lengths(a), *lengths(b)))
    return gapless and open_ended and a.shape == b.shape == tuple(map(len, positions))


def _parts(a: FileTensor, b: FileTensor) -> Pair | None:
    tensors, shapes, notes = (a, b), [a.shape, b.shape], []
    axes = len(b.shape if _whole(a) else a.shape)
    for i, tensor in enumerate(tensors):
        if len(tensor.shape) != axes:
            shapes[i] = (math.prod(tensor.shape),) if axes == 1 else _squeezed(tensor.shape)
            if not _whole(tensor) or len(shapes[i]) != axes:
                return None
            notes.append(f"The shape {tensor.shape} was taken as {shapes[i]}, as the other side prints it.")
    found = []
    for axis in range(axes):
        shown = [None if t.printed is None or _whole(t) else t.printed.positions[axis] for t in tensors]
        stated = [s[axis] if _whole(t) else lengths(t)[axis] for t, s in zip(tensors, shapes, strict=True)]
        if (shared := _shared_axis(shown, stated)) is None:
            return None
        found.append(shared)
    shape, positions, places = zip(*found, strict=True)
    sides = [_select(_side(tensors[i], shapes[i]), [axis[i] for axis in places]) for i in (0, 1)]
    seen = np.ones(tuple(map(len, positions)), bool)
    for side in sides:
        if side.slack is not None:
            seen &= ~np.isnan(side.slack[..., 0] if side.array.complex else side.slack)
    if seen.all() and _lists_all(a, b, positions):
        shape = seen.shape
    return Pair(
        a=_flat(sides[0], seen),
        b=_flat(sides[1], seen),
        shape=shape,
        unseen=None if None in shape else math.prod(shape) - int(seen.sum()),
        indices=np.stack([p[i] for p, i in zip(positions, np.nonzero(seen), strict=True)], -1),
        notes=tuple(notes),
    )


def _shape_text(tensor: FileTensor) -> str:
    if _whole(tensor) or tensor.printed is None:
        return str(tensor.shape)
    least = [max(len(p), int(p.max(initial=-1)) + 1) for p in tensor.printed.positions]
    sizes = [f"at least {m}" if n is None else str(n) for n, m in zip(lengths(tensor), least, strict=True)]
    return f"({', '.join(sizes)})"


def align(a: FileTensor, b: FileTensor) -> Pair | Mismatch:
    readings = [[t for t in (tensor, tensor.other_reading) if t is not None] for tensor in (a, b)]
    for x, y in itertools.product(*readings):
        if pair := _wholes(x, y) if _whole(x) and _whole(y) else _parts(x, y):
            if pair.a.array.complex != pair.b.array.complex:
                return Mismatch(Verdict.BUG, "One side is complex and the other is real.")
            return replace(pair, notes=tuple(dict.fromkeys((*x.notes, *y.notes, *pair.notes))))
    reason = f"The shapes differ: {_shape_text(a)} against {_shape_text(b)}."
    if len(a.shape) == 2 and a.shape == b.shape[::-1]:
        reason += " One may be the transpose of the other."
    if any(tensor.printed and not tensor.printed.bracketed for tensor in (a, b)):
        return Mismatch(
            Verdict.INCONCLUSIVE, f"{reason} Text without brackets may be cut or laid out otherwise."
        )
    return Mismatch(Verdict.BUG, reason)
