"""Passes over a pair of arrays in bounded pieces, and a sample of them for the estimates."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import _native
from ulprit._diff.alignment import Pair, Side, unpacked
from ulprit._diff.noise import Bound, Floats, Floor, without_masks
from ulprit._values.arrays import Array

# A piece that has to be copied takes at most 32 MiB on each side.
_PIECE = 1 << 22
# NumPy makes a float64 temporary for each step, and these stay in the cache.
_DECODED_PIECE = 1 << 16
# The native pass works in float32, and must not find a value outside that this misses.
_MARGIN = 1 - 2.0**-20
# Gives the scale to about 1%, and costs little beside a pass over a large tensor.
SAMPLE = 1 << 12
# With fewer telling values than this in the sample, the scale is sought in the whole tensor.
_ENOUGH = 64
# Neighbours are sampled together, since each new place costs a page fault.
_RUN = 8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class DifferenceCounts(NamedTuple):
    differing: int = 0
    outside: int = 0
    far: int = 0
    special: int = 0
    """Pairs with a NaN or an infinity on one side only, or with different ones."""
    worst: int = -1
    ratio: float = -1.0
    max_abs: float = 0.0


class PairSample(NamedTuple):
    """Values at the same places on both sides, each with the slack of its digits."""

    places: NDArray[np.int64]
    a: Floats
    b: Floats
    slack_a: Floats
    slack_b: Floats


def _pieces(shape: tuple[int, ...], size: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array in row order."""
    if math.prod(shape) <= size:
        yield (...,)
    elif (inner := math.prod(shape[1:])) <= size:
        rows = size // inner
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _pieces(shape[1:], size))


def _piece(array: Array, index: tuple[Any, ...]) -> Array:
    return unpacked(Array(np.ascontiguousarray(array.bits[index]).reshape(-1), array.format))


def slack(side: Side) -> Floats | None:
    """A decimal is read to the nearest float64, which can take it just past the end of its interval."""
    if side.slack is None:
        return None
    values = np.nan_to_num(side.array.values(), posinf=0, neginf=0)
    return np.asarray(side.slack + (side.slack > 0) * 2.0**-51 * np.abs(values))


def tally(pair: Pair, floor: Floor, advance: Callable[[float], None] = lambda _: None) -> DifferenceCounts:
    """`advance` is told each fraction of the work as it is done."""
    slacks = [found for side in (pair.a, pair.b) if (found := slack(side)) is not None]
    room = np.asarray(sum(slacks)) if slacks else None
    total, offset = DifferenceCounts(), 0
    for index in _pieces(pair.a.array.bits.shape, _PIECE) if pair.count else ():
        a, b = _piece(pair.a.array, index), _piece(pair.b.array, index)
        piece = None if room is None else np.ascontiguousarray(room[index])
        codecs = _native.codec(a.format), _native.codec(b.format)
        part = DifferenceCounts(
            *_native.core.tally(a.bits, codecs[0], b.bits, codecs[1], piece, *floor, total.ratio)
        )
        worst = (offset + part.worst, part.ratio) if part.ratio > total.ratio else (total.worst, total.ratio)
        total = DifferenceCounts(
            total.differing + part.differing,
            total.outside + part.outside,
            total.far + part.far,
            total.special + part.special,
            *worst,
            max(total.max_abs, part.max_abs),
        )
        offset += a.bits.size
        advance(a.bits.size / (pair.count * pair.components))
    return total


def outside(pair: Pair, bound: Bound, most: int) -> NDArray[np.int64]:
    """The first places, up to `most`, where the values differ by more than the bound."""
    found, offset = [], 0
    for index in _pieces(pair.a.array.bits.shape, _DECODED_PIECE):
        a, b = (_piece(side.array, index).values() for side in (pair.a, pair.b))
        room = sum(side.slack[index].ravel() for side in (pair.a, pair.b) if side.slack is not None)
        allowed = _MARGIN * bound.allowed(np.maximum(np.abs(a), np.abs(b))) + room
        found.append(offset + np.flatnonzero(np.abs(a - b) > allowed))
        offset += len(a)
        if sum(map(len, found)) >= most:
            break
    return np.concatenate(found)[:most]


def _gather(array: Array, places: NDArray[np.int64]) -> Array:
    bits = array.bits
    take = bits.reshape(-1).__getitem__ if bits.flags.c_contiguous else bits.flat.__getitem__
    if not array.format.packed:
        return Array(np.asarray(take(places)), array.format)
    both = unpacked(Array(np.asarray(take(places // 2)), array.format))
    return both._replace(bits=both.bits[2 * np.arange(len(places)) + places % 2])


def value(array: Array, place: int) -> float:
    """An `int` for an integer format, since float64 does not hold them all."""
    one = _gather(array, np.array([place]))
    if one.format.bits == 64 and not one.format.is_float:
        return int(one.bits.astype(np.uint64).view(one.format.name)[0])
    return float(one.values()[0]) if one.format.is_float else int(one.values()[0])


def at(pair: Pair, places: NDArray[np.int64]) -> PairSample:
    a, b = (_gather(side.array, places).values() for side in (pair.a, pair.b))
    slacks = [
        np.zeros(len(places)) if (s := slack(side)) is None else s.reshape(-1)[places]
        for side in (pair.a, pair.b)
    ]
    return PairSample(places, a, b, *slacks)


def _spread(size: int, count: int) -> NDArray[np.int64]:
    """Even steps would fall on the same columns of every row; the golden ratio's have no period."""
    if size <= count:
        return np.arange(size)
    starts = np.sort((np.arange(count // _RUN) * _GOLDEN_RATIO % 1 * (size - _RUN + 1)).astype(np.int64))
    return (starts[:, None] + np.arange(_RUN)).ravel()


def sample(pair: Pair) -> PairSample:
    return at(pair, _spread(pair.count * pair.components, SAMPLE))


def telling_sample(pair: Pair, first: PairSample) -> PairSample:
    """A sample of the few values that are not zeros or masks, or `first` if that has enough of them."""
    if pair.count * pair.components <= SAMPLE or np.count_nonzero(without_masks(first.a)) >= _ENOUGH:
        return first
    masks = np.abs(first.a[np.isfinite(first.a) & (first.a != 0) & ~without_masks(first.a)])
    limit = masks.min(initial=np.inf) / 2
    found, offset = [], 0
    for index in _pieces(pair.a.array.bits.shape, _PIECE):
        size = _piece(pair.a.array, index).values()
        np.abs(size, out=size)
        places = np.flatnonzero((size > 0) & (size < limit))
        found.append(offset + places[_spread(len(places), SAMPLE)])
        offset += len(size)
    places = np.concatenate(found)
    return at(pair, places[_spread(len(places), SAMPLE)]) if len(places) else first
