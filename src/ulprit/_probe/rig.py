"""Calling the reduction on rows that are zero but for a few terms."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._errors import UsageError
from ulprit._values import arrays

# Many rows to a call keep a reduction that loops over n in Python usable. Every call at one length has the
# same shape, since a kernel may pick its method, or be compiled, by shape. At most 32 MiB of float32.
CALL_ROWS = 128
CALL_ELEMENTS = 1 << 23
# The large term stays finite in a float16 accumulator, whatever the dtype of the terms.
TOP_EXPONENT = 15
# Enough to tell x87's 64 bits from an exact sum.
MAX_DEPTH = 64

Terms = Mapping[int, float]


class Unusable(Exception):
    """The reduction cannot be measured at this length."""


class Triple(NamedTuple):
    """Where the terms of `large + small - large` stand in a row."""

    large: int
    small: int
    minus: int


def first_true(test: Callable[[list[int]], Sequence[bool]], low: int, high: int, width: int) -> int:
    """The first value in [low, high) that passes a monotone test, or `high`. Asks `width` at a time."""
    while low < high:
        count = min(width, high - low)
        asked = [low + (high - low) * step // (count + 1) for step in range(1, count + 1)]
        for value, answer in zip(asked, test(asked), strict=True):
            if answer:
                high = value
                break
            low = value + 1
    return high


class Rig:
    """The reduction at one length.

    All terms have few bits, so that an answer is either exact or plainly wrong, in any output format.
    The small term of depth k is `large * 2**-k`, which a partial sum of p bits keeps while k < p.
    """

    def __init__(self, reduce: Callable[[Any], object], dtype: Any, length: int) -> None:
        self._reduce = reduce
        self._numpy_dtype = np.dtype(dtype) if isinstance(dtype, (type, np.dtype)) else None
        self.format = formats.get(dtype)
        self.length = length
        self.rows = max(2, min(CALL_ROWS, CALL_ELEMENTS // length))

        top = min(TOP_EXPONENT, math.frexp(self.format.max)[1] - 1)
        bottom = max(top - MAX_DEPTH, math.frexp(self.format.smallest_subnormal)[1] - 1)
        ladder = 2.0 ** np.arange(top, bottom - 1, -1)
        self._gain = 1.0
        alone = self.sums([{0: term} for term in ladder])
        self._gain = float(alone[top])
        # A mean scales exactly only where n is a power of two.
        if abs(math.frexp(self._gain)[0]) != 0.5:
            raise Unusable(f"a lone 1 gives {self._gain:g}, which is not 1 or another power of two")
        carried = alone == ladder * self._gain
        first = int(carried.argmax())
        self.large = float(ladder[first])
        self.depth = int(np.append(carried[first:], False).argmin()) - 1
        """The deepest small term that comes through when it is alone."""
        if self.depth < 2:
            raise Unusable("the result is not in proportion to a lone term")

    def one_row_at_a_time(self) -> "Rig":
        single = copy.copy(self)
        single.rows = 1
        return single

    def sums(self, rows: Sequence[Terms]) -> NDArray[np.float64]:
        """The reduction of each row, with a mean's factor taken out."""
        parts = [self._call(rows[start : start + self.rows]) for start in range(0, len(rows), self.rows)]
        found = np.concatenate([np.empty(0), *parts])
        return found if self._gain == 1 else found / self._gain

    def terms(self, triple: Triple, small: float, sign: int = 1) -> Terms:
        return {triple.large: sign * self.large, triple.small: sign * small, triple.minus: -sign * self.large}

    def loses(self, trials: Sequence[tuple[Triple, int]]) -> list[bool]:
        """For each triple and depth, whether the small term fails to come back."""
        smalls = [math.ldexp(self.large, -depth) for _, depth in trials]
        sums = self.sums(
            [self.terms(triple, small) for (triple, _), small in zip(trials, smalls, strict=True)]
        )
        return [bool(found != small) for found, small in zip(sums, smalls, strict=True)]

    def bits(self, triple: Triple) -> int:
        """The first depth that this triple loses; `depth + 1` where it loses none."""
        return first_true(
            lambda depths: self.loses([(triple, k) for k in depths]), 1, self.depth + 1, self.rows
        )

    def _call(self, rows: Sequence[Terms]) -> NDArray[np.float64]:
        values = np.array([value for row in rows for value in row.values()], dtype=np.float64)
        bits = np.zeros((self.rows, self.length), f"u{self.format.itemsize}")
        where = [(index, column) for index, row in enumerate(rows) for column in row]
        bits[tuple(np.transpose(where))] = (
            values.view(np.uint64) if self.format.bits == 64 else self.format._encode(values)
        )
        if self._numpy_dtype is None:
            argument: Any = arrays.to_torch(arrays.Array(bits, self.format))
        else:
            argument = bits.view(self._numpy_dtype)
        try:
            with np.errstate(all="ignore"):
                result = self._reduce(argument)
        except Exception as error:
            raise Unusable(f"it raised {type(error).__name__}: {error}") from error
        if isinstance(result, (list, tuple)):
            sums = np.array([arrays.as_array(item).values() for item in result])
        else:
            sums = arrays.as_array(result).values()
        if sums.size != self.rows:
            raise UsageError(
                f"reduce must give one sum for each row, but for shape {bits.shape} it gave {sums.shape}. "
                "Reduce the last axis, as in lambda x: x.sum(-1)."
            )
        return sums.reshape(-1)[: len(rows)]
