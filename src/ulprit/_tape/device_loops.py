"""The loops of native/budget in PyTorch's ops, for flat float64 tensors on a device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_EXPONENT, _MANTISSA, _ONE = 0x7FF << 52, (1 << 52) - 1, 0x3FF << 52
_MIXERS = ((32, 0x9E3779B97F4A7C15), (29, 0xD1B54A32D192ED03))
_GRIDS, _CHANCE, _LANES, _UNRELATED_LANES = (1.0, 0.5, 0.809016994, 0.618033989), 3.0, 32, 7.0
_BLOCK, _COUNTED, _SCATTERER = 512, 1 << 18, 0x9E3779B9


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _ulp(size: Tensor, eps: float, gap: float) -> Tensor:
    return ((size.view(torch.int64) & _EXPONENT).view(torch.float64) * eps).clamp_min(gap)


def _sawtooth(x: Tensor) -> Tensor:
    return x.round() - x


def representable(x: Tensor, eps: float, gap: float, tiny: float) -> bool:
    size = x.abs()
    units = size / _ulp(size, eps, gap)
    return not (((units.round() != units) | (size < tiny)) & (size > 0) & size.isfinite()).any()


def perturb(
    x: Tensor,
    out: Tensor,
    eps: float,
    gap: float,
    tiny: float,
    always: bool,
    width: float,
    frequency: float,
    phase: float,
    offset: float,
) -> None:
    size = x.abs()
    ulp = _ulp(size, eps, gap)
    units, small = size / ulp, size < tiny
    move = torch.where(
        small | (2 * size < ulp * width),
        2 * size * (round(phase) - phase),
        ulp * (width * _sawtooth(units * frequency + phase) + offset),
    )
    moves = ((units.round() != units) | small | bool(always)) & size.isfinite()
    out.copy_(torch.where(moves, (size + move).clamp_min(0).copysign(x), x))


def scatter(x: Tensor, out: Tensor, sigma: Tensor, seed: int, own: float, shared: float) -> None:
    hashed = x.view(torch.int64) ^ _signed(seed)
    for shift, factor in _MIXERS:
        hashed = (hashed ^ (hashed >> shift) & ((1 << 64 - shift) - 1)) * _signed(factor)
    size = (((hashed & _MANTISSA) | _ONE).view(torch.float64) - 0.5) * (0.96 * own)
    noise = torch.where(hashed < 0, -size, size) + shared * torch.ones_like(x).copysign(x)
    out.copy_(torch.where(sigma.isfinite() & (sigma > 0), x + sigma * noise, x))


def quantize(
    x: Tensor, out: Tensor, eps: float, gap: float, flush: float, top: float, beyond: float, direction: int
) -> None:
    size = x.abs()
    ulp = _ulp(size, eps, gap)
    y = (torch.floor, torch.round, torch.ceil)[direction + 1](size / ulp) * ulp
    y = y.masked_fill(y < flush, 0).masked_fill(y > top, beyond)
    out.copy_(torch.where(size.isfinite(), y.copysign(x), x))


def measure_terms(terms: Tensor, out: Tensor, eps: float, gap: float) -> None:
    terms = F.pad(terms, (0, _LANES - terms.shape[1] % _LANES))
    count, norm = (terms != 0).sum(1).double(), terms.square().sum(1).sqrt()
    lanes = terms.unflatten(1, (-1, 4)).cumsum(1)
    peak = torch.maximum(lanes.abs().amax((1, 2)), lanes.sum(2).abs().amax(1))
    sizes = terms.unflatten(1, (-1, _LANES)).sum(1).abs().sum(1)
    peak = torch.maximum(peak, (sizes - _UNRELATED_LANES * norm) / 2)
    ulp, drift = _ulp(peak, eps, gap), torch.zeros_like(peak)
    for grid in _GRIDS:
        errors = _sawtooth(terms * (1 / (ulp * grid))[:, None]).sum(1).abs()
        drift = torch.fmax(drift, (errors - _CHANCE / math.sqrt(12) * count.sqrt()) * grid * ulp)
    out.copy_(torch.stack([count, norm, peak, drift], 1))


def accumulate(run: Tensor, truth: Tensor, squares: Tensor) -> None:
    same = (run == truth) | (run.isnan() & truth.isnan())
    squares += (run - truth).square_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def ratios(got: Tensor, truth: Tensor, sigma: Tensor, rule: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Each element's error over its allowance, and whether both sides are ordinary numbers."""
    eps, gap, top, flush, sigmas, ulps, relative, _, _, saturates = rule
    size, distance = truth.abs().nan_to_num_(0, 0), (got - truth).abs_()
    reach = sigmas * sigma + relative * size
    side = torch.minimum(torch.fmax(got.abs(), size * (1 - eps)), size + reach)
    allowed = reach + ulps * _ulp(side, eps, gap)
    usual = (distance < math.inf) & (size + reach <= top) & ((size >= flush) | (got != 0) | (truth == 0))
    overflowed = got == torch.full_like(got, math.inf).copysign_(truth)
    if saturates:
        overflowed |= (got == torch.full_like(got, top).copysign_(truth)) | (
            got.isnan() & (truth.abs() > top)
        )
    fits = (allowed == math.inf) | (got == truth) | (got.isnan() & truth.isnan())
    fits |= ((got == 0) & (truth.abs() < flush)) | (overflowed & (truth.abs() + allowed > top))
    return (distance / allowed).nan_to_num_(math.inf, math.inf).masked_fill_(fits & ~usual, 0), usual


def judge(
    start: int, got: Tensor, truth: Tensor, sigma: Tensor, rule: Sequence[float], whole: int
) -> tuple[Any, ...]:
    """The tally of some elements, from `start` on, of an output of `whole` elements."""
    (eps, gap, *_, variance, clip, _), (found, usual) = rule, ratios(got, truth, sigma, rule)
    ulp = _ulp(truth.abs(), eps, gap)
    blocks = torch.arange(start, start + len(got), device=got.device) // _BLOCK
    counts = usual & (truth.abs() + sigma + got.abs() > 0.5 * ulp)
    counts &= (blocks * _SCATTERER % 2**32).double() * (whole / 2**32) < _COUNTED
    errors = (got - truth) * torch.ones_like(truth).copysign_(truth)
    units = (errors * (sigma * sigma + variance * ulp * ulp).rsqrt_()).clamp_(-clip, clip).where(counts, 0)
    figures = (found > 1).sum(), counts.sum(), units.sum(), units.square().sum(), found.max(), found.argmax()
    outside, counted, total, squares, worst, at = torch.stack([x.double() for x in figures]).tolist()
    return int(outside), int(counted), total, squares, worst, start + int(at)
