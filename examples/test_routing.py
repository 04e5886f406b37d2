"""Mixture-of-experts routing. In 16 bits many logits tie, and a provider may pick any of the tied experts."""

import torch
import triton
import triton.language as tl

import ulprit

TOP_K = 4


@ulprit.register_op
def topk_routing(logits):
    weights, experts = logits.float().softmax(-1).topk(TOP_K)
    return weights / weights.sum(-1, keepdim=True), experts


@topk_routing.register_input_generator
def inputs(dtype, num_tokens=32, num_experts=64):
    return (torch.randn(num_tokens, num_experts).to(dtype),)


@topk_routing.register_impl("topk_first")
def topk_routing_topk_first(logits):
    best, experts = logits.sort(descending=True, stable=True)
    return best[:, :TOP_K].float().softmax(-1), experts[:, :TOP_K]


@triton.jit
def kernel(weights, experts, logits, n, K: tl.constexpr, BLOCK: tl.constexpr):
    token, columns, slots = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, K)
    row = tl.load(logits + token * n + columns, columns < n, 0.0).to(tl.float32)
    left, best = columns < n, tl.zeros((K,), tl.float32)
    for slot in range(K):
        peak = tl.max(tl.where(left, row, float("-inf")))
        expert = tl.max(tl.where(left & (row == peak), columns, -1))
        tl.store(experts + token * K + slot, expert)
        left, best = left & (columns != expert), tl.where(slots == slot, peak, best)
    shares = tl.exp(best - tl.max(best))
    tl.store(weights + token * K + slots, shares / tl.sum(shares))


@topk_routing.register_impl("triton", supports_args=lambda logits: logits.is_contiguous())
def topk_routing_triton(logits):
    tokens, n = logits.shape
    weights = logits.new_empty(tokens, TOP_K, dtype=torch.float32)
    experts = logits.new_empty(tokens, TOP_K, dtype=torch.int64)
    kernel[(tokens,)](weights, experts, logits, n, TOP_K, triton.next_power_of_2(n))
    return weights, experts
