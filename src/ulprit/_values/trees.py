"""Nested arguments and outputs: sequences, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ulprit._errors import UsageError

Path = tuple[Any, ...]
# Deeper than any real container, and well inside Python's recursion limit.
_MAX_DEPTH = 64


def _children(value: Any, depth: int) -> list[tuple[Any, Any]] | None:
    if depth > _MAX_DEPTH:
        raise UsageError(f"A container holds itself, or is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    children = _children(value, len(path))
    if children is None:
        yield path, value
    for key, child in children or ():
        yield from leaves(child, (*path, key))


def transform(function: Callable[[Any], Any], value: Any, depth: int = 0) -> Any:
    """The same containers, of the same types, with `function` applied to each leaf in order."""
    children = _children(value, depth)
    if children is None:
        return function(value)
    items = {key: transform(function, child, depth + 1) for key, child in children}
    if isinstance(value, (tuple, list)):
        make: Any = getattr(type(value), "_make", type(value))
        return make(items.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return items
    result = copy.copy(value)
    for key, item in items.items():
        if isinstance(result, dict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


class Name(str):
    """A key that is the whole label of its value."""


def label(word: str, path: Path) -> str:
    """For example "output 0" or "argument cache[1]"."""
    first, *rest = path or (0,)
    return (first if isinstance(first, Name) else f"{word} {first}") + "".join(f"[{key!r}]" for key in rest)
