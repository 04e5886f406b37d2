"""Liger's wheel has no references. These are the PyTorch ops and model layers that its kernels replace."""

import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

from libraries.rows import Row, normal, trained

TOKENS, WIDTH, VOCABULARY, EPS = 24, 200, 500, 1e-6
X, W = (TOKENS, WIDTH), (WIDTH,)


def normalised(x):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)


def llama_norm(x, weight):
    return weight * normalised(x).to(x.dtype)


def poly_norm(x, weight, bias):
    wide = x.float()
    return (sum(w * normalised(wide**n) for w, n in zip(weight, (3, 2, 1), strict=True)) + bias).to(x.dtype)


def rope(q, k, cos, sin):
    def turned(x):
        low, high = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

    return turned(q), turned(k)


def rope_inputs(dtype):
    angles = (torch.arange(TOKENS)[:, None] * 1e4 ** -(torch.arange(32) / 32)).repeat(1, 2)[None]
    q, k = (torch.randn(1, TOKENS, heads, 64).to(dtype).transpose(1, 2) for heads in (4, 2))
    return *trained(q, k), angles.cos().to(dtype), angles.sin().to(dtype)


def labels():
    return torch.randint(VOCABULARY, (TOKENS,)).index_fill(0, torch.tensor([3, 17]), -100)


def logits_inputs(dtype):
    return (2 * torch.randn(TOKENS, VOCABULARY)).to(dtype), labels()


def head_inputs(dtype):
    return torch.randn(X).to(dtype), (torch.randn(VOCABULARY, WIDTH) / WIDTH**0.5).to(dtype), labels()


def distributions(first, second):
    def inputs(dtype):
        p, q = (form(torch.randn(TOKENS, 100), -1).to(dtype) for form in (first, second))
        return *trained(p), q

    return inputs


def jsd(log_q, log_p):
    log_q, log_p, dtype = log_q.float(), log_p.float(), log_q.dtype
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    both = log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)
    return (both.sum() / (2 * len(both))).to(dtype)


def sparsemax(x):
    ordered = x.float().sort(-1, descending=True).values
    threshold = ((ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)).amax(-1, keepdim=True)
    return (x.float() - threshold).clamp(min=0).to(x.dtype)


def neighbourhood_attention(q, k, v):
    places = torch.arange(q.shape[-2])
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill((places - places[:, None]).abs() > 3, -torch.inf)
    return scores.softmax(-1) @ v


ANY_DTYPE = {"check_dtype": False}
# It leaves their gradient there.
LOGITS_AS_SCRATCH = {"overwrites": [0]}
ROWS = [
    Row("rms_norm", lambda x, w: liger.liger_rms_norm(x, w, EPS), llama_norm, normal(X, W)),
    Row(
        "rms_norm, gemma",
        lambda x, w: liger.liger_rms_norm(x, w, EPS, 1.0, "gemma"),
        lambda x, w: (normalised(x) * (1 + w.float())).to(x.dtype),
        normal(X, W),
    ),
    Row(
        "fused_add_rms_norm",
        lambda x, residual, w: liger.liger_fused_add_rms_norm(x, residual, w, EPS),
        lambda x, residual, w: (llama_norm(total := x + residual, w), total),
        normal(X, X, W),
    ),
    Row(
        "layer_norm",
        lambda x, w, b: liger.liger_layer_norm(x, w, b, EPS),
        lambda x, w, b: F.layer_norm(x, W, w, b, EPS),
        normal(X, W, W),
    ),
    Row(
        "group_norm",
        lambda x, w, b: liger.liger_group_norm(x, w, b, 12, 3, EPS),
        lambda x, w, b: F.group_norm(x, 3, w, b, EPS),
        normal((2, 12, 100), (12,), (12,)),
        bugs={"float16": "The gradients of the weight and the bias go through bfloat16."},
    ),
    Row("poly_norm", lambda x, w, b: liger.liger_poly_norm(x, w, b, EPS), poly_norm, normal(X, (3,), ())),
    Row(
        "dyt",
        liger.liger_dyt,
        lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
        normal(X, (1,), W, W),
        # Its backward pass asks the GPU for its size.
        gradients=False,
    ),
    Row(
        "swiglu",
        liger.liger_swiglu,
        lambda a, b: F.silu(a) * b,
        normal(X, X),
        options={"overwrites": ["a", "b"]},
    ),
    Row(
        "geglu",
        liger.liger_geglu,
        lambda a, b: F.gelu(a, approximate="tanh") * b,
        normal(X, X),
        options={"overwrites": ["a", "b"]},
    ),
    Row("relu_squared", liger.liger_relu_squared, lambda x: x.relu().square(), normal(X)),
    Row("rope", liger.liger_rope, rope, rope_inputs, options={"overwrites": ["q", "k"]}),
    Row("softmax", liger.liger_softmax, lambda x: x.softmax(-1), normal(X)),
    Row("sparsemax", liger.liger_sparsemax, sparsemax, normal(X)),
    Row(
        "cross_entropy", liger.liger_cross_entropy, F.cross_entropy, logits_inputs, options=LOGITS_AS_SCRATCH
    ),
    Row(
        "cross_entropy, smoothed and capped",
        lambda x, y: liger.liger_cross_entropy(x, y, label_smoothing=0.1, softcap=30.0),
        lambda x, y: F.cross_entropy(30 * torch.tanh(x.float() / 30), y, label_smoothing=0.1).to(x.dtype),
        logits_inputs,
        options=LOGITS_AS_SCRATCH,
    ),
    Row(
        "fused_linear_cross_entropy",
        liger.liger_fused_linear_cross_entropy,
        lambda x, w, y: F.cross_entropy(F.linear(x, w).float(), y),
        head_inputs,
    ),
    Row(
        "kl_div",
        lambda x, y: liger.liger_kl_div(x, y, reduction="batchmean"),
        lambda x, y: F.kl_div(x, y, reduction="batchmean"),
        distributions(torch.log_softmax, torch.softmax),
        options=ANY_DTYPE,
    ),
    Row("jsd", liger.liger_jsd, jsd, distributions(torch.log_softmax, torch.log_softmax), options=ANY_DTYPE),
    Row(
        "tvd",
        lambda p, q: liger.liger_tvd(p, q, reduction="batchmean"),
        lambda p, q: (p - q).abs().sum() / (2 * len(p)),
        distributions(torch.softmax, torch.softmax),
        options=ANY_DTYPE,
    ),
    Row(
        "neighborhood_attention",
        liger.liger_fused_neighborhood_attention,
        neighbourhood_attention,
        normal(*[(1, 2, 48, 32)] * 3),
    ),
]
