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
_LABEL = re.compile(r"\s*+(?:[A-Za-z_]++ ?)?\[?\d++\]?\s*+:\s")
_ANY_VALUE = re.compile(r"(?i)\d|nan|inf|true|false|\.\.\.")
_FRACTION = re.compile(r"\d[.,]\d|\d[eE][-+]?\d")


class Row(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    words: tuple[int, ...] = ()
    """Which cells are not numbers."""


def _cells(text: str, separator: str) -> list[str]:
    if separator == " ":
        return [cell.strip('"') for cell in text.split()]
    text = text.strip(" ")
    if separator == "|":
        text = text.removeprefix("|").removesuffix("|")
    if '"' in text:
        try:
            found = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            found = [text]
    elif separator == "," and ", " in text and "." not in text:
        found = text.removesuffix(",").split(", ")
    else:
        found = text.split(separator)
    return [cell.strip() for cell in found]


def row(line: int, text: str, decimal: str | None) -> Row | None:
    """The line as a row, if numbers make up most of it."""
    if not _ANY_VALUE.search(text):
        return None
    label = _LABEL.match(text)
    text = text[label.end() :] if label else text
    best, best_share = None, 0.0
    # "1,5 2,5" has decimal commas, and "1,5, 2,5" too; a comma that may be a separator is tried first.
    for separator in ("|", ";", "\t", " ", ",") if decimal == "comma" else ("|", ";", "\t", ",", " "):
        if separator != " " and separator not in text:
            continue
        found = _cells(text, separator)
        if (
            separator == ","
            and any(" " in cell for cell in found)
            and all(map(numbers.is_cell, text.split()))
        ):
            continue
        words = tuple(i for i, cell in enumerate(found) if cell != _GAP and not numbers.is_cell(cell))
        if len(words) == len(found):
            continue
        filled = [found[i] for i in words if found[i]]
        if not filled:
            return Row(line, found, separator, words)
        share = (len(found) - len(words)) / (len(found) - len(words) + len(filled))
        # A damaged number, such as "(0.5)", counts too, so that its row is refused and not skipped.
        damaged = separator != " " and all(_FRACTION.search(cell) for cell in filled)
        # Prose has a space after its commas. Without one this is a record, however many fields are text.
        is_record = separator in ",;\t" and f"{separator} " not in text and bool(_FRACTION.search(text))
        enough = share > 0.5 or (share == 0.5 and separator != " ") or damaged or is_record
        if enough and share > best_share:
            best, best_share = Row(line, found, separator, words), share
    return best


def has_words(row: Row) -> bool:
    return any(row.cells[i] for i in row.words)


def alike(row: Row, other: Row | None) -> bool:
    """Whether a row with words belongs beside another. Without a fraction it may be a header."""
    if other is None or other.separator != row.separator or len(other.cells) != len(row.cells):
        return False
    if row.separator == " " and row.words == other.words:
        return not is_prose(row)
    return row.words == other.words or any(map(_FRACTION.search, row.cells))


def is_prose(row: Row) -> bool:
    """Whether a lone line is a sentence or a title. Values may follow one word that names them."""
    if not has_words(row):
        return False
    values = [cell for i, cell in enumerate(row.cells) if i not in row.words]
    named = [i for i in row.words if row.cells[i]] == [0] and not _FRACTION.search(row.cells[0])
    return not (named and len(values) > 1 and any(map(_FRACTION.search, values)))


def _without_words(rows: Sequence[Row], columns: Sequence[str]) -> tuple[list[Row], list[str], list[str]]:
    """Leaves out the columns that hold no numbers at all. A word or a hole in any other is an error."""
    full = [row for row in rows if row.cells != [_GAP]]

    def is_damaged(cell: str) -> bool:
        # Down a whole column, "85.2%" or "03:04:05.123" is a kind of text and no accident.
        return len(full) == 1 and bool(_FRACTION.search(cell))

    dropped = {
        i
        for i in {i for row in full for i in row.words}
        if all(
            i >= len(r.cells) or r.cells[i] == _GAP or (i in r.words and not is_damaged(r.cells[i]))
            for r in full
        )
    }
    result = []
    for row in rows:
        words = [i for i in row.words if i not in dropped]
        if words:
            cell = row.cells[words[0]]
            what = f"{cell[:40]!r} is not a number" if cell else "a cell is empty"
            raise UsageError(f"in the table at line {row.line}, {what}.")
        kept = [cell for i, cell in enumerate(row.cells) if i not in dropped]
        result.append(Row(row.line, kept or [_GAP], row.separator))
    odd = [cell for i, cell in enumerate(full[0].cells) if i in dropped and _FRACTION.search(cell)]
    notes = [f"The column with {cell[:40]!r} at line {full[0].line} was read as text." for cell in odd[:1]]
    return result, [name for i, name in enumerate(columns) if i not in dropped], notes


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
) -> model.FileTensor:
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
    return numbers.Numbers(line, flat).tensor(
        name, shape, gaps=gaps, factor=factor, columns=columns[-width:], notes=notes
    )


def header(text: str, rows: Sequence[Row]) -> list[str]:
    """The names of the columns, if this line gives one for each."""
    first = rows[0]
    names = _cells(text.lstrip("# "), first.separator)
    # pandas leaves the name of its index out, and a header may lack the separator that ends each row.
    if len(names) == len(first.cells) - 1 and not first.cells[-1]:
        names.append("")
    elif len(names) == len(first.cells) - 1 and (0 in first.words or _counts([r.cells[0] for r in rows])):
        names.insert(0, "")
    fits = len(names) == len(first.cells) > 1 and not text.endswith(":")
    # A spreadsheet pads a title with empty cells.
    fits = fits and all(name or i in first.words for i, name in enumerate(names) if i)
    return names if fits and all(re.search(r"\w", name) for name in names if name) else []


def tensor(
    name: str, rows: Sequence[Row], columns: Sequence[str], decimal: str | None, factor: float
) -> tuple[model.FileTensor, Sequence[Row]]:
    """A table, without any row and column that only number the others, and the cells that went into it."""
    # pandas' header numbers the columns, and leaves the corner empty.
    if len(rows) > 1 and rows[0].words == (0,) and not rows[0].cells[0] and _counts(rows[0].cells[1:]):
        rows, columns = rows[1:], rows[0].cells
    rows, columns, about_words = _without_words(rows, columns)
    _check_commas(rows, decimal)
    trimmed, notes = rows, []
    if any(not cell.lstrip("-").isdigit() for row in rows[1:] for cell in row.cells if cell != _GAP):
        if not columns and _counts(rows[0].cells):
            trimmed = trimmed[1:]
            notes.append(f"Line {rows[0].line} was read as the numbers of the columns.")
        wide = all(len(row.cells) > 1 or row.cells == [_GAP] for row in trimmed)
        if wide and _counts([row.cells[0] for row in trimmed]):
            trimmed = [row._replace(cells=row.cells[1:] or [_GAP]) for row in trimmed]
            notes.append(f"The first column from line {trimmed[0].line} was read as the rows' numbers.")
    table = _build(name, trimmed, columns, decimal, factor)
    even = len({len(row.cells) for row in rows if row.cells != [_GAP]}) == 1
    whole = _build(name, rows, columns, decimal, factor) if notes and even else None
    return replace(table, notes=(*table.notes, *about_words, *notes), other_reading=whole), trimmed
