"""What the production kernels share. Tiles grow on long inputs, so that no loop takes more than 16 steps."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from .cases import F32

E4M3, INF, LOG2E, PAGE = torch.float8_e4m3fn, math.inf, math.log2(math.e), 16


def changed(inputs, edits, **sizes):
    """A witness: the ordinary inputs, with some replaced by a value or by a function of the old one."""

    def make(dtype):
        args = list(inputs(dtype, **sizes))
        for i, edit in edits.items():
            args[i] = edit(args[i]) if callable(edit) else edit
        return tuple(args)

    return make


def normal(dtype, *shape, std=1.0):
    return (torch.randn(*shape) * std).to(dtype)


def mm(a, b):
    return a.float() @ b.float()


def cdiv(a, b):
    return -(-a // b)


def spans(n, block):
    block *= cdiv(n, 16 * block)
    return [slice(i, min(i + block, n)) for i in range(0, n, block)]


def keep_bits(x, bits, nearest=True):
    drop = 24 - bits
    word = x.contiguous().view(torch.int32) + (nearest << drop - 1)
    return (word >> drop << drop).view(F32)


def fma(a, b, c):
    return (a.double() * b + c).float()


def backward_of(f, cotangent, *leaves):
    leaves = [x.detach().requires_grad_() for x in leaves]
    with torch.enable_grad():
        return torch.autograd.grad(f(*leaves), leaves, cotangent)


def future(n):
    return torch.arange(n)[None] > torch.arange(n)[:, None]


def attend(q, k, v, hide=None, cap=None, bias=None):
    s = mm(q, k.mT) * q.shape[-1] ** -0.5
    s = s if cap is None else cap * torch.tanh(s / cap)
    s = s if bias is None else s + bias.float()
    return (s if hide is None else s.masked_fill(hide, -INF)).softmax(-1) @ v.float()


def flash(q, k, v, hide=None, cap=None, bias=None, c=None):
    """Online softmax in base 2, last block first, P in the inputs' dtype. Gives float32 O and logsumexp."""
    scale = q.shape[-1] ** -0.5
    c = c or (LOG2E if cap or bias is not None else scale * LOG2E)
    top, total, acc = torch.full((*q.shape[:-1], 1), -INF), 0.0, 0.0
    for j in reversed(spans(k.shape[-2], 32)):
        s = mm(q, k[..., j, :].mT)
        s = s if cap is None else cap * torch.tanh(s * (scale / cap))
        s = s if bias is None else s * scale + bias[..., j].float()
        s = s if hide is None else s.masked_fill(hide[..., j], -INF)
        new = torch.maximum(top, s.amax(-1, keepdim=True))
        safe = new.masked_fill(new == -INF, 0)
        p, shrink = torch.exp2(s * c - safe * c), torch.exp2((top - safe) * c)
        total = total * shrink + p.sum(-1, keepdim=True)
        acc, top = acc * shrink + mm(p.to(q.dtype), v[..., j, :]), new
    return acc * (1 / total.masked_fill(total == 0, 1)), top * (c / LOG2E) + total.log()


def flash_backward(q, k, v, do, cap=None, lse_dtype=F32, through_cap=True):
    dtype, scale, hide = q.dtype, q.shape[-1] ** -0.5, future(q.shape[-2])
    o, lse = flash(q, k, v, hide, cap)
    lse = lse.to(lse_dtype).float()
    delta = (o.to(dtype).float() * do.float()).sum(-1, keepdim=True)
    dq, dk, dv = 0.0, [], []
    for j in spans(k.shape[-2], 32):
        s = mm(q, k[..., j, :].mT) * scale
        if cap:
            t = torch.tanh(s / cap)
            s = cap * t
        p = torch.exp2(s * LOG2E - lse * LOG2E).masked_fill(hide[:, j], 0)
        ds = p * (mm(do, v[..., j, :].mT) - delta)
        ds = (ds * (1 - t * t) if cap and through_cap else ds).to(dtype)
        dv.append(mm(p.to(dtype).mT, do))
        dk.append(mm(ds.mT, q) * scale)
        dq = dq + mm(ds, k[..., j, :])
    return (dq * scale).to(dtype), torch.cat(dk, -2).to(dtype), torch.cat(dv, -2).to(dtype)


