"""JSON and JSON Lines. A tensor's name is its path."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._readers.text import numbers

_TOO_DEEP = f"the JSON is nested deeper than {model.MAX_DEPTH} levels."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise UsageError("a JSON object has the same key twice.")
    return found


def parse(text: str) -> object | None:
    """The document with its numbers as written, or None if the text is not JSON."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_unique)
    try:
        try:
            document: object = decoder.decode(text)
        except json.JSONDecodeError as error:
            lines = [line for line in text.splitlines() if line.strip()]
            if all(line.startswith("{") and line.rstrip().endswith("}") for line in lines):
                return [decoder.decode(line) for line in lines]
            if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
                raise UsageError(
                    f"the text is cut at line {error.lineno}: its brackets never close."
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


def _tensor(
    name: str, shape: tuple[int, ...], items: list[Any], dtype: str | None, decimal: str | None
) -> model.FileTensor | None:
    cells = ["nan" if item is None else str(item).strip() for item in items]
    valid = [numbers.is_cell(cell) for cell in cells]
    if not any(ok and item is not None for ok, item in zip(valid, items, strict=True)):
        return None
    if not all(valid):
        raise UsageError(f"{name or 'the list'} holds {cells[valid.index(False)][:40]!r} among its numbers.")
    cells, notes = numbers.with_points(cells, decimal, 1)
    if None in items:
        notes.append("null was read as NaN.")
    return numbers.Numbers(1, cells).tensor(name, shape, dtype=dtype, bracketed=True, notes=notes)


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and not any(isinstance(field, (list, dict)) for field in value.values())


def tensors(value: Any, decimal: str | None, path: tuple[str, ...] = ()) -> Iterator[model.FileTensor]:
    if len(path) > model.MAX_DEPTH:
        raise UsageError(_TOO_DEEP)
    name = ".".join(path)
    if isinstance(value, dict):
        key = next((key for key in ("data", "values") if key in value), None)
        described = (
            key and value.keys() & {"shape", "dtype"} and value.keys() <= {key, "shape", "dtype", "name"}
        )
        if described and (grid := _grid(value[key])):
            shape, items = grid
            if "shape" in value:
                sizes = value["shape"] if isinstance(value["shape"], list) else [None]
                sizes = [
                    int(n) if isinstance(n, str) and n.isdecimal() and len(n) < 19 else None for n in sizes
                ]
                shape = model.checked_shape(sizes, name or "the tensor")
                if math.prod(shape) != len(items):
                    raise UsageError(
                        f"{name or 'the tensor'} claims shape {shape} but holds {len(items):,} values."
                    )
            dtype = model.dtype_named(str(value.get("dtype")))
            if tensor := _tensor(str(value.get("name", name)), shape, items, dtype, decimal):
                yield tensor
            return
        for key, item in value.items():
            yield from tensors(item, decimal, (*path, key))
    elif grid := _grid(value):
        if tensor := _tensor(name, *grid, None, decimal):
            yield tensor
    elif all(map(_is_record, value)):
        for key in dict.fromkeys(key for item in value for key in item):
            yield from tensors([item[key] for item in value if key in item], decimal, (*path, key))
    else:
        for index, item in enumerate(value):
            yield from tensors(item, decimal, (*path, str(index)))
