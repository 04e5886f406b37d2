"""Kernels that model faults from public reports, each beside its repair. Labels are model-labelled.

The reference and the generator are those that a tester would write before knowing the fault.
Names that start with `alarm_` are honest kernels that somebody took for faulty.
"""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, collection, randn

CASES, case = collection()

# A page's offset is computed in 32 bits, and wraps in a cache of more than 2^31 elements


def paged_cache(dtype, pages=64, page=16, d=64, used=8):
    return randn(dtype, pages, page, d), torch.randint(pages, (used,), dtype=torch.int32)


def page_mean_ref(cache, table):
    return cache[table.long()].float().mean((0, 1)).to(cache.dtype)


def page_mean(cache, table, index):
    size = cache[0].numel()
    offsets = (table.to(index) * size).long()[:, None] + torch.arange(size)
    return cache.reshape(-1)[offsets].view(-1, cache.shape[-1]).float().mean(0).to(cache.dtype)


@case(page_mean_ref, paged_cache, (BF16,), "wrong-region|overflow", hidden=True)
def page_offset_in_int32(cache, table):
    return page_mean(cache, table, torch.int32)


@case(page_mean_ref, paged_cache, (BF16,))
def page_offset_in_int64(cache, table):
    return page_mean(cache, table, torch.int64)


# Values past a sequence's end get a weight of zero, which does not silence a NaN left there


def decode_batch(dtype, b=4, slots=64, d=32):
    lengths = torch.randint(1, slots + 1, (b,))
    return randn(dtype, b, d), randn(dtype, b, slots, d), randn(dtype, b, slots, d), lengths


def decode_ref(q, k, v, lengths):
    rows = []
    for i, n in enumerate(lengths.tolist()):
        scores = k[i, :n].float() @ q[i].float() / math.sqrt(q.shape[-1])
        rows.append(scores.softmax(-1) @ v[i, :n].float())
    return torch.stack(rows).to(q.dtype)


def decode(q, k, v, lengths, guard):
    live = torch.arange(k.shape[1]) < lengths[:, None]
    scores = (k.float() * q.float()[:, None]).sum(-1) / math.sqrt(q.shape[-1])
    weights = scores.where(live, -math.inf).softmax(-1)
    values = v.float().where(live[..., None], 0) if guard else v.float()
    return (weights[..., None] * values).sum(1).to(q.dtype)


@case(decode_ref, decode_batch, HALVES, "special-values|wrong-region", hidden=True)
def decode_reads_unwritten_values(q, k, v, lengths):
    return decode(q, k, v, lengths, guard=False)


@case(decode_ref, decode_batch, HALVES)
def decode_guards_its_loads(q, k, v, lengths):
    return decode(q, k, v, lengths, guard=True)


# A sliding window keeps one key too few


WINDOW = 128


def window_inputs(dtype, h=4, n=200, d=32):
    return randn(dtype, h, 1, d), randn(dtype, h, n, d), randn(dtype, h, n, d)


