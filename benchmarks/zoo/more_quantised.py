"""Four-bit packing, a dequantising matrix product and block-scaled fp8."""

import torch

from .cases import BF16, F16, F32, HALVES, collection, randn

CASES, case = collection()

E4M3 = torch.float8_e4m3fn
GROUP = 32


def grouped_rows(dtype, m=16, groups=8):
    return (randn(dtype, m, GROUP * groups),)


def groups_and_peaks(x):
    h = x.float().unflatten(1, (-1, GROUP))
    return h, h.abs().amax(-1, keepdim=True).clamp_min(1e-10)


# int4


def int4_ref(x):
    h, peak = groups_and_peaks(x)
    codes = ((h / (peak / 7)).round() + 8).flatten(1).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


def int4_pairs(x):
    h, peak = groups_and_peaks(x)
    return (h / (peak / 7)).round().add(8).reshape(len(x), -1, 2).unbind(-1)


@case(int4_ref, grouped_rows, HALVES)
def int4_packed_by_arithmetic(x):
    low, high = int4_pairs(x)
    return low.to(torch.uint8) + 16 * high.to(torch.uint8)


@case(int4_ref, grouped_rows, (F16,), "wrong-layout")
def int4_packed_high_nibble_first(x):
    high, low = int4_pairs(x)
    return (low + 16 * high).to(torch.uint8)


def activations_and_int4(dtype, m=16, n=32, groups=16):
    packed = torch.randint(256, (n, GROUP // 2 * groups), dtype=torch.uint8)
    return randn(dtype, m, GROUP * groups), packed, (torch.rand(n, groups) * 0.1 + 0.02).to(dtype)


def levels(packed, zero=8):
    return torch.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, GROUP).float() - zero


def int4_matmul_ref(x, packed, scales):
    return (x.float() @ (levels(packed) * scales.float()[..., None]).flatten(1).T).to(x.dtype)


def by_groups(x, weights, carry=F32):
    out = torch.zeros(len(x), len(weights), dtype=carry)
    for part, w in zip(x.float().split(GROUP, 1), weights.float().unbind(1), strict=True):
        out = (out + part @ w.T).to(carry)
    return out.to(x.dtype)


@case(int4_matmul_ref, activations_and_int4, (F16,))
def int4_matmul_by_groups(x, packed, scales):
    return by_groups(x, levels(packed) * scales[..., None])


@case(int4_matmul_ref, activations_and_int4, (BF16,))
def int4_matmul_dequantising_to_half(x, packed, scales):
    return by_groups(x, levels(packed).to(x.dtype) * scales[..., None])


@case(int4_matmul_ref, activations_and_int4, (F16,), "wrong-layout")
def int4_matmul_with_nibbles_swapped(x, packed, scales):
    return by_groups(x, levels(packed << 4 | packed >> 4) * scales[..., None])


@case(int4_matmul_ref, activations_and_int4, (BF16,), "wrong-formula")
def int4_matmul_with_zero_point_off_by_one(x, packed, scales):
    return by_groups(x, levels(packed, zero=7) * scales[..., None])


# fp4, given as the values that the codes stand for


def e2m1(h, rounding=torch.round):
    step = torch.where(h.abs() < 2, 0.5, torch.where(h.abs() < 4, 1.0, 2.0))
    return (rounding(h / step) * step).clamp(-6, 6)


def fp4_ref(x):
    h, peak = groups_and_peaks(x)
    return e2m1(h / (peak / 6)).flatten(1).to(x.dtype)


@case(fp4_ref, grouped_rows, HALVES)
def fp4_by_reciprocal(x):
    h, peak = groups_and_peaks(x)
    return e2m1(h * (6 / peak)).flatten(1).to(x.dtype)


@case(fp4_ref, grouped_rows, (BF16,), "truncation")
def fp4_toward_zero(x):
    h, peak = groups_and_peaks(x)
    return e2m1(h * (6 / peak), torch.trunc).flatten(1).to(x.dtype)


# Block-scaled fp8


def block_fp8_ref(x):
    h, peak = groups_and_peaks(x)
    return (h / (peak / 448)).clamp(-448, 448).flatten(1).to(E4M3), peak[..., 0] / 448


def block_fp8(x):
    h, peak = groups_and_peaks(x)
    return (h * (448 / peak)).clamp(-448, 448).flatten(1).to(E4M3), peak[..., 0] * (1 / 448)


@case(block_fp8_ref, grouped_rows, HALVES)
def block_fp8_by_reciprocal(x):
    return block_fp8(x)


@case(block_fp8_ref, grouped_rows, (BF16,), "wrong-layout")
def block_fp8_with_scales_by_column(x):
    codes, scales = block_fp8(x)
    return codes, scales.T.reshape(scales.shape)


@case(block_fp8_ref, grouped_rows, (F16,), "special-values", hidden=True)
def block_fp8_without_floor(x):
    h, peak = groups_and_peaks(x)
    codes = h * (448 / h.abs().amax(-1, keepdim=True))
    return codes.clamp(-448, 448).flatten(1).to(E4M3), peak[..., 0] / 448
