"""RMSNorm, and RMSNorm fused with the residual add."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ulprit


@ulprit.register_op
def rms_norm(x, weight, epsilon=1e-6):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return normed.to(x.dtype) * weight


@rms_norm.register_input_generator
def rms_norm_inputs(dtype, num_tokens=16, hidden_size=1024):
    return torch.randn(num_tokens, hidden_size).to(dtype), torch.randn(hidden_size).to(dtype)


@ulprit.register_op
def fused_add_rms_norm(x, residual, weight, epsilon=1e-6):
    wide = x.float() + residual.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return normed.to(x.dtype) * weight, wide.to(x.dtype)


@fused_add_rms_norm.register_input_generator
def fused_add_rms_norm_inputs(dtype, num_tokens=16, hidden_size=1024):
    x, weight = rms_norm_inputs(dtype, num_tokens, hidden_size)
    return x, torch.randn(num_tokens, hidden_size).to(dtype), weight


@rms_norm.register_impl("aten")
def rms_norm_aten(x, weight, epsilon=1e-6):
    return F.rms_norm(x, weight.shape, weight, epsilon)


def worth_compiling(x, *rest):
    """Each dtype, and a single token, would be compiled apart; one build is enough for an example."""
    return x.dtype == torch.bfloat16 and len(x) > 1


for op in (rms_norm, fused_add_rms_norm):
    compiled = torch.compile(op.impls["native"].impl_fn, dynamic=True)
    op.register_impl("inductor", supports_args=worth_compiling)(compiled)


@triton.jit
def norm_kernel(out, x, residual, weight, n, epsilon, ADD: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < n, tl.program_id(0) * n + columns
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    if ADD:
        row += tl.load(residual + places, inside, 0.0).to(tl.float32)
        tl.store(residual + places, row, inside)
    row *= tl.rsqrt(tl.sum(row * row) / n + epsilon)
    tl.store(out + places, row * tl.load(weight + columns, inside).to(tl.float32), inside)


def contiguous(*args):
    return all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))


@rms_norm.register_impl("triton", supports_args=contiguous)
def rms_norm_triton(x, weight, epsilon=1e-6):
    out, (rows, n) = torch.empty_like(x), x.shape
    norm_kernel[(rows,)](out, x, x, weight, n, epsilon, False, triton.next_power_of_2(n))
    return out


@fused_add_rms_norm.register_impl("triton", supports_args=contiguous, inplace=True)
def fused_add_rms_norm_triton(x, residual, weight, epsilon=1e-6):
    rows, n = x.shape
    norm_kernel[(rows,)](x, x, residual, weight, n, epsilon, True, triton.next_power_of_2(n))
    return x, residual


def test_the_interpreter_s_bfloat16_stores_are_named_as_truncation():
    torch.manual_seed(0)
    args = rms_norm.generate_inputs(dtype=torch.bfloat16)
    report = ulprit.check(rms_norm_triton, rms_norm, args, raise_exception=False)
    assert (report.verdict, report.causes[:1]) == ("bug", ("truncation",))
