"""The account of a text: a reader claims what it puts into a tensor, and all the rest is handed on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ulprit._readers import model
from ulprit._readers.text.lines import TextLine

_SAYS_SOMETHING = re.compile(r"\w")


class Span(NamedTuple):
    line: int
    start: int
    end: int


class Claims:
    def __init__(self, lines: Sequence[TextLine]) -> None:
        self._lines = {line.number: line for line in lines if line.text or line.aside}
        self._rests: dict[int, str] = {}
        self._spans: defaultdict[int, list[Span]] = defaultdict(list)

    def spans(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._spans[span.line].append(span)

    def cells(self, line: int, cells: Sequence[str]) -> None:
        """Sought from the right, since an index on the left may equal a value."""
        text = self._lines[line].text
        end, pieces = len(text), []
        for cell in reversed(cells):
            if (start := text.rfind(cell, 0, end)) >= 0:
                pieces.append(text[start + len(cell) : end])
                end = start
        rest = model.READ.join([text[:end], *reversed(pieces)])
        self._rests[line] = rest if _SAYS_SOMETHING.search(rest) else ""

    def _rest(self, line: TextLine) -> str:
        if line.number in self._rests:
            return self._rests[line.number]
        pieces, position = [], 0
        for _, start, end in sorted(self._spans.get(line.number, ())):
            pieces.append(line.text[position:start])
            position = end
        return model.READ.join([*pieces, line.text[position:]])

    def unread(self) -> Iterator[model.UnreadText]:
        for line in self._lines.values():
            for text in (line.aside, self._rest(line)):
                if _SAYS_SOMETHING.search(text):
                    yield model.UnreadText(f"line {line.number}", text)
