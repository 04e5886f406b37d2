"""Walks two nested containers side by side."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ulprit._compare import leaves
from ulprit._compare.values import Options, Outcome, differs
from ulprit._errors import UnsupportedTypeError, UsageError

_Children = Iterable[tuple[str, object, object]]
_KEYS_SHOWN = 8


def outcomes(actual: object, expected: object, options: Options) -> list[Outcome]:
    """An outcome for each pair of leaves, and for each pair of containers that differ in structure."""
    __tracebackhide__ = True
    if leaves.is_leaf(actual) and leaves.is_leaf(expected):
        return leaves.outcomes(actual, expected, "", options)
    walk = _Walk(options)
    try:
        walk.visit(actual, expected, "")
    except RecursionError:
        raise UsageError("The containers are nested too deeply to compare.") from None
    return walk.found


class _Walk:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.found: list[Outcome] = []
        self.misaligned = False
        self.entered: set[tuple[int, int]] = set()

    def visit(self, actual: object, expected: object, path: str) -> None:
        at = f" (at {path})" if path else ""
        if actual is None or expected is None or (leaves.is_leaf(actual) and leaves.is_leaf(expected)):
            try:
                self.found += leaves.outcomes(actual, expected, path, self.options)
            except UsageError as error:
                raise type(error)(f"{error}{at}") from None
            return
        children = self._children(actual, expected, path)
        if children is None and self.misaligned and type(actual) is not type(expected):
            # Where the structures already differ, this pair may not belong together.
            self.found.append(differs(path, "types", type(actual).__name__, type(expected).__name__))
            return
        if children is None:
            raise UnsupportedTypeError(
                f"Cannot compare {type(actual).__name__} with {type(expected).__name__}{at}. Both must be "
                "PyTorch, NumPy or JAX arrays or numbers, or both sequences, mappings or dataclasses of them."
            )
        both = {(0, id(actual)), (1, id(expected))}
        if both & self.entered:
            raise UsageError(f"A container holds itself{at}, so the comparison would never end.")
        self.entered |= both
        for step, one, other in children:
            self.visit(one, other, path + step)
        self.entered -= both

    def _children(self, actual: Any, expected: Any, path: str) -> _Children | None:
        """What both hold is compared even where they also differ, so that one run shows every fault."""
        if isinstance(actual, Mapping) and isinstance(expected, Mapping):
            keys = self._shared("keys", actual, expected, path)
            return ((f"[{key!r}]", actual[key], expected[key]) for key in keys)
        if _is_dataclass(actual) and _is_dataclass(expected):
            if not (isinstance(actual, type(expected)) or isinstance(expected, type(actual))):
                self.found.append(differs(path, "classes", type(actual).__name__, type(expected).__name__))
            ours, theirs = _fields(actual), _fields(expected)
            return (
                (f".{name}", ours[name], theirs[name]) for name in self._shared("fields", ours, theirs, path)
            )
        if _is_sequence(actual) and _is_sequence(expected):
            if len(actual) != len(expected):
                self.misaligned = True
                self.found.append(differs(path, "lengths", len(actual), len(expected)))
            return ((f"[{i}]", *pair) for i, pair in enumerate(zip(actual, expected, strict=False)))
        return None

    def _shared(
        self, kind: str, actual: Mapping[Any, Any], expected: Mapping[Any, Any], path: str
    ) -> list[Any]:
        extra = [key for key in actual if key not in expected]
        missing = [key for key in expected if key not in actual]
        if extra or missing:
            self.misaligned = True
            parts = [
                f"{verb} {_listed(keys)}" for verb, keys in (("lacks", missing), ("adds", extra)) if keys
            ]
            self.found.append(Outcome.problem(path, f"the {kind} differ: actual {' and '.join(parts)}"))
        return [key for key in expected if key in actual]


def _listed(keys: list[object]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(map(repr, keys[:_KEYS_SHOWN])) + more


def _is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}
