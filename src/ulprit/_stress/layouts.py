"""The same values, laid out otherwise in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

# What lies between and around a view's elements: large, so that reading it shows.
_FILL = 77


def _blank(array: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(array, Tensor):
        return array.new_empty(shape).fill_(_FILL)
    return np.full(shape, _FILL, array.dtype)


def _transposed(a: Any) -> Any:
    return _blank(a, (*a.shape[:-2], a.shape[-1], a.shape[-2])).swapaxes(-1, -2) if a.ndim > 1 else None


def _permuted(a: Any) -> Any:
    """Channels last, or heads and positions swapped."""
    if a.ndim < 3:
        return None
    blank = _blank(a, (a.shape[0], *a.shape[2:], a.shape[1]))
    return blank.movedim(-1, 1) if isinstance(a, Tensor) else np.moveaxis(blank, -1, 1)


LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "transposed": _transposed,
    "with axis 1 innermost": _permuted,
    "sliced from longer rows": lambda a: (
        _blank(a, (*a.shape[:-1], a.shape[-1] + 8))[..., :-8] if a.ndim > 1 else None
    ),
    "at every other element": lambda a: (
        _blank(a, (*a.shape[:-1], 2 * a.shape[-1]))[..., ::2] if a.ndim else None
    ),
    "unaligned": lambda a: _blank(a, (int(np.prod(a.shape)) + 1,))[1:].reshape(a.shape),
}


def laid_out(array: Any, layout: str) -> Any:
    """None where the layout does not apply. JAX arrays have no strides."""
    view = LAYOUTS[layout](array) if isinstance(array, (Tensor, np.ndarray)) else None
    if isinstance(view, Tensor):
        return view.copy_(array.detach()).requires_grad_(array.requires_grad)
    if view is not None:
        view[...] = array
    return view
