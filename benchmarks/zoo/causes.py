"""Faults of serving and training kernels, each on inputs that show it. What is scored here is the name."""

import math

import torch
import torch.nn.functional as F

from zoo.cases import BF16, F16, F32, collection, dot, randn, wide

CASES, case = collection()
E4M3 = torch.float8_e4m3fn


def fault(reference, inputs, dtype, cause):
    return case(reference, inputs, (dtype,), cause)


def attend(q, k, v, hide=None, bias=0.0, scale=None):
    scores = dot(q, k.mT) * (scale or q.shape[-1] ** -0.5) + bias
    scores = scores if hide is None else scores.masked_fill(hide, -math.inf)
    return dot(scores.softmax(-1), v).to(q.dtype)


def future(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def rms(x, eps=1e-6):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


# Lengths, tables and offsets


def ragged(dtype):
    return (
        randn(dtype, 3, 4, 32),
        randn(dtype, 3, 80, 32),
        randn(dtype, 3, 80, 32),
        torch.tensor([45, 70, 19]),
    )


def ragged_ref(q, k, v, lengths):
    return attend(q, k, v, (torch.arange(k.shape[1]) >= lengths[:, None])[:, None])


@fault(ragged_ref, ragged, F16, "wrong-region")
def length_rounded_up_to_a_block(q, k, v, lengths):
    return ragged_ref(q, k, v, (lengths + 15) // 16 * 16)


@fault(ragged_ref, ragged, BF16, "wrong-region")
def length_rounded_down_to_a_block(q, k, v, lengths):
    return ragged_ref(q, k, v, lengths // 8 * 8)


@fault(ragged_ref, ragged, F16, "wrong-region|wrong-layout")
def first_length_for_every_sequence(q, k, v, lengths):
    return ragged_ref(q, k, v, lengths[:1].expand(3))


@fault(ragged_ref, ragged, F16, "wrong-region")
def one_key_lost_between_partitions(q, k, v, lengths):
    at = torch.arange(k.shape[1])
    return attend(q, k, v, ((at >= lengths[:, None]) | (at == 40))[:, None])


def paged(dtype):
    return (
        randn(dtype, 3, 4, 32),
        randn(dtype, 12, 8, 32),
        randn(dtype, 12, 8, 32),
        torch.randperm(12).view(3, 4),
    )


def paged_ref(q, keys, values, table):
    return attend(q, keys[table].flatten(1, 2), values[table].flatten(1, 2))


@fault(paged_ref, paged, F16, "wrong-region|wrong-layout")
def pages_taken_as_consecutive(q, keys, values, table):
    return paged_ref(q, keys, values, (table[:, :1] + torch.arange(4)) % len(keys))


def segments(dtype):
    return randn(dtype, 50, 32), torch.tensor([0, 21, 21, 37, 50])


def pooled_ref(x, starts):
    bounds = zip(starts.tolist(), starts.tolist()[1:], strict=False)
    return torch.stack([x[a:b].float().sum(0) / max(b - a, 1) for a, b in bounds]).to(x.dtype)


@fault(pooled_ref, segments, BF16, "special-values")
def mean_of_an_empty_segment(x, starts):
    bounds = zip(starts.tolist(), starts.tolist()[1:], strict=False)
    return torch.stack([x[a:b].float().sum(0) / (b - a) for a, b in bounds]).to(x.dtype)


def scan_inputs(dtype):
    return randn(dtype, 40, 16), torch.arange(40) // 13


def segmented_scan_ref(x, ids):
    return dot((ids[:, None] == ids) & ~future(len(x)), x).to(x.dtype)


@fault(segmented_scan_ref, scan_inputs, F32, "wrong-region")
def scan_runs_across_sequences(x, ids):
    return x.cumsum(0)


def lookups(dtype):
    return randn(dtype, 64, 32), torch.randint(64, (24,)).index_fill(0, torch.tensor([3, 17]), -1)


def lookup_ref(table, ids):
    return table[ids.clamp(min=0)] * (ids >= 0)[:, None]


@fault(lookup_ref, lookups, BF16, "wrong-region|special-values")
def padding_id_wraps_around(table, ids):
    return table[ids]


def repeated_rows(dtype):
    return randn(dtype, 48, 16), torch.randint(12, (48,))


def scatter_ref(rows, ids):
    return torch.zeros(12, 16).index_add(0, ids, rows.float()).to(rows.dtype)


@fault(scatter_ref, repeated_rows, F32, "wrong-region")
def scatter_overwrites_repeats(rows, ids):
    return torch.zeros(12, 16).index_put((ids,), rows)


def targets(dtype):
    return randn(dtype, 32, 64), torch.randint(64, (32,)).masked_fill(torch.arange(32) % 4 == 0, -100)


def loss_gradient(z, target, count):
    live = (target != -100)[:, None]
    return ((z.float().softmax(-1) - F.one_hot(target.clamp(min=0), 64)) * live / count).to(z.dtype)


@fault(lambda z, t: loss_gradient(z, t, (t != -100).sum()), targets, BF16, "wrong-scale")
def ignored_tokens_are_counted(z, target):
    return loss_gradient(z, target, len(target))


def masked_rows(dtype):
    return randn(dtype, 16, 48), (torch.rand(16, 48) < 0.3).index_fill(0, torch.tensor([5]), True)


def masked_softmax_ref(x, hide):
    return x.float().masked_fill(hide, -math.inf).softmax(-1).nan_to_num(0).to(x.dtype)


@fault(masked_softmax_ref, masked_rows, F16, "special-values")
def masked_row_comes_out_uniform(x, hide):
    return x.float().masked_fill(hide, -1e30).softmax(-1).to(x.dtype)


@fault(masked_softmax_ref, masked_rows, BF16, "special-values")
def masked_row_comes_out_nan(x, hide):
    return x.float().masked_fill(hide, -math.inf).softmax(-1).to(x.dtype)


# Attention


def qkv(dtype):
    return tuple(randn(dtype, 4, 40, 32) for _ in range(3))


def causal_ref(q, k, v):
    return attend(q, k, v, future(q.shape[1]))


@fault(causal_ref, qkv, BF16, "wrong-region")
def causal_only_by_blocks(q, k, v):
    block = torch.arange(q.shape[1]) // 16
    return attend(q, k, v, block > block[:, None])


@fault(causal_ref, qkv, F16, "wrong-scale|wrong-formula")
def scale_from_the_padded_width(q, k, v):
    return attend(q, k, v, future(q.shape[1]), scale=48**-0.5)


@fault(attend, qkv, F16, "wrong-formula|wrong-scale")
def online_softmax_without_rescaling(q, k, v):
    top, total, out = torch.tensor(-math.inf), 0, 0
    for keys, values in zip(k.split(16, 1), v.split(16, 1), strict=True):
        scores = dot(q, keys.mT) * q.shape[-1] ** -0.5
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights = (scores - new).exp()
        total = total * (top - new).exp() + weights.sum(-1, keepdim=True)
        out, top = out + dot(weights, values), new
    return (out / total).to(q.dtype)


@fault(attend, qkv, F32, "narrow-intermediate")
def probabilities_in_bfloat16(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = torch.exp(scores - scores[..., :16].amax(-1, keepdim=True))
    return dot(weights.to(BF16), v) / weights.sum(-1, keepdim=True)


@fault(attend, qkv, BF16, "narrow-intermediate")
def cache_in_scaled_fp8(q, k, v):
    k, v = ((x.float() * 37).to(E4M3).float() / 37 for x in (k, v))
    return attend(q, k, v)


def with_slopes(dtype):
    return *qkv(dtype), torch.rand(4) / 4 + 0.05


def alibi_ref(q, k, v, slopes):
    at = torch.arange(q.shape[1])
    return attend(q, k, v, future(len(at)), slopes[:, None, None] * (at - at[:, None]))


@fault(alibi_ref, with_slopes, F16, "wrong-formula|wrong-scale")
def alibi_with_the_other_sign(q, k, v, slopes):
    return alibi_ref(q, k, v, -slopes)


@fault(alibi_ref, with_slopes, F16, "wrong-region|wrong-layout")
def first_slope_for_every_head(q, k, v, slopes):
    return alibi_ref(q, k, v, slopes[:1].expand(4))


def capped_ref(x):
    return (30 * torch.tanh(x.float() / 30)).softmax(-1).to(x.dtype)


@fault(capped_ref, lambda dtype: (randn(dtype, 16, 64) * 8,), BF16, "wrong-formula")
def softcap_as_a_clamp(x):
    return x.float().clamp(-30, 30).softmax(-1).to(x.dtype)


def low_logits(dtype):
    return (randn(dtype, 16, 64) - 120,)


@fault(wide(lambda x: x.softmax(-1)), low_logits, F32, "underflow|special-values")
def running_maximum_starts_at_zero(x):
    weights = (x - x.amax(-1, keepdim=True).clamp(min=0)).exp()
    return weights / weights.sum(-1, keepdim=True)


@fault(lambda x: x.amax(-1), low_logits, F32, "wrong-formula|special-values")
def maximum_starts_at_zero(x):
    return x.amax(-1).clamp(min=0)


# Layers and their gradients


def normed(dtype):
    return randn(dtype, 16, 96), randn(dtype, 96) / 4 + 1, randn(dtype, 16, 96)


def add_norm_ref(x, w, residual):
    return (rms(x.float() + residual) * w).to(x.dtype)


@fault(add_norm_ref, normed, BF16, "wrong-formula")
def weight_plus_one(x, w, residual):
    return add_norm_ref(x, w.float() + 1, residual)


@fault(add_norm_ref, normed, F16, "wrong-formula|wrong-scale")
def norm_before_the_residual(x, w, residual):
    return ((x.float() + residual) * torch.rsqrt(x.float().square().mean(-1, keepdim=True)) * w).to(x.dtype)


@fault(add_norm_ref, normed, F16, "wrong-region|wrong-layout")
def weight_of_the_first_tile(x, w, residual):
    return add_norm_ref(x, w[:32].repeat(3), residual)


def linear(dtype):
    return randn(dtype, 24, 128), randn(dtype, 40, 128) / 8, randn(dtype, 40)


def linear_ref(x, w, bias):
    return F.gelu(dot(x, w.T) + bias).to(x.dtype)


@fault(linear_ref, linear, F16, "wrong-formula|wrong-scale")
def bias_in_every_split(x, w, bias):
    return linear_ref(x, w, 4 * bias)


@fault(linear_ref, linear, BF16, "wrong-formula")
def bias_after_the_activation(x, w, bias):
    return (F.gelu(dot(x, w.T)) + bias).to(x.dtype)


@fault(linear_ref, linear, F16, "wrong-layout")
def weight_still_swizzled(x, w, bias):
    return linear_ref(x, w.view(40, 4, 8, 4).mT.reshape(40, 128), bias)


@fault(linear_ref, linear, F32, "narrow-intermediate")
def product_as_bf16x3(x, w, bias):
    a, b = x.to(BF16).float(), w.to(BF16).float()
    return F.gelu(a @ b.T + dot((x - a).to(BF16), b.T) + dot(a, (w - b).to(BF16).T) + bias)


@fault(linear_ref, linear, F32, "narrow-accumulator")
def uneven_tiles_added_in_float16(x, w, bias):
    parts = zip(x.split(5, 1), w.split(5, 1), strict=True)
    return F.gelu(sum((a @ b.T).half() for a, b in reversed(list(parts))).float() + bias)


def gated(dtype):
    return (randn(dtype, 16, 128) * 2,)


def gated_ref(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@fault(gated_ref, gated, BF16, "wrong-layout")
def gate_and_up_interleaved(x):
    return (F.silu(x[:, ::2].float()) * x[:, 1::2]).to(x.dtype)


def gate_and_cotangent(dtype):
    return randn(dtype, 16, 64) * 2, randn(dtype, 16, 64)


@fault(wide(lambda x, dy: torch.ops.aten.silu_backward(dy, x)), gate_and_cotangent, BF16, "wrong-formula")
def silu_gradient_without_its_second_term(x, dy):
    return (dy.float() * x.float().sigmoid()).to(x.dtype)


def optimiser(dtype):
    return randn(dtype, 512), randn(dtype, 512) / 100, randn(dtype, 512) / 100, torch.rand(512) * 1e-4, 7


def adamw_ref(p, g, m, v, step, decay=0.1):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
    return p * (1 - 0.01 * decay) - 0.01 * (m / (1 - 0.9**step)) / ((v / (1 - 0.99**step)).sqrt() + 1e-8)


@fault(adamw_ref, optimiser, F32, "wrong-formula|wrong-scale")
def step_off_by_one(p, g, m, v, step):
    return adamw_ref(p, g, m, v, step + 1)


@fault(adamw_ref, optimiser, F32, "wrong-formula")
def decay_added_to_the_gradient(p, g, m, v, step):
    return adamw_ref(p, g + 0.1 * p, m, v, step, 0.0)


def router_ref(logits):
    weights = logits.float().softmax(-1).topk(4).values
    return weights / weights.sum(-1, keepdim=True)


@fault(router_ref, gated, F32, "wrong-scale|wrong-formula")
def router_without_renormalising(logits):
    return logits.softmax(-1).topk(4).values


# Quantised weights


def grouped(dtype):
    codes = torch.randint(-127, 128, (24, 128), dtype=torch.int8)
    return randn(dtype, 8, 128), codes, torch.rand(24, 4) / 50 + 0.005


def grouped_ref(x, codes, scales):
    return dot(x, (codes * scales.repeat_interleave(32, 1)).T).to(x.dtype)


@fault(grouped_ref, grouped, F16, "wrong-layout|wrong-region|wrong-scale")
def scale_of_the_previous_group(x, codes, scales):
    return grouped_ref(x, codes, scales[:, [0, 0, 1, 2]])


@fault(grouped_ref, grouped, F32, "narrow-intermediate")
def dequantised_to_float16(x, codes, scales):
    return dot(x, (codes.half() * scales.half().repeat_interleave(32, 1)).T)


def bytes_and_scale(dtype):
    a, b = (torch.randint(-128, 128, (n, 256), dtype=torch.int8) for n in (8, 24))
    return a, b, torch.tensor(1e-3, dtype=dtype)


def int8_ref(a, b, scale):
    return dot(a, b.T) * scale


@fault(int8_ref, bytes_and_scale, F32, "overflow")
def int16_sum_wraps(a, b, scale):
    return (a.int() @ b.int().T).short() * scale


def static_ref(x):
    return (x.float() * 40).round().clamp(-128, 127).to(torch.int8)


@fault(static_ref, gated, F16, "overflow")
def int8_cast_without_a_clamp(x):
    return (x.float() * 40).round().int().to(torch.int8)


def per_token_ref(x, top=None):
    scale = (x.float().abs() if top is None else top).amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(E4M3), scale


@fault(per_token_ref, gated, BF16, "wrong-scale|wrong-formula")
def scale_from_the_signed_maximum(x):
    return per_token_ref(x, x.float())


@fault(per_token_ref, gated, BF16, "wrong-region|wrong-scale")
def scale_from_the_first_block(x):
    return per_token_ref(x, x[:, :64].float().abs())


@fault(
    lambda x, y: x * y,
    lambda dtype: (randn(dtype, 16, 64) * 200, randn(dtype, 16, 64) * 200),
    F32,
    "overflow",
)
def product_saturates(x, y):
    return (x * y).clamp(-32768, 32767)
