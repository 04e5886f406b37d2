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

_ENTRY = re.compile(
    r"(?<![\w.\]])(?P<name>[A-Za-z_][\w.]*+)?(?P<index>(?:\[ *\d{1,18}(?: *, *\d{1,18})*+ *\])++)"
    r"(?:\s*+[=:]\s*+|\s++(?=[-+.\d]\S*+$))(?P<value>[^\s;]+)"
)
# Scattered indices are held in the grid that they span, which must stay small beside the text.
_MAX_GRID = 1 << 24


class Entry(NamedTuple):
    line: int
    name: str
    index_: tuple[int, ...]
    value: str


def entries(line: int, text: str) -> list[Entry]:
    found = []
    for match in _ENTRY.finditer(text):
        index = tuple(map(int, re.findall(r"\d+", match["index"])))
        value = match["value"].rstrip(",").strip("`*\"'")
        # "[0]: 1.5 2.5" is a row, and "[0] = [1.5, 2.5]" a list.
        following = text[match.end() : match.end() + 40].split()[:1]
        opens = not numbers.is_cell(value) and ("[" in value or "(" in value)
        if opens or any(map(numbers.is_cell, following)):
            return []
        found.append(Entry(line, match["name"] or "", index, value))
    return found


def tensor(name: str, found: Sequence[Entry], decimal: str | None) -> model.FileTensor:
    line, axes = found[0].line, len(found[0].index_)
    for entry in found:
        if not numbers.is_cell(entry.value):
            raise UsageError(f"at line {entry.line}, {entry.value[:40]!r} is not a number.")
    if axes > model.MAX_DEPTH:
        raise UsageError(f"the index at line {line} is nested deeper than {model.MAX_DEPTH} levels.")
    values, notes = numbers.with_points([entry.value for entry in found], decimal, line)
    indices = np.array([entry.index_ for entry in found], np.int64).T
    positions = tuple(np.unique(axis) for axis in indices)
    shape = tuple(map(len, positions))
    if math.prod(shape) > max(_MAX_GRID, len(found)):
        raise UsageError(f"the indices from line {line} are too scattered to compare.")
    flat = numbers.Numbers(line, values).tensor(name, (len(values),), notes=notes)
    assert flat.printed is not None
    places = tuple(np.searchsorted(shown, axis) for shown, axis in zip(positions, indices, strict=True))
    array = flat.load()
    bits, slack = np.zeros(shape, array.bits.dtype), np.full(shape, np.nan)
    bits[places], slack[places] = array.bits, flat.printed.slack
    printed = model.Printed(slack=slack, positions=positions, lengths=(None,) * axes)
    result = replace(flat, shape=shape, load=lambda: array._replace(bits=bits), printed=printed)
    if all(shown[0] == 1 and shown[-1] == len(shown) for shown in positions):
        shifted = replace(printed, positions=tuple(shown - 1 for shown in positions), lengths=shape)
        note = f"The indices from line {line} were read as counting from 1."
        result = replace(result, other_reading=replace(result, printed=shifted, notes=(*notes, note)))
    return result
