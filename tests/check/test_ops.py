"""`check` on the common ops and their gradients: an honest kernel passes, and a faulty one is caught."""

import math

import pytest
import torch
import torch.nn.functional as F
from check_support import BF16, F16, F32, in_float32, matrices, randn, tells_apart

import ulprit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attention(q, k, v, causal=True, shift=1):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(shift)
    return (scores.masked_fill(future, -math.inf) if causal else scores).softmax(-1) @ v


def rotate(x, sign=1):
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(half) / half)
    a, b, cos, sin = x[:, :half], x[:, half:], angles.cos().to(x.dtype), sign * angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def decay(x, gate, keep=1.0):
    state, rows = torch.zeros_like(x[0]), []
    for row, g in zip(x, gate.sigmoid(), strict=True):
        state = keep * g * state + row
        rows.append(state)
    return torch.stack(rows)


def narrow_sum(x):
    total = torch.zeros_like(x[..., 0])
    for column in x.unbind(-1):
        total = total + column
    return total


def narrow_index_add(x, index):
    out = x.new_zeros(4, x.shape[1])
    for row, i in zip(x, index, strict=True):
        out[i] += row
    return out


# name: (inputs for a dtype, the reference, a faulty kernel)
OPS = {
    "linear": (
        lambda d: matrices(d, (16, 96), (24, 96), (24,)),
        F.linear,
        lambda x, w, b: F.linear(x[:, :-1], w[:, :-1], b),
    ),
    "einsum": (
        lambda d: matrices(d, (3, 8, 8), (3, 8, 8)),
        lambda a, b: torch.einsum("bij,bkj->bik", a, b),
        lambda a, b: a @ b,
    ),
    "conv2d": (
        lambda d: matrices(d, (2, 4, 9, 9), (6, 2, 3, 3), (6,)),
        lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=2),
        lambda x, w, b: F.conv2d(F.pad(x, (1, 1, 1, 1), "replicate"), w, b, groups=2),
    ),
    "conv_transpose1d": (
        lambda d: matrices(d, (2, 4, 17), (4, 3, 3)),
        lambda x, w: F.conv_transpose1d(x, w, stride=2),
        lambda x, w: F.conv_transpose1d(x, w.flip(-1), stride=2),
    ),
    "fused attention": (
        lambda d: matrices(d, *[(1, 2, 24, 16)] * 3),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda q, k, v: attention(q, k, v, shift=2),
    ),
    "grouped attention": (
        lambda d: matrices(d, (1, 4, 12, 16), (1, 2, 20, 16), (1, 2, 20, 16)),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        lambda q, k, v: attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), causal=False),
    ),
    "written attention": (
        lambda d: matrices(d, *[(2, 24, 16)] * 3),
        attention,
        lambda q, k, v: attention(q * 1.1, k, v),
    ),
    "layer_norm": (
        lambda d: matrices(d, (16, 32), (32,), (32,)),
        lambda x, w, b: F.layer_norm(x, (32,), w, b),
        in_float32(lambda x, w, b: (x - x.mean(-1, True)) / x.std(-1, keepdim=True) * w + b),
    ),
    "rms_norm": (
        lambda d: (randn(16, 64, dtype=d) / 100, randn(64, dtype=d)),
        lambda x, w: F.rms_norm(x, (64,), w, 1e-5),
        lambda x, w: F.rms_norm(x, (64,), w, 1e-6),
    ),
    "group_norm": (
        lambda d: matrices(d, (2, 8, 25)),
        lambda x: F.group_norm(x, 4),
        lambda x: F.group_norm(x, 2),
    ),
    "batch_norm": (
        lambda d: matrices(d, (8, 6, 5)),
        lambda x: F.batch_norm(x, None, None, training=True),
        lambda x: F.instance_norm(x),
    ),
    "log_softmax": (
        lambda d: matrices(d, (8, 33)),
        lambda x: x.log_softmax(-1),
        lambda x: x - x[:, :32].logsumexp(-1, True),
    ),
    "cross_entropy": (
        lambda d: (randn(32, 20, dtype=d), torch.arange(32) % 5),
        lambda x, y: F.cross_entropy(x, y, ignore_index=0),
        lambda x, y: F.cross_entropy(x, y, ignore_index=0, reduction="sum") / 32,
    ),
    "sum": (
        lambda d: matrices(d, (16, 300)),
        lambda x: x.sum(-1),
        lambda x: narrow_sum(x.half()).to(x.dtype),
    ),
    "cumsum": (lambda d: matrices(d, (4, 200)), lambda x: x.cumsum(-1), lambda x: x.cumsum(-1) - x),
    "cumprod": (
        lambda d: (1 + randn(4, 50, dtype=d) / 8,),
        lambda x: x.cumprod(-1),
        lambda x: torch.cat([part.cumprod(-1) for part in x.split(32, -1)], -1),
    ),
    "logcumsumexp": (
        lambda d: matrices(d, (4, 50)),
        lambda x: x.logcumsumexp(-1),
        lambda x: x.cummax(-1).values,
    ),
    "recurrence": (lambda d: matrices(d, (12, 16), (12, 16)), decay, lambda x, g: decay(x, g, 0.9)),
    "index_add": (
        lambda d: (randn(400, 8, dtype=d), torch.arange(400) % 4),
        lambda x, i: x.new_zeros(4, 8).index_add_(0, i, x),
        lambda x, i: narrow_index_add(x.bfloat16(), i).to(x.dtype),
    ),
    "scatter_add": (
        lambda d: (randn(40, 8, dtype=d), torch.randint(6, (40, 8))),
        lambda x, i: x.new_zeros(6, 8).scatter_add(0, i, x),
        lambda x, i: x.new_zeros(6, 8).scatter(0, i, x),
    ),
    "scatter mean": (
        lambda d: (randn(40, 8, dtype=d), torch.randint(6, (40, 8))),
        lambda x, i: x.new_zeros(6, 8).scatter_reduce(0, i, x, "mean", include_self=False),
        lambda x, i: x.new_zeros(6, 8).scatter_reduce(0, i, x, "mean"),
    ),
    "index_put": (
        lambda d: (randn(40, 8, dtype=d), torch.randint(6, (40,))),
        lambda x, i: x.new_zeros(6, 8).index_put((i,), x, accumulate=True),
        lambda x, i: x.new_zeros(6, 8).index_put((i[1:],), x[1:], accumulate=True),
    ),
    "embedding_bag": (
        lambda d: (randn(30, 8, dtype=d), torch.randint(30, (6, 9))),
        lambda w, i: F.embedding_bag(i, w, mode="mean"),
        lambda w, i: F.embedding_bag(i, w, mode="sum") / 8,
    ),
    "avg_pool2d": (
        lambda d: matrices(d, (2, 3, 9, 9)),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 2, 1),
    ),
    "bilinear resize": (
        lambda d: matrices(d, (1, 2, 9, 9)),
        lambda x: F.interpolate(x, (14, 20), mode="bilinear"),
        lambda x: F.interpolate(x, (14, 20), mode="bilinear", align_corners=True),
    ),
    "rotary": (lambda d: matrices(d, (40, 16)), rotate, lambda x: rotate(x, -1)),
    "swiglu": (
        lambda d: matrices(d, (8, 64), (8, 64)),
        lambda a, b: F.silu(a) * b,
        lambda a, b: F.gelu(a) * b,
    ),
}


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_ops(name, dtype):
    inputs, reference, faulty = OPS[name]
    args = inputs(dtype)
    budget = ulprit.budget(reference, args)
    wide = reference(*(a.double() if a.is_floating_point() else a for a in args)).to(dtype)
    for output in (in_float32(reference)(*args), wide):
        assert (report := budget.judge(output)).ok, report
    # A float16 sum of 300 terms is about as good as one more rounding to bfloat16.
    if (name, dtype) == ("sum", BF16):
        assert budget.judge(faulty(*args)).level == "working-precision"
        budget = ulprit.budget(reference, args, contract=ulprit.Contract(strict=True))
    assert budget.judge(faulty(*args)).verdict == "bug"


