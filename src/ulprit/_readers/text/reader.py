"""Tensors in text as people paste it. Each is named by its label, or else by the line above it."""

import re
from collections.abc import Callable
from dataclasses import replace

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import brackets, documents, indexed, lines, numbers, stamps, tables
from ulprit._readers.text.claims import Claims, Span
from ulprit._readers.text.lines import TextLine
from ulprit._runtime import terminal

# Code fences, rules, the line under a Markdown header, empty CSV rows and Excel's separator hint.
_ORNAMENT = re.compile(r"\s*+(?:(?:```|~~~)[\w+-]*|[-=|:+_*~#,;\"\s]*|sep=.|</?\w+>)")
# libtorch prints a common factor above its columns, and the dtype below them.
_FACTOR = re.compile(r"\s*((?=[0.]*+[1-9])\d[\d.]*(?:e[-+]?\d{1,2})?) \*")
_FOOTER = re.compile(r"\[ (?:CPU|CUDA)(\w+)Type\{[\d,]*\} \]")
_LABELLED = re.compile(r"\s*([^\W\d][^:=]{0,100}+)[:=]\s*+(\S.*)")
_SETTING = re.compile(
    rf"(?<![\w.])([A-Za-z_][\w.]*+)[\"']?(?:\s*+([:=])\s*+|\s++)({numbers.REAL})(?![\w.]|,\d)"
)
_FENCE = re.compile(r"\s*+(?:```|~~~)")
_DECLARATION = re.compile(r"(\w+)\s+(\w+)\s*(?:\[[\w *]*\]\s*)+=\s*$")
# llama.cpp puts the name, the dtype, the op and the sizes, innermost first, above the values.
_GGML = re.compile(r"^(.*?) = \((\w+)\) +\w+\(.{0,400}\) = \{(\d{1,18}(?:, \d{1,18}){3})\}")
# NumPy's assertions list some entries of both sides above the arrays.
_BOTH_SIDES = " (ACTUAL), "
# pytest cuts long values in these lines at any character.
_ABRIDGED = re.compile(r"\s*(?:\w*Error: )?(?:assert |\+ +(?:where|and) )|.*(?:\\n|\w\.\.\.|\.\.\.\w)")
# Text smaller than this is read before a progress bar could be seen.
_LARGE = 1 << 20


