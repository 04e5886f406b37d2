"""Tensors in text as people paste it. Each is named by its label, or else by the line above it."""

import re
from collections.abc import Callable
from dataclasses import replace

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import brackets, documents, indexed, lines, numbers, tables
from ulprit._runtime import terminal

# Code fences, rules, the line under a Markdown header, empty CSV rows and Excel's separator hint.
_ORNAMENT = re.compile(r"\s*+(?:(?:```|~~~)[\w+-]*|[-=|:+_*~#,;\"\s]*|sep=.|</?\w+>)")
# libtorch prints a common factor above its columns, and the dtype below them.
_FACTOR = re.compile(r"\s*(\d[\d.]*(?:e[-+]?\d{1,2})?) \*")
_FOOTER = re.compile(r"\[ (?:CPU|CUDA)(\w+)Type\{[\d,]*\} \]")
_LABELLED = re.compile(r"\s*([^\W\d][^:=]{0,100}+)[:=]\s*+(\S.*)")
_SETTING = re.compile(
    rf"(?<![\w.])([A-Za-z_][\w.]*+)[\"']?(?:\s*+([:=])\s*+|\s++)({numbers.REAL})(?![\w.]|,\d)"
)
_FRACTION = re.compile(r"(?<![\w.])\d++(?:\.\d++(?:[eE][-+]?\d++)?|\.?[eE]-\d++)(?![\w.%])", re.ASCII)
_NOT_A_RESULT = re.compile(r"(?i)time|elapsed|duration|latency|speed|throughput|memory|version|\b[mun]?s\b")
# pytest cuts long values in these lines at any character.
_ABRIDGED = re.compile(r"\s*(?:\w*Error: )?(?:assert |\+ +(?:where|and) )|.*(?:\\n|\w\.\.\.|\.\.\.\w)")
# Text smaller than this is read before a progress bar could be seen.
_LARGE = 1 << 20


class _Reader:
    def __init__(self, text: str, decimal: str | None) -> None:
        self.lines = [line._replace(text=brackets.respelled(line.text)) for line in lines.split(text)]
        self.decimal = decimal
        self.tensors: list[model.FileTensor] = []
        self.unread: list[lines.Line] = []
        self.heading = ""
        self.above: lines.Line | None = None
        self.factor = 1.0
        self.rows: list[tables.Row] = []
        self.entries: dict[str, dict[tuple[int, ...], indexed.Entry]] = {}

    def run(self, advance: Callable[[float], None]) -> None:
        row = 0
        while row < len(self.lines):
            start, row = row, self._line(row) + 1
            advance(row - start)
        self._flush()

    def _line(self, row: int) -> int:
        line = self.lines[row]
        text = line.text
        if _ORNAMENT.fullmatch(text):
            if not self._double_spaced(row):
                self._flush_rows()
        elif factor := _FACTOR.fullmatch(text):
            self._flush()
            self.factor = float(factor[1]) if numbers.NUMBER.fullmatch(factor[1]) else 1.0
        elif (footer := _FOOTER.fullmatch(text.strip())) and self.rows:
            self._flush_rows()
            self.tensors[-1] = replace(self.tensors[-1], dtype=model.dtype_named(footer[1]))
        elif "[" in text and self._indexed(line):
            pass
        elif ("[" in text or "(" in text) and (end := self._bracketed(row)) is not None:
            return end
        elif not self._row(row):
            self._flush()
            self.unread.append(line)
            self.heading, self.above = lines.title(text), line
        return row

    def _double_spaced(self, row: int) -> bool:
        """Whether the table goes on: a blank line between two like rows is spacing, not an end."""
        following = next(
            (line for line in self.lines[row + 1 : row + 4] if not _ORNAMENT.fullmatch(line.text)), None
        )
        if not self.rows or following is None or "``" in self.lines[row].text:
            return False
        found = tables.row(*following, self.decimal)
        return found is not None and len(found.cells) == len(self.rows[-1].cells)

    def _indexed(self, line: lines.Line) -> bool:
        found = indexed.entries(*line)
        if not any(numbers.is_cell(entry.value) or entry.name in self.entries for entry in found):
            return False
        self._flush_rows()
        for entry in found:
            known = self.entries.get(entry.name, {})
            if entry.index_ in known or len(next(iter(known), entry.index_)) != len(entry.index_):
                self._flush()
            self.entries.setdefault(entry.name, {})[entry.index_] = entry
        return True

    def _bracketed(self, row: int) -> int | None:
        """Reads the bracketed tensors that start in this line, and gives the line in which the last ends."""
        column, label, any_found = 0, 0, False
        while start := brackets.START.search(self.lines[row].text, column):
            text = self.lines[row].text
            try:
                found = brackets.parse(self.lines, row, start, self.decimal)
            except brackets.Damaged as error:
                if not _ABRIDGED.match(self.lines[error.row].text):
                    raise
                self._flush()
                self.unread.append(self.lines[row])
                return error.row
            if found is None:
                column = start.end() + 1
                continue
            self._flush()
            # In "shape (3, 5), out = tensor(", the name is what follows the last comma.
            before = re.split(
                r"[,;] (?![^()\[\]]*[)\]])", text[max(label, start.start() - 200) : start.start()]
            )[-1]
            name = lines.title(before.removesuffix("np.").removesuffix("torch."))
            self.tensors.append(replace(found.tensor, name=name or self.heading))
            row, column, label, any_found = found.row, found.column, found.column, True
            self.above = None
        return row if any_found else None

    def _row(self, row: int) -> bool:
        line = self.lines[row]
        if line.text.strip() == "..." and self.entries:
            return True
        found = tables.row(*line, self.decimal)
        if (found is None or tables.has_words(found)) and (labelled := _LABELLED.fullmatch(line.text)):
            values = tables.row(line.number, labelled[2], self.decimal)
            if values and not tables.has_words(values) and len(values.cells) > 1:
                self._flush()
                self.heading, self.above, self.rows = lines.title(labelled[1]), None, [values]
                return True
        if found is None or line.text.lstrip().startswith("# "):
            return False
        if tables.has_words(found):
            # A damaged row must not pass for a title, or the table would silently lose it.
            following = tables.row(*self.lines[min(row + 1, len(self.lines) - 1)], self.decimal)
            above, below = (
                tables.alike(found, other) for other in (self.rows[-1] if self.rows else None, following)
            )
            if not above and not below and tables.is_prose(found):
                return False
            if not above:
                self._flush()
            if not above and not below:
                self.heading, self.above = lines.title(found.cells[0]), None
                found = tables.Row(found.line, [cell for cell in found.cells[1:] if cell], found.separator)
        if self.entries:
            self._flush()
        self.rows.append(found)
        return True

    def _flush_rows(self) -> None:
        rows, self.rows = self.rows, []
        if not any(numbers.is_cell(cell) for row in rows for cell in row.cells):
            return
        columns = tables.header(self.above.text, rows) if self.above else []
        if columns and self.unread[-1:] == [self.above]:
            self.unread.pop()
        self.tensors.append(tables.tensor(self.heading, rows, columns, self.decimal, self.factor))
        self.above, self.factor = None, 1.0

    def _flush(self) -> None:
        self._flush_rows()
        for name, found in self.entries.items():
            self.tensors.append(indexed.tensor(name or self.heading, list(found.values()), self.decimal))
        self.entries = {}


