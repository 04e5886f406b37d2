"""One value on each line, after its index: `[2] = 0.5`, `out[1][3]: 0.5`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import numbers
from ulprit._readers.text.claims import Span

_ENTRY = re.compile(
    r"(?<![\w.\]])(?P<name>[A-Za-z_][\w.]*+)?(?P<index>(?:\[ *\d{1,18}(?: *, *\d{1,18})*+ *\])++)"
    r"(?:\s*+[=:]\s*+|\s++(?=[-+.\d]\S*+$))(?P<value>[^\s;]+)"
)


class IndexedValue(NamedTuple):
    span: Span
    name: str
    index_: tuple[int, ...]
    value: str


def entries(line: int, text: str) -> list[IndexedValue]:
    found = []
    for match in _ENTRY.finditer(text):
        index = tuple(map(int, re.findall(r"\d+", match["index"])))
        value = match["value"].rstrip(",").strip("`*\"'")
        # "[0]: 1.5 2.5" is a row, and "[0] = [1.5, 2.5]" a list.
        following = text[match.end() : match.end() + 40].split()[:1]
        opens = not numbers.is_cell(value) and any(bracket in value for bracket in "[({")
        if opens or any(map(numbers.is_cell, following)):
            return []
        found.append(
            IndexedValue(Span(line, match.start("index"), match.end()), match["name"] or "", index, value)
        )
    return found


def tensor(name: str, found: Sequence[IndexedValue], decimal: str | None, elided: bool) -> model.FileTensor:
    """`elided` says that a "..." stood among the lines."""
    line, axes = found[0].span.line, len(found[0].index_)
    for entry in found:
        if not numbers.is_cell(entry.value):
            raise UsageError(f"at line {entry.span.line}, {entry.value[:40]!r} is not a number.")
    if axes > model.MAX_DEPTH:
        raise UsageError(f"the index at line {line} is nested deeper than {model.MAX_DEPTH} levels.")
    found = sorted(found, key=lambda entry: entry.index_)
    values, notes = numbers.with_points([entry.value for entry in found], decimal, line)
    indices = np.array([entry.index_ for entry in found], np.int64)
    positions = tuple(np.unique(axis) for axis in indices.T)
    shape = tuple(map(len, positions))
    is_grid = math.prod(shape) == len(found)
    result = numbers.Numbers(line, values).tensor(name, shape if is_grid else (len(found),), notes=notes)
    assert result.printed is not None
    gapless = is_grid and all(shown[0] <= 1 and shown[-1] - shown[0] == len(shown) - 1 for shown in positions)
    printed = replace(
        result.printed,
        positions=positions,
        lengths=(None,) * axes,
        scattered=None if is_grid else indices,
        may_be_whole=gapless and not elided,
    )
    result = replace(result, printed=printed)
    if printed.may_be_whole and all(shown[0] == 1 for shown in positions):
        shifted = replace(printed, positions=tuple(shown - 1 for shown in positions), lengths=shape)
        note = f"The indices from line {line} were read as counting from 1."
        result = replace(result, other_reading=replace(result, printed=shifted, notes=(*notes, note)))
    return result