class _Reader:
    def __init__(self, text: list[TextLine], decimal: str | None) -> None:
        self.lines = [line._replace(text=brackets.respelled(line.text)) for line in text]
        self.decimal = decimal
        self.claims = Claims(self.lines)
        self.contents = model.Contents([], is_text=True)
        self.heading = ""
        self.above: TextLine | None = None
        self.factor: tuple[int, str] | None = None
        self.rows: list[tables.Row] = []
        self.row_dtype: str | None = None
        self.entries: dict[str, dict[tuple[int, ...], indexed.IndexedValue]] = {}
        self.entries_elided = False

    def run(self, advance: Callable[[float], None]) -> None:
        row = len(self.lines) if self._document(0, len(self.lines)) else 0
        while row < len(self.lines):
            start, row = row, self._line(row) + 1
            advance(row - start)
        self._flush()

    def _document(self, start: int, end: int) -> bool:
        """Reads these lines if they are JSON."""
        part = self.lines[start:end]
        if not next((line.text.lstrip() for line in part if line.text.strip()), "").startswith(("{", "[")):
            return False
        text = "\n".join(line.text for line in part)
        # Plain lists are left to the reader of brackets, which knows the line of each fault.
        if not ('"' in text or "null" in text) or (found := documents.parse(text, part[0].number)) is None:
            return False
        self._flush()
        self.contents.extend(documents.contents(found, self.decimal, part[0].number))
        self.claims.spans(Span(line.number, 0, len(line.text)) for line in part if line.text)
        return True

    def _line(self, row: int) -> int:
        """Gives the last line that it has read."""
        line = self.lines[row]
        text = line.text
        if _ORNAMENT.fullmatch(text):
            if not self._double_spaced(row):
                self._flush_rows()
            if _FENCE.match(text):
                later = (i for i in range(row + 1, len(self.lines)) if _FENCE.match(self.lines[i].text))
                end = next(later, len(self.lines))
                return end if self._document(row + 1, end) else row
        elif (factor := _FACTOR.fullmatch(text)) and numbers.NUMBER.fullmatch(factor[1]):
            self._flush()
            self.factor = line.number, factor[1]
        elif (footer := _FOOTER.fullmatch(text.strip())) and self.rows:
            self.row_dtype = model.dtype_named(footer[1])
            self._flush_rows()
        elif ") = {" in text and (header := _GGML.match(text[-700:])):
            return self._ggml(row, header)
        elif _BOTH_SIDES in text or ("[" in text and self._indexed(line)):
            pass
        elif ("[" in text or "(" in text or "{" in text) and (last := self._bracketed(row)) is not None:
            return last
        elif not self._row(row):
            self._flush()
            self.heading, self.above = lines.title(text), line
        return row

    def _ggml(self, row: int, header: re.Match[str]) -> int:
        self._flush()
        self.heading, self.above, tensors = header[1].rpartition(": ")[2].strip(), None, self.contents.tensors
        count = len(tensors)
        if self.lines[row + 1 : row + 2] and self.lines[row + 1].text.endswith("["):
            row = self._bracketed(row + 1) or row
        if len(tensors) == count + 1 and (printed := tensors[-1].printed):
            # It prints one block of three axes for each index of the fourth.
            stated = tuple(map(int, header[3].split(",")[2::-1]))
            axes = zip(printed.lengths, printed.positions, stated, strict=False)
            if len(printed.lengths) == 3 and all(n == m if n else len(shown) < m for n, shown, m in axes):
                printed = replace(printed, lengths=stated)
            dtype = model.dtype_named(header[2])
            tensors[-1] = replace(tensors[-1], name=self.heading, dtype=dtype, printed=printed)
        return row

    def _following(self, row: int) -> tables.Row | None:
        """The row after this line, beyond any blank lines."""
        line = next(
            (line for line in self.lines[row + 1 : row + 4] if not _ORNAMENT.fullmatch(line.text)), None
        )
        return None if line is None else tables.row(line.number, line.text, self.decimal)

    def _double_spaced(self, row: int) -> bool:
        """Whether the table goes on: a blank line between two like rows is spacing, not an end."""
        if not self.rows or "``" in self.lines[row].text:
            return False
        found = self._following(row)
        return found is not None and len(found.cells) == len(self.rows[-1].cells)

    def _indexed(self, line: TextLine) -> bool:
        found = indexed.entries(line.number, line.text)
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
            except brackets.DamagedTensorError as error:
                if not _ABRIDGED.match(self.lines[error.row].text):
                    raise
                self._flush()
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
            tensor = replace(found.tensor, name=name or self.heading)
            if declared := _DECLARATION.search(before):
                tensor = replace(tensor, name=declared[2], dtype=model.dtype_named(declared[1]))
            self.contents.add_printed(tensor)
            self.claims.spans(found.spans)
            row, column, label, any_found = found.row, found.column, found.column, True
            self.above = None
        return row if any_found else None

    def _row(self, row: int) -> bool:
        line = self.lines[row]
        if line.text.strip() == "..." and self.entries:
            self.entries_elided = True
            return True
        found = tables.row(line.number, line.text, self.decimal)
        if (found is None or tables.has_words(found)) and (labelled := _LABELLED.fullmatch(line.text)):
            values = tables.row(line.number, labelled[2], self.decimal)
            if values and not tables.has_words(values) and len(values.cells) > 1:
                self._flush()
                self.heading, self.above, self.rows = lines.title(labelled[1]), None, [values]
                self.row_dtype = line.dtype
                return True
        if found is None or line.text.lstrip().startswith("# "):
            return False
        if tables.has_words(found):
            # A damaged row must not pass for a title, or the table would silently lose it.
            following = self._following(row)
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
        self.row_dtype = self.row_dtype or line.dtype
        return True

    def _flush_rows(self) -> None:
        rows, dtype, self.rows, self.row_dtype = self.rows, self.row_dtype, [], None
        if not any(numbers.is_cell(cell) for row in rows for cell in row.cells):
            return
        columns = tables.header(self.above.text, rows) if self.above else []
        factor = numbers.interval(self.factor[1])[0] if self.factor else 1.0
        tensor, used = tables.tensor(self.heading, rows, columns, self.decimal, factor)
        self.contents.add_printed(replace(tensor, dtype=dtype))
        for row in used:
            self.claims.cells(row.line, row.cells)
        if self.factor:
            self.claims.cells(self.factor[0], [self.factor[1]])
        self.above = self.factor = None

    def _flush(self) -> None:
        self._flush_rows()
        for name, found in self.entries.items():
            values = list(found.values())
            tensor = indexed.tensor(name or self.heading, values, self.decimal, self.entries_elided)
            self.contents.add_printed(tensor)
            self.claims.spans(value.span for value in values)
        self.entries, self.entries_elided = {}, False


def _as_series(contents: model.Contents) -> model.Contents:
    """Lines such as "step 3 loss=0.52", as one tensor for each name."""
    found: dict[str, list[str]] = {}
    is_data, rests = False, []
    for place, text in contents.unread:
        text = stamps.without(text)
        for name, sign, value in _SETTING.findall(text):
            found.setdefault(name, []).append(value)
            # A sentence that happens to hold a number is not data.
            is_data |= not value.lstrip("-").isdigit() and bool(sign or len(found[name]) > 1)
        rests.append(model.UnreadText(place, _SETTING.sub(lambda match: f"{match[1]} {model.READ}", text)))
    if not is_data:
        return contents
    model.require_few(len(found), model.PRINTED_TENSOR_LIMIT, "tensors")
    tensors = [numbers.Numbers(1, values).tensor(name, (len(values),)) for name, values in found.items()]
    note = "It shows no tensor, so the numbers after each name were read as one."
    return replace(contents, tensors=tensors, unread=rests, notes=[note])


def scan(text: list[TextLine], hints: model.Hints, *, series: bool = True) -> model.Contents:
    reader = _Reader(text, hints.decimal)
    if sum(len(line.text) for line in text) < _LARGE:
        reader.run(lambda _: None)
    else:
        with terminal.progress("Reading text", len(text)) as advance:
            reader.run(advance)
    contents = reader.contents
    contents.unread += reader.claims.unread()
    return _as_series(contents) if series and not contents.tensors else contents


def read_all(data: bytes, hints: model.Hints) -> model.Contents:
    return scan(lines.split(lines.decode(data)), hints)


def read(data: bytes, hints: model.Hints) -> model.Contents:
    """There is at least one tensor."""
    if not (contents := read_all(data, hints)).tensors:
        raise UsageError(model.why_empty(contents))
    return contents