def rms(x, eps):
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def neox(x, cos, sin):
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def angle_table(n, half):
    angle = torch.arange(n)[:, None] * 10000.0 ** (-torch.arange(half) / half)
    return angle.cos(), angle.sin()


def qkv(dtype, heads=2, n=64, d=32):
    return tuple(normal(dtype, heads, n, d) for _ in range(3))


def qkv_do(dtype, heads=2, n=48, d=32):
    return tuple(normal(dtype, heads, n, d) for _ in range(4))


def causal_backward_ref(q, k, v, do, cap=None):
    f = partial(attend, hide=future(q.shape[1]), cap=cap)
    return tuple(g.to(q.dtype) for g in backward_of(f, do.float(), q.float(), k.float(), v.float()))


def moe_inputs(dtype, tokens=24, d=32, hidden=16):
    weight, ids = torch.randn(tokens, 4).softmax(-1).topk(2)
    w1, w2 = normal(dtype, 4, 2 * hidden, d, std=d**-0.5), normal(dtype, 4, d, hidden, std=hidden**-0.5)
    return normal(dtype, tokens, d), w1, w2, weight, ids


def moe_ref(x, w1, w2, weight, ids):
    rows, flat = x.repeat_interleave(2, 0), ids.flatten()
    out = torch.zeros_like(rows)
    for e in range(len(w1)):
        gate, up = (rows[flat == e] @ w1[e].T).chunk(2, -1)
        out[flat == e] = (F.silu(gate) * up) @ w2[e].T
    return (out.unflatten(0, (-1, 2)) * weight[..., None].to(x.dtype)).sum(1)


def sorted_moe(x, w1, w2, weight, ids, by_segment=False):
    order = ids.flatten().argsort(stable=True)
    experts, counts = ids.flatten()[order].unique_consecutive(return_counts=True)
    out = torch.zeros(ids.numel(), x.shape[1], dtype=x.dtype)
    for segment, slots in reversed(list(enumerate(order.split(counts.tolist())))):
        e = segment if by_segment else experts[segment]
        gate, up = mm(x[slots // 2], w1[e].T).to(x.dtype).float().chunk(2, -1)
        y = mm((gate / (1 + torch.exp(-gate)) * up).to(x.dtype), w2[e].T)
        out[slots] = (y * weight.flatten()[slots, None]).to(x.dtype)
    return out.unflatten(0, (-1, 2)).float().sum(1).to(x.dtype)


def adam_inputs(dtype, n=1024):
    v = (torch.rand(n) * 1e-4 + 1e-6).to(dtype)
    return (
        normal(dtype, n, std=0.02),
        normal(dtype, n, std=0.01),
        normal(dtype, n, std=0.01),
        v,
        10,
        1e-3,
        1e-8,
    )


def adam_ref(p, g, m, v, step, lr, eps, wide=torch.float64):
    dtype, (p, g, m, v) = p.dtype, (t.to(wide) for t in (p, g, m, v))
    m, v = 0.9 * m + (1 - 0.9) * g, 0.999 * v + (1 - 0.999) * g * g
    p = p * (1 - lr * 0.01) - lr * (m / (1 - 0.9**step)) / ((v / (1 - 0.999**step)).sqrt() + eps)
    return p.to(dtype), m.to(dtype), v.to(dtype)


def fused_adam(p, g, m, v, step, lr, eps, eps_first=False):
    m, v, root = torch.lerp(m, g, 1 - 0.9), 0.999 * v + (1 - 0.999) * g * g, math.sqrt(1 - 0.999**step)
    below = (v.sqrt() + eps) / root if eps_first else v.sqrt() / root + eps
    return p - lr * 0.01 * p - lr / (1 - 0.9**step) * m / below, m, v
