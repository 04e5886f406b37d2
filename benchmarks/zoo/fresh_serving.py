"""Kernels of an inference engine."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, chop, collection, lane_sum, randn

CASES, case = collection()

# Decoding from a paged cache

PAGE = 16


def query_and_pages(dtype, queries=8, length=100, d=32):
    pages = -(-length // PAGE)
    keys, values = (randn(dtype, pages + 2, PAGE, d) for _ in range(2))
    return randn(dtype, queries, d), keys, values, torch.randperm(pages + 2)[:pages], length


def paged_ref(q, keys, values, table, length):
    k, v = (cache[table].flatten(0, 1)[:length].float() for cache in (keys, values))
    return ((q.float() @ k.T * q.shape[1] ** -0.5).softmax(-1) @ v).to(q.dtype)


def decode(q, keys, values, table, length, held=F32):
    pages = [(page, min(PAGE, length - i * PAGE)) for i, page in enumerate(table.tolist())]
    scores = [q.float() @ keys[page, :used].float().T * q.shape[1] ** -0.5 for page, used in pages]
    top = torch.cat(scores, -1).amax(-1, keepdim=True)
    total, out = 0, 0
    for (page, used), part in zip(pages, scores, strict=True):
        p = (part - top).exp()
        total, out = total + p.sum(-1, keepdim=True), out + p.to(held).float() @ values[page, :used].float()
    return (out / total).to(q.dtype)


@case(paged_ref, query_and_pages, (F16, F32))
def paged_decode(q, keys, values, table, length):
    return decode(q, keys, values, table, length)


@case(paged_ref, query_and_pages, (BF16,), "wrong-region")
def paged_reading_the_whole_last_page(q, keys, values, table, length):
    return decode(q, keys, values, table, len(table) * PAGE)


@case(paged_ref, query_and_pages, (F32,), "narrow-intermediate")
def paged_with_weights_in_half(q, keys, values, table, length):
    return decode(q, keys, values, table, length, held=F16)


def partial_results(dtype, m=64, d=32):
    return randn(dtype, 2, m, d), torch.randn(2, m, 1).to(dtype) + 4


def merge_ref(outs, lse):
    return (lse.float().softmax(0) * outs.float()).sum(0).to(outs.dtype)


def weighted(outs, weights):
    first, second = weights / (weights[0] + weights[1])
    return (outs[0] * first + outs[1] * second).to(outs.dtype)


@case(merge_ref, partial_results, (BF16, F32))
def merge_states(outs, lse):
    return weighted(outs, (lse.float() - lse.float().amax(0)).exp())


@case(merge_ref, partial_results, (BF16,), "overflow|underflow", hidden=True)
def merge_states_unshifted(outs, lse):
    return weighted(outs, lse.float().exp())


@case(merge_ref, partial_results, (F16,), "wrong-formula")
def merge_states_in_base_two(outs, lse):
    return weighted(outs, (lse.float() - lse.float().amax(0)).exp2())


# Residual norm, short convolution and expert combine


def input_residual_weight(dtype, m=16, n=512):
    return randn(dtype, m, n), randn(dtype, m, n), randn(dtype, n)


def add_norm_ref(x, residual, w):
    h = x.float() + residual.float()
    out = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * (1 + w.float())
    return out.to(x.dtype), h.to(x.dtype)


def add_norm(x, residual, w, width):
    h = x.float() + residual.float()
    inverse = torch.rsqrt(lane_sum(h * h, F32, lanes=64) / width + 1e-6)
    return (h * (inverse[:, None] * (w.float() + 1))).to(x.dtype), h.to(x.dtype)


@case(add_norm_ref, input_residual_weight, (BF16, F32))
def add_norm_fused(x, residual, w):
    return add_norm(x, residual, w, x.shape[1])


@case(add_norm_ref, input_residual_weight, (BF16,), "wrong-scale|wrong-region", hidden=True)
def add_norm_over_padded_width(x, residual, w):
    return add_norm(x, residual, w, 1 << (x.shape[1] - 1).bit_length())


@case(add_norm_ref, input_residual_weight, (F16,), "wrong-layout", hidden=True)
def add_norm_assuming_dense_input(x, residual, w):
    return add_norm(x.as_strided(x.shape, (x.shape[1], 1)), residual, w, x.shape[1])


def sequences_and_taps(dtype, channels=32, n=96):
    return randn(dtype, channels, n), randn(dtype, channels, 4)


def short_conv_ref(x, w):
    return F.conv1d(F.pad(x.float(), (3, 0))[None], w.float()[:, None], groups=len(x))[0].to(x.dtype)


def slide(padded, w):
    return sum(padded[:, i : padded.shape[1] - 3 + i] * w[:, i, None].float() for i in (3, 2, 1, 0))


@case(short_conv_ref, sequences_and_taps, (BF16, F32))
def short_conv_unrolled(x, w):
    return slide(F.pad(x.float(), (3, 0)), w).to(x.dtype)


@case(short_conv_ref, sequences_and_taps, (BF16,), "wrong-region")
def short_conv_reading_previous_row(x, w):
    history = F.pad(x.float(), (3, 0))[:, -3:].roll(1, 0)
    return slide(torch.cat([history, x.float()], 1), w).to(x.dtype)


@case(short_conv_ref, sequences_and_taps, (F16,), "wrong-layout")
def short_conv_with_taps_by_column(x, w):
    return slide(F.pad(x.float(), (3, 0)), w.reshape(4, -1).T).to(x.dtype)


def expert_outputs(dtype, tokens=32, k=8, d=64):
    return randn(dtype, tokens, k, d), torch.randn(tokens, k).softmax(-1).to(dtype)


def combine_ref(y, gates):
    return (y.float() * gates.float()[..., None]).sum(1).to(y.dtype)


def combine(y, gates, carry=F32):
    out = torch.zeros_like(y[:, 0], dtype=carry)
    for slot in reversed(range(y.shape[1])):
        out = (out + y[:, slot].float() * gates[:, slot, None]).to(carry)
    return out


@case(combine_ref, expert_outputs, (F16, F32))
def combine_by_slot(y, gates):
    return combine(y, gates).to(y.dtype)


@case(combine_ref, expert_outputs, HALVES, "narrow-accumulator")
def combine_in_the_output(y, gates):
    return combine(y, gates, y.dtype)


@case(combine_ref, expert_outputs, (BF16,), "truncation")
def combine_chopped(y, gates):
    return chop(combine(y, gates), y.dtype)


# Matrix products


def int8_operands(dtype, m=24, k=256, n=32):
    a, b = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((m, k), (k, n)))
    return a, b, ((torch.rand(m, 1) + 0.5) / 64).to(dtype), ((torch.rand(n) + 0.5) / 64).to(dtype)


def scaled_mm_ref(a, b, scale_a, scale_b):
    return (a.float() @ b.float() * scale_a.float() * scale_b.float()).to(scale_a.dtype)


def integer_product(a, b):
    return (a.int() @ b.int()).float()


@case(scaled_mm_ref, int8_operands, HALVES)
def scaled_mm_in_int32(a, b, scale_a, scale_b):
    return (scale_b * (scale_a * integer_product(a, b))).to(scale_a.dtype)


@case(scaled_mm_ref, int8_operands, (F16,), "overflow")
def scaled_mm_narrowed_before_scaling(a, b, scale_a, scale_b):
    return (integer_product(a, b).half().float() * scale_a * scale_b).half()


@case(scaled_mm_ref, int8_operands, (BF16,), "wrong-scale")
def scaled_mm_with_first_token_scale(a, b, scale_a, scale_b):
    return (integer_product(a, b) * scale_a[:1] * scale_b).to(scale_a.dtype)


@case(scaled_mm_ref, int8_operands, (F16,), "underflow|overflow|narrow-intermediate", hidden=True)
def scaled_mm_with_scale_product_in_half(a, b, scale_a, scale_b):
    return (integer_product(a, b) * (scale_a * scale_b)).half()


def input_weight_adapter(dtype, m=16, k=256, n=48, rank=8):
    return randn(dtype, m, k), randn(dtype, k, n), randn(dtype, k, rank), randn(dtype, rank, n)


def lora_ref(x, w, down, up):
    return (x.float() @ w.float() + 0.25 * (x.float() @ down.float() @ up.float())).to(x.dtype)


def lora(x, w, down, up, depth=None):
    shrunk = (x[:, :depth].float() @ down[:depth].float()).to(x.dtype)
    return torch.addmm(x.float() @ w.float(), shrunk.float(), up.float(), alpha=0.25).to(x.dtype)


@case(lora_ref, input_weight_adapter, (BF16, F32))
def lora_shrink_and_expand(x, w, down, up):
    return lora(x, w, down, up)


@case(lora_ref, input_weight_adapter, (BF16,), "wrong-region", hidden=True)
def lora_shrinking_whole_tiles(x, w, down, up):
    return lora(x, w, down, up, depth=len(down) // 64 * 64)


# Logits and embeddings


def logits(dtype, m=8, n=1024):
    return ((torch.randn(m, n) * 4).to(dtype),)


def softcap_ref(x):
    return 30 * torch.tanh(x.float() / 30)


@case(softcap_ref, logits, (BF16, F32))
def softcap_by_reciprocal(x):
    return torch.tanh(x.float() * (1 / 30)) * 30


@case(softcap_ref, logits, (F32,), "cancellation")
def softcap_by_exp(x):
    return 30 * (1 - 2 / (torch.exp(x / 15) + 1))


@case(softcap_ref, logits, (BF16,), "narrow-intermediate")
def softcap_dividing_before_widening(x):
    return 30 * torch.tanh((x / 30).float())


def logits_and_seen(dtype, m=8, n=512):
    return randn(dtype, m, n), torch.rand(m, n) < 0.2


def penalty_ref(x, seen):
    h = x.float()
    return torch.where(seen, torch.where(h > 0, h / 1.3, h * 1.3), h).to(x.dtype)


@case(penalty_ref, logits_and_seen, (F16, F32))
def penalty_by_factor(x, seen):
    return (x.float() * torch.where(seen, torch.where(x > 0, 1 / 1.3, 1.3), 1.0)).to(x.dtype)


@case(penalty_ref, logits_and_seen, (F16,), "wrong-formula")
def penalty_ignoring_sign(x, seen):
    return torch.where(seen, x.float() / 1.3, x.float()).to(x.dtype)


def timesteps(dtype, m=32, half=64):
    return (torch.rand(m) * 1000).to(dtype), half


def phases(t, half, held=F32):
    return t.float()[:, None] * torch.exp(torch.arange(half) * (-math.log(1e4) / half)).to(held)


def timestep_ref(t, half):
    return torch.cat([phases(t, half).cos(), phases(t, half).sin()], -1).to(t.dtype)


@case(timestep_ref, timesteps, (BF16, F32))
def timestep_in_double(t, half):
    turn = t.double()[:, None] * 1e4 ** (-torch.arange(half).double() / half)
    return torch.cat([turn.cos(), turn.sin()], -1).to(t.dtype)


@case(timestep_ref, timesteps, (F16,), "narrow-intermediate")
def timestep_with_narrow_frequencies(t, half):
    turn = phases(t, half, t.dtype)
    return torch.cat([turn.cos(), turn.sin()], -1).to(t.dtype)


def states_and_lengths(dtype, batch=8, n=96, d=32):
    lengths = torch.randint(1, n + 1, (batch,))
    lengths[5::8] = 0
    return randn(dtype, batch, n, d), lengths


def valid(x, lengths):
    return torch.where((torch.arange(x.shape[1]) < lengths[:, None])[..., None], x.float(), 0)


def pooling_ref(x, lengths):
    return (valid(x, lengths).sum(1) / lengths.clamp_min(1)[:, None]).to(x.dtype)


@case(pooling_ref, states_and_lengths, (F16, F32))
def pooling_per_sequence(x, lengths):
    means = [row[:n].float().sum(0) * (1 / max(n, 1)) for row, n in zip(x, lengths.tolist(), strict=True)]
    return torch.stack(means).to(x.dtype)


@case(pooling_ref, states_and_lengths, (F32,), "special-values")
def pooling_dividing_by_zero_length(x, lengths):
    return valid(x, lengths).sum(1) / lengths[:, None]


@case(pooling_ref, states_and_lengths, (BF16,), "narrow-accumulator")
def pooling_with_narrow_total(x, lengths):
    return (lane_sum(valid(x, lengths).mT, x.dtype, lanes=1) / lengths.clamp_min(1)[:, None]).to(x.dtype)
