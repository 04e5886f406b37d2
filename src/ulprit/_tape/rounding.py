"""Rounding and its noise, on float64 and complex128 tensors of any layout."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ulprit import _native
from ulprit._tape import backend
from ulprit.formats import Format

# The grid is scaled at random by this much, so that no values keep their places on it from run to run.
_STRETCH = 0.1
# float64 keeps 14 bits of a sawtooth's phase when its argument is below 2^38.
_FINEST = 38


def _dense(x: Tensor) -> Tensor:
    """`x` itself if its elements fill a block of memory in some order, else a copy that does."""
    x = x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x
    if x.dtype is not torch.float64 and x.is_floating_point():
        return backend.decode(x)
    if x.is_contiguous() or x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous():
        return x
    return x.contiguous()


def _apply(loop: Callable[..., None], x: Tensor, in_place: bool, *parameters: Any) -> Tensor:
    source = _dense(x)
    target = source if in_place or source is not x else backend.empty_like(source)
    loop(source, target, *parameters)
    return target


def representable(x: Tensor, format: Format, tiny: float) -> bool:
    return backend.representable(_dense(x), format.eps, format.smallest_subnormal, tiny)


def _random_grid(
    format: Format, rng: random.Random, tiny: float, width: float, always: bool
) -> tuple[float, ...]:
    width *= rng.uniform(1 - _STRETCH, 1 + _STRETCH)
    frequency = (1 if rng.random() < 0.5 else 2.0 ** (_FINEST - format.precision)) / width
    return format.eps, format.smallest_subnormal, tiny, always, width, frequency, rng.random()


def perturb(
    x: Tensor,
    format: Format,
    rng: random.Random,
    *,
    tiny: float = 0.0,
    width: float = 1.0,
    offset: float = 0.0,
    always: bool = False,
    in_place: bool = False,
) -> Tensor:
    """Round on a random grid of `width` ULPs.

    Near values round alike in half of the calls, as they mostly do in a kernel. In the other half they
    round apart, as they do on either side of a tie: too rare an event for a few runs to meet by chance.
    """
    return _apply(backend.perturb, x, in_place, *_random_grid(format, rng, tiny, width, always), offset)


def perturb_rows(
    x: Tensor, format: Format, rngs: Sequence[random.Random], tiny: float, width: float, always: bool
) -> None:
    """The same in place, for each row of a contiguous tensor on the host with a generator of its own."""
    for row, rng in zip(x.numpy().reshape(len(rngs), -1), rngs, strict=True):
        _native.core.perturb(row, row, *_random_grid(format, rng, tiny, width, always), 0.0)


def scatter(x: Tensor, sigma: Tensor, rng: random.Random, shared: float, in_place: bool = False) -> Tensor:
    """Add noise of standard error `sigma`, of which the share `shared` moves all magnitudes one way."""
    source = _dense(x)
    spread = torch.complex(sigma, sigma) if x.is_complex() else sigma
    if spread.shape != source.shape or spread.stride() != source.stride():
        spread = backend.empty_like(source).copy_(spread)
    common = shared * rng.choice((-1, 1)) * rng.uniform(0.5, 1.4)
    parameters = spread, rng.getrandbits(64), math.sqrt(1 - shared**2), common
    return _apply(backend.scatter, source, in_place or source is not x, *parameters)


def quantize(
    x: Tensor,
    format: Format,
    *,
    direction: int = 0,
    flush: float = 0.0,
    limited: bool = True,
    rounded: bool = True,
) -> Tensor:
    """Round as a kernel does: to nearest, or with `direction` -1 or 1 toward zero or away from it.

    `limited` applies the format's range and `rounded` its precision; either can be tried alone.
    """
    eps = format.eps if rounded else 2.0**-52
    gap, top = (format.smallest_subnormal, format.max) if limited else (2.0**-1022, math.inf)
    beyond = math.inf if format.has_infinity else top
    return _apply(backend.quantize, x, False, eps, gap, flush, top, beyond, direction)


def measure_terms(terms: Tensor, format: Format) -> tuple[Tensor, ...]:
    """Along the last axis: the count of nonzero terms, their 2-norm, the peak partial sum, and the drift."""
    rows = terms.resolve_neg().reshape(math.prod(terms.shape[:-1]), terms.shape[-1]).contiguous()
    figures = backend.measure_terms(rows, format.eps, format.smallest_subnormal)
    return figures.reshape(*terms.shape[:-1], 4).unbind(-1)
