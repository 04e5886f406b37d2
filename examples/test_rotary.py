"""Rotary position embedding, with the two halves of each head as the pairs."""

import torch
import triton
import triton.language as tl

import ulprit

MAX_POSITION = 4096


@ulprit.register_op
def rotary_embedding(positions, x, cos_sin):
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@rotary_embedding.register_input_generator
def inputs(dtype, num_tokens=16, num_heads=4, pairs=32):
    angles = torch.outer(torch.arange(MAX_POSITION), 10000 ** (-torch.arange(pairs) / pairs))
    x = torch.randn(num_tokens, num_heads, 2 * pairs).to(dtype)
    return torch.randint(MAX_POSITION, (num_tokens,)), x, torch.cat([angles.cos(), angles.sin()], -1)


@rotary_embedding.register_impl("complex")
def rotary_embedding_complex(positions, x, cos_sin):
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.complex(*cos_sin[positions, None].chunk(2, -1))
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


@triton.jit
def kernel(positions, x, cos_sin, heads, pairs, HEADS: tl.constexpr, PAIRS: tl.constexpr):
    token, head, pair = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    table = cos_sin + tl.load(positions + token) * 2 * pairs + pair
    cos, sin = tl.load(table, pair < pairs), tl.load(table + pairs, pair < pairs)
    inside, places = (head < heads) & (pair < pairs), x + (token * heads + head) * 2 * pairs + pair
    first, second = tl.load(places, inside).to(tl.float32), tl.load(places + pairs, inside).to(tl.float32)
    tl.store(places, first * cos - second * sin, inside)
    tl.store(places + pairs, second * cos + first * sin, inside)


@rotary_embedding.register_impl(
    "triton", supports_args=lambda *args: all(arg.is_contiguous() for arg in args), inplace=True
)
def rotary_embedding_triton(positions, x, cos_sin):
    tokens, heads, pairs = len(x), x.shape[1], x.shape[2] // 2
    kernel[(tokens,)](positions, x, cos_sin, heads, pairs, *map(triton.next_power_of_2, (heads, pairs)))
    return x
