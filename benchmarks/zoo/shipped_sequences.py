"""Attention and recurrences as engines compute them: in chunks, across ranks, with absorbed weights."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, collection, dot, randn, wide

CASES, case = collection()
CHUNK = 8


def heads(dtype, n=64, d=32):
    return tuple(randn(dtype, 2, n, d) for _ in range(3))


@wide
def attention_ref(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


@case(attention_ref, heads, HALVES)
def ring_attention_with_stored_merges(q, k, v):
    out, lse = None, None
    for keys, values in zip(k.chunk(4, 1), v.chunk(4, 1), strict=True):
        scores = dot(q, keys.mT) / math.sqrt(q.shape[-1])
        part, part_lse = dot(scores.softmax(-1).to(q.dtype), values).to(q.dtype), scores.logsumexp(-1, True)
        if out is None:
            out, lse = part, part_lse
        else:
            share = torch.sigmoid(part_lse - lse)
            out, lse = torch.lerp(out.float(), part.float(), share).to(q.dtype), lse.logaddexp(part_lse)
    return out


@case(attention_ref, heads, HALVES)
def attention_with_prescaled_queries(q, k, v):
    scores = dot((q.float() * (math.log2(math.e) / math.sqrt(q.shape[-1]))).to(q.dtype), k.mT)
    weights = (scores - scores.amax(-1, keepdim=True)).exp2()
    return (dot(weights.to(q.dtype), v) / weights.sum(-1, keepdim=True)).to(q.dtype)


@case(attention_ref, heads, (BF16,))
def attention_in_three_kernels(q, k, v):
    scores = (dot(q, k.mT) / math.sqrt(q.shape[-1])).to(q.dtype)
    return dot(scores.float().softmax(-1).to(q.dtype), v).to(q.dtype)


def latent(dtype, n=48, rank=64, d=32):
    up = [(torch.randn(4, rank, d) / rank**0.5).to(dtype) for _ in range(2)]
    return randn(dtype, 4, 2, d), randn(dtype, n, rank), *up


@wide
def latent_ref(q, cache, key_up, value_up):
    return (q @ (cache @ key_up).mT / math.sqrt(q.shape[-1])).softmax(-1) @ (cache @ value_up)


@case(latent_ref, latent, (BF16,))
def mla_with_absorbed_weights(q, cache, key_up, value_up):
    scores = dot(dot(q, key_up.mT).to(q.dtype), cache.T) / math.sqrt(q.shape[-1])
    return dot(dot(scores.softmax(-1).to(q.dtype), cache).to(q.dtype), value_up).to(q.dtype)


@wide
def linear_attention_ref(q, k, v):
    weights = (F.elu(q) + 1) @ (F.elu(k) + 1).mT
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6)


@case(linear_attention_ref, heads, (BF16,))
def linear_attention_reassociated(q, k, v):
    fq, fk = ((F.elu(x.float()) + 1).to(q.dtype) for x in (q, k))
    totals = fk.float().sum(1).unsqueeze(-1)
    return (dot(fq, dot(fk.mT, v).to(q.dtype)) / (dot(fq, totals) + 1e-6)).to(q.dtype)


def tokens(dtype, t=24, d=16):
    return tuple(randn(dtype, t, d) for _ in range(3))


@wide
def retention_ref(q, k, v):
    lags = torch.arange(len(q))[:, None] - torch.arange(len(q))
    return (q @ k.T * torch.where(lags >= 0, 0.96875 ** lags.clamp_min(0), 0)) @ v


@case(retention_ref, tokens, HALVES)
def retention_in_chunks(q, k, v):
    dtype, state, rows = q.dtype, torch.zeros(k.shape[1], v.shape[1]), []
    for qc, kc, vc in zip(q.split(CHUNK), k.split(CHUNK), v.split(CHUNK), strict=True):
        steps = torch.arange(len(qc))[:, None]
        inside = dot(qc, kc.T) * (0.96875 ** (steps - steps.T).clamp_min(0)).tril()
        rows.append(dot(inside.to(dtype), vc) + dot(qc, state.to(dtype)) * 0.96875 ** (steps + 1))
        state = state * 0.96875 ** len(qc) + dot(kc.T, (vc * 0.96875 ** (len(qc) - 1 - steps)).to(dtype))
    return torch.cat(rows).to(dtype)


def gated_tokens(dtype, t=24, d=16):
    return *tokens(dtype, t, d), randn(dtype, t, d)


@wide
def gla_ref(q, k, v, gate):
    state, rows, decays = torch.zeros(k.shape[1], v.shape[1]), [], (F.logsigmoid(gate) / 16).exp()
    for t in range(len(q)):
        state = state * decays[t, :, None] + k[t, :, None] * v[t]
        rows.append((q[t, :, None] * state).sum(0))
    return torch.stack(rows)


@case(gla_ref, gated_tokens, (BF16, F32))
def gla_in_chunks(q, k, v, gate):
    dtype, state, rows = q.dtype, torch.zeros(k.shape[1], v.shape[1]), []
    for qc, kc, vc, gc in zip(*(x.split(CHUNK) for x in (q, k, v, gate)), strict=True):
        total = (F.logsigmoid(gc.float()) / 16).cumsum(0)
        between = (total[:, None] - total).clamp_max(0).exp()
        inside = (qc.float()[:, None] * kc.float() * between).sum(-1).tril()
        rows.append(dot(inside.to(dtype), vc) + dot((qc * total.exp()).to(dtype), state.to(dtype)))
        state = state * total[-1, :, None].exp() + dot((kc * (total[-1] - total).exp()).to(dtype).T, vc)
    return torch.cat(rows).to(dtype)


def delta_tokens(dtype, t=24, d=16):
    return *tokens(dtype, t, d), randn(dtype, t, 1)


@wide
def delta_ref(q, k, v, beta):
    k, beta = F.normalize(k, dim=-1, eps=1e-6), beta.sigmoid()
    state, rows = torch.zeros(k.shape[1], v.shape[1]), []
    for t in range(len(q)):
        state = state + k[t, :, None] * (beta[t] * (v[t] - (k[t, :, None] * state).sum(0)))
        rows.append(q[t] @ state)
    return torch.stack(rows)


@case(delta_ref, delta_tokens, (BF16, F32))
def delta_rule_in_chunks(q, k, v, beta):
    dtype, state, rows = q.dtype, torch.zeros(k.shape[1], v.shape[1]), []
    k, beta = F.normalize(k.float(), dim=-1, eps=1e-6).to(dtype), beta.float().sigmoid()
    for qc, kc, vc, bc in zip(*(x.split(CHUNK) for x in (q, k, v, beta)), strict=True):
        scaled, identity = (kc * bc).to(dtype), torch.eye(len(kc))
        lower = identity + dot(scaled, kc.T).tril(-1)
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False).to(dtype)
        w, u = dot(inverse, scaled).to(dtype), dot(inverse, (vc * bc).to(dtype)).to(dtype)
        new = (u - dot(w, state.to(dtype))).to(dtype)
        rows.append(dot(qc, state.to(dtype)) + dot(dot(qc, kc.T).tril().to(dtype), new))
        state = state + dot(kc.T, new)
    return torch.cat(rows).to(dtype)


def gated_rows(dtype, t=32, d=32):
    return randn(dtype, t, d), randn(dtype, t, d)


@wide
def recurrence_ref(x, gate):
    state, rows, kept = torch.zeros(x.shape[1]), [], gate.sigmoid()
    for t in range(len(x)):
        state = kept[t] * state + x[t]
        rows.append(state)
    return torch.stack(rows)


@case(recurrence_ref, gated_rows, (BF16, F32))
def recurrence_as_parallel_scan(x, gate):
    kept, state, step = gate.float().sigmoid(), x.float(), 1
    while step < len(x):
        state = torch.cat([state[:step], state[step:] + kept[step:] * state[:-step]])
        kept, step = torch.cat([kept[:step], kept[step:] * kept[:-step]]), 2 * step
    return state.to(x.dtype)


def filtered(dtype, channels=4, n=128):
    return randn(dtype, channels, n), (torch.randn(channels, n) * torch.linspace(0, -4, n).exp()).to(dtype)


@wide
def long_convolution_ref(x, taps):
    padded = F.pad(x, (x.shape[1] - 1, 0))
    return F.conv1d(padded[None], taps.flip(-1)[:, None], groups=len(x))[0]


@case(long_convolution_ref, filtered, (BF16, F32))
def long_convolution_by_fft(x, taps):
    n = 2 * x.shape[1]
    spectrum = torch.fft.rfft(x.float(), n) * torch.fft.rfft(taps.float(), n)
    return torch.fft.irfft(spectrum, n)[:, : x.shape[1]].to(x.dtype)


def rotated(dtype, n=128, half=16):
    return (randn(dtype, 2, n, 2 * half),)


def angles(x):
    half = x.shape[-1] // 2
    return torch.arange(x.shape[1])[:, None] * 10000.0 ** (-torch.arange(half) / half)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@wide
def rope_ref(x):
    return rotate(x, angles(x).cos(), angles(x).sin())


@case(rope_ref, rotated, HALVES)
def rope_with_a_narrow_cache(x):
    return rotate(x, angles(x).cos().to(x.dtype), angles(x).sin().to(x.dtype))


def short_filter(dtype, channels=16, n=64):
    return randn(dtype, channels, n), randn(dtype, channels, 4), randn(dtype, channels, 1)


@wide
def causal_convolution_ref(x, taps, bias):
    return F.silu(F.conv1d(F.pad(x, (3, 0))[None], taps[:, None], groups=len(x))[0] + bias)


@case(causal_convolution_ref, short_filter, (F16,))
def causal_convolution_with_half_fma(x, taps, bias):
    total, padded = bias, F.pad(x, (3, 0))
    for i in range(4):
        total = (padded[:, i : i + x.shape[1]].float() * taps[:, i, None] + total).to(x.dtype)
    return F.silu(total)


def cell(dtype, batch=8, d=32):
    return randn(dtype, batch, d), randn(dtype, batch, d), (torch.randn(2 * d, 4 * d) / d**0.5).to(dtype)


def lstm_step(gates, state):
    keep, write, show, new = gates.chunk(4, -1)
    state = keep.sigmoid() * state + write.sigmoid() * new.tanh()
    return show.sigmoid() * state.tanh(), state


@wide
def lstm_ref(x, state, w):
    return lstm_step(torch.cat([x, state.tanh()], -1) @ w, state)


@case(lstm_ref, cell, HALVES)
def lstm_from_two_stored_products(x, state, w):
    parts = [dot(a, b).to(x.dtype) for a, b in zip((x, state.tanh()), w.chunk(2), strict=True)]
    return tuple(y.to(x.dtype) for y in lstm_step(parts[0].float() + parts[1], state.float()))
