"""The cheap looks at a result: a census of its range, and a screen against one float64 run."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ulprit import _native, formats
from ulprit._aten.ops import Kind
from ulprit._audit.step import Execution, format_of
from ulprit._contract import NEAR_BOTTOM
from ulprit._values import arrays
from ulprit.formats import Format

FLOAT32, FLOAT16, FP8 = map(formats.get, ("float32", "float16", "float8_e4m3fn"))
# The float64 run is made in parts of this many elements, 8 MB, which stay in the cache and bound the memory.
PART = 1 << 20
_ROUNDOFF = FLOAT32.unit_roundoff
# The screen's slack, in float32 roundoffs, is under what the budget allows, so that what the budget would
# reject goes on to it. The budget gives a library function 8 standard errors of about 1 ULP, and a sum of n
# terms 8 * 0.3 * sqrt(n) times the sum and the terms' norm together.
_POINTWISE_SLACK, _SUM_SLACK, _SLACK_PER_ROOT = 4.0, 8.0, 2.0
# A row shorter than this says little about the size of the terms, so the whole result stands in for it.
_SHORT_ROW = 16
# Masks are filled with -1e9 or below, or with a format's lowest value. A score moves that by under 2%.
_MASK, _NEAR = -1e9, 0.98
_ONE_ROUNDING = (Kind.ARITHMETIC, Kind.LIBRARY, Kind.KINK, Kind.JUMP, Kind.MOVE)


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


class Screening(NamedTuple):
    score: float
    """The largest error beyond half an ULP, over the slack. At most 1 needs no further look."""
    at: int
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
    tensor = tensor.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).resolve_neg()


def first(mask: Tensor) -> tuple[int, ...]:
    return unravel(int(mask.numpy().argmax()), mask.shape)


def unravel(at: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(at, shape)))


def _terms(step: Execution) -> int:
    """About how many terms the op's longest sum has."""
    if not step.inputs:
        return 1
    if step.rule.product and not step.rule.convolution:
        return step.inputs[-1].shape[-2] if step.inputs[-1].ndim > 1 else 1
    if step.rule.convolution:
        gradient, weight = step.arguments.get("grad_output"), step.arguments["weight"]
        places = 1 if gradient is None else gradient.numel() // gradient.shape[1]
        return int(max(places, weight.numel() // len(weight)))
    if step.rule.reduces:
        return step.inputs[0].numel() // step.outputs[0].numel()
    return max((n for tensor in step.inputs for n in tensor.shape), default=1)


def slack(step: Execution) -> tuple[float, float, float]:
    """The error that needs no second look: absolute, as a share of the element, and as a share of its row."""
    if step.pointwise:
        single = step.rule.cast or step.rule.classify(step.arguments) in _ONE_ROUNDING
        fused = not single or step.arguments.get("alpha", 1) != 1 or step.outputs[0].is_complex()
        return 0.0, _POINTWISE_SLACK * _ROUNDOFF, _POINTWISE_SLACK * _ROUNDOFF * fused
    share = (_SUM_SLACK + _SLACK_PER_ROOT * math.sqrt(_terms(step))) * _ROUNDOFF
    if step.rule.softmax:
        # Masked elements would swell a row's size. A logarithm errs by the relative error of its sum.
        return share * step.rule.logarithmic, share, 0.0
    return 0.0, share, share


def screen(got: Tensor, exact: Tensor, allowed: tuple[float, float, float]) -> Screening:
    """`exact` is as `values` gives it."""
    format, (itemsize, is_complex, codec, _) = format_of(got), _reading(got.dtype)
    row = exact.shape[-1] if exact.ndim and exact.shape[-1] >= _SHORT_ROW else exact.numel()
    figures = _native.core.screen(
        arrays.borrow(got.contiguous(), itemsize, is_complex),
        codec,
        exact.contiguous().numpy(),
        row,
        format.eps,
        format.smallest_subnormal,
        overflow_limit(format),
        NEAR_BOTTOM + allowed[0],
        *allowed[1:],
        format.smallest_normal,
    )
    return Screening._make(figures)
