"""What a kernel must give back, and the pairing of that with what it did give."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._results.text import shape_text
from ulprit._values import arrays, trees
from ulprit._values.arrays import Array


class MismatchError(Exception):
    """The kernel's outputs are not of the reference's kind. The message names both sides."""


@dataclass(frozen=True)
class Expected:
    name: str
    path: trees.Path | None
    """Its place among the outputs; None for an argument that is changed in place."""
    dtype: str | None
    """None for what is not a number, which is compared by `text`."""
    shape: tuple[int, ...] = ()
    text: str = ""

    @classmethod
    def of(cls, name: str, path: trees.Path | None, value: Any) -> "Expected":
        if not arrays.is_array(value):
            return cls(name, path, None, text=repr(value))
        format, is_complex = arrays.describe(value.dtype)
        return cls(name, path, f"complex{2 * format.bits}" if is_complex else format.name, tuple(value.shape))

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """The shape that an `Allowance` is the flat form of."""
        format, is_complex = arrays.describe(self.dtype)
        if format.packed:
            return (*self.shape[:-1], 2 * (self.shape or (1,))[-1])
        return (*self.shape, 2) if is_complex else self.shape

    def take(self, value: Any) -> Array | None:
        if self.dtype is None:
            if arrays.is_array(value) or repr(value) != self.text:
                raise MismatchError(f"{self.name} is {_describe(value)}, but the reference gives {self.text}")
            return None
        wanted = f"{self.dtype}, {shape_text(self.shape)}"
        try:
            array = arrays.as_array(value)
        except UsageError:
            raise MismatchError(
                f"{self.name} is {_describe(value)}, but the reference gives {wanted}"
            ) from None
        format, is_complex = arrays.describe(self.dtype)
        # A Python number has no dtype to be wrong.
        number = not arrays.is_array(value) and (array.format.is_float, array.complex) == (
            format.is_float,
            is_complex,
        )
        if array.shape != self.shape or not (number or array.dtype_name == self.dtype):
            given = f"{array.dtype_name}, {shape_text(array.shape)}"
            raise MismatchError(f"{self.name} is {given}, but the reference gives {wanted}")
        return array._replace(bits=np.asarray(array.bits, order="C"))


def _describe(value: Any) -> str:
    return (
        "None"
        if value is None
        else f"a {type(value).__name__}"
        if arrays.is_array(value)
        else repr(value)[:60]
    )


def _keys(paths: list[trees.Path]) -> set[str]:
    return {key for path in paths for key in path if isinstance(key, str)}


def pair_outputs(expected: list[Expected], output: Any) -> list[Any]:
    """The kernel's value for each expected output: by key where both sides have keys, else in order."""
    given = dict(trees.leaves(output))
    wanted = [item.path for item in expected if item.path is not None]
    if len(given) != len(wanted):
        raise MismatchError(f"the number of outputs is {len(given)}, but the reference gives {len(wanted)}")
    if given.keys() == set(wanted):
        return [given[path] for path in wanted]
    ours, theirs = _keys(list(given)), _keys(wanted)
    if ours and theirs and ours != theirs:
        raise MismatchError(f"the outputs are named {sorted(ours)}, but the reference gives {sorted(theirs)}")
    return list(given.values())
