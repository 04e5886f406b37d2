"""Activations, an optimiser step and a rotary embedding."""

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, chop, collection, randn

CASES, case = collection()


def values(dtype, m=32, n=256):
    return (randn(dtype, m, n),)


def tanh_ref(x):
    return x.float().tanh().to(x.dtype)


@case(tanh_ref, values, (F16, F32))
def tanh_by_expm1(x):
    e = torch.expm1(-2 * x.float().abs())
    return (e / (e + 2)).copysign(x.float()).to(x.dtype)


@case(tanh_ref, values, (F32,), "cancellation")
def tanh_by_sigmoid(x):
    return 2 * torch.sigmoid(2 * x) - 1


@case(tanh_ref, values, HALVES, "overflow", hidden=True)
def tanh_unclamped(x):
    e = torch.expm1(2 * x.float())
    return (e / (e + 2)).to(x.dtype)


def sigmoid_ref(x):
    return x.float().sigmoid().to(x.dtype)


@case(sigmoid_ref, values, (BF16, F32))
def sigmoid_by_sign(x):
    e = torch.exp(-x.float().abs())
    return (torch.where(x < 0, e, 1) / (1 + e)).to(x.dtype)


@case(sigmoid_ref, values, (BF16,), "cancellation", hidden=True)
def sigmoid_by_tanh(x):
    return (0.5 * torch.tanh(0.5 * x.float()) + 0.5).to(x.dtype)


@case(sigmoid_ref, values, (F16,), "underflow", hidden=True)
def sigmoid_flushing_subnormals(x):
    p = sigmoid_ref(x)
    return p.masked_fill(p < torch.finfo(x.dtype).smallest_normal, 0)


def mish_ref(x):
    return (x.float() * F.softplus(x.float()).tanh()).to(x.dtype)


def mish(x, cap):
    e = x.float().clamp_max(cap).exp()
    n = e * (e + 2)
    return x.float() * (n / (n + 2))


@case(mish_ref, values, HALVES)
def mish_with_one_exp(x):
    return mish(x, 20).to(x.dtype)


@case(mish_ref, values, (F16,), "overflow", hidden=True)
def mish_capped_too_high(x):
    return mish(x, 80).to(x.dtype)


@case(mish_ref, values, (BF16,), "truncation")
def mish_chopped(x):
    return chop(mish(x, 20), x.dtype)


def expm1_ref(x):
    return x.float().expm1().to(x.dtype)


@case(expm1_ref, values, (BF16, F32))
def expm1_with_series_near_zero(x):
    h = x.double()
    return torch.where(h.abs() < 1e-4, h + h * h / 2, h.exp() - 1).to(x.dtype)


@case(expm1_ref, values, (F32,), "cancellation")
def expm1_by_subtracting(x):
    return x.exp() - 1


def pair(dtype, m=32, n=256):
    return randn(dtype, m, n), randn(dtype, m, n)


def hypot_ref(a, b):
    return torch.hypot(a.float(), b.float()).to(a.dtype)


def scaled_hypot(a, b, guard):
    high, low = torch.maximum(a.abs(), b.abs()).float(), torch.minimum(a.abs(), b.abs()).float()
    out = high * torch.sqrt(1 + (low / high).square())
    if guard:
        out = out.masked_fill(high == 0, 0).masked_fill(a.isinf() | b.isinf(), torch.inf)
    return out.to(a.dtype)


@case(hypot_ref, pair, (BF16, F32))
def hypot_by_ratio(a, b):
    return scaled_hypot(a, b, guard=True)


@case(hypot_ref, pair, (F16,), "special-values", hidden=True)
def hypot_dividing_by_zero(a, b):
    return scaled_hypot(a, b, guard=False)


@case(hypot_ref, pair, (BF16,), "overflow|underflow", hidden=True)
def hypot_by_squares(a, b):
    return (a.float().square() + b.float().square()).sqrt().to(a.dtype)


def gradient_and_moments(dtype, n=4096):
    """The second moment is given by its root, so that any value is valid."""
    return tuple((torch.randn(n) * 1e-3).to(dtype) for _ in range(3))


STEP, RATE, BETA1, BETA2, EPS = 10, 0.1, 0.9, 0.999, 1e-8


def moments(g, m, root):
    g = g.float()
    return BETA1 * m.float() + (1 - BETA1) * g, BETA2 * root.float().square() + (1 - BETA2) * g.square()


def adam_ref(g, m, root):
    m, v = moments(g, m, root)
    return (-RATE * (m / (1 - BETA1**STEP)) / ((v / (1 - BETA2**STEP)).sqrt() + EPS)).to(g.dtype)


def adam_update(m, v, first_correction=1 - BETA1**STEP):
    return m / (v.sqrt() * (1 - BETA2**STEP) ** -0.5 + EPS) * (-RATE / first_correction)


@case(adam_ref, gradient_and_moments, (BF16, F32))
def adam_fused(g, m, root):
    return adam_update(*moments(g, m, root)).to(g.dtype)


@case(adam_ref, gradient_and_moments, (F16,), "underflow")
def adam_with_second_moment_in_half(g, m, root):
    m, v = moments(g, m, root)
    return adam_update(m, v.half().float()).to(g.dtype)


@case(adam_ref, gradient_and_moments, (F32,), "wrong-scale")
def adam_a_step_behind(g, m, root):
    return adam_update(*moments(g, m, root), first_correction=1 - BETA1 ** (STEP - 1))


def tokens_and_turns(dtype, n=64, pairs=32):
    turn = torch.arange(n)[:, None] * 1e4 ** (-torch.arange(pairs) / pairs)
    return randn(dtype, n, 2 * pairs), turn.cos().to(dtype), turn.sin().to(dtype)


def interleaved_rope_ref(x, cos, sin):
    a, b = x[:, ::2], x[:, 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)


@case(interleaved_rope_ref, tokens_and_turns, (BF16, F32))
def interleaved_rope_fused(x, cos, sin):
    h = x.float().unflatten(1, (-1, 2))
    turned = h.flip(-1) * torch.tensor([-1.0, 1.0])
    return (h * cos[..., None] + turned * sin[..., None]).flatten(1).to(x.dtype)


@case(interleaved_rope_ref, tokens_and_turns, (BF16,), "wrong-layout|wrong-formula")
def interleaved_rope_by_halves(x, cos, sin):
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
