"""Quantisers to fp8, fp4, int8 and int4, and layers that quantise on the way."""

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, chop, collection, dot, randn

CASES, case = collection()
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
WRONG = "wrong-formula|wrong-layout|wrong-scale|narrow-intermediate|truncation|overflow"


def rows(dtype, m=32, blocks=8):
    return (randn(dtype, m, 32 * blocks),)


def gated_rows(dtype, m=32, blocks=8):
    return rows(dtype, m, blocks) + rows(dtype, m, blocks)


def blocked(x, size=32):
    """The blocks, and the largest magnitude of each."""
    blocks = x.float().reshape(len(x), -1, size)
    return blocks, blocks.abs().amax(-1, keepdim=True).clamp_min(1e-10)


def fp8(x):
    return x.clamp(-448, 448).to(E4M3)


def fp4(x):
    """Codes with the sign in bit 3, ties to even."""
    edges = (FP4[1:] + FP4[:-1]) / 2
    low, high = (torch.bucketize(x.abs().contiguous(), edges, right=right) for right in (False, True))
    return (torch.where(low % 2 == 0, low, high) + 8 * x.signbit()).to(torch.uint8)


def fp4_by_comparisons(x, ties_to_even=True):
    edges = ((FP4[1:] + FP4[:-1]) / 2).tolist()
    above = [x.abs() >= e if i % 2 or not ties_to_even else x.abs() > e for i, e in enumerate(edges)]
    return (sum(above) + 8 * x.signbit()).to(torch.uint8)


