"""Reductions that widen on load and narrow once."""

import builtins
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import _native
from ulprit._errors import UnsupportedTypeError, UsageError
from ulprit._values import arrays
from ulprit.formats import Format
from ulprit.safe import _storage

_Dim = int | Sequence[int] | None
_STATISTICS = {"sum": "sum", "mean": "sum", "var": "spread", "min": "min", "max": "max"}


class Plan(NamedTuple):
    """A reduction whose arguments have been checked."""

    name: str
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the result."""
    divisor: float
    source: Format
    target: Format


def sum(x: Any, dim: _Dim = None, *, keepdim: bool = False, dtype: object = None) -> Any:
    """The sum over `dim`, accumulated wide and rounded once to `dtype` (by default that of `x`)."""
    return _reduce("sum", x, dim, keepdim, dtype)


def mean(x: Any, dim: _Dim = None, *, keepdim: bool = False, dtype: object = None) -> Any:
    """The mean over `dim`. It is finite even where the sum would not be."""
    return _reduce("mean", x, dim, keepdim, dtype)


def var(
    x: Any, dim: _Dim = None, *, correction: float = 1, keepdim: bool = False, dtype: object = None
) -> Any:
    """The variance over `dim`, divided by `max(0, n - correction)`. Stable far from zero, never negative."""
    if not isinstance(correction, numbers.Real) or not math.isfinite(correction):
        raise UsageError(f"correction must be a finite number, not {correction!r}.")
    return _reduce("var", x, dim, keepdim, dtype, float(correction))


def min(x: Any, dim: _Dim = None, *, keepdim: bool = False, dtype: object = None) -> Any:
    """The smallest value over `dim`, or NaN if there is one. No indices are returned."""
    return _reduce("min", x, dim, keepdim, dtype)


def max(x: Any, dim: _Dim = None, *, keepdim: bool = False, dtype: object = None) -> Any:
    """The largest value over `dim`, or NaN if there is one. No indices are returned."""
    return _reduce("max", x, dim, keepdim, dtype)


def _reduce(name: str, x: Any, dim: _Dim, keepdim: bool, dtype: object, correction: float = 0) -> Any:
    source = _storage.float_format(_storage.format_of(x, name), f"The input of safe.{name}")
    target = source if dtype is None else _storage.float_format(dtype, f"The result of safe.{name}")
    if target.packed:
        raise UnsupportedTypeError(f"safe.{name} cannot pack its result into {target}.")
    axes = _axes(dim, x.ndim)
    count = math.prod([x.shape[axis] for axis in axes])
    if count == 0 and name in ("min", "max"):
        raise UsageError(
            f"The {name} of no elements is undefined: the shape is {tuple(x.shape)}, dim is {dim}."
        )
    shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes])
    divisor = builtins.max(0, count - correction) if name in ("mean", "var") else 1
    plan = Plan(name, axes, shape, divisor if count or name == "sum" else 0, source, target)
    if not arrays.is_torch(x):
        out = np.empty(shape, _storage.dtype_like(x, target))
        return _fill(out, x, plan)[()]

    from ulprit.safe import _torch_reduce

    if not _storage.in_host_memory(x):
        return _torch_reduce.on_device(x, plan)

    def natively() -> Any:
        _native.core.join_host_threads()
        return _fill(x.new_empty(shape, dtype=_storage.dtype_like(x, target)), x, plan)

    if _storage.needs_gradient(x):
        return _torch_reduce.Differentiable.apply(x, plan, natively)  # type: ignore[no-untyped-call]
    return natively()


def _axes(dim: Any, ndim: int) -> tuple[int, ...]:
    """As in PyTorch, an empty `dim` means every axis, and a scalar has an axis 0."""
    given = () if dim is None else tuple(dim) if isinstance(dim, (tuple, list, range)) else (dim,)
    if any(isinstance(axis, bool) or not isinstance(axis, (int, np.integer)) for axis in given):
        raise UnsupportedTypeError(f"dim must be an integer, a sequence of integers or None, not {dim!r}.")
    limit = ndim or 1
    if not all(-limit <= axis < limit for axis in given):
        raise UsageError(f"dim must be in [{-limit}, {limit - 1}] for {ndim} dimensions, but is {dim}.")
    axes = {int(axis) % limit for axis in given}
    if len(axes) < len(given):
        raise UsageError(f"dim names a dimension twice: {dim}.")
    return tuple(sorted(axes) if axes and ndim else range(ndim))


def _fill(out: Any, x: Any, plan: Plan) -> Any:
    values = _statistic(arrays.as_array(x).bits, plan)
    _storage.narrow_into(arrays.as_array(out).bits.reshape(values.shape), values, plan.target)
    return out


def _statistic(bits: NDArray[Any], plan: Plan) -> NDArray[np.float64]:
    order = _storage.memory_order(bits)
    kept = [axis for axis in order if axis not in plan.axes]
    values = np.empty([bits.shape[axis] for axis in kept])
    if bits.size:
        arranged = bits.transpose(kept + [axis for axis in order if axis in plan.axes])
        codec, statistic = _native.codec(plan.source), _STATISTICS[plan.name]
        if statistic == "sum" and plan.target.bits <= 16:
            statistic = "blocks"
        _native.core.safe_reduce(arranged, codec, len(kept), statistic, plan.divisor, values)
    else:
        values[...] = 0 if plan.divisor else np.nan
    return values.transpose(sorted(range(len(kept)), key=kept.__getitem__))
