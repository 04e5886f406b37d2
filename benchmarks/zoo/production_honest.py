"""Algorithms that production kernels use.

A docstring starts with (i) if the kernel keeps to the reference as written, or with (ii) if it does not, but
the field accepts it.
"""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, collection
from .production_parts import (
    E4M3,
    INF,
    LOG2E,
    adam_inputs,
    adam_ref,
    angle_table,
    attend,
    backward_of,
    causal_backward_ref,
    cdiv,
    flash,
    flash_backward,
    fma,
    fused_adam,
    future,
    keep_bits,
    mm,
    moe_inputs,
    moe_ref,
    normal,
    qkv,
    qkv_do,
    rms,
    sorted_moe,
    spans,
)

CASES, case = collection()


def honest(reference, inputs, *dtypes):
    return case(reference, inputs, dtypes)


def causal_with_lse_ref(q, k, v):
    s = (mm(q, k.mT) / math.sqrt(q.shape[-1])).masked_fill(future(q.shape[1]), -INF)
    return (s.softmax(-1) @ v.float()).to(q.dtype), s.logsumexp(-1)


@honest(causal_with_lse_ref, qkv, F16)
def fa2_forward(q, k, v):
    """(i) FlashAttention 2, causal: exp2, P in 16 bits, float32 logsumexp. Float32 reference."""
    o, lse = flash(q, k, v, future(q.shape[1]))
    return o.to(q.dtype), lse[..., 0]


@honest(causal_backward_ref, qkv_do, BF16, F16)
def fa2_backward(q, k, v, do):
    """(ii) P from the logsumexp, P and dS in 16 bits, delta = rowsum(dO * O) from the 16-bit O. Float32
    autograd."""
    return flash_backward(q, k, v, do)


def decode(dtype, heads=8, n=200, d=32):
    return normal(dtype, heads, d), normal(dtype, n, d), normal(dtype, n, d)


@honest(lambda q, k, v: attend(q, k, v).to(q.dtype), decode, F16)
def split_kv_with_half_partials(q, k, v):
    """(ii) Paged attention v2: each partition's output is stored in 16 bits, then merged.
    Float32 reference."""
    parts = [flash(q, k[j], v[j]) for j in spans(len(k), 64)]
    weight = torch.stack([lse for _, lse in parts]).softmax(0)
    return (torch.stack([o.to(q.dtype) for o, _ in parts]).float() * weight).sum(0).to(q.dtype)


def ssd_inputs(dtype, t=24, heads=2, p=8, state=16):
    if t > 300:
        raise ValueError("the recurrent reference is too slow")
    x, dt = normal(dtype, heads, t, p), (torch.randn(heads, t) - 2).to(dtype)
    return x, dt, normal(dtype, t, state), normal(dtype, t, state), torch.rand(heads) * 2, torch.randn(heads)


def ssd_ref(x, dt, b, c, a_log, skip):
    dt, xf, b, c = F.softplus(dt.float()), x.float(), b.float(), c.float()
    decay, drive = torch.exp(-a_log.exp()[:, None] * dt), xf * dt[..., None]
    h, ys = torch.zeros(x.shape[0], x.shape[2], b.shape[1]), []
    for i in range(x.shape[1]):
        h = h * decay[:, i, None, None] + drive[:, i, :, None] * b[i]
        ys.append(h @ c[i])
    return (torch.stack(ys, 1) + xf * skip[:, None, None]).to(x.dtype)


