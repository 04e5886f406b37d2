"""Causal attention over (heads, tokens, head size)."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import ulprit


@ulprit.register_op(sizes=[{"num_tokens": 64}, {"num_tokens": 101, "head_size": 80}, {"num_tokens": 1}])
def attention(query, key, value):
    scores = query.float() @ key.float().mT / math.sqrt(query.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return (scores.masked_fill(future, -math.inf).softmax(-1) @ value.float()).to(query.dtype)


@attention.register_input_generator
def inputs(dtype, num_tokens=64, num_heads=2, head_size=64):
    return tuple(torch.randn(num_heads, num_tokens, head_size).to(dtype) for _ in range(3))


@attention.register_impl("sdpa")
def attention_sdpa(query, key, value):
    return F.scaled_dot_product_attention(query[None], key[None], value[None], is_causal=True)[0]


@triton.jit
def kernel(out, query, key, value, tokens, size, scale, TILE: tl.constexpr, SIZE: tl.constexpr):
    """One tile of queries against each tile of keys in turn, with a running softmax."""
    head, tile = tl.program_id(0) * tokens * size, tl.program_id(1)
    rows, channels = tile * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, SIZE)[None, :]
    inside = (rows < tokens) & (channels < size)
    q = tl.load(query + head + rows * size + channels, inside, 0.0).to(tl.float32)
    peak = tl.full((TILE, 1), float("-inf"), tl.float32)
    total, mixed = tl.zeros((TILE, 1), tl.float32), tl.zeros((TILE, SIZE), tl.float32)
    for start in range(0, (tile + 1) * TILE, TILE):
        seen = start + tl.arange(0, TILE)[:, None]
        places, present = head + seen * size + channels, (seen < tokens) & (channels < size)
        k = tl.load(key + places, present, 0.0).to(tl.float32)
        v = tl.load(value + places, present, 0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(tl.trans(seen) <= rows, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        mixed = mixed * fade + tl.dot(weights, v, input_precision="ieee")
        peak = higher
    tl.store(out + head + rows * size + channels, mixed / total, inside)


@attention.register_impl("triton", supports_args=lambda *args: all(arg.is_contiguous() for arg in args))
def attention_triton(query, key, value):
    out, (heads, tokens, size) = torch.empty_like(query), query.shape
    padded = max(16, triton.next_power_of_2(size))
    kernel[heads, triton.cdiv(tokens, 32)](out, query, key, value, tokens, size, size**-0.5, 32, padded)
    return out
