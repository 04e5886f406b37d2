"""Quantisers with their scales. Providers round differently on the way, so ties and scales move a step."""

import torch
import triton
import triton.language as tl

import ulprit

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX, FP4_BLOCK = 448.0, 6.0, 16
SMALLEST_PEAK = 1e-10


@ulprit.register_op
def per_token_fp8_quant(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / FP8_MAX
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


@per_token_fp8_quant.register_input_generator
def fp8_inputs(dtype, num_tokens=32, hidden_size=1024):
    return (torch.randn(num_tokens, hidden_size).to(dtype),)


per_token_fp8_quant.register_impl(
    "inductor", supports_args=lambda x: x.dtype == torch.bfloat16 and len(x) > 1
)(torch.compile(per_token_fp8_quant.impls["native"].impl_fn, dynamic=True))


@triton.jit
def scale_kernel(out, scales, x, n, smallest, largest, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(x + token * n + columns, columns < n, 0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(row)), smallest)
    tl.store(scales + token, peak * (1 / largest))
    tl.store(out + token * n + columns, tl.clamp(row * (largest / peak), -largest, largest), columns < n)


@per_token_fp8_quant.register_impl("triton", supports_args=lambda x: x.is_contiguous())
def per_token_fp8_quant_triton(x):
    rows, n = x.shape
    scaled, scales = torch.empty(rows, n, device=x.device), torch.empty(rows, 1, device=x.device)
    scale_kernel[(rows,)](scaled, scales, x, n, SMALLEST_PEAK, FP8_MAX, triton.next_power_of_2(n))
    # The interpreter's own cast to fp8 loses the carry when it rounds up to a power of two.
    return scaled.to(FP8), scales


def to_fp4_grid(x):
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with its sign; ties go to the even code."""
    size = x.abs().clamp(max=FP4_MAX)
    nearest = torch.where(
        size < 2, (size * 2).round() / 2, torch.where(size < 4, size.round(), (size / 2).round() * 2)
    )
    return nearest.copysign(x)


@ulprit.register_op
def block_fp4_quant(x, calibrated_peak):
    """NVFP4: blocks of 16 fp4 values (held in x's dtype), an fp8 scale for each, and one scale over all."""
    blocks, overall = x.float().unflatten(-1, (-1, FP4_BLOCK)), calibrated_peak / (FP4_MAX * FP8_MAX)
    scale = (blocks.abs().amax(-1, keepdim=True) / FP4_MAX / overall).clamp(2**-9, FP8_MAX).to(FP8)
    return to_fp4_grid(blocks / (scale.float() * overall)).flatten(-2).to(x.dtype), scale.squeeze(-1)


@block_fp4_quant.register_input_generator
def fp4_inputs(dtype, num_tokens=32, blocks=64):
    return torch.randn(num_tokens, blocks * FP4_BLOCK).to(dtype), 7.0


@block_fp4_quant.register_impl("reciprocal")
def block_fp4_quant_reciprocal(x, calibrated_peak):
    """Multiplies by reciprocals, as GPU kernels do."""
    blocks, inverse = x.float().unflatten(-1, (-1, FP4_BLOCK)), FP4_MAX * FP8_MAX / calibrated_peak
    scale = (blocks.abs().amax(-1, keepdim=True) * (1 / FP4_MAX) * inverse).clamp(2**-9, FP8_MAX).to(FP8)
    return to_fp4_grid(blocks * (inverse / scale.float())).flatten(-2).to(x.dtype), scale.squeeze(-1)


def test_the_interpreted_providers_do_move_codes_and_scales():
    for provider in (per_token_fp8_quant_triton, block_fp4_quant_reciprocal):
        torch.manual_seed(0)
        args = provider.op.generate_inputs(dtype=torch.bfloat16)
        for ours, native in zip(provider(*args), provider.op(*args), strict=True):
            assert not torch.equal(ours.float(), native.float())