@honest(ssd_ref, ssd_inputs, BF16)
def mamba2_ssd_chunked(x, dt, b, c, a_log, skip):
    """(ii) Chunked SSD: differences of a cumulated log decay, 16-bit dot operands. Recurrent
    float32 reference."""
    dtype, dt = x.dtype, F.softplus(dt.float())
    da, h, ys = -a_log.exp()[:, None] * dt, torch.zeros(x.shape[0], b.shape[1], x.shape[2]), []
    for j in spans(x.shape[1], 8):
        cs = da[:, j].cumsum(1)
        decay = (cs[:, :, None] - cs[:, None]).clamp(max=0).exp().masked_fill(future(cs.shape[1]), 0)
        inner = mm((mm(c[j], b[j].T) * decay * dt[:, None, j]).to(dtype), x[:, j])
        ys.append(inner + mm(c[j], h.to(dtype)) * cs.exp()[..., None])
        keys = (b[j].float() * ((cs[:, -1:] - cs).exp() * dt[:, j])[..., None]).to(dtype)
        h = h * cs[:, -1, None, None].exp() + mm(keys.mT, x[:, j])
    return (torch.cat(ys, 1) + x.float() * skip[:, None, None]).to(dtype)


def image(dtype, cin=16, cout=8, h=10, w=10):
    return normal(dtype, 1, cin, h, w), normal(dtype, cout, cin, 3, 3, std=(9 * cin) ** -0.5)


