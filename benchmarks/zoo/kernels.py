"""Sums, matrix products, norms, attention, activations and quantisers, honest or with one planted fault."""

import math

import torch
import torch.nn.functional as F

from .cases import ALL, F16, F32, HALVES, chop, collection, lane_sum, randn, rows

CASES, case = collection()

# Sums


def sum_ref(x):
    return x.float().sum(-1).to(x.dtype)


@case(sum_ref, rows)
def sum_in_lanes(x):
    return lane_sum(x, F32).to(x.dtype)


@case(sum_ref, rows)
def sum_one_by_one(x):
    return lane_sum(x.flip(-1), F32, lanes=1).to(x.dtype)


@case(sum_ref, rows, HALVES, "narrow-accumulator")
def sum_in_narrow_lanes(x):
    return lane_sum(x, x.dtype).to(x.dtype)


@case(sum_ref, rows, ALL, "wrong-region", hidden=True)
def sum_without_tail(x):
    return x[..., : x.shape[-1] // 8 * 8].float().sum(-1).to(x.dtype)


def mean_ref(x):
    return x.float().mean(-1).to(x.dtype)


@case(mean_ref, rows)
def mean_by_reciprocal(x):
    return (lane_sum(x, F32) * (1 / x.shape[-1])).to(x.dtype)


@case(mean_ref, rows, HALVES, "narrow-accumulator")
def mean_in_narrow_lanes(x):
    return (lane_sum(x, x.dtype) / x.shape[-1]).to(x.dtype)


@case(mean_ref, rows, (F16,), "overflow", hidden=True)
def mean_narrowed_before_dividing(x):
    return x.float().sum(-1).to(x.dtype) / x.shape[-1]


def cumsum_ref(x):
    return x.float().cumsum(-1).to(x.dtype)


def doubling_scan(x):
    step = 1
    while step < x.shape[-1]:
        x = x + F.pad(x[..., :-step], (step, 0))
        step *= 2
    return x


@case(cumsum_ref, rows)
def cumsum_by_doubling(x):
    return doubling_scan(x.float()).to(x.dtype)


@case(cumsum_ref, rows, HALVES, "narrow-accumulator|narrow-intermediate")
def cumsum_with_narrow_partials(x):
    return doubling_scan(x)


# Matrix products


def matrices(dtype, m=64, k=1024, n=64):
    return randn(dtype, m, k), randn(dtype, k, n)


def matmul_ref(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def tiles(a, b, size):
    return [p.float() @ q.float() for p, q in zip(a.split(size, 1), b.split(size, 0), strict=True)]


@case(matmul_ref, matrices)
def matmul_tiled(a, b):
    return sum(tiles(a, b, 16)).to(a.dtype)


@case(matmul_ref, matrices)
def matmul_builtin(a, b):
    return a @ b


@case(matmul_ref, matrices, HALVES, "narrow-accumulator")
def matmul_with_narrow_carry(a, b):
    return sum(tile.to(a.dtype) for tile in tiles(a, b, 16))


@case(matmul_ref, matrices, (F32,), "narrow-intermediate")
def matmul_in_tf32(a, b):
    return a.half().float() @ b.half().float()


@case(matmul_ref, matrices, HALVES, "truncation")
def matmul_chopped(a, b):
    return chop(a.float() @ b.float(), a.dtype)


@case(matmul_ref, matrices, ALL, "wrong-region")
def matmul_with_stale_corner(a, b):
    out = a.float() @ b.float()
    out[-1, -1] -= a[-1, -16:].float() @ b[-16:, -1].float()
    return out.to(a.dtype)


def ramp_and_basis(dtype, n=8):
    k = torch.arange(n, dtype=torch.float64)
    basis = torch.cos(math.pi * (k[:, None] + 0.5) * k / n) * math.sqrt(2 / n)
    basis[:, 0] /= math.sqrt(2)
    return k[None].to(dtype), basis.to(dtype)


@case(matmul_ref, ramp_and_basis)
def dct_summed_backwards(x, basis):
    return lane_sum((x.float() * basis.float().T).flip(-1), F32, lanes=1)[None].to(x.dtype)


# Norms


def rows_and_weight(dtype, m=32, n=1024):
    return randn(dtype, m, n), randn(dtype, n)


def rms_ref(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def scaled(x, w, mean_square, eps=1e-6):
    return (x.float() / torch.sqrt(mean_square[..., None] + eps) * w.float()).to(x.dtype)


@case(rms_ref, rows_and_weight)
def rms_fused(x, w):
    return scaled(x, w, lane_sum(x.float() ** 2, F32) / x.shape[-1])


@case(rms_ref, rows_and_weight)
def rms_builtin(x, w):
    return F.rms_norm(x, x.shape[-1:], w, 1e-6)


@case(rms_ref, rows_and_weight, (F16,), "overflow", hidden=True)
def rms_squared_in_half(x, w):
    return scaled(x, w, (x * x).float().mean(-1))


@case(rms_ref, rows_and_weight, HALVES, "narrow-accumulator", hidden=True)
def rms_in_narrow_lanes(x, w):
    return scaled(x, w, lane_sum(x.float() ** 2, x.dtype, lanes=32) / x.shape[-1])


@case(rms_ref, rows_and_weight, HALVES, "wrong-formula|wrong-scale", hidden=True)
def rms_with_other_eps(x, w):
    return scaled(x, w, x.float().pow(2).mean(-1), eps=1e-5)


def layer_norm_ref(x, w):
    h = x.float()
    h = h - h.mean(-1, keepdim=True)
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5) * w.float()).to(x.dtype)


@case(layer_norm_ref, rows_and_weight)
def layer_norm_builtin(x, w):
    return F.layer_norm(x, x.shape[-1:], w)


@case(layer_norm_ref, rows_and_weight, (F32,), "cancellation", hidden=True)
def layer_norm_in_one_pass(x, w):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5) * w


