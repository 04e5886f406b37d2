"""Says where the mismatches sit. Each phrase holds for every one of them."""

import math

Hits = tuple[int, int, bytes]
"""The first and last index with a mismatch, and a 1 for each such index, folded at the bytes' length."""

# A pattern is named only if mismatches placed at random would form it less often than this.
_CHANCE = 0.01
_LISTED = 4
# Periods in which to look for a run: the widths of vectors, warps and tiles.
_TILE_WIDTHS = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def describe(hits: tuple[Hits, ...], shape: tuple[int, ...], count: int) -> str:
    """`hits` has an entry for each axis, and then one for the row-major position."""
    size = math.prod(shape)
    if count == size:
        return "everywhere" if size > 1 else ""
    if count == 1:
        return ""
    phrases = []
    for axis, length in enumerate(shape):
        back = len(shape) - axis
        noun = "element" if len(shape) == 1 else "column" if back == 1 else "row" if back == 2 else "slice"
        if phrase := _pattern(hits[axis], length, count, noun):
            phrases.append(phrase + (f" of axis {axis}" if back > 2 else ""))
    if not phrases and len(shape) > 1 and (phrase := _pattern(hits[-1], size, count, "element")):
        phrases.append(f"{phrase} in row-major order")
    return "only in " + " and ".join(phrases) if phrases else "scattered"


def _pattern(hits: Hits, length: int, count: int, noun: str) -> str | None:
    first, last, marks = hits
    if first == last:
        return (
            None if length == 1 else f"the last {noun} ({last})" if last == length - 1 else f"{noun} {last}"
        )
    distinct = marks.count(1)
    if not distinct or distinct == min(last - first + 1, len(marks)):
        return _span(first, last, length, count, noun)
    if periodic := _periodic(hits, length, distinct, noun):
        return periodic
    if distinct <= _LISTED and len(marks) == length and _unlikely(distinct / length, count - distinct):
        indices = _indices(marks, distinct)
        return f"{noun}s {', '.join(map(str, indices[:-1]))} and {indices[-1]}"
    return _span(first, last, length, count, noun)


def _unlikely(share: float, count: int) -> bool:
    return share**count < _CHANCE


def _indices(marks: bytes, count: int) -> list[int]:
    found = [marks.find(1)]
    while len(found) < count:
        found.append(marks.find(1, found[-1] + 1))
    return found


def _span(first: int, last: int, length: int, count: int, noun: str) -> str | None:
    width = last - first + 1
    share = width / length
    at_an_end = first == 0 or last == length - 1
    # The chance that all fall within this width: at one of the two ends, or after any one of them.
    if (2 * share**count if at_an_end else count * share ** (count - 1)) >= _CHANCE:
        return None
    if last == length - 1:
        return f"the last {width:,} {noun}s ({first} to {last})"
    return f"the first {width:,} {noun}s" if first == 0 else f"{noun}s {first} to {last}"


def _period(marks: bytes, distinct: int, folded: bool) -> int:
    """The greatest common divisor of the gaps. Folding keeps only the periods that divide its length."""
    start = marks.find(1)
    period = len(marks) if folded else marks.find(1, start + 1) - start
    while marks[start::period].count(1) < distinct:
        strays = bytearray(marks)
        strays[start::period] = bytes(len(marks[start::period]))
        period = math.gcd(period, strays.find(1) - start)
    return period


def _periodic(hits: Hits, length: int, distinct: int, noun: str) -> str | None:
    first, last, marks = hits
    period = _period(marks, distinct, folded=len(marks) < length)
    complete = distinct == len(marks[first % period :: period])
    # Any two indices have a period; only further ones are evidence.
    if period > 1 and distinct > 2 and (complete or _unlikely(1 / period, distinct - 2)):
        return f"every {_ordinal(period)} {noun} from {first}"
    runs = []
    for width in _TILE_WIDTHS:
        if 2 * width > last - first + 1 or distinct > len(marks) // 2 + width:
            break
        taken = [offset for offset in range(width) if 1 in marks[offset::width]]
        share = len(taken) / width
        if taken[-1] - taken[0] + 1 == len(taken) > 1 and share <= 0.5 and _unlikely(share, distinct - 2):
            runs.append((share, f"{noun}s {taken[0]} to {taken[-1]} of every {width}"))
    return min(runs)[1] if runs else None


def _ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"
