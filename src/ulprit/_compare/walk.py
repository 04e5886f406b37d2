"""Walks two nested containers side by side."""

from collections.abc import Iterable, Mapping
from typing import Any

from ulprit._compare import leaves
from ulprit._compare.values import LeafResult, Options, differs
from ulprit._errors import UnsupportedTypeError, UsageError
from ulprit._results import text
from ulprit._values import trees
from ulprit._values.trees import Form

_Children = Iterable[tuple[str, object, object]]
_KEYS_SHOWN = 8


def outcomes(actual: object, expected: object, options: Options) -> list[LeafResult]:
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
        self.found: list[LeafResult] = []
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
                "PyTorch, NumPy or JAX arrays or numbers, or both sequences, mappings or objects of them."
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
        ours, theirs = (trees.opened(list(v) if isinstance(v, trees.RUNS) else v) for v in (actual, expected))
        if ours is None or theirs is None or ours.form is not theirs.form:
            return None
        one, other = ours.items, theirs.items
        if ours.form is Form.MAPPING:
            return ((f"[{key!r}]", one[key], other[key]) for key in self._shared("keys", one, other, path))
        if ours.form is Form.RECORD:
            if not (isinstance(actual, type(expected)) or isinstance(expected, type(actual))):
                self.found.append(differs(path, "classes", type(actual).__name__, type(expected).__name__))
            return ((f".{name}", one[name], other[name]) for name in self._shared("fields", one, other, path))
        if len(one) != len(other):
            self.misaligned = True
            self.found.append(differs(path, "lengths", len(one), len(other)))
        return ((f"[{i}]", one[i], other[i]) for i in range(min(len(one), len(other))))

    def _shared(
        self, kind: str, actual: Mapping[Any, Any], expected: Mapping[Any, Any], path: str
    ) -> list[Any]:
        extra = [key for key in actual if key not in expected]
        missing = [key for key in expected if key not in actual]
        if extra or missing:
            self.misaligned = True
            parts = [
                f"{verb} {text.listed([*map(repr, keys)], _KEYS_SHOWN)}"
                for verb, keys in (("lacks", missing), ("adds", extra))
                if keys
            ]
            self.found.append(LeafResult.problem(path, f"the {kind} differ: actual {' and '.join(parts)}"))
        return [key for key in expected if key in actual]