def _series(unread: list[lines.Line]) -> list[model.FileTensor]:
    """Lines such as "step 3 loss=0.52", as one tensor for each name."""
    found: dict[str, numbers.Numbers] = {}
    is_data = False
    for line in unread:
        for name, sign, value in _SETTING.findall(line.text):
            found.setdefault(name, numbers.Numbers(line.number)).add(value)
            # A sentence that happens to hold a number is not data.
            is_data |= not value.lstrip("-").isdigit() and bool(sign or len(found[name]) > 1)
    return [values.tensor(name, (len(values),)) for name, values in found.items()] if is_data else []


def read(data: bytes, hints: model.Hints) -> model.Contents:
    text = lines.decode(data)
    # Plain lists are left to the reader of brackets, which knows the line of each fault.
    if text.lstrip().startswith(("{", "[")) and ('"' in text or "null" in text):
        document = documents.parse(text)
        if document is not None:
            if tensors := list(documents.tensors(document, hints.decimal)):
                return model.Contents(tensors)
            raise UsageError("the JSON holds no numbers.")
    reader = _Reader(text, hints.decimal)
    if len(data) < _LARGE:
        reader.run(lambda _: None)
    else:
        with terminal.progress("Reading text", len(reader.lines)) as advance:
            reader.run(advance)
    if not reader.tensors:
        if tensors := _series(reader.unread):
            return model.Contents(
                tensors, ["It shows no tensor, so the numbers after each name were read as one."]
            )
        raise UsageError(
            "the text holds no numbers in a form that ulprit reads: "
            "lists in brackets, rows of numbers, '[i] = value' lines or JSON."
        )
    asides, skipped = [], []
    for line in reader.unread:
        labelled = _LABELLED.fullmatch(line.text)
        if (
            labelled
            and _FRACTION.fullmatch(labelled[2].lstrip("-"))
            and not _NOT_A_RESULT.search(labelled[1])
        ):
            asides.append(numbers.Numbers(line.number, [labelled[2]]).tensor(lines.title(labelled[1]), ()))
        elif _FRACTION.search(line.text):
            skipped.append(line.number)
    listed = ", ".join(map(str, skipped[:5])) + (", ..." if len(skipped) > 5 else "")
    notes = [f"Numbers outside any tensor were not compared (line {listed})."] if skipped else []
    return model.Contents(reader.tensors, notes, asides)