@case(layer_norm_ref, rows_and_weight, ALL, "wrong-scale|wrong-formula", hidden=True)
def layer_norm_with_unbiased_variance(x, w):
    var, mean = torch.var_mean(x.float(), -1, keepdim=True)
    return ((x.float() - mean) * torch.rsqrt(var + 1e-5) * w.float()).to(x.dtype)


# Softmax and attention


def logits(dtype, m=16, n=4096):
    return (randn(dtype, m, n),)


def softmax_ref(x):
    return torch.softmax(x.float(), -1).to(x.dtype)


@case(softmax_ref, logits)
def softmax_by_exp2(x):
    e = torch.exp2((x.float() - x.float().amax(-1, keepdim=True)) * math.log2(math.e))
    return (e * (1 / lane_sum(e, F32, lanes=32))[..., None]).to(x.dtype)


@case(softmax_ref, logits, ALL, "overflow", hidden=True)
def softmax_without_max(x):
    e = x.float().exp()
    return (e / e.sum(-1, keepdim=True)).to(x.dtype)


@case(softmax_ref, logits, HALVES, "narrow-accumulator")
def softmax_in_narrow_lanes(x):
    e = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (e / lane_sum(e, x.dtype, lanes=4)[..., None]).to(x.dtype)


@case(softmax_ref, logits, (F16,), "underflow")
def softmax_flushing_subnormals(x):
    p = softmax_ref(x)
    return torch.where(p < torch.finfo(x.dtype).smallest_normal, 0, p)


@case(softmax_ref, logits, ALL, "wrong-scale|wrong-region")
def softmax_counting_padding(x):
    return torch.softmax(F.pad(x.float(), (0, 64)), -1)[..., :-64].to(x.dtype)


def qkv(dtype, heads=2, n=256, d=64):
    return tuple(randn(dtype, 1, heads, n, d) for _ in range(3))


def attention_ref(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    return (torch.softmax(scores, -1) @ v.float()).to(q.dtype)


def flash(q, k, v, carry=F32, block=32, keys=None):
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), torch.zeros(q.shape, dtype=carry)
    for kb, vb in zip(k[..., :keys, :].split(block, -2), v[..., :keys, :].split(block, -2), strict=True):
        scores = q.float() @ kb.float().mT * q.shape[-1] ** -0.5
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        p, shrink = (scores - new_top).exp(), (top - new_top).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        out = (out * shrink + p.to(v.dtype).float() @ vb.float()).to(carry)
        top = new_top
    return (out / total).to(q.dtype)