def packed(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def per_tensor_ref(x):
    scale = x.float().abs().max().clamp_min(1e-10) / 448
    return fp8(x.float() / scale), scale


@case(per_tensor_ref, rows, HALVES)
def fp8_per_tensor_by_reciprocal(x):
    top = x.abs().max().float().clamp_min(1e-10)
    return fp8(x.float() * (448 / top)), top * (1 / 448)


@case(per_tensor_ref, rows, (BF16,), WRONG)
def fp8_per_tensor_with_the_range_of_fnuz(x):
    scale = x.float().abs().max().clamp_min(1e-10) / 240
    return fp8(x.float() / scale), scale


def swiglu_fp8_ref(gate, up):
    blocks, top = blocked(F.silu(gate) * up)
    return fp8(blocks / (top / 448)), top / 448


@case(swiglu_fp8_ref, gated_rows, HALVES)
def swiglu_fp8_blocks_without_rounding_between(gate, up):
    blocks, top = blocked(F.silu(gate.float()) * up.float())
    return fp8(blocks * (448 / top)), top / 448


@case(swiglu_fp8_ref, gated_rows, (BF16,), WRONG)
def swiglu_fp8_blocks_truncated(gate, up):
    blocks, top = blocked(F.silu(gate.float()) * up.float())
    return chop((blocks * (448 / top)).clamp(-448, 448), E4M3), top / 448


def wide_swiglu_int8_ref(gate, up):
    y = F.silu(gate.float()) * up.float()
    scale = y.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127
    return (y / scale).round().clamp(-127, 127).to(torch.int8), scale


@case(wide_swiglu_int8_ref, gated_rows, HALVES)
def swiglu_int8_through_a_16_bit_buffer(gate, up):
    y = (F.silu(gate.float()) * up.float()).to(gate.dtype).float()
    top = y.abs().amax(-1, keepdim=True).clamp_min(1e-10)
    return (y * (127 / top)).round().clamp(-127, 127).to(torch.int8), top / 127


@case(wide_swiglu_int8_ref, gated_rows, (BF16,))
def swiglu_int8_with_the_maximum_in_16_bits(gate, up):
    y = F.silu(gate.float()) * up.float()
    top = y.to(gate.dtype).abs().amax(-1, keepdim=True).float().clamp_min(1e-10)
    return (y * (127 / top)).round().clamp(-127, 127).to(torch.int8), top / 127


@case(wide_swiglu_int8_ref, gated_rows, HALVES, WRONG)
def swiglu_int8_returns_another_scale_than_it_used(gate, up):
    y = F.silu(gate.float()) * up.float()
    top = y.abs().amax(-1, keepdim=True).clamp_min(1e-10)
    return (y * (127 / top.to(gate.dtype).float())).round().clamp(-127, 127).to(torch.int8), top / 127


def mxfp8_ref(x):
    blocks, top = blocked(x)
    exponent = (top / 448).log2().ceil().clamp(-127, 127)
    return fp8(blocks * torch.exp2(-exponent)), (exponent + 127).to(torch.uint8).view(E8M0)


def mxfp8(x, biased, used=None):
    factor = ((254 - (biased if used is None else used)) << 23).view(F32)
    return fp8(blocked(x)[0] * factor), biased.to(torch.uint8).view(E8M0)


@case(mxfp8_ref, rows, (BF16, F32))
def mxfp8_exponent_from_the_bits(x):
    return mxfp8(x, ((blocked(x)[1] * (1 / 448)).view(torch.int32) + 0x7FFFFF) >> 23)


@case(mxfp8_ref, rows, (BF16,), WRONG)
def mxfp8_rounds_the_scale_down(x):
    return mxfp8(x, (blocked(x)[1] / 448).view(torch.int32) >> 23)


def many_rows(dtype, m=128, blocks=8):
    return rows(dtype, m, blocks)


@case(mxfp8_ref, many_rows, (BF16,), WRONG)
def mxfp8_settles_a_tie_both_ways(x):
    bits = (blocked(x)[1] / 448).view(torch.int32)
    return mxfp8(x, (bits + 0x7FFFFF) >> 23, used=(bits >> 23) + 1)


def mxfp4_ref(x):
    blocks, top = blocked(x)
    exponent = top.log2().floor() - 2
    return packed(fp4(blocks / torch.exp2(exponent))), (exponent + 127).to(torch.uint8)


def mxfp4(x, **options):
    blocks, top = blocked(x)
    biased = (top.view(torch.int32) >> 23) - 2
    return fp4_by_comparisons(blocks * ((254 - biased) << 23).view(F32), **options), biased.to(torch.uint8)


@case(mxfp4_ref, rows, (BF16, F32))
def mxfp4_exponent_from_the_bits(x):
    codes, scales = mxfp4(x)
    return packed(codes), scales


@case(mxfp4_ref, rows, (BF16,), WRONG)
def mxfp4_with_swapped_nibbles(x):
    codes, scales = mxfp4(x)
    return codes[..., 1::2] | codes[..., ::2] << 4, scales


def swizzled(scales):
    return scales.flatten(1).view(torch.uint8).T.contiguous().flatten()


def nvfp4_ref(x):
    blocks, top = blocked(x, 16)
    whole = top.max() / (448 * 6)
    scales = (top / 6 / whole).clamp(2**-6, 448).to(E4M3)
    return packed(fp4(blocks / (scales.float() * whole))), swizzled(scales), whole


def nvfp4(x, narrow=fp8, rounded=True):
    blocks, top = blocked(x, 16)
    inverse = 448 * 6 / top.max()
    wanted = (inverse * (top * (1 / 6))).clamp(2**-6, 448)
    scales = narrow(wanted)
    codes = fp4_by_comparisons(blocks * (inverse / (scales.float() if rounded else wanted)))
    return packed(codes), swizzled(scales), 1 / inverse


@case(nvfp4_ref, rows, (BF16, F16, F32))
def nvfp4_by_reciprocals(x):
    return nvfp4(x)


@case(nvfp4_ref, rows, (BF16, F32), WRONG)
def nvfp4_codes_from_the_unrounded_scale(x):
    return nvfp4(x, rounded=False)


@case(nvfp4_ref, rows, (BF16,), WRONG)
def nvfp4_truncates_the_scale(x):
    return nvfp4(x, narrow=lambda scale: chop(scale, E4M3))


def int4_ref(x):
    blocks = blocked(x)[0]
    low, high = blocks.amin(-1, keepdim=True).clamp_max(0), blocks.amax(-1, keepdim=True).clamp_min(0)
    scale = ((high - low) / 15).clamp_min(1e-6)
    zero = (-low / scale).round()
    return packed(((blocks / scale).round() + zero).clamp(0, 15).to(torch.uint8)), scale, zero.to(torch.uint8)


def int4(x, whole_zero=True):
    blocks = blocked(x)[0]
    low, high = blocks.amin(-1, keepdim=True).clamp_max(0), blocks.amax(-1, keepdim=True).clamp_min(0)
    scale = ((high - low) * (1 / 15)).clamp_min(1e-6)
    zero = -low * scale.reciprocal()
    codes = (blocks * scale.reciprocal() + (zero.round() if whole_zero else zero)).round().clamp(0, 15)
    return packed(codes.to(torch.uint8)), scale, zero.round().to(torch.uint8)


@case(int4_ref, rows, (BF16, F32))
def int4_adds_the_zero_point_first(x):
    return int4(x)


@case(int4_ref, rows, (BF16,), WRONG)
def int4_codes_from_the_unrounded_zero_point(x):
    return int4(x, whole_zero=False)


def ggml_block(scale, codes):
    return torch.cat([scale.half().view(torch.uint8), codes.view(torch.uint8)], -1)


def half_away(x):
    return (x.abs() + 0.5).floor() * x.sign()


def q8_0_ref(x):
    blocks, top = blocked(x)
    return ggml_block(top / 127, half_away(blocks * (1 / (top / 127))).to(torch.int8))


@case(q8_0_ref, rows, (F16, F32))
def q8_0_with_vector_rounding(x):
    blocks, top = blocked(x)
    return ggml_block(top / 127, (blocks * (127 / top)).round().to(torch.int8))


@case(q8_0_ref, rows, (F32,), WRONG)
def q8_0_codes_from_the_stored_scale(x):
    blocks, top = blocked(x)
    return ggml_block(top / 127, (blocks / (top / 127).half()).round().clamp(-127, 127).to(torch.int8))


def q4_0_block(blocks, scale, inverse, top=15):
    codes = (blocks * inverse.where(scale != 0, 0) + 8.5).trunc().clamp(0, top).to(torch.uint8)
    return ggml_block(scale, codes[..., :16] | codes[..., 16:] << 4)


def q4_0_ref(x):
    blocks = blocked(x)[0]
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return q4_0_block(blocks, scale, 1 / scale)


def signed_peak(blocks):
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


@case(q4_0_ref, rows, (BF16, F32))
def q4_0_from_both_extremes(x):
    blocks = blocked(x)[0]
    return q4_0_block(blocks, signed_peak(blocks) * -0.125, -8 / signed_peak(blocks))


@case(q4_0_ref, rows, (F32,), WRONG)
def q4_0_without_the_clamp(x):
    blocks = blocked(x)[0]
    return q4_0_block(blocks, signed_peak(blocks) * -0.125, -8 / signed_peak(blocks), top=255)


def mlp_inputs(dtype, m=48, k=96, n=64):
    return randn(dtype, m, k), randn(dtype, k, n) / k**0.5, randn(dtype, n, k) / n**0.5


def scale_of(x, top=448):
    return x.float().abs().amax(-1, keepdim=True).clamp_min(1e-10) / top


def fp8_mlp_ref(x, up, down):
    def round_trip(x):
        return fp8(x.float() / scale_of(x)).float() * scale_of(x)

    return dot(round_trip(F.silu(dot(round_trip(x), up).to(x.dtype))), down).to(x.dtype)


def fp8_linear(x, w, narrow=fp8):
    return dot(narrow(x.float() * (1 / scale_of(x))), w) * scale_of(x)


@case(fp8_mlp_ref, mlp_inputs, HALVES)
def fp8_mlp_with_scales_in_the_epilogue(x, up, down):
    return fp8_linear(F.silu(fp8_linear(x, up)), down).to(x.dtype)


@case(fp8_mlp_ref, mlp_inputs, (BF16,))
def fp8_mlp_quantises_only_its_input(x, up, down):
    return dot(F.silu(fp8_linear(x, up)).to(x.dtype), down).to(x.dtype)


@case(fp8_mlp_ref, mlp_inputs, (BF16,))
def fp8_mlp_quantises_nothing(x, up, down):
    return F.silu(x @ up) @ down


@case(fp8_mlp_ref, mlp_inputs, HALVES, WRONG)
def fp8_mlp_one_percent_large(x, up, down):
    return (fp8_linear(F.silu(fp8_linear(x, up)), down) * 1.01).to(x.dtype)


@case(fp8_mlp_ref, mlp_inputs, (BF16,), WRONG)
def fp8_mlp_with_e5m2_between(x, up, down):
    return fp8_linear(F.silu(fp8_linear(x, up)), down, lambda y: y.to(torch.float8_e5m2)).to(x.dtype)


def int8_mlp_ref(x, up, down):
    def round_trip(x):
        return (x.float() / scale_of(x, 127)).round() * scale_of(x, 127)

    return dot(round_trip(F.silu(dot(round_trip(x), up).to(x.dtype))), down).to(x.dtype)


def int8_linear(x, w, rounded=torch.round):
    return dot(rounded(x.float() * (1 / scale_of(x, 127))), w) * scale_of(x, 127)


@case(int8_mlp_ref, mlp_inputs, HALVES)
def int8_mlp_with_scales_in_the_epilogue(x, up, down):
    return int8_linear(F.silu(int8_linear(x, up)), down).to(x.dtype)


@case(int8_mlp_ref, mlp_inputs, (BF16,), WRONG)
def int8_mlp_truncates_between(x, up, down):
    return int8_linear(F.silu(int8_linear(x, up)), down, torch.trunc).to(x.dtype)


def nvfp4_linear_ref(x, up, down):
    blocks, top = blocked(x, 16)
    scales = (top / 6).clamp(2**-6, 448).to(E4M3).float()
    return dot((FP4[fp4(blocks.abs() / scales).long()] * blocks.sign() * scales).flatten(1), up).to(x.dtype)


def nvfp4_linear(x, w, rounded=True):
    blocks, top = blocked(x, 16)
    wanted = (top * (1 / 6)).clamp(2**-6, 448)
    scales = wanted.to(E4M3).float()
    codes = fp4_by_comparisons(blocks.abs() * (1 / (scales if rounded else wanted)))
    return dot((FP4[codes.long()] * blocks.sign() * scales).flatten(1), w).to(x.dtype)


@case(nvfp4_linear_ref, mlp_inputs, (BF16, F32))
def nvfp4_linear_by_reciprocals(x, up, down):
    return nvfp4_linear(x, up)


@case(nvfp4_linear_ref, mlp_inputs, (BF16,), WRONG)
def nvfp4_linear_with_the_unrounded_scale(x, up, down):
    return nvfp4_linear(x, up, rounded=False)
