"""The gated activation of a SwiGLU layer."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ulprit


@ulprit.register_op
def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@silu_and_mul.register_input_generator
def inputs(dtype, num_tokens=16, intermediate_size=1024):
    return (torch.randn(num_tokens, 2 * intermediate_size).to(dtype),)


silu_and_mul.register_impl("inductor", supports_args=lambda x: x.dtype == torch.bfloat16 and len(x) > 1)(
    torch.compile(silu_and_mul.impls["native"].impl_fn, dynamic=True)
)


@triton.jit
def kernel(out, x, n, row_stride, column_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, start = columns < n, x + row * row_stride
    gate = tl.load(start + columns * column_stride, inside).to(tl.float32)
    up = tl.load(start + (n + columns) * column_stride, inside).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up, inside)


@silu_and_mul.register_impl("triton")
def silu_and_mul_triton(x):
    rows, n = len(x), x.shape[1] // 2
    out = x.new_empty(rows, n)
    kernel[rows, triton.cdiv(n, 1024)](out, x, n, *x.stride(), 1024)
    return out
