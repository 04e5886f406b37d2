"""Rows of numbers without brackets: printf columns, CSV and Markdown tables."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import numbers

_GAP = "..."
# "row 3:" or "3:" before the values.
_LABEL = re.compile(r"\s*(?:[A-Za-z_]+ ?)?\[?\d+\]?\s*:\s")


class Row(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    foreign: str | None = None
    """The first cell that is not a number, in a row that has numbers."""
    label: bool = False
    """Whether a first cell that names the row was left out."""


def cells(text: str, separator: str) -> list[str]:
    text = text.strip(" ")
    if separator == " ":
        return [cell.strip('"') for cell in text.split()]
    if '"' in text:
        try:
            return [
                cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            ]
        except csv.Error:
            return [text]
    parts = text.split(", " if separator == "," and ", " in text and "." not in text else separator)
    return [cell.strip() for cell in parts]


def _trimmed(found: list[str]) -> list[str]:
    filled = [index for index, cell in enumerate(found) if cell]
    return found[filled[0] : filled[-1] + 1] if filled else []


def row(line: int, text: str, decimal: str | None) -> Row | None:
    """The line as a row, if numbers make up most of it."""
    if not re.search(r"(?i)\d|nan|inf|true|false|\.\.\.", text):
        return None
    label = _LABEL.match(text)
    text = text[label.end() :] if label else text
    best = None
    for separator in ("|", ";", "\t", " ", ",") if decimal == "comma" else ("|", ";", "\t", ",", " "):
        if separator != " " and separator not in text:
            continue
        found = _trimmed(cells(text, separator))
        # "1,5 2,5" has decimal commas, and no CSV has a space within a number.
        if separator != " " and not re.search(r'[;"\t|]', text) and any(" " in cell for cell in found):
            if all(numbers.is_cell(cell) for cell in text.split()):
                continue
        named = separator != " " and len(found) > 1 and bool(re.match(r"[^\W\d]|\d{4}-\d\d-", found[0]))
        named = named and not numbers.is_cell(found[0]) and not any(map(numbers.is_cell, found[0].split()))
        found = found[named:]
        foreign = [cell for cell in found if cell != _GAP and not numbers.is_cell(cell)]
        if found and not foreign:
            return Row(line, found, separator, label=named or bool(label))
        if best is None and len(found) > 1 and 2 * len(foreign) <= len(found):
            best = Row(line, found, separator, foreign=foreign[0])
    return best


def _check_commas(rows: Sequence[Row], decimal: str | None) -> None:
    """One number with a decimal comma on each line looks like two whole numbers."""
    split = [row for row in rows if row.separator == ","]
    if decimal is not None or not split or any("." in cell or "," in cell for r in split for cell in r.cells):
        return
    pairs = all(len(row.cells) == 2 and row.cells[1][0].isdigit() for row in split)
    if pairs or any(re.fullmatch(r"0\d+", cell) for row in split for cell in row.cells):
        raise numbers.ambiguous(",".join(split[0].cells[:2]), split[0].line)


def _counts(found: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2... or 1, 2, 3..., perhaps with a gap."""
    head = found[: found.index(_GAP)] if _GAP in found else found
    return len(found) > 1 and any(
        list(head) == [str(first + i) for i in range(len(head))] for first in (0, 1)
    )


def _build(
    name: str, rows: Sequence[Row], columns: Sequence[str], decimal: str | None, factor: float
) -> model.Tensor:
    elided = [i for i, row in enumerate(rows) if set(row.cells) == {_GAP}]
    shown = [row for row in rows if set(row.cells) != {_GAP}]
    line, first = shown[0].line, shown[0].cells
    if len(elided) > 1 or first.count(_GAP) > 1:
        raise UsageError(f"the table at line {line} has more than one '...' along an axis.")
    column_gap = first.index(_GAP) if _GAP in first else None
    flat = [cell for row in shown for cell in row.cells if cell != _GAP]
    flat, notes = numbers.with_points(flat, decimal, line)
    odd = [
        row
        for row in shown
        if len(row.cells) != len(first)
        or [i for i, cell in enumerate(row.cells) if cell == _GAP] != [column_gap] * (column_gap is not None)
    ]
    width = len(first) - (column_gap is not None)
    shape: tuple[int, ...] = (len(shown), width)
    gaps: tuple[int | None, ...] = (elided[0] if elided else None, column_gap)
    if odd:
        # printf with a line break every so many values leaves a short last line.
        wrapped = odd == shown[-1:] and len(odd[0].cells) < len(first) and shown[0].separator in " \t"
        if not wrapped or columns or gaps != (None, None) or _GAP in odd[0].cells:
            raise UsageError(
                f"line {odd[0].line} has {len(odd[0].cells)} values where line {line} has {len(first)}. "
                "The table is cut or ragged."
            )
        shape, gaps = (len(flat),), ()
        notes.append(f"Line {odd[0].line} is short, so the rows from line {line} were read as one list.")
    elif width == 1 and column_gap is None:
        shape, gaps = shape[:1], gaps[:1]
    elif len(rows) == 1 and not columns:
        shape, gaps = shape[1:], gaps[1:]
    if shown[0].label:
        notes.append(f"The labels of the rows from line {line} were not compared.")
    return numbers.Numbers(line, flat).tensor(
        name, shape, gaps=gaps, factor=factor, columns=columns[-width:], notes=notes
    )


def header(text: str, rows: Sequence[Row]) -> list[str]:
    """The names of the columns, if this line gives one for each."""
    width = len(rows[0].cells)
    text = text.lstrip("# ")
    names = _trimmed(cells(text, rows[0].separator))
    if width < 2 or text.endswith(":") or not all(re.search(r"\w", name) for name in names):
        return []
    # pandas leaves the name of its index out.
    if len(names) == width - 1 and _counts([row.cells[0] for row in rows]):
        return ["", *names]
    return names[-width:] if len(names) - rows[0].label in (width, width - rows[0].label) else []


def tensor(
    name: str, rows: Sequence[Row], columns: Sequence[str], decimal: str | None, factor: float
) -> model.Tensor:
    """A table, without any row and column that only number the others."""
    _check_commas(rows, decimal)
    trimmed, notes = list(rows), []
    if any(not cell.lstrip("-").isdigit() for row in rows[1:] for cell in row.cells if cell != _GAP):
        if not columns and _counts(rows[0].cells):
            trimmed = trimmed[1:]
            notes.append(f"Line {rows[0].line} was read as the numbers of the columns.")
        if all(len(row.cells) > 1 or row.cells == [_GAP] for row in trimmed) and _counts(
            [r.cells[0] for r in trimmed]
        ):
            trimmed = [row._replace(cells=row.cells[1:] or [_GAP]) for row in trimmed]
            notes.append(f"The first column from line {trimmed[0].line} was read as the numbers of the rows.")
    if not notes:
        return _build(name, rows, columns, decimal, factor)
    table = _build(name, trimmed, columns, decimal, factor)
    even = len({len(row.cells) for row in rows}) == 1
    whole = _build(name, rows, columns, decimal, factor) if even else None
    return replace(table, notes=(*table.notes, *notes), other_reading=whole)