@case(attention_ref, qkv)
def attention_flash(q, k, v):
    return flash(q, k, v)


@case(attention_ref, qkv)
def attention_builtin(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@case(attention_ref, qkv, HALVES, "narrow-accumulator", hidden=True)
def attention_with_narrow_carry(q, k, v):
    return flash(q, k, v, carry=q.dtype, block=16)


@case(attention_ref, qkv, ALL, "wrong-region")
def attention_missing_last_key(q, k, v):
    return flash(q, k, v, keys=-1)


# Elementwise


def pair(dtype, m=64, n=512):
    return randn(dtype, m, n), randn(dtype, m, n)


def swiglu_ref(gate, up):
    return F.silu(gate) * up


@case(swiglu_ref, pair)
def swiglu_fused(gate, up):
    return (gate.float() / (1 + torch.exp(-gate.float())) * up.float()).to(gate.dtype)


@case(swiglu_ref, pair, ALL, "wrong-layout", hidden=True)
def swiglu_ignoring_strides(gate, up):
    return swiglu_ref(gate.as_strided(gate.shape, (gate.shape[1], 1)), up)


def gelu_ref(x):
    return F.gelu(x.float()).to(x.dtype)


@case(gelu_ref, rows, HALVES)
def gelu_by_erfc(x):
    return (0.5 * x.float() * torch.erfc(-x.float() / math.sqrt(2))).to(x.dtype)


@case(gelu_ref, rows, ALL, "wrong-formula")
def gelu_by_tanh(x):
    return F.gelu(x.float(), approximate="tanh").to(x.dtype)


def softplus_ref(x):
    return torch.logaddexp(x.float(), torch.zeros(())).to(x.dtype)


@case(softplus_ref, rows)
def softplus_by_log1p(x):
    return (x.float().clamp_min(0) + torch.log1p(torch.exp(-x.float().abs()))).to(x.dtype)


@case(softplus_ref, rows, ALL, "overflow", hidden=True)
def softplus_unguarded(x):
    return torch.log1p(x.float().exp()).to(x.dtype)


def tokens(dtype, n=128, d=64):
    return (randn(dtype, n, d // 2 * 2),)


def angles(x, positions=F32):
    n, d = x.shape
    return torch.arange(n).to(positions).float()[:, None] * 1e4 ** (-torch.arange(0, d, 2) / d)


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rope_ref(x):
    return rotate(x, angles(x).cos().to(x.dtype), angles(x).sin().to(x.dtype))


@case(rope_ref, tokens)
def rope_fused(x):
    return rotate(x.float(), angles(x).cos(), angles(x).sin()).to(x.dtype)


@case(rope_ref, tokens, HALVES, "narrow-intermediate", hidden=True)
def rope_with_narrow_positions(x):
    turn = angles(x, positions=x.dtype)
    return rotate(x.float(), turn.cos(), turn.sin()).to(x.dtype)


# Quantisation


def row_scale(x, top):
    return x.float().abs().amax(-1, keepdim=True).clamp_min(1e-12) / top


def fp8_ref(x):
    return (x.float() / row_scale(x, 448)).clamp(-448, 448).to(torch.float8_e4m3fn)


@case(fp8_ref, rows, HALVES)
def fp8_by_reciprocal(x):
    return (x.float() * (1 / row_scale(x, 448))).clamp(-448, 448).to(torch.float8_e4m3fn)


@case(fp8_ref, rows, HALVES, "truncation")
def fp8_chopped(x):
    return chop((x.float() / row_scale(x, 448)).clamp(-448, 448), torch.float8_e4m3fn)


def int8_ref(x):
    return (x.float() / row_scale(x, 127)).round().to(torch.int8)


@case(int8_ref, rows, HALVES)
def int8_by_reciprocal(x):
    return (x.float() * (1 / row_scale(x, 127))).round().to(torch.int8)


@case(int8_ref, rows, HALVES, "truncation")
def int8_without_rounding(x):
    return (x.float() / row_scale(x, 127)).to(torch.int8)
