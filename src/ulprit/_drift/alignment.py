"""Pairs the steps of two runs, in order, although each may have steps that the other lacks."""

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ulprit._drift.runs import RecordedOp

Pair = tuple[int, int]
Keys = NDArray[np.int64]
# Between anchors the best pairing is sought this far ahead, and its first half is taken.
_WINDOW = 1024
# Repeated layers pair equally well one layer late, so earlier pairs count for a little more.
_DISCOUNT = 1 - 1 / (4 * _WINDOW)
# The rows of the keys, and what agreement in each is worth. A pair needs one of the first two.
_SHAPES, _LINE, _BOTH, _BITS = range(4)
_WEIGHTS = 1.0, 0.5, 3.0, 4.0


def _keys(steps: Sequence[RecordedOp], numbers: dict[Hashable, int]) -> Keys:
    rows = []
    for step in steps:
        values = step.outputs or step.inputs
        shapes, line = (step.name, tuple(v.shape for v in values)), (step.name, step.code)
        keys = shapes, line, (shapes, line), (shapes, tuple(v.digest for v in values))
        rows.append([numbers.setdefault(key, len(numbers)) for key in keys])
    return np.array(rows, np.int64).reshape(-1, 4).T


def _anchors(a: Keys, b: Keys) -> list[Pair]:
    """The longest ordered chain of steps whose line or result is in each run just once."""
    found: dict[int, int] = {}
    for row in (_BOTH, _BITS):
        left, right = a[row].tolist(), b[row].tolist()
        counts, others, places = Counter(left), Counter(right), {key: j for j, key in enumerate(right)}
        found |= {i: places[key] for i, key in enumerate(left) if counts[key] == others[key] == 1}
    ends: list[int] = []
    lasts: list[int] = []
    before: dict[int, int | None] = {}
    for i, j in sorted(found.items()):
        length = bisect.bisect_left(ends, j)
        before[i] = lasts[length - 1] if length else None
        ends[length : length + 1], lasts[length : length + 1] = [j], [i]
    chain, at = [], lasts[-1] if lasts else None
    while at is not None:
        chain.append((at, found[at]))
        at = before[at]
    return chain[::-1]


def _best(a: Keys, b: Keys) -> list[Pair]:
    """The common subsequence of greatest weight."""
    equal = a[:, :, None] == b[:, None, :]
    gain = np.tensordot(_WEIGHTS, equal, 1) * (equal[_SHAPES] | equal[_LINE])
    rows, columns = gain.shape
    gain *= np.outer(_DISCOUNT ** np.arange(rows), _DISCOUNT ** np.arange(columns))
    total = np.zeros((rows + 1, columns + 1))
    for i in range(rows):
        np.maximum.accumulate(np.maximum(total[i, 1:], total[i, :-1] + gain[i]), out=total[i + 1, 1:])
    pairs = []
    while rows and columns:
        if total[rows, columns] == total[rows - 1, columns]:
            rows -= 1
        elif total[rows, columns] == total[rows, columns - 1]:
            columns -= 1
        else:
            rows, columns = rows - 1, columns - 1
            pairs.append((rows, columns))
    return pairs[::-1]


def _between(a: Keys, b: Keys, start: Pair, stop: Pair) -> Iterator[Pair]:
    i, j = start
    while i < stop[0] and j < stop[1]:
        left, right = a[:, i : min(i + _WINDOW, stop[0])], b[:, j : min(j + _WINDOW, stop[1])]
        if np.array_equal(left[_BOTH], right[_BOTH]):
            pairs = [(k, k) for k in range(left.shape[1])]
        else:
            pairs = _best(left, right)
        if stop[0] - i <= _WINDOW and stop[1] - j <= _WINDOW:
            yield from ((i + di, j + dj) for di, dj in pairs)
            return
        pairs = [pair for pair in pairs if max(pair) < _WINDOW // 2] or pairs[:1]
        yield from ((i + di, j + dj) for di, dj in pairs)
        if pairs:
            i, j = i + pairs[-1][0] + 1, j + pairs[-1][1] + 1
        elif stop[0] - i > stop[1] - j:
            i += _WINDOW // 2
        else:
            j += _WINDOW // 2


def align(a: Sequence[RecordedOp], b: Sequence[RecordedOp]) -> list[Pair]:
    numbers: dict[Hashable, int] = {}
    left, right = _keys(a, numbers), _keys(b, numbers)
    if np.array_equal(left[_BOTH], right[_BOTH]):
        return [(i, i) for i in range(len(a))]
    pairs: list[Pair] = []
    for last, anchor in itertools.pairwise([(-1, -1), *_anchors(left, right), (len(a), len(b))]):
        pairs += [*_between(left, right, (last[0] + 1, last[1] + 1), anchor), anchor]
    return pairs[:-1]
