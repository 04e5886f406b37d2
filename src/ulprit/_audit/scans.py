"""The cheap looks at a result: a census of its range, and a tally against one float64 run."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulprit import _native, formats
from ulprit._audit.step import format_of
from ulprit._values import arrays
from ulprit.formats import Format

FLOAT32, FLOAT16, FP8 = map(formats.get, ("float32", "float16", "float8_e4m3fn"))
# The float64 run is made in parts of this many elements, 8 MB, which stay in the cache and bound the memory.
PART = 1 << 20
# A narrow result is computed in float32 first, and so is rounded twice.
_DOUBLE_ROUNDING = FLOAT32.eps
# Masks are filled with -1e9 or below, or with a format's lowest value. A score moves that by under 2%.
_MASK, _NEAR = -1e9, 0.98


class Census(NamedTuple):
    nans: int
    above: int
    """How many are +inf."""
    below: int
    zeros: int
    lost_in_fp8: int
    lost_in_float16: int
    largest: float
    """Of the finite values, masks left out."""
    size: int

    @property
    def special(self) -> int:
        return self.nans + self.above + self.below


class Tally(NamedTuple):
    misrounded: int
    """How many elements are not the exact value, rounded to nearest."""
    beyond: int
    """How many exact values are finite, but too large for the format."""
    nonzero: int
    flushed: int
    mass: float
    lost: float


@functools.cache
def mask_floor(format: Format) -> float:
    """A value at or below this is a mask's filling."""
    return _NEAR * max(_MASK, format.min) if format.bits > 8 else -math.inf


@functools.cache
def overflow_limit(format: Format) -> float:
    """Values from here up round to no finite value."""
    return format.max + float(format.ulp(format.max)) / 2


@functools.cache
def _reading(dtype: torch.dtype) -> tuple[Any, ...]:
    format, is_complex = arrays.describe(dtype)
    limits = mask_floor(format), FP8.smallest_subnormal / 2, FLOAT16.smallest_subnormal / 2
    return format.itemsize, is_complex, _native.codec(format), limits


def census(tensor: Tensor) -> Census:
    itemsize, is_complex, codec, limits = _reading(tensor.dtype)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    figures = _native.core.census(arrays.borrow(tensor, itemsize, is_complex), codec, *limits)
    return Census._make((*figures, tensor.numel() << is_complex))


def values(tensor: Tensor) -> Tensor:
    """In float64 on the host; a complex tensor gets a last axis of two."""
    tensor = tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).resolve_neg()


def first(mask: Tensor) -> tuple[int, ...]:
    return unravel(int(mask.numpy().argmax()), mask.shape)


def unravel(at: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(at, shape)))


def tally(got: Tensor, exact: Tensor) -> Tally:
    """`exact` is as `values` gives it."""
    format, (itemsize, is_complex, codec, _) = format_of(got), _reading(got.dtype)
    figures = _native.core.screen(
        arrays.borrow(got.contiguous(), itemsize, is_complex),
        codec,
        exact.contiguous().numpy(),
        format.eps,
        format.smallest_subnormal,
        overflow_limit(format),
        _DOUBLE_ROUNDING * (format.bits < 32),
        format.smallest_normal,
    )
    return Tally._make(figures)
