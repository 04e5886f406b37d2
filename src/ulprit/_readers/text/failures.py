"""A failed assertion that shows both sides: NumPy's `assert_allclose`, gtest, pytest and Rust."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.model import FileTensor
from ulprit._readers.text import brackets, lines, numbers, reader
from ulprit._readers.text.lines import TextLine
from ulprit._readers.text.numbers import REAL

# By the first word of each side's label. gtest calls both "Which is", or says what each "evaluates to".
_SIDES = [
    {"actual", "desired"},
    {"x", "y"},
    {"actual", "expected"},
    {"obtained", "expected"},
    {"left", "right"},
    {"which"},
    {"evaluates"},
]
_SCALAR = re.compile(
    rf"\b(?:(?i:(which) is|(actual|desired|expected|obtained|left|right)):\s*+({REAL})\s*$"
    rf"|(evaluates) to ({REAL}),|(assert) ({REAL}) == ({REAL})\s*$)"
)
_MISMATCH = re.compile(rf"\s*\[(\d{{1,18}}(?:, \d{{1,18}})*)\]: ({REAL}) \(ACTUAL\), ({REAL}) \(DESIRED\)")
_LARGEST = re.compile(rf"\s*Max absolute difference[a-z ]*: ({REAL})$")


class Failures(NamedTuple):
    pairs: list[tuple[FileTensor, FileTensor]]
    largest: list[float | None]
    """For each pair, the largest difference as the message states it."""
    doubts: list[str]


def _line(tensor: FileTensor) -> int:
    return tensor.printed.line if tensor.printed else 0


def _word(tensor: FileTensor) -> str:
    return re.split(r"\W", tensor.name.casefold())[0]


def _scalars(text: Sequence[TextLine]) -> Iterator[FileTensor]:
    for line in text:
        if found := _SCALAR.search(line.text):
            name, *tokens = filter(None, found.groups())
            for token in tokens:
                yield numbers.Numbers(line.number, [token]).tensor(name, (), dtype=line.dtype, bracketed=True)


def _with_entries(tensor: FileTensor, entries: dict[tuple[int, ...], str]) -> FileTensor:
    """NumPy lists its first mismatches with all their digits, even where the print leaves them out."""
    printed, array = tensor.printed, tensor.load()
    if not (printed and entries) or array.complex or {*map(len, entries)} != {len(printed.lengths)}:
        return tensor
    indices = printed.indices()
    indices = np.where(indices < 0, indices + [n or 0 for n in printed.lengths], indices)
    values = zip(array.values().flat, printed.slack.flat, strict=True)
    shown: dict[tuple[int, ...], tuple[float, float]] = dict(
        zip(map(tuple, indices.tolist()), values, strict=True)
    )
    if not array.format.is_float or (printed.whole and not entries.keys() <= shown.keys()):
        return tensor
    shown |= {index: (numbers.interval(token)[0], 0.0) for index, token in entries.items()}
    merged, slack = np.array(list(shown.values())).T.reshape(2, *(tensor.shape if printed.whole else [-1]))
    printed = replace(printed, slack=slack, scattered=None if printed.whole else np.array(list(shown)))
    data = array._replace(bits=merged.copy().view(np.uint64))
    return replace(tensor, shape=merged.shape, load=lambda: data, printed=printed)


def _paired(tensors: list[FileTensor]) -> tuple[list[tuple[FileTensor, FileTensor]], list[FileTensor]]:
    pairs, lone = [], list[FileTensor]()
    waiting = None
    for tensor in tensors:
        if waiting and ({_word(waiting), _word(tensor)} in _SIDES or _line(waiting) == _line(tensor)):
            pairs.append((lone.pop(), tensor))
            waiting = None
        else:
            lone.append(waiting := tensor)
    if not pairs and len(lone) == 2:
        return [(lone[0], lone[1])], []
    # pytest shows an argument again where it says how it was computed.
    known = {tensor.load().bits.tobytes() for pair in pairs for tensor in pair}
    return pairs, [tensor for tensor in lone if tensor.load().bits.tobytes() not in known]


def read(data: bytes, hints: model.Hints) -> Failures:
    text = lines.split(lines.decode(data))
    # The source that pytest quotes above a failure may hold tensors too.
    text = [line for line in text if line.failure] or text
    found = [*reader.scan(text, hints, series=False).tensors, *_scalars(text)]
    # `tensor(False)` is what the assertion came to, and no side of it.
    found = [
        t for t in found if not (t.shape == () and _word(t) in ("assert", "where") and not t.load().bits)
    ]
    # `pytest.approx` repeats the mismatches in a table.
    found = [t for t in found if not (t.printed and "Obtained" in t.printed.columns)]
    pairs, lone = _paired(sorted(found, key=_line))
    if not pairs:
        raise UsageError(
            "it does not show the two sides of a failed assertion in full, as ACTUAL and DESIRED. "
            "Name a second file to compare it with, or run pytest with -vv."
        )
    result = Failures([], [], [f"the tensor at line {_line(t)} has no other side" for t in lone])
    starts, with_tensors = {_line(pair[0]) for pair in pairs}, set(map(_line, found))
    above: dict[int, tuple[list[re.Match[str]], float | None]] = {}
    mismatches, largest = [], None
    for line in text:
        if mismatch := _MISMATCH.match(line.text):
            mismatches.append(mismatch)
        elif stated := _LARGEST.match(line.text):
            largest = numbers.interval(stated[1])[0]
        elif line.number in starts and line.text:
            above[line.number], mismatches, largest = (mismatches, largest), [], None
        elif line.number not in with_tensors and brackets.ABRIDGED_VALUE.search(line.text):
            result.doubts.append(f"the values at line {line.number} are abridged; run pytest with -vv")
    for first, second in pairs:
        mismatches, largest = above.get(_line(first), ([], None))
        a, b = (
            _with_entries(tensor, {tuple(map(int, m[1].split(","))): m[side] for m in mismatches})
            for side, tensor in ((2, first), (3, second))
        )
        result.pairs.append((replace(a, name=f"the failure at line {_line(a)}"), b))
        result.largest.append(largest)
    return result
