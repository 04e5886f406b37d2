"""Production kernels with one fault in a formula, a code or a precision."""

from functools import partial

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, faults
from .production_parts import (
    LOG2E,
    adam_inputs,
    adam_ref,
    attend,
    backward_of,
    causal_backward_ref,
    changed,
    flash,
    flash_backward,
    fused_adam,
    keep_bits,
    mm,
    normal,
    qkv,
    qkv_do,
)

CASES, faulty = faults()


def norm_backward_inputs(dtype, m=16, n=256):
    return normal(dtype, m, n), normal(dtype, m, n), (1 + 0.1 * torch.randn(n)).to(dtype)


def norm_backward_ref(x, dy, w):
    grads = backward_of(lambda x, w: F.layer_norm(x, w.shape, w), dy.float(), x.float(), w.float())
    return tuple(g.to(x.dtype) for g in grads)


@faulty(
    norm_backward_ref,
    norm_backward_inputs,
    BF16,
    "wrong-formula|wrong-scale",
    partial(norm_backward_inputs, n=160),
)
def layer_norm_backward_block_mean(x, dy, w, *, fault=True):
    """Gradients only: mean(w * dy) is divided by the power-of-two block instead of the row's length."""
    n, g = x.shape[1], dy.float() * w.float()
    centred = x.float() - x.float().mean(-1, keepdim=True)
    rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)
    xhat = centred * rstd
    c1, c2 = (
        (xhat * g).sum(-1, keepdim=True) / n,
        g.sum(-1, keepdim=True) / (1 << (n - 1).bit_length() if fault else n),
    )
    return ((g - (xhat * c1 + c2)) * rstd).to(x.dtype), (dy.float() * xhat).sum(0).to(x.dtype)


def gated_rows(dtype, m=16, n=128):
    return normal(dtype, m, n), normal(dtype, m, n)


def swiglu_int8_ref(gate, up):
    y = F.silu(gate.float()) * up.float()
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 127
    return (y / scale).round().clamp(-127, 127).to(torch.int8), scale


@faulty(swiglu_int8_ref, gated_rows, BF16, "narrow-intermediate|wrong-scale", hidden=False)
def swiglu_int8_scale_in_bf16(gate, up, *, fault=True):
    """The inverse scale passes through a bf16 shared-memory slot; the float32 scale is returned. Some
    codes are 1 off."""
    y = gate.float() * gate.float().sigmoid() * up.float()
    top = y.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    inverse = (127 / top).to(BF16 if fault else F32).float()
    return (y * inverse).round().clamp(-127, 127).to(torch.int8), top / 127


def packed_inputs(dtype, m=8, groups=4, n=16):
    w = torch.randn(n, groups, 32) * 0.05
    scales = w.abs().amax(-1, keepdim=True) / 7
    q = (w / scales).round().to(torch.int8).flatten(1) & 15
    return (
        normal(dtype, m, groups * 32),
        q[:, ::2].to(torch.uint8) | q[:, 1::2].to(torch.uint8) << 4,
        scales[..., 0].to(dtype),
    )


def packed_ref(x, packed, scales):
    q = torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()
    return mm(x, (((q ^ 8) - 8) * scales.float().repeat_interleave(32, 1)).T).to(x.dtype)


@faulty(
    packed_ref,
    packed_inputs,
    F16,
    "wrong-layout|wrong-formula",
    changed(packed_inputs, {1: lambda p: torch.randint_like(p, 256)}),
)
def int4_minus_eight_unsigned(x, packed, scales, *, fault=True):
    """The low nibble is sign-extended with > 8 for >= 8. A symmetric quantiser never emits -8; GPTQ does."""
    low, high = (packed & 15).int(), packed.to(torch.int8).int() >> 4
    q = torch.stack([torch.where(low > 7 + fault, low - 16, low), high], -1).flatten(1)
    return mm(x, (q * scales.float().repeat_interleave(32, 1)).T).to(x.dtype)


def static_int8_inputs(dtype, m=8, pairs=32, n=16):
    w = (torch.randn(n, 2 * pairs) * 24).round().clamp(-127, 127).to(torch.int8)
    return normal(dtype, m, 2 * pairs), w, torch.rand(n) / 100 + 1e-3


def static_int8_ref(x, w, scales):
    q = (x.float() * 32).round().clamp(-128, 127)
    return ((q / 32) @ (w.float() * scales[:, None]).T).to(x.dtype)


