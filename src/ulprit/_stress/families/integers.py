"""Indices, lengths, offsets and codes, within what the generator and the reference show to be valid."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, Raising, Stage, Trial
from ulprit._stress.whole_numbers import Integers, Shape, ValidRange, WholeArgument, integers_of
from ulprit._values import arrays, editing
from ulprit._values.calls import Call, arrays_of

Rng = np.random.Generator
Way = Callable[[Integers, ValidRange, Rng], Integers]
# Positions past 2,048, where float16 stops counting, and still far below any model's longest context.
_NEAR, _FAR = 5, 4099


def _some(x: Integers, share: float, rng: Rng) -> Integers:
    """The places of that share of the elements, the last among them, and never all."""
    count = min(max(1, round(share * x.size)), max(1, x.size - 1))
    return np.append(rng.permutation(x.size - 1)[: count - 1], x.size - 1)


def _set(value: Callable[[ValidRange], int], share: float) -> Way:
    def way(x: Integers, span: ValidRange, rng: Rng) -> Integers:
        x.flat[_some(x, share, rng)] = value(span)
        return x

    return way


def _at_powers(step: int) -> Way:
    """Where pages and tiles end."""

    def way(x: Integers, span: ValidRange, _: Rng) -> Integers:
        powers = [(1 << k) + step for k in range(span.high.bit_length(), 1, -1)]
        return np.resize([n for n in powers if span.low <= n <= span.high] or x, x.shape)

    return way


def _anywhere(x: Integers, span: ValidRange, rng: Rng) -> Integers:
    count = span.high - span.low + 1
    if count > x.size:
        return rng.integers(span.low, span.high, x.shape, endpoint=True)
    return rng.permutation(np.resize(span.low + np.arange(count), x.size)).reshape(x.shape)


def _at_ends(x: Integers, span: ValidRange, rng: Rng) -> Integers:
    return np.where(rng.random(x.shape) < 0.5, span.low, span.high)


def _few(x: Integers, span: ValidRange, rng: Rng) -> Integers:
    return rng.choice(rng.integers(span.low, span.high, 3, endpoint=True), x.shape)


def _with_ends(x: Integers, span: ValidRange, rng: Rng) -> Integers:
    """No value comes twice."""
    for place, end in zip(rng.permutation(x.size), (span.low, span.high), strict=False):
        x.flat[place] = x.flat[place] if end in x else end
    return x


def _shifted(most: int) -> Way:
    return lambda x, span, _: x + (min(most, span.high - x.max()) if span.bounded else most)


def _rows_from(start: Callable[[ValidRange, int], int]) -> Way:
    """Every row holds the same few values, so that all the others go unused."""

    def way(x: Integers, span: ValidRange, rng: Rng) -> Integers:
        if span.high - span.low + 1 < x.shape[-1]:
            return x
        return rng.permuted(
            np.broadcast_to(start(span, x.shape[-1]) + np.arange(x.shape[-1]), x.shape), axis=-1
        )

    return way


def _moved(source: int, target: int, keep: int = 0) -> Way:
    """Parts keep their sum: what one loses goes to another."""

    def way(parts: Integers, *_: object) -> Integers:
        place = source % len(parts) if source else 0
        taken = max(0, parts[place] - keep)
        parts[place] -= taken
        parts[target % len(parts)] += taken
        return parts

    return way


def _all_but_last(size: Callable[[Integers], Integers]) -> Way:
    def way(parts: Integers, *_: object) -> Integers:
        smaller = np.minimum(parts[:-1], size(parts[:-1]))
        return np.append(smaller, parts.sum() - smaller.sum())

    return way


_OF_PARTS: dict[str, Way] = {
    "with its parts in another order": lambda parts, *_: np.roll(parts, 1),
    "with parts that are powers of two": _all_but_last(lambda n: 1 << np.log2(np.maximum(n, 1)).astype(int)),
    "with uneven parts": _all_but_last(lambda n: (n * 2 // 3) | 1),
    "with parts of one": _all_but_last(np.ones_like),
    "with an empty first part": _moved(0, 1),
    "with an empty second part": _moved(1, 0),
    "with an empty last part": _moved(-1, 0),
}
_OF_FREE: dict[str, Way] = {
    "with any of its values": _anywhere,
    "with its highest value in places": _set(lambda span: span.high, 1 / 3),
    "with its lowest value in places": _set(lambda span: span.low, 1 / 3),
    "all at its highest value": lambda x, span, _: np.full_like(x, span.high),
    "all at its lowest value": lambda x, span, _: np.full_like(x, span.low),
    "at both ends of its range": _at_ends,
}
_OF_PLACES: dict[str, Way] = {"with a few values, repeated": _few}
_OF_LENGTHS: dict[str, Way] = {
    "at powers of two": _at_powers(0),
    "one above powers of two": _at_powers(1),
    "one below powers of two": _at_powers(-1),
    "with 1 in places": _set(lambda span: min(max(1, span.low), span.high), 1 / 3),
}
_OF_ROWS: dict[str, Way] = {
    "with only its highest values": _rows_from(lambda span, n: span.high + 1 - n),
    "with only its lowest values": _rows_from(lambda span, _: span.low),
}
_OF_DISTINCT: dict[str, Way] = {"shifted up": _shifted(_NEAR), "shifted far up": _shifted(_FAR)}
_SHUFFLED: dict[str, Way] = {
    "in another order": lambda x, _, rng: rng.permutation(x.reshape(-1)).reshape(x.shape),
    "with both ends of its range": _with_ends,
}


@dataclasses.dataclass(frozen=True)
class Renumbering:
    argument: WholeArgument
    text: str
    way: Way
    pads: bool = False

    def __str__(self) -> str:
        return f"{' and '.join(self.argument.names)} {self.text}"

    def _of_offsets(self, x: Integers, rng: Rng) -> Integers:
        """The first stays 0 if it is, and the last stays."""
        ends = x if x[0] == 0 else np.append(0, x)
        parts = self.way(np.diff(ends), ValidRange(0, int(x[-1])), rng)
        return np.append(0, np.cumsum(parts))[-len(x) :]

    def _values(self, call: Call, before: Integers, rng: Rng) -> Integers:
        shape = self.argument.shape
        if shape is Shape.OFFSETS:
            return self._of_offsets(before, rng)
        if shape is Shape.PARTS:
            return self.way(before.copy(), ValidRange(0, int(before.sum())), rng)
        span = self.argument.span(call)
        x = self.way(before.copy(), span, rng)
        if not self.pads:
            x = np.where(np.isin(before, span.padding), before, x)
        return np.sort(x) if shape is Shape.SORTED and not self.pads else x

    def __call__(self, call: Call, rng: Rng) -> Call:
        before = integers_of(arrays_of(call)[self.argument.names[0]])
        if before.size < (2 if self.argument.shape in (Shape.PARTS, Shape.OFFSETS) else 1):
            raise InvalidError("it has too few elements")
        x = self._values(call, before, rng)
        if not self.argument.uses.indexes and _others_are_padded(call, self.argument):
            # A longer length would reach the padding of a table of pages.
            x = np.minimum(x, before)
        low, high = self.argument.scope.generator.domains.get(self.argument.names[0], (-np.inf, np.inf))
        format = self.argument.format
        valid = max(low, format.min) <= x.min() and x.max() <= min(high, format.max)
        if not valid or np.array_equal(x, before) or _outgrows_a_scalar(self.argument, call, before, x):
            raise InvalidError("it changes nothing that may change")
        return self.argument.put(call, x)


def _others_are_padded(call: Call, argument: WholeArgument) -> bool:
    return any(
        argument.scope.uses(name).indexes and (integers_of(array) < 0).any()
        for name, array in arrays_of(call).items()
        if name in argument.scope.draws[0] and name not in argument.names
    )


def _outgrows_a_scalar(argument: WholeArgument, call: Call, before: Integers, x: Integers) -> bool:
    """Kernels get the longest length beside the lengths, which a reference has no use for."""
    if argument.shape is Shape.OFFSETS:
        before, x = np.diff(before, prepend=0), np.diff(x, prepend=0)
    return bool(x.max() > before.max()) and any(type(v) is int and v == before.max() for v in call[0])


def _ways(argument: WholeArgument) -> dict[str, Way]:
    shape, uses = argument.shape, argument.uses
    if shape in (Shape.PARTS, Shape.OFFSETS):
        return _OF_PARTS
    bounded = argument.span(argument.scope.call).bounded
    positions = argument.counts_up or any(node.rule.periodic for node in argument.scope.program.nodes)
    shifts = _OF_DISTINCT if bounded or (positions and argument.format.bits >= 32) else {}
    if shape is Shape.DISTINCT:
        # Positions that are compared with each other are taken to be in order.
        return shifts | ({} if argument.counts_up and not (uses.indexes or uses.escapes) else _SHUFFLED)
    if shape is Shape.DISTINCT_IN_ROWS:
        return _OF_ROWS
    if not bounded:
        return _OF_FREE | shifts
    return _OF_FREE | _OF_PLACES | (_OF_LENGTHS if uses.compared or uses.escapes else {})


def renumberings(argument: WholeArgument) -> Iterator[Renumbering]:
    for text, way in _ways(argument).items():
        yield Renumbering(argument, text, way)
    if argument.shape in (Shape.PARTS, Shape.OFFSETS):
        return
    span = argument.span(argument.scope.call)
    # Of many constants, as in a loop over experts, the other trials have had enough.
    inside = sorted(value for value in argument.uses.constants if span.low < value < span.high)[:2]
    for value in (*span.padding, *(inside if argument.shape is Shape.FREE else ())):
        for share, where in (1 / 4, "places"), (1, "all places but one"):
            way = _set(lambda _, value=value: value, share)  # type: ignore[misc]
            yield Renumbering(argument, f"with {value} in {where}", way, pads=True)


def is_whole(array: object) -> bool:
    format = editing.format_of(array)
    return not format.is_float and not format.packed and format.bits > 1


def is_mask(scope: Scope, name: str) -> bool:
    """Zeros and ones that index nothing. All zeros may as well be positions."""
    seen = np.unique(np.concatenate([integers_of(draw[name]).reshape(-1) for draw in scope.draws]))
    return set(seen) <= {0, 1} and 1 in seen and not scope.uses(name).indexes and scope.arrays[name].ndim > 1


def whole_arguments(scope: Scope) -> list[WholeArgument]:
    """None while the reference ignores an array, which may be worked out from the others for the kernel."""
    names = [name for name, a in scope.arrays.items() if is_whole(a) and 0 not in a.shape]
    ignored = [
        arrays.as_array(array).bits
        for name, array in scope.arrays.items()
        if not (
            scope.uses(name).read
            or name in scope.changed
            or scope.bench.standard.conventions.is_scratch(name)
        )
    ]
    if not names or any(len(np.unique(bits)) > 1 for bits in ignored):
        return []
    groups: dict[bytes, list[str]] = {}
    for name in names:
        if scope.uses(name).read and not is_mask(scope, name):
            key = b"".join(integers_of(draw[name]).tobytes() for draw in scope.draws)
            groups.setdefault(key + repr(scope.arrays[name].shape).encode(), []).append(name)
    return [WholeArgument(scope, tuple(group)) for group in groups.values()]


def _trials(scope: Scope) -> Iterator[Trial]:
    for argument in scope.once(whole_arguments):
        for edit in renumberings(argument):
            yield scope.trial(edit)


FAMILIES = [Family("integers", Stage.ARGUMENTS, _trials, Raising.REFUSAL_IF_MEANT, tentative=True)]
