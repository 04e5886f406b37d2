"""The numbers that went into no tensor. They cannot be called equal until they too have been compared."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ulprit._diff.noise import Bound
from ulprit._errors import UsageError
from ulprit._readers import Contents, FileTensor, model
from ulprit._readers.text import numbers, stamps

# Whole numbers that are joined to a word, as in "layers.3" or "Qcur-0", are part of that name.
_WHOLE = r"\d++(?!\.\d|[eE][-+]\d)"
_PIECE = re.compile(
    rf"""(?P<code>\b(?:0[xX][0-9a-fA-F]++(?![.pP])|(?=\d*+[a-f])(?=[a-f]*+\d)[0-9a-f]{{8,}}+)\b)
      | (?P<number>[-+]?{numbers.UNSIGNED})(?!(?<=[nNfFyY])\w)
      | (?P<word>[^\W\d](?:[^\W\d]|[-./]?{_WHOLE})*+)""",
    re.VERBOSE,
)
_FRACTION = re.compile(r"(?i)\.\d|e-|nan|inf")
# Two printed numbers agree to their digits only if those digits hold them this close.
_FINE_DIGITS = 0.01
# Each is judged and listed by itself. Any further ones are counted.
_LISTED = 50


class _Number(NamedTuple):
    token: str
    place: str
    opening: str
    """The first word of its line."""
    looks_like_result: bool
    """It has a fraction, or follows ":" or "=". Other whole numbers mostly count or refer to something."""


class Leftovers(NamedTuple):
    pairs: list[tuple[tuple[FileTensor, FileTensor], str]]
    """The numbers that differ, as scalars, and their place."""
    doubts: list[str]
    unmatched_places: tuple[list[str], list[str]]
    """For each side, where it has numbers that the other side could not be expected to show."""


def _by_label(unread: Sequence[model.UnreadText]) -> dict[str, list[_Number]]:
    """A number's label is the word before it, and the numbers of one label are matched in order."""
    found = defaultdict(list)
    for place, text in unread:
        text, opening = stamps.without(text), ""
        # The index of a row is not to be matched with the number of a column, on a line without values.
        label = model.READ if model.READ in text else ""
        for piece in _PIECE.finditer(text):
            if piece["word"]:
                label = piece["word"].casefold()
                opening = opening or label
                continue
            before = text[max(0, piece.start() - 16) : piece.start()]
            is_result = bool(_FRACTION.search(piece[0])) or before.rstrip().endswith((":", "="))
            found[label].append(_Number(piece[0], place, opening, is_result))
    return found


def _words(unread: Sequence[model.UnreadText]) -> Iterator[tuple[str, str]]:
    for place, text in unread:
        yield from (
            (piece["word"], place) for piece in _PIECE.finditer(stamps.without(text)) if piece["word"]
        )


def first_changed_word(a: Contents, b: Contents) -> str | None:
    """Its place."""
    first, second = list(_words(a.unread)), list(_words(b.unread))
    changed = (place for (word, place), (other, _) in zip(first, second, strict=False) if word != other)
    extra = first[len(second) :] or second[len(first) :]
    return next(changed, extra[0][1] if extra else None)


def _style(contents: Contents) -> set[str] | None:
    """The words on the lines of its tensors, which tell one program's prints from another's."""
    beside = [text for text in contents.unread if model.READ in text.text]
    return {word for word, _ in _words(beside)} if contents.is_text else None


def _agree(a: str, b: str, near: Bound) -> bool:
    (x, slack_x), (y, slack_y) = numbers.interval(a), numbers.interval(b)
    gap, size = abs(x - y), max(abs(x), abs(y))
    if not (_FRACTION.search(a) or _FRACTION.search(b)) or not gap < size:
        return False
    return gap <= near.atol + near.rtol * size + min(slack_x + slack_y, _FINE_DIGITS * size)


def _scalars(label: str, a: _Number, b: _Number) -> tuple[tuple[FileTensor, FileTensor], str]:
    name = label.strip(model.READ) or "a number"
    first, second = (numbers.Numbers(0, [number.token]).tensor(name, ()) for number in (a, b))
    return (first, second), a.place if a.place == b.place else f"{a.place} and {b.place}"


def compare(a: Contents, b: Contents, names: tuple[str, str], near: Bound) -> Leftovers:
    """`near` is what a fraction may differ by."""
    result = Leftovers([], [], ([], []))
    sides = _by_label(a.unread), _by_label(b.unread)
    unlisted = []
    for label, found in sides[0].items():
        for x, y in zip(found, sides[1].get(label, ()), strict=False):
            try:
                if x.token == y.token or _agree(x.token, y.token, near):
                    continue
                if len(result.pairs) < _LISTED:
                    result.pairs.append(_scalars(label, x, y))
                    continue
            # A hexadecimal code, or a number beyond float64, is compared as it is written.
            except UsageError:
                pass
            unlisted.append(f"{x.token[:40]} at {x.place} of {names[0]} is {y.token[:40]} in the other")
    if unlisted:
        result.doubts.append(unlisted[0] + f", and {len(unlisted) - 1:,} more differ" * (len(unlisted) > 1))
    lone = [
        [(label, n) for label, found in own.items() for n in found[len(other.get(label, ())) :]]
        for own, other in (sides, sides[::-1])
    ]
    alike = any(lone) and a.is_text and _style(a) == _style(b)
    for side, other in ((0, 1), (1, 0)):
        expected = alike or any(number.looks_like_result for _, number in lone[other])
        openings = {number.opening for _, number in lone[other]} - {""}
        missed = [
            number
            for label, number in lone[side]
            if label in sides[other] or number.opening in openings or (expected and number.looks_like_result)
        ]
        if missed:
            more = f", nor have {len(missed) - 1:,} more" * (len(missed) > 1)
            first = f"{missed[0].token[:40]} at {missed[0].place} of {names[side]}"
            result.doubts.append(f"{first} has no match in the other{more}")
        else:
            places = {number.place for _, number in lone[side] if number.looks_like_result}
            result.unmatched_places[side].extend(sorted(places, key=model.natural))
    return result
