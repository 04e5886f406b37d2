"""The valid values of an integer argument: what the generator always keeps, and the reference takes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ulprit._stress.scope import Answer, Scope
from ulprit._values import arrays, editing
from ulprit._values.calls import Call, arrays_of

Integers = NDArray[np.int64]
# A range is followed this far beyond the longest axis before it is taken to have no end.
_BEYOND = 1024
# With fewer bits than this, a few values are as likely an enumeration (-1, 0, 1) as codes.
_LEAST_CODE_BITS = 4


class Shape(Enum):
    """What holds between the elements."""

    FREE = auto()
    SORTED = auto()
    DISTINCT = auto()
    DISTINCT_IN_ROWS = auto()
    """As the experts of a token are."""
    PARTS = auto()
    """They add up to the length of an axis."""
    OFFSETS = auto()
    """They mark where such parts start or end."""


def integers_of(array: Any) -> Integers:
    bits = arrays.as_array(array)
    return bits.bits.astype(f"{'i' if bits.format.signed else 'u'}{bits.format.itemsize}").astype(np.int64)


def with_integers(array: Any, values: Integers) -> Any:
    if isinstance(array, torch.Tensor):
        return torch.empty_like(array).copy_(torch.from_numpy(np.array(values)))
    if isinstance(array, np.ndarray):
        return np.array(values).astype(array.dtype)
    return editing.with_values(array, values.astype(np.float64))


def lengths_in(call: Call) -> set[int]:
    return {n for array in arrays_of(call).values() for n in array.shape}


def _all_distinct(rows: Integers) -> bool:
    return bool((np.diff(np.sort(rows), axis=-1) != 0).all())


@dataclass(frozen=True)
class ValidRange:
    """The valid values at some sizes."""

    low: int
    high: int
    bounded: bool = False
    """Whether the reference itself shows where they end."""
    padding: tuple[int, ...] = ()
    """Values outside the range to which the reference gives a meaning."""


class WholeArgument:
    def __init__(self, scope: Scope, names: tuple[str, ...]) -> None:
        """`names` are arguments that always hold the same values, and go on doing so."""
        self.scope, self.names, self.uses = scope, names, scope.uses(names[0])
        self.draws = [integers_of(draw[names[0]]) for draw in scope.draws]
        self.format = editing.format_of(scope.arrays[names[0]])
        self._spans: dict[tuple[Any, ...], ValidRange] = {}

    def put(self, call: Call, values: Integers) -> Call:
        given = arrays_of(call)
        return editing.replaced(call, {name: with_integers(given[name], values) for name in self.names})

    def _always(self, holds: Callable[[Integers], Any]) -> bool:
        return all(holds(x) for x in self.draws)

    @functools.cached_property
    def counts_up(self) -> bool:
        """As positions do."""
        return self._always(lambda x: x.ndim and x.shape[-1] > 1 and (np.diff(x) == 1).all())

    @functools.cached_property
    def shape(self) -> Shape:
        first, lengths, uses = self.draws[0], lengths_in(self.scope.call), self.uses
        if first.size < 2:
            return Shape.FREE
        steady = self._always(lambda x: x.shape == first.shape)
        in_order = self._always(lambda x: x.shape[-1] > 1 and (np.diff(x) >= 0).all() and np.ptp(x))
        places = uses.indexes and not uses.compared
        if first.ndim == 1 and not self.counts_up:
            if in_order and self._always(lambda x: x[0] == 0 or x[-1] in lengths):
                return Shape.OFFSETS
            total = first.sum()
            if not places and total in lengths and self._always(lambda x: x.sum() == total and x.min() >= 0):
                return Shape.PARTS
        # A sum over places is defined for repeats, and so is whatever is no place.
        may_repeat = not (uses.gathers or uses.overwrites or uses.escapes or self.counts_up)
        whole = self._always(lambda x: x.size == np.ptp(x) + 1)
        distinct = self._always(lambda x: _all_distinct(x[x >= 0]))
        if uses.overwrites and first.ndim == 1:
            return Shape.DISTINCT
        if distinct and (whole or not may_repeat or first.ndim > 1):
            return Shape.DISTINCT
        if (
            steady
            and first.ndim > 1
            and first.shape[-1] > 1
            and (uses.overwrites or self._always(_all_distinct))
        ):
            return Shape.DISTINCT_IN_ROWS
        return Shape.SORTED if in_order else Shape.FREE

    def span(self, call: Call) -> ValidRange:
        key = tuple(tuple(array.shape) for array in arrays_of(call).values())
        if key not in self._spans:
            usual = key == tuple(tuple(array.shape) for array in self.scope.arrays.values())
            seen = [integers_of(arrays_of(call)[self.names[0]]), *(self.draws if usual else ())]
            span = _Probe(self, call, np.unique(np.concatenate([x.reshape(-1) for x in seen]))).span()
            low, high = self.scope.generator.domains.get(self.names[0], (-np.inf, np.inf))
            self._spans[key] = ValidRange(
                int(max(span.low, low)),
                int(min(span.high, high)),
                span.bounded,
                tuple(value for value in span.padding if low <= value <= high),
            )
        return self._spans[key]


class _Probe:
    """Asks the reference, with one value in every element."""

    def __init__(self, argument: WholeArgument, call: Call, seen: Integers) -> None:
        self._argument, self._call, self._uses = argument, call, argument.uses
        self._shape = tuple(arrays_of(call)[argument.names[0]].shape)
        self._answers: dict[int, Answer | None] = {}
        # Negative values among places or lengths are the generator's own padding.
        padded = (seen < 0).sum() == 1 and (
            self._uses.indexes or self._uses.escapes or seen[0] in self._uses.constants
        )
        self._padding = [int(seen[0])] * bool(padded and len(seen) > 1)
        self._low, self._high = int(seen[len(self._padding)]), int(seen[-1])

    def _at(self, value: int) -> Answer | None:
        argument = self._argument
        if value not in self._answers:
            fits = argument.format.min <= value <= argument.format.max
            call = argument.put(self._call, np.full(self._shape, value)) if fits else None
            self._answers[value] = None if call is None else argument.scope.answer(call, argument.names)
        return self._answers[value]

    def _end(self) -> int | None:
        """The last value that the reference takes, or the first beyond which nothing changes."""
        last = min(
            4 * max(lengths_in(self._call), default=0) + _BEYOND, int(self._argument.format.max) // 2 - 2
        )
        inside, far = self._high - 1, self._high + 1
        while self._at(far) is not None and not self._at(far) == self._at(far + 1) == self._at(2 * far + 3):
            if far > last:
                return None
            inside, far = far, 2 * far + 3
        beyond = self._at(far)
        while far - inside > 1:
            middle = (inside + far) // 2
            inside, far = (inside, middle) if self._at(middle) == beyond else (middle, far)
        # A length may reach its axis's end. A class that matches none acts as a negative one does.
        return max(self._high, inside if beyond is None or beyond == self._at(-3) else far)

    def _codes(self) -> ValidRange | None:
        """Values that spread over most of some number of bits may take all of them."""
        low, high = self._low, self._high
        bits = max(high.bit_length(), (-low - 1).bit_length() * (low < 0)) + (low < 0)
        narrow = self._argument.format.bits <= 8 or bits == self._argument.format.bits
        if not narrow or bits < _LEAST_CODE_BITS or 4 * (high - low) < 1 << bits:
            return None
        span = (
            ValidRange(-(1 << bits - 1), (1 << bits - 1) - 1) if low < 0 else ValidRange(0, (1 << bits) - 1)
        )
        return span if self._at(span.low) is not None and self._at(span.high) is not None else None

    def _wraps(self, value: int, end: int) -> bool:
        """Whether the value works only as a count from the end, of an index or of a slice."""
        return any(self._at(value) == self._at(value + n) for n in (end, end + 1) if value + n >= self._low)

    def span(self) -> ValidRange:
        low, high = self._low, self._high
        if self._at(high) is None:
            return ValidRange(low, high, padding=tuple(self._padding))
        if not self._uses.indexes and (codes := self._codes()):
            return codes
        end = self._end() if low >= 0 else None
        if end is None:
            return ValidRange(low, high, padding=tuple(self._padding))
        if low > 0 and self._at(0) is not None and self._at(0) != self._at(end):
            low = 0
        elif low > 1 and self._at(1) is not None:
            low = 1
        candidates = {value for value in self._uses.constants if not low <= value <= end}
        # Python's own comparisons are not on the tape. It shows in the answer if -1 is treated apart.
        if self._uses.escapes and self._at(-1) not in (self._at(low), self._at(end + 1), self._at(end + 2)):
            candidates.add(-1)
        self._low = low
        meant = [
            v for v in sorted(candidates) if self._at(v) is not None and not (v < 0 and self._wraps(v, end))
        ]
        return ValidRange(low, end, True, tuple(dict.fromkeys([*self._padding, *meant])))