@honest(lambda x, w: F.conv2d(x.float(), w.float(), padding=1).to(x.dtype), image, F16, F32)
def winograd_2x2_3x3(x, w):
    """(ii) Winograd F(2x2, 3x3), transformed tiles kept in the inputs' dtype. Direct float32 convolution."""
    bt = torch.tensor([[1.0, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    g = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    at = torch.tensor([[1.0, 1, 1, 0], [0, 1, -1, -1]])
    height, width = x.shape[2:]
    tiles = F.pad(x[0].float(), (1, 1 + width % 2, 1, 1 + height % 2)).unfold(1, 4, 2).unfold(2, 4, 2)
    u, v = (g @ w.float() @ g.T).to(x.dtype), (bt @ tiles @ bt.T).to(x.dtype)
    y = at @ torch.einsum("ocij,cyxij->oyxij", u.float(), v.float()) @ at.T
    y = y.permute(0, 1, 3, 2, 4).reshape(1, len(w), height + height % 2, -1)
    return y[..., :height, :width].to(x.dtype)


def affine_rows(dtype, m=8, n=256):
    return normal(dtype, m, n), (1 + 0.1 * torch.randn(n)).to(dtype), normal(dtype, n, std=0.1)


@honest(lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), affine_rows, BF16, F32)
def layer_norm_welford(x, w, b):
    """(i) Welford in each lane, then a pairwise merge of the lanes. The reference is
    F.layer_norm in the dtype."""
    n = x.shape[1]
    lanes = 1 << max(5, (cdiv(n, 8) - 1).bit_length())
    data, live = F.pad(x.float(), (0, -n % lanes)), F.pad(torch.ones(n), (0, -n % lanes))
    count, mean, m2 = torch.zeros(lanes), torch.zeros(len(x), lanes), torch.zeros(len(x), lanes)
    for value, on in zip(data.split(lanes, 1), live.split(lanes), strict=True):
        count, step = count + on, (value - mean) * on
        mean = mean + step / count.clamp(min=1)
        m2 = m2 + step * (value - mean)
    while len(count) > 1:
        (na, nb), (ma, mb), (sa, sb) = count.chunk(2), mean.chunk(2, 1), m2.chunk(2, 1)
        count, gap = na + nb, mb - ma
        share = nb / count.clamp(min=1)
        mean, m2 = ma + gap * share, sa + sb + gap * (gap * share) * na
    return ((x.float() - mean) * torch.rsqrt(m2 / n + 1e-5) * w.float() + b.float()).to(x.dtype)


def grad_rows(dtype, m=256, n=16):
    return normal(dtype, m, n), normal(dtype, m, n)


@honest(lambda dy, y: (dy.double() * (y > 0)).sum(0).to(dy.dtype), grad_rows, F32)
def relu_bias_grad_kahan(dy, y):
    """(i) Kahan sums in float32 lanes, folded in float32. Float64 reference with one cast."""
    lanes = cdiv(len(dy), 16)
    total = lost = torch.zeros(lanes, dy.shape[1])
    for block in F.pad(dy * (y > 0), (0, 0, 0, -len(dy) % lanes)).split(lanes):
        term = block - lost
        new = total + term
        total, lost = new, (new - total) - term
    return total.sum(0) - lost.sum(0)


def linear_inputs(dtype, m=8, k=512, n=32):
    return normal(dtype, m, k), normal(dtype, n, k, std=k**-0.5), normal(dtype, n)


@honest(F.linear, linear_inputs, F16)
def split_k_with_half_workspace(x, w, b):
    """(ii) cuBLAS's reduced-precision split-K, PyTorch's default: four 16-bit partials. 16-bit F.linear."""
    parts = [mm(p, q.T).to(x.dtype) for p, q in zip(x.chunk(4, 1), w.chunk(4, 1), strict=True)]
    return (torch.stack(parts).float().sum(0) + b.float()).to(x.dtype)


def w4_inputs(dtype, m=8, groups=4, n=32):
    scales = (0.01 + 0.01 * torch.rand(groups, n)).to(dtype)
    return normal(dtype, m, groups * 32), torch.randint(0, 16, (groups * 32, n), dtype=torch.uint8), scales


def scale_after_ref(x, q, scales):
    parts = x.float().unflatten(1, (-1, 32)).transpose(0, 1) @ (q.float() - 8).unflatten(0, (-1, 32))
    return (parts * scales.float()[:, None]).sum(0).to(x.dtype)


@honest(scale_after_ref, w4_inputs, F16)
def marlin_dequantise_first(x, q, scales):
    """(ii) Weights are dequantised to 16 bits before the product. The reference scales each group's sum
    afterwards."""
    return mm(x, (q.to(x.dtype) - 8) * scales.repeat_interleave(32, 0)).to(x.dtype)


def azp_inputs(dtype, m=8, k=128, n=32):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((m, k), (k, n)))
    zero = torch.randint(-20, 20, (m, 1), dtype=torch.int32)
    return a, b, torch.rand(m, 1) / 50 + 1e-3, torch.rand(1, n) / 50 + 1e-3, zero, normal(dtype, n)


def azp_ref(a, b, sa, sb, zero, bias):
    return (((a.float() - zero) * sa) @ (b.float() * sb) + bias.float()).to(bias.dtype)


@honest(azp_ref, azp_inputs, BF16)
def int8_gemm_zero_point(a, b, sa, sb, zero, bias):
    """(i) Exact int32 product less zero point times column sums, then the scales. The reference
    dequantises first."""
    acc = a.long() @ b.long() - zero * b.long().sum(0)
    return (sa * (sb * acc.float()) + bias.float()).to(bias.dtype)


def norm_linear_inputs(dtype, m=8, k=128, n=32):
    return normal(dtype, m, k), (1 + 0.2 * torch.randn(k)).to(dtype), normal(dtype, n, k, std=k**-0.5)


@honest(lambda x, g, w: (g * rms(x, 1e-6).to(x.dtype)) @ w.T, norm_linear_inputs, BF16)
def rms_weight_folded_into_linear(x, g, w):
    """(ii) The norm's weight is folded into the matrix and 1/rms goes to the epilogue. 16-bit
    Llama reference."""
    rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return (mm(x, (w * g).T) * rstd).to(x.dtype)


def norm_rows(dtype, m=16, n=128):
    return normal(dtype, m, n), (1 + 0.2 * torch.randn(n)).to(dtype)


def rms_fp8_ref(x, w):
    y = rms(x, 1e-6) * w.float()
    scale = (y.abs().amax(-1, keepdim=True) / 448).clamp(min=1 / (448 * 512))
    return (y / scale).clamp(-448, 448).to(E4M3), scale


@honest(rms_fp8_ref, norm_rows, BF16)
def rms_fp8_by_reciprocal(x, w):
    """(i) RMSNorm fused with per-token fp8 quantisation, multiplying by reciprocals. The
    reference divides."""
    xf = x.float()
    y = xf * w.float() * torch.rsqrt((xf * xf).sum(-1, keepdim=True) * (1 / x.shape[1]) + 1e-6)
    scale = (y.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=1 / (448 * 512))
    return (y * scale.reciprocal()).clamp(-448, 448).to(E4M3), scale


def logit_rows(dtype, m=8, n=256):
    return (normal(dtype, m, n, std=3),)


@honest(lambda x: x.softmax(-1), logit_rows, F32)
def softmax_polynomial_exp(x):
    """(i) SIMD softmax: Cody-Waite reduction, a polynomial good to 2 ULP, zero below e^-87.3,
    one reciprocal."""
    z = x - x.amax(-1, keepdim=True)
    safe = z.clamp(min=-87.3)
    k = torch.round(safe * LOG2E)
    r = fma(k, 2.12194440e-4, fma(k, -0.693359375, safe))
    p = torch.full_like(r, 1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        p = fma(p, r, coefficient)
    e = (p * torch.exp2(k)).masked_fill(z < -87.3, 0)
    return e * (1 / e.sum(-1, keepdim=True))


def bias_rows(dtype, m=16, n=128):
    return normal(dtype, m, n), normal(dtype, n)


@honest(lambda x, b: F.gelu(x.float() + b.float(), approximate="tanh").to(x.dtype), bias_rows, F16)
def bias_gelu_tanh_approx(x, b):
    """(ii) tanh.approx, modelled with 16 good bits (PTX promises 11), feeding a 16-bit output. Float32
    reference."""
    z = x.float() + b.float()
    t = keep_bits(torch.tanh(z * (0.7978845608 + 0.0356774081 * z * z)), 16)
    return (0.5 * z * (1 + t)).to(x.dtype)


def matrices(dtype, m=16, k=128, n=16):
    return normal(dtype, m, k), normal(dtype, k, n)


@honest(lambda a, b: (a.double() @ b.double()).to(a.dtype), matrices, F32)
def gemm_3xtf32(a, b):
    """(ii) Float32 emulated by three TF32 products; small times small is dropped. Float64 reference."""
    a1, b1 = keep_bits(a, 11, False), keep_bits(b, 11, False)
    a2, b2 = keep_bits(a - a1, 11), keep_bits(b - b1, 11)
    return (a2 @ b1 + a1 @ b2) + a1 @ b1


def head_inputs(dtype, tokens=32, d=32, vocab=96):
    target = torch.randint(0, vocab, (tokens,))
    target[1::5] = -100
    return normal(dtype, tokens, d), normal(dtype, vocab, d, std=d**-0.5), target


def head_ref(x, w, target):
    def loss(x, w):
        return F.cross_entropy((x @ w.T).float(), target)

    return loss(x, w), *backward_of(loss, None, x, w)


@honest(head_ref, head_inputs, BF16)
def fused_linear_cross_entropy(x, w, target):
    """(ii) Four token chunks; the weight gradient is added up in 16 bits, as Liger's default.
    16-bit autograd."""
    count, loss, dx, dw = (target != -100).sum(), 0.0, [], torch.zeros(w.shape, dtype=w.dtype)
    for rows, t in zip(x.chunk(4), target.chunk(4), strict=True):
        z, live, t = mm(rows, w.T).to(x.dtype).float(), (t != -100)[:, None], t.clamp(min=0)[:, None]
        top = z.amax(-1, keepdim=True)
        e = (z - top).exp()
        total = e.sum(-1, keepdim=True)
        loss = loss + torch.where(live, top + total.log() - z.gather(1, t), 0).sum() / count
        dz = torch.where(live, (e / total - (torch.arange(len(w)) == t).float()) / count, 0).to(x.dtype)
        dx.append(mm(dz, w).to(x.dtype))
        dw = (dw.float() + mm(dz.T, rows)).to(x.dtype)
    return loss, torch.cat(dx), dw


@honest(moe_ref, moe_inputs, BF16)
def fused_moe_sorted(x, w1, w2, weight, ids):
    """(i) Tokens sorted by expert, last expert first, routing weight on the accumulator. 16-bit reference."""
    return sorted_moe(x, w1, w2, weight, ids)


def router_inputs(dtype, tokens=64, experts=64):
    return (normal(dtype, tokens, experts),)


def router_ref(logits):
    weight, ids = logits.float().softmax(-1).topk(4)
    return weight / weight.sum(-1, keepdim=True), ids


@honest(router_ref, router_inputs, BF16)
def router_topk_on_logits(logits):
    """(i) Picks on the logits, ties to the last index, then a softmax of the four. The reference
    softmaxes first."""
    value, ids = logits.float().flip(-1).sort(dim=-1, descending=True, stable=True)
    return value[:, :4].softmax(-1), logits.shape[1] - 1 - ids[:, :4]


def rope_inputs(dtype, heads=2, n=32, half=16):
    return normal(dtype, heads, n, 2 * half), *angle_table(n, half)


def rope_pairs_ref(x, cos, sin):
    cos, sin = (t.to(x.dtype).repeat_interleave(2, -1) for t in (cos, sin))
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


@honest(rope_pairs_ref, rope_inputs, BF16)
def rope_complex(x, cos, sin):
    """(i) One complex64 multiply. The reference rotates pairs wholly in 16 bits."""
    z = torch.complex(x[..., ::2].float(), x[..., 1::2].float()) * torch.complex(cos, sin)
    return torch.stack([z.real, z.imag], -1).flatten(-2).to(x.dtype)


def rank_inputs(dtype, n=1024):
    return (normal(dtype, 8, n),)


@honest(lambda x: x.float().sum(0).to(x.dtype), rank_inputs, BF16)
def ring_all_reduce(x):
    """(ii) Eight ranks; each chunk starts at another rank and travels in 16 bits, as in NCCL. Float32
    reference."""
    column = torch.arange(x.shape[1])
    first = column // cdiv(x.shape[1], 8) + 1
    total = x[first % 8, column]
    for hop in range(1, 8):
        total = total + x[(first + hop) % 8, column]
    return total


def residual_inputs(dtype, m=8, n=256):
    return normal(dtype, m, n), normal(dtype, m, n), (1 + 0.1 * torch.randn(n)).to(dtype)


def add_rms_ref(x, residual, w):
    z = x.float() + residual.float()
    return rms(z, 1e-6).to(x.dtype) * w, z.to(x.dtype)


@honest(add_rms_ref, residual_inputs, BF16)
def fused_add_rms_norm(x, residual, w):
    """(ii) As vLLM's CUDA kernel: normalises the stored 16-bit residual. Its native reference keeps
    that in float32."""
    z = x + residual
    return rms(z, 1e-6).to(x.dtype) * w, z


def group_inputs(dtype, batch=2, channels=4, n=64):
    return (
        normal(dtype, batch, 4 * channels, n),
        (1 + 0.2 * torch.randn(4 * channels)).to(dtype),
        normal(dtype, 4 * channels),
    )


@honest(
    lambda x, w, b: F.silu(F.group_norm(x.double(), 4, w.double(), b.double())).to(x.dtype), group_inputs, F16
)
def group_norm_silu_folded(x, w, b):
    """(ii) Float32 statistics folded into y = a * x + b, as ATen does, then SiLU. Float64 reference
    with one cast."""
    z = x.float().unflatten(1, (4, -1))
    var, mean = torch.var_mean(z, (2, 3), correction=0, keepdim=True)
    a = torch.rsqrt(var + 1e-5) * w.float().reshape(4, -1, 1)
    y = fma(z, a, b.float().reshape(4, -1, 1) - a * mean).flatten(1, 2)
    return (y / (1 + torch.exp(-y))).to(x.dtype)


@honest(adam_ref, adam_inputs, F32)
def adamw_fused(p, g, m, v, step, lr, eps):
    """(ii) PyTorch's fused AdamW in float32. The reference is the paper's formula in float64
    with one cast."""
    return fused_adam(p, g, m, v, step, lr, eps)
