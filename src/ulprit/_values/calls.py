"""A call's arguments, and the labels of the arrays among them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._results import text
from ulprit._values import arrays, trees

Call = tuple[tuple[Any, ...], dict[str, Any]]


def arrays_of(call: Call) -> dict[str, Any]:
    """The arrays among the arguments, by names such as "argument 0" and "argument weight"."""
    found = (leaf for part in call for leaf in trees.leaves(part))
    return {
        trees.label("argument", path): value
        for path, value in found
        if arrays.is_array(value) and not isinstance(value, np.generic)
    }


def as_call(args: object, kwargs: object) -> Call:
    if not isinstance(args, (tuple, list)):
        hint = ": write (x,) for one argument" if arrays.is_array(args) else ""
        raise UsageError(
            f"args must be a tuple of the positional arguments, not {type(args).__name__}{hint}."
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise UsageError(f"kwargs must be a dict or None, not {type(kwargs).__name__}.")
    return tuple(args), dict(kwargs or {})


def _in_words(value: Any) -> str:
    if not arrays.is_array(value):
        return repr(value) if value is None or isinstance(value, (int, float)) else type(value).__name__
    words = f"{arrays.dtype_name(value.dtype)} {text.shape_text(value.shape)}"
    strided = arrays.is_torch(value) and str(value.layout) == "torch.strided" and not value.is_contiguous()
    return f"{words} with strides {value.stride()}" if strided else words


def in_words(call: Call) -> str:
    """The dtypes, shapes and unusual strides of the arguments, and the values of scalars."""
    return text.listed([_in_words(value) for _, value in trees.leaves(call)], 24) or "none"