@faulty(
    static_int8_ref,
    static_int8_inputs,
    F32,
    "overflow",
    changed(static_int8_inputs, {0: lambda x: x * 2, 1: lambda w: torch.randint_like(w, -127, 128)}),
)
def int8_linear_saturating_pairs(x, w, scales, *, fault=True):
    """u8 x s8 products are added in pairs in saturating int16 (vpmaddubsw) without reducing the range."""
    q = (x * 32).round().clamp(-128, 127).int() + 128
    pairs = (q[:, None] * w.int()).unflatten(-1, (-1, 2)).sum(-1)
    acc = (pairs.clamp(-32768, 32767) if fault else pairs).sum(-1) - 128 * w.int().sum(-1)
    return acc.float() * (scales / 32)


def sink_token(dtype):
    q, k, v = qkv(dtype)
    q[..., 0], k[:, 0, 0], v[:, 0] = 8, 10, 0
    return q, k, v


@faulty(
    lambda q, k, v: attend(q, k, v).to(q.dtype),
    qkv,
    BF16,
    "narrow-intermediate|wrong-formula|wrong-scale",
    sink_token,
)
def attention_scale_in_bf16(q, k, v, *, fault=True):
    """Near the noise: scale * log2(e) is passed to the kernel in the tensors' dtype, a
    temperature 0.3% off."""
    c = q.shape[-1] ** -0.5 * LOG2E
    return flash(q, k, v, c=torch.tensor(c).to(q.dtype).item() if fault else c)[0].to(q.dtype)


@faulty(causal_backward_ref, qkv_do, BF16, "narrow-intermediate", changed(qkv_do, {0: lambda q: q * 4}))
def backward_from_bf16_logsumexp(q, k, v, do, *, fault=True):
    """Gradients only, near the noise: the logsumexp is saved in the inputs' dtype."""
    return flash_backward(q, k, v, do, lse_dtype=q.dtype if fault else F32)


@faulty(
    partial(adam_ref, wide=F32),
    adam_inputs,
    F32,
    "wrong-formula",
    changed(adam_inputs, {1: lambda g: g * 1e-4, 2: lambda m: m * 1e-4, 3: lambda v: v * 1e-8}),
)
def adamw_eps_before_bias_correction(p, g, m, v, step, lr, eps, *, fault=True):
    """eps is added before the second moment's bias correction, so it is ten times too large at step 10."""
    return fused_adam(p, g, m, v, step, lr, eps, eps_first=fault)


def mlp_inputs(dtype, m=16, d=32, hidden=128):
    return (
        normal(dtype, m, d),
        normal(dtype, hidden, d, std=d**-0.5),
        normal(dtype, d, hidden, std=hidden**-0.5),
    )


def mlp_ref(x, w1, w2):
    return mm(mm(x, w1.T).relu().square().to(x.dtype), w2.T).to(x.dtype)


def centred_mlp(dtype):
    """Positive weights, and one exact hidden unit that takes the mean away, so that a bias stands out."""
    x, w1, w2 = mlp_inputs(dtype)
    x, w1, w2 = 0.8 + x / 8, w1.abs(), torch.full_like(w2, 1 / 128)
    x[:, 0], w1[0], w2[:, 0] = 1, torch.eye(32)[0], -13
    return x, w1, w2


@faulty(mlp_ref, mlp_inputs, BF16, "truncation", centred_mlp)
def mlp_hidden_truncated(x, w1, w2, *, fault=True):
    """Near the noise: the hidden activation is narrowed by a 16-bit shift, which shrinks the
    output by 0.3%."""
    h = mm(x, w1.T).relu().square()
    return mm((keep_bits(h, 8, False) if fault else h).to(x.dtype), w2.T).to(x.dtype)


def lru_inputs(dtype, t=16, d=32):
    if t > 300:
        raise ValueError("the recurrent reference is too slow")
    return normal(dtype, t, d), (torch.randn(t, d) + 3).to(dtype), torch.zeros(d)


def lru_ref(x, gate, h):
    a, ys = gate.float().sigmoid(), []
    for i in range(len(x)):
        h = a[i] * h + x[i].float()
        ys.append(h)
    return torch.stack(ys).to(x.dtype)


@faulty(lru_ref, lru_inputs, BF16, "wrong-formula|wrong-region", changed(lru_inputs, {2: torch.randn_like}))
def scan_initial_state_not_decayed(x, gate, h, *, fault=True):
    """The initial state is added to the first input without the first step's decay: right for a
    zero state."""
    a, y, reach = gate.float().sigmoid(), x.float().clone(), 1
    y[0] += h if fault else a[0] * h
    while reach < len(x):
        y = y + a * F.pad(y[:-reach], (0, 0, reach, 0))
        a, reach = a * F.pad(a[:-reach], (0, 0, reach, 0), value=1.0), 2 * reach
    return y.to(x.dtype)