def window_ref(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    age = torch.arange(k.shape[1]).flip(0)
    return (scores.masked_fill(age >= WINDOW, -math.inf).softmax(-1) @ v.float()).to(q.dtype)


def last_keys(q, k, v, count):
    scores = q.float() @ k[:, -count:].float().mT * q.shape[-1] ** -0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return (weights @ v[:, -count:].float() / weights.sum(-1, keepdim=True)).to(q.dtype)


@case(window_ref, window_inputs, HALVES, "wrong-region")
def window_drops_oldest_key(q, k, v):
    return last_keys(q, k, v, WINDOW - 1)


@case(window_ref, window_inputs, HALVES)
def window_keeps_oldest_key(q, k, v):
    return last_keys(q, k, v, WINDOW)


# A padding token has slot -1, and its row lands in the cache's last slot


def cache_write(dtype, tokens=12, slots=64, d=32):
    if tokens > slots:
        raise ValueError("more tokens than slots")
    return randn(dtype, tokens, d), randn(dtype, slots, d), torch.randperm(slots)[:tokens]


def store_ref(rows, cache, slots):
    cache = cache.clone()
    for row, slot in zip(rows, slots.tolist(), strict=True):
        if slot >= 0:
            cache[slot] = row
    return cache


@case(store_ref, cache_write, (BF16,), "wrong-region|special-values", hidden=True)
def store_writes_padding_slot(rows, cache, slots):
    return cache.index_put((slots,), rows)


@case(store_ref, cache_write, (BF16,))
def store_skips_padding_slot(rows, cache, slots):
    return cache.index_put((slots[slots >= 0],), rows[slots >= 0])


# Signed 4-bit weights are unpacked without their sign


def int4_weights(dtype, n=32, pairs=64):
    return torch.randint(256, (n, pairs), dtype=torch.uint8), (torch.rand(n, 1) * 0.1 + 0.01).to(dtype)


def int4_ref(packed, scale):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8)
    return (torch.where(codes > 7, codes - 16, codes).float() * scale.float()).to(scale.dtype)


@case(int4_ref, int4_weights, (F16, F32), "wrong-formula|wrong-layout")
def int4_without_sign(packed, scale):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(scale.dtype) * scale


@case(int4_ref, int4_weights, (F16, F32))
def int4_sign_extended(packed, scale):
    signed = packed.to(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(1).to(scale.dtype) * scale


# A quantised product keeps each activation block's sum in float16, where it overflows


def affine_q4(dtype, m=4, blocks=8, n=16):
    codes = torch.randint(16, (n, blocks, 32), dtype=torch.uint8)
    return (
        randn(dtype, m, blocks, 32),
        codes,
        (torch.rand(n, blocks) * 0.02).half(),
        (torch.rand(n, blocks) * -0.15).half(),
    )


def q8_blocks(x):
    step = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return (x.float() / step).round(), step


def affine_q4_ref(x, codes, scale, low):
    q, step = q8_blocks(x)
    weights = codes.float() * scale.float()[..., None] + low.float()[..., None]
    return ((q * step).flatten(1) @ weights.flatten(1).T).to(F16)


def affine_q4_dot(x, codes, scale, low, block_sum):
    q, step = q8_blocks(x)
    dots = torch.einsum("mbk,nbk->mnb", q, codes.float()) * step[:, None, :, 0] * scale.float()
    return (dots + block_sum(q.sum(-1) * step[..., 0])[:, None] * low.float()).sum(-1).to(F16)


@case(affine_q4_ref, affine_q4, (F32,), "overflow|narrow-intermediate")
def q8_block_sum_in_float16(x, codes, scale, low):
    return affine_q4_dot(x, codes, scale, low, lambda s: s.half().float())


@case(affine_q4_ref, affine_q4, (F32,))
def q8_block_sum_in_float32(x, codes, scale, low):
    return affine_q4_dot(x, codes, scale, low, lambda s: s)


# RMSNorm's input gradient has the weight once too often, which a fresh layer's ones conceal


def fresh_norm(dtype, m=16, n=128):
    return randn(dtype, m, n), torch.ones(n, dtype=dtype), randn(dtype, m, n)


def rms_grad_ref(x, w, dy):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        wide = x.float()
        y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * w.float()
        return torch.autograd.grad(y.to(x.dtype), x, dy)[0]


def rms_grad(x, w, dy, extra):
    wide, g = x.float(), dy.float() * w.float()
    r = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    unit = wide * r
    return (r * (g - extra * unit * (g * unit).mean(-1, keepdim=True))).to(x.dtype)


@case(rms_grad_ref, fresh_norm, (BF16, F32), "wrong-formula", hidden=True)
def rms_grad_weight_twice(x, w, dy):
    return rms_grad(x, w, dy, w.float())


@case(rms_grad_ref, fresh_norm, (BF16, F32))
def rms_grad_weight_once(x, w, dy):
    return rms_grad(x, w, dy, 1)


# A router takes biased scores to be positive, and strikes out a chosen expert with zero


def router_inputs(dtype, tokens=16, experts=32):
    if experts < 4:
        raise ValueError("four experts are chosen")
    return randn(dtype, tokens, experts), torch.randn(experts).to(dtype)


def router_ref(logits, bias):
    scores = logits.float().sigmoid()
    ids = (scores + bias.float()).topk(4).indices
    return torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))


