"""The loops of native/budget in PyTorch's ops, for flat float64 tensors on a device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_EXPONENT, _MANTISSA, _ONE = 0x7FF << 52, (1 << 52) - 1, 0x3FF << 52
_MIXERS = ((32, 0x9E3779B97F4A7C15), (29, 0xD1B54A32D192ED03))
_GRIDS, _CHANCE, _LANES, _UNRELATED_LANES = (1.0, 0.5, 0.809016994, 0.618033989), 3.0, 32, 7.0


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
