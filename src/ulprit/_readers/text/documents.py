"""JSON and JSON Lines. A tensor's name is its path."""

import json
import math
from typing import Any

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import numbers

_TOO_DEEP = f"the JSON is nested deeper than {model.MAX_DEPTH} levels."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise UsageError("a JSON object has the same key twice.")
    return found


def parse(text: str, first_line: int) -> object | None:
    """The document with its numbers as written, or None if the text is not JSON."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_unique)
    try:
        try:
            document: object = decoder.decode(text)
        except json.JSONDecodeError as error:
            lines = [line for line in text.splitlines() if line.strip()]
            if all(line.lstrip().startswith("{") and line.rstrip().endswith("}") for line in lines):
                return [decoder.decode(line) for line in lines]
            if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
                raise UsageError(
                    f"the text is cut at line {first_line + error.lineno - 1}: its brackets never close."
                ) from None
            return None
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        return None
    return document


def _grid(value: object) -> tuple[tuple[int, ...], list[Any]] | None:
    """The shape and items of evenly nested lists."""
    shape: list[int] = []
    items: list[Any] = [value]
    while items and all(isinstance(item, list) for item in items):
        if len({len(item) for item in items}) > 1:
            return None
        shape.append(len(items[0]))
        if len(shape) > model.MAX_DEPTH:
            raise UsageError(_TOO_DEEP)
        items = [inner for item in items for inner in item]
    return None if any(isinstance(item, (list, dict)) for item in items) else (tuple(shape), items)


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and not any(isinstance(field, (list, dict)) for field in value.values())


def _stated_shape(stated: object, name: str, count: int) -> tuple[int, ...]:
    sizes = [
        int(n) if isinstance(n, str) and n.isdecimal() and len(n) < 19 else None
        for n in (stated if isinstance(stated, list) else [None])
    ]
    shape = model.checked_shape(sizes, name)
    if math.prod(shape) != count:
        raise UsageError(f"{name} claims shape {shape} but holds {count:,} values.")
    return shape


class _DocumentReader:
    def __init__(self, decimal: str | None, line: int) -> None:
        self.contents, self.decimal, self.line = model.Contents([]), decimal, line

    def leaf(
        self,
        name: str,
        shape: tuple[int, ...],
        items: list[Any],
        dtype: str | None = None,
        *,
        column: bool = False,
    ) -> None:
        cells = ["nan" if item is None else str(item).strip() for item in items]
        valid = [numbers.is_cell(cell) for cell in cells]
        if not any(ok and item is not None for ok, item in zip(valid, items, strict=True)):
            self.contents.unread += [model.UnreadText(repr(name), f"{name}: {item}") for item in items]
        elif not all(valid):
            reason = f"it holds {cells[valid.index(False)][:40]!r} among its numbers."
            self.contents.skipped.append(model.Skipped(name, reason, lambda: (shape, cells)))
        else:
            cells, notes = numbers.with_points(cells, self.decimal, self.line)
            notes += ["null was read as NaN."] * (None in items)
            found = numbers.Numbers(self.line, cells)
            self.contents.add_printed(
                found.tensor(name, shape, dtype=dtype, bracketed=True, columns=[name] * column, notes=notes)
            )

    def described(self, value: dict[str, Any], name: str) -> bool:
        """Reads {"shape", "dtype", "data"}."""
        key = next((key for key in ("data", "values") if key in value), None)
        fits = key and value.keys() & {"shape", "dtype"} and value.keys() <= {key, "shape", "dtype", "name"}
        if not (key and fits and (grid := _grid(value[key]))):
            return False
        shape, items = grid
        if "shape" in value:
            shape = _stated_shape(value["shape"], repr(name) if name else "the tensor", len(items))
        self.leaf(str(value.get("name", name)), shape, items, model.dtype_named(str(value.get("dtype"))))
        return True

    def visit(self, value: Any, path: tuple[str, ...]) -> None:
        if len(path) > model.MAX_DEPTH:
            raise UsageError(_TOO_DEEP)
        if isinstance(value, dict):
            parts = {} if self.described(value, ".".join(path)) else value
        elif grid := _grid(value):
            self.leaf(".".join(path), *grid)
            return
        elif all(map(_is_record, value)):
            columns: dict[str, list[Any]] = {}
            for key, item in (field for record in value for field in record.items()):
                columns.setdefault(key, []).append(item)
            for key, items in columns.items():
                self.leaf(".".join((*path, key)), (len(items),), items, column=True)
            return
        else:
            parts = {str(index): item for index, item in enumerate(value)}
        for key, item in parts.items():
            self.visit(item, (*path, key))


def contents(document: object, decimal: str | None, line: int) -> model.Contents:
    reader = _DocumentReader(decimal, line)
    reader.visit(document, ())
    reader.contents.tensors = model.in_natural_order(reader.contents.tensors)
    return reader.contents