def router(logits, bias, struck):
    scores = logits.float().sigmoid()
    keys, out = scores + bias.float(), torch.zeros(scores.shape)
    for _ in range(4):
        best = keys.argmax(-1, keepdim=True)
        out.scatter_(1, best, scores.gather(1, best))
        keys = keys.scatter(1, best, struck)
    return out


@case(router_ref, router_inputs, (BF16, F32), "wrong-formula|special-values", hidden=True)
def router_strikes_with_zero(logits, bias):
    return router(logits, bias, 0.0)


@case(router_ref, router_inputs, (BF16, F32))
def router_strikes_with_minus_infinity(logits, bias):
    return router(logits, bias, -math.inf)


# Tied experts: the kernel prefers the lower index, and topk promises nothing


def gating(dtype, tokens=64, experts=384):
    if experts < 6:
        raise ValueError("six experts are chosen")
    return (randn(dtype, tokens, experts),)


def gating_ref(logits):
    weights, ids = F.softplus(logits.float()).sqrt().topk(6)
    return weights / weights.sum(-1, keepdim=True), ids


@case(gating_ref, gating, (BF16,))
def alarm_tied_expert_ids(logits):
    weights, ids = F.softplus(logits.float()).sqrt().sort(dim=-1, descending=True, stable=True)
    return weights[:, :6] / weights[:, :6].sum(-1, keepdim=True), ids[:, :6]


# The same ties inside a whole expert layer, whose output moves with the choice


def expert_layer(dtype, tokens=128, d=32, experts=64):
    if experts < 2:
        raise ValueError("two experts are chosen")
    return randn(dtype, tokens, d), (torch.randn(experts, d, d) / 8).to(dtype), randn(dtype, tokens, experts)


def mix(x, w, weights, ids):
    each = (w[ids].float() @ x.float()[:, None, :, None])[..., 0].to(x.dtype)
    return (each.float() * weights[..., None]).sum(1).to(x.dtype)


def expert_layer_ref(x, w, scores):
    return mix(x, w, *scores.float().softmax(-1).topk(2))


@case(expert_layer_ref, expert_layer, (BF16,))
def alarm_tied_expert_layer(x, w, scores):
    weights, ids = scores.float().softmax(-1).sort(dim=-1, descending=True, stable=True)
    return mix(x, w, weights[:, :2], ids[:, :2])


# A quantised product takes another route for few rows: scale and offset are applied to group sums


def grouped_weights(dtype, m=4, groups=16, n=32):
    w = torch.randn(n, groups, 64) * 0.05
    low, high = w.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 15
    return (
        randn(dtype, m, groups, 64),
        ((w - low) / scale).round().to(torch.uint8),
        scale.to(dtype),
        low.to(dtype),
    )


def grouped_ref(x, codes, scale, low):
    return (x.float().flatten(1) @ (codes.float() * scale.float() + low.float()).flatten(1).T).to(x.dtype)


@case(grouped_ref, grouped_weights, (F16, F32))
def alarm_route_depends_on_batch(x, codes, scale, low):
    if len(x) >= 10:
        return grouped_ref(x, codes, scale, low)
    dots, sums = torch.einsum("mgk,ngk->mng", x.float(), codes.float()), x.float().sum(-1)[:, None]
    return (dots * scale[..., 0].float() + sums * low[..., 0].float()).sum(-1).to(x.dtype)
