"""What a kernel must give back, and the pairing of that with what it did give."""

import enum
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._results import text
from ulprit._values import arrays, trees
from ulprit._values.arrays import Array

# What these print says all that there is to them.
_TRANSPARENT = (str, bytes, range, slice, type, enum.Enum, numbers.Number, np.dtype, type(None), type(...))
PARAMETER_GRADIENT = "gradient of parameter "
NOT_GIVEN = object()
"""Stands for the gradient of a parameter that the kernel does not have."""


class MismatchError(Exception):
    """The kernel's outputs are not of the reference's kind. The message names both sides."""


def _is_transparent(value: Any) -> bool:
    if isinstance(value, (set, frozenset)):
        return all(map(_is_transparent, value))
    torch = sys.modules.get("torch")
    attributes = (torch.dtype, torch.device, torch.layout, torch.memory_format) if torch else ()
    return isinstance(value, (*_TRANSPARENT, *attributes))


@dataclass(frozen=True)
class Expected:
    """Goldens store these fields by name."""

    name: str
    path: trees.Path | None
    """Its place among the outputs; None for an argument that is changed in place."""
    dtype: str | None
    """None for what is not a number, which is compared by `text`."""
    shape: tuple[int, ...] = ()
    text: str = ""

    @classmethod
    def of(cls, name: str, path: trees.Path | None, value: Any) -> "Expected":
        if arrays.is_array(value):
            return cls(name, path, arrays.dtype_name(value.dtype), tuple(value.shape))
        return cls(name, path, None, text=repr(value) if _is_transparent(value) else _describe(value))

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """The shape that an `Allowance` is the flat form of."""
        format, is_complex = arrays.describe(self.dtype)
        if format.packed:
            return (*self.shape[:-1], 2 * (self.shape or (1,))[-1])
        return (*self.shape, 2) if is_complex else self.shape

    @property
    def of_parameter(self) -> bool:
        return self.name.startswith(PARAMETER_GRADIENT)

    def is_closed(self, value: Any) -> bool:
        """Whether the kernel's value is an object that could hold anything, unseen."""
        # A golden of version 1 holds the repr of an object, and not its contents.
        return (
            self.dtype is None and not _is_transparent(value) and self.text in (_describe(value), repr(value))
        )

    def take(self, value: Any) -> Array | None:
        """The kernel's numbers, in any dtype whose elements can be paired with the reference's."""
        if self.dtype is None:
            if not self.is_closed(value) and (arrays.is_array(value) or repr(value) != self.text):
                raise MismatchError(f"{self.name} is {_describe(value)}, but the reference gives {self.text}")
            return None
        wanted = f"the reference gives {self.dtype}, {text.shape_text(self.shape)}"
        try:
            array = arrays.as_array(value)
        except UsageError:
            raise MismatchError(f"{self.name} is {_describe(value)}, but {wanted}") from None
        format, is_complex = arrays.describe(self.dtype)
        if (array.shape, array.complex, array.format.packed) != (self.shape, is_complex, format.packed):
            raise MismatchError(
                f"{self.name} is {array.dtype_name}, {text.shape_text(array.shape)}, but {wanted}"
            )
        return array._replace(bits=np.asarray(array.bits, order="C"))

    def has_other_dtype(self, value: Any, taken: Array) -> bool:
        if arrays.is_array(value) or isinstance(value, Array):
            # Each side chooses its parameters' dtype.
            return taken.dtype_name != self.dtype and not self.of_parameter
        # A Python number has no width to be wrong.
        return taken.format.is_float != arrays.describe(self.dtype)[0].is_float


def _describe(value: Any) -> str:
    return repr(value)[:60] if _is_transparent(value) else f"a {type(value).__name__}"


def _of_parameter(path: trees.Path) -> bool:
    return bool(path) and isinstance(path[0], trees.Name) and path[0].startswith(PARAMETER_GRADIENT)


def _keys(paths: list[trees.Path]) -> set[str]:
    return {key for path in paths for key in path if isinstance(key, str)}


def pair_outputs(expected: list[Expected], output: Any) -> list[Any]:
    """The kernel's value for each expected output: by key where both sides have keys, else in order."""
    outputs = [item for item in expected if item.path is not None]
    given, wanted = dict(trees.leaves(output)), [item.path or () for item in outputs]
    required = [item.path or () for item in outputs if not item.of_parameter]
    # A reference that is no module may name parameters that it does not use.
    given = {path: value for path, value in given.items() if path in wanted or not _of_parameter(path)}
    if set(required) <= given.keys() <= set(wanted):
        return [given.get(path, NOT_GIVEN) for path in wanted]
    unopened = dict(trees.leaves(output, objects=False))
    if unopened.keys() == set(wanted) and any(item.is_closed(unopened[item.path or ()]) for item in outputs):
        return [unopened[path] for path in wanted]
    ours, theirs = _keys(list(given)), _keys(wanted)
    if ours and theirs and ours != theirs:
        parts = [("lack", sorted(theirs - ours)), ("add", sorted(ours - theirs))]
        differences = " and ".join(f"{verb} {text.listed(keys, 8)}" for verb, keys in parts if keys)
        raise MismatchError(f"the outputs are not named as the reference's: they {differences}")
    if len(given) not in (len(required), len(wanted)):
        raise MismatchError(f"the number of outputs is {len(given)}, but the reference gives {len(wanted)}")
    return [*given.values(), *[NOT_GIVEN] * (len(wanted) - len(given))]