@pytest.mark.parametrize("name", OPS)
def test_gradients(name):
    inputs, reference, _ = OPS[name]

    def faulty(x, *rest):
        # The same values, with a quarter of the gradient missing.
        return in_float32(reference)(x.detach() + 0.75 * (x - x.detach()), *rest)

    report = tells_apart(reference, in_float32(reference), faulty, *inputs(F16), gradients=True)
    assert [o.name for o in report.outputs if o.verdict == "bug"] == ["gradient of argument 0"]


@pytest.mark.parametrize(
    "name", ["linear", "fused attention", "layer_norm", "rms_norm", "cross_entropy", "conv2d"]
)
@pytest.mark.parametrize("inside", [False, True])
def test_inference_mode(name, inside):
    inputs, reference, faulty = OPS[name]
    with torch.inference_mode(not inside):
        inner = torch.inference_mode()(reference) if inside else reference
        tells_apart(inner, in_float32(reference), faulty, *inputs(F16))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_higher_order_ops():
    from torch.nn.attention.flex_attention import flex_attention

    def causal(score, batch, head, row, column):
        return torch.where(row >= column, score, -math.inf)

    def branch(x):
        return torch.cond(x.square().sum() > 1, lambda x: x.sin(), lambda x: x.cos(), (x,))

    args = matrices(F16, *[(1, 2, 24, 16)] * 3)
    faulty = OPS["fused attention"][2]
    tells_apart(lambda *a: flex_attention(*a, causal), in_float32(attention), faulty, *args)
    tells_apart(branch, torch.sin, torch.cos, randn(64))
