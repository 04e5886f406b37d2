"""`check` on references as people write them: an honest kernel passes, and a faulty one is caught."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ulprit

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seeded_and_undiagnosed(monkeypatch):
    """These tests are about verdicts, and naming a cause takes ten times as long."""
    monkeypatch.setattr("ulprit._diagnosis.diagnosed", lambda *given: given[-1].report)
    torch.manual_seed(0)


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def verdict(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, **options).verdict


def tells_apart(reference, honest, faulty, *args, **options):
    ulprit.check(honest, reference, args, **options)
    report = ulprit.check(faulty, reference, args, raise_exception=False, **options)
    assert report.verdict == "bug", report
    return report


def in_float32(function):
    """The honest kernel that keeps every intermediate wide."""

    def kernel(*args):
        dtype = args[0].dtype
        result = function(*(a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
        return torch.utils._pytree.tree_map(lambda y: y.to(dtype) if y.is_floating_point() else y, result)

    return kernel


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


def matrices(d, *shapes):
    return tuple(randn(*shape, dtype=d) for shape in shapes)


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


def test_writes_through_views():
    def reference(x):
        y = x * 3
        y[:, ::2].exp_()
        y.t()[1].add_(y[:, 0])
        y.view(-1)[:4] = 0.1
        torch.mul(y[2], y[3], out=y[4])
        return y.unsqueeze_(0)

    def faulty(x):
        y = reference(x)
        y[0, 5:, 1] = x[5:, 1] * 3
        return y

    tells_apart(reference, in_float32(reference), faulty, randn(8, 8))


def test_arguments_changed_in_place_are_judged():
    def reference(x, residual):
        residual += x
        x.copy_(F.rms_norm(residual, (32,), eps=1e-6))

    def honest(x, residual):
        total = x.float() + residual
        residual.copy_(total)
        x.copy_(total * (total.square().mean(-1, True) + 1e-6).rsqrt())

    report = tells_apart(reference, honest, lambda x, r: honest(x, r.clone()), randn(8, 32), randn(8, 32))
    assert {o.name: o.verdict for o in report.outputs} == {"argument 0": "rounding", "argument 1": "bug"}


def test_a_cache_is_judged_where_it_is_not_written_too():
    def reference(cache, slots, x):
        cache[slots] = x * 0.3

    def faulty(cache, slots, x):
        reference(cache, slots, x)
        cache[0, 0] = 0

    tells_apart(reference, reference, faulty, randn(16, 8), torch.tensor([3, 9]), randn(2, 8))


def test_arguments_that_share_memory():
    def reference(a, b):
        a.mul_(1.3)
        return a[:4] + b

    x = randn(8, 8)
    tells_apart(reference, reference, lambda a, b: reference(a, b.clone()), x, x[4:])


def test_optimizer_step():
    def step(p, grad, eps=1e-3, foreach=True, fused=False):
        p.grad = grad
        torch.optim.AdamW([p], lr=0.1, eps=eps, foreach=foreach, fused=fused).step()

    args = randn(64, dtype=F32), randn(64, dtype=F32)
    tells_apart(
        step, lambda p, g: step(p, g, foreach=False, fused=True), lambda p, g: step(p, g, 1e-4), *args
    )


def test_module_with_parameters_and_buffers():
    def network():
        torch.manual_seed(1)
        return nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(10, 5)).half()

    module, x = network(), randn(4, 3, 12, dtype=F16)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    tells_apart(module, lambda x: network().float()(x.float()).half(), network().eval(), x)
    ulprit.check(module, module, (x,), gradients=True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in module.parameters())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True),
        lambda: nn.LSTM(16, 8, batch_first=True),
        lambda: nn.GRU(16, 8, bidirectional=True),
    ],
    ids=["transformer", "lstm", "gru"],
)
def test_library_modules(make, grad):
    module = make().eval()
    with torch.set_grad_enabled(grad):
        report = tells_apart(module, module, lambda x: module(x.half().float()), randn(2, 5, 16, dtype=F32))
    assert not report.notes


def test_nested_outputs_keywords_and_plain_arguments():
    def reference(x, dims, *, scale, extra, mode="sum", wrong=1):
        total = getattr(x * scale, mode)(dims)
        return {"total": total, "parts": [x.exp(), (extra["bias"] * wrong + x, None)], "rank": x.ndim}

    def honest(*args, **kwargs):
        return dict(reversed(reference(*args, **kwargs).items()))

    kwargs = {"scale": 0.3, "extra": {"bias": randn(8)}, "mode": "mean"}
    report = tells_apart(
        reference, honest, lambda *a, **k: reference(*a, **k, wrong=-1), randn(4, 6, 8), (0, 1), kwargs=kwargs
    )
    assert [o.name for o in report.outputs if o.verdict == "bug"] == ["output parts[1][0]"]


def test_int8_quantization_may_flip_a_tie_but_not_truncate():
    def quantize(x, divide=torch.div, rounded=torch.round):
        scale = x.float().abs().amax(-1, True) / 127
        return rounded(divide(x.float(), scale)).clamp(-128, 127).to(torch.int8), scale

    x = randn(64, 64)
    x[:, 0], x[:, 1] = 7, 3.5
    honest = lambda x: quantize(x, lambda a, b: a * (1 / b))  # noqa: E731
    tells_apart(quantize, honest, lambda x: quantize(x, rounded=torch.trunc), x)


def test_integer_arithmetic_is_exact():
    big = torch.arange(8) + 2**60
    tells_apart(lambda x: x * 3, lambda x: x + x + x, lambda x: x * 3 + (x % 8 == 5), big)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_fp8_output(dtype):
    top = torch.finfo(dtype).max

    def quantize(x, limit=top):
        scale = x.abs().amax(-1, True).float() / top
        return (x / scale).clamp(-limit, limit).to(dtype), scale

    def honest(x):
        scale = x.abs().amax(-1, True).float() * (1 / top)
        return (x * (1 / scale)).clamp(-top, top).to(dtype), scale

    tells_apart(quantize, honest, lambda x: quantize(x, top / 2), randn(32, 128))


def test_fp8_input():
    a, b, scale = randn(16, 64, dtype=FP8), randn(16, 64, dtype=FP8).t(), torch.tensor(0.3)

    def reference(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=BF16)

    def honest(a, b, scale):
        return ((a.float() * scale) @ (b.float() * scale)).bfloat16()

    tells_apart(reference, honest, lambda a, b, s: honest(a, b, s * 1.01), a, b, scale)


def test_packed_fp4_output():
    def pack(x, divide=torch.div, low=0):
        y = divide(x.float(), x.float().abs().amax(-1, True) / 6)
        codes = torch.bucketize(y.abs(), torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])) + 8 * (y < 0)
        return (codes[:, low::2] | codes[:, 1 - low :: 2] << 4).byte().view(torch.float4_e2m1fn_x2)

    tells_apart(pack, lambda x: pack(x, lambda a, b: a * (1 / b)), lambda x: pack(x, low=1), randn(64, 32))


def test_bit_views():
    def scaled(x, mask=0x7F800000):
        power = (x.float().abs().amax(-1, True) / 3).view(torch.int32).bitwise_and(mask).view(F32)
        return (x / power).to(x.dtype), (power.view(torch.int32) >> 23).byte().view(torch.float8_e8m0fnu)

    def honest(x):
        power = (x.double().abs().amax(-1, True) / 3).log2().floor().exp2()
        return (x / power).to(x.dtype), power.to(torch.float8_e8m0fnu)

    tells_apart(scaled, honest, lambda x: scaled(x, 0x7FC00000), randn(64, 32))


def test_topk_may_break_ties_either_way():
    def from_the_end(x):
        values, indices = x.flip(-1).sort(dim=-1, descending=True, stable=True)
        return values[:, :4], x.shape[-1] - 1 - indices[:, :4]

    def faulty(x):
        values, indices = x.topk(5)
        return values[:, :4], indices[:, [0, 1, 2, 4]]

    x = (randn(32, 40) * 4).round()
    assert not torch.equal(from_the_end(x)[1], x.topk(4).indices)
    tells_apart(lambda x: x.topk(4), from_the_end, faulty, x)


def test_router_may_flip_a_near_tie():
    def route(x, w, k=2):
        weights, experts = (x @ w).softmax(-1).topk(k)
        return (weights / weights.sum(-1, True))[:, :2], experts[:, :2]

    args = randn(256, 32), randn(32, 8) / 8
    assert not torch.equal(route(*args)[1], in_float32(route)(*args)[1])
    tells_apart(route, in_float32(route), lambda x, w: route(x, w, 3), *args)


def test_fft():
    def by_matrix(x, sign=-1):
        turns = torch.arange(25.0).double()[None] * torch.arange(48)[:, None] / 48
        return x.cfloat() @ (sign * 2j * math.pi * turns).exp().cfloat()

    tells_apart(torch.fft.rfft, by_matrix, lambda x: by_matrix(x, 1), randn(4, 48, dtype=F32))


def test_fft_convolution():
    def reference(x, w, n=64):
        return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(w, n), n)[:, :32]

    def direct(x, w):
        return F.conv1d(F.pad(x, (31, 0))[:, None], w.flip(0)[None, None])[:, 0]

    tells_apart(reference, direct, lambda x, w: reference(x, w, 62), *matrices(F32, (4, 32), (32,)))


def test_complex_arguments():
    def honest(a, b, sign=1):
        return torch.complex(a.real @ b.real + sign * a.imag @ b.imag, a.imag @ b.real - a.real @ b.imag)

    a, b = torch.randn(2, 16, 16, dtype=torch.complex64)
    tells_apart(lambda a, b: a @ b.conj(), honest, lambda a, b: honest(a, b, -1), a, b)
    tells_apart(lambda a, b: a @ b, lambda a, b: (b.T @ a.T).T, lambda a, b: a @ b.conj(), a, b.conj())


@pytest.mark.parametrize("how", ["backward", "grad", "vjp"])
def test_backward_inside_the_reference(how):
    def forward(x):
        return F.layer_norm(x, (32,))

    def reference(x, grad):
        if how == "vjp":
            return torch.func.vjp(forward, x)[1](grad)[0]
        y = forward(x.requires_grad_())
        if how == "grad":
            return torch.autograd.grad(y, x, grad)[0]
        y.backward(grad)
        return x.grad

    def kernel(x, grad, keep=1):
        y, rstd = forward(x), (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
        return (grad - keep * grad.mean(-1, True) - y * (grad * y).mean(-1, True)) * rstd

    faulty = in_float32(lambda x, grad: kernel(x, grad, 0))
    tells_apart(reference, in_float32(kernel), faulty, randn(8, 32), randn(8, 32))


def test_vmap():
    reference = torch.vmap(lambda x: x.softmax(0) @ x)
    tells_apart(reference, lambda x: (x.softmax(1) * x).sum(1), lambda x: x.amax(1), randn(8, 32, dtype=F32))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    w = randn(24, 64, dtype=F32).requires_grad_()

    def layer(x):
        return F.linear(x, w).relu()

    def honest(x):
        with torch.autocast("cpu", enabled=False):
            return layer(x).bfloat16()

    reference = torch.autocast("cpu", BF16)(layer) if inside else layer
    with torch.autocast("cpu", BF16, enabled=not inside):
        tells_apart(reference, honest, lambda x: honest(x * 1.03), randn(16, 64, dtype=F32))


def test_item():
    def reference(x):
        return x / x.float().square().mean().sqrt().item()

    tells_apart(reference, in_float32(reference), lambda x: x / x.float().abs().mean().item(), randn(256))


def test_python_number_as_output():
    tells_apart(
        lambda x: x.sum().item(), lambda x: x.flip(0).sum().item(), lambda x: x[1:].sum().item(), randn(9)
    )


def test_a_branch_may_go_either_way_at_its_edge_only():
    def reference(x, limit):
        return x * 2 if (x * 1.1).sum() > limit else x * 3

    x = randn(64).abs()
    edge = float((x.double() * 1.1).sum())
    for factor in (2, 3):
        assert verdict(lambda x, _, factor=factor: x * factor, reference, x, edge) != "bug"
    tells_apart(reference, lambda x, _: x * 2, lambda x, _: x * 3, x, edge / 2)


def test_experts_chosen_by_the_data():
    def reference(x, router, experts, count=3):
        chosen, out = (x @ router).argmax(-1), torch.zeros_like(x)
        for i in range(count):
            if (mask := chosen == i).any():
                out[mask] = x[mask] @ experts[i]
        return out

    def honest(x, router, experts):
        return torch.einsum("ti,tij->tj", x, experts[(x @ router).argmax(-1)])

    args = matrices(BF16, (24, 16), (16, 3), (3, 16, 16))
    tells_apart(reference, in_float32(honest), lambda *a: reference(*a, count=2), *args)


def test_lengths_read_from_a_tensor():
    def reference(x, lengths, extra=0):
        return torch.stack([row[: n + extra].mean(0) for row, n in zip(x, lengths.tolist(), strict=True)])

    args = randn(3, 9, 16), torch.tensor([2, 7, 5])
    tells_apart(reference, in_float32(reference), lambda x, n: reference(x, n, 1), *args)


def test_floats_read_into_a_list():
    def reference(x, scales):
        return torch.stack([row * scale for row, scale in zip(x, scales.exp().tolist(), strict=True)])

    honest = in_float32(lambda x, scales: x * scales.exp()[:, None])
    tells_apart(reference, honest, lambda x, scales: x * scales.exp2()[:, None], randn(4, 32), randn(4))


@torch.library.custom_op("ulprit_test::gate", mutates_args=())
def gate(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


@torch.library.custom_op("ulprit_test::gate_into", mutates_args=("out",))
def gate_into(x: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(x, x.sigmoid(), out=out)


def test_custom_ops_are_opened():
    def through_out(x):
        gate_into(x, out := torch.empty_like(x))
        return out

    for reference in (gate, through_out):
        tells_apart(reference, F.silu, F.gelu, randn(256))


def test_a_result_that_no_sign_of_a_factorisation_changes():
    def orthogonalise(x):
        left, _, right = torch.linalg.svd(x, full_matrices=False)
        return left @ right

    x = randn(12, 6, dtype=F32)
    tells_apart(orthogonalise, lambda x: orthogonalise(x.T).T, lambda x: orthogonalise(x.half().float()), x)
    tells_apart(torch.linalg.svdvals, lambda x: torch.linalg.svdvals(x.T), lambda x: x.norm(dim=0), x)
    report = ulprit.check(torch.linalg.qr, torch.linalg.qr, (x,), raise_exception=False)
    assert report.verdict == "inconclusive" and "up to a sign" in report.summary


def test_cut_offs_and_steps_are_those_of_the_real_dtype():
    x = randn(8, 3, dtype=F32) @ randn(3, 8, dtype=F32)
    tells_apart(torch.linalg.pinv, torch.linalg.pinv, lambda x: torch.linalg.pinv(x, rtol=1e-15), x)
    tells_apart(torch.nextafter, torch.nextafter, lambda a, b: a.nextafter(-b), randn(64), randn(64))


def test_whole_powers_of_negative_numbers():
    args = -randn(64, dtype=F32).abs(), torch.arange(64.0) % 4
    tells_apart(torch.pow, lambda x, n: x.double().pow(n).float(), lambda x, n: x.abs().pow(n), *args)


def test_pytorchs_own_gelu_passes_where_its_erf_is_weakest():
    x = torch.cat([torch.linspace(-3.6, -2.8, 1 << 14), torch.randn(1 << 14)])
    tells_apart(F.gelu, F.gelu, nn.GELU("tanh"), x)


def test_a_running_sum_may_start_at_the_bias():
    def from_the_bias(x, w, b, dtype=torch.float32):
        total = b.expand(len(x), -1).to(dtype)
        for column, row in zip(x.T, w, strict=True):
            total = (total + column[:, None] * row).to(dtype)
        return total.float()

    args = torch.randn(8, 768), torch.randn(768, 64) / 500, torch.randn(64)
    narrow = lambda *args: from_the_bias(*args, torch.float16)  # noqa: E731
    tells_apart(lambda x, w, b: torch.addmm(b, x, w), from_the_bias, narrow, *args)


def test_gelu_by_the_usual_approximations():
    def written(x):
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    def by_sigmoid(x):
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))

    x = randn(20000, dtype=F32)
    tells_apart(written, F.gelu, by_sigmoid, x)
    tells_apart(nn.GELU("tanh"), by_sigmoid, F.gelu, x)


def test_batch_norm_folded_into_a_scale_and_a_shift():
    def reference(x, mean, variance):
        return F.batch_norm(x, mean, variance)

    def folded(x, mean, variance, eps=1e-5):
        scale = (variance + eps).rsqrt()
        return torch.addcmul(-mean * scale, x, scale)

    args = randn(64, 8, dtype=F32) + 5, randn(8, dtype=F32) + 5, torch.rand(8)
    tells_apart(reference, folded, lambda *a: folded(*a, eps=0), *args)


def test_a_product_whose_terms_grow_in_step():
    def one_by_one(x, w):
        return torch.from_numpy((x[:, None] * w.T).numpy().cumsum(-1)[..., -1])

    x = 100 + torch.arange(2049.0) * torch.arange(1, 65)[:, None] / 2**15
    w = 50 + torch.rand(3, 8).repeat(683, 1)
    tells_apart(torch.mm, one_by_one, lambda x, w: x[:, 1:] @ w[1:], x, w)


def test_a_tensor_built_from_a_list_of_tensors():
    def reference(x):
        return torch.tensor([row.sum() for row in x]) - 64

    x = 1 + randn(32, 64) / 8
    tells_apart(reference, in_float32(reference), lambda x: reference(x[:, 2:]), x)


def test_grouped_matmul():
    def loop(x, w, ends, first=0):
        return torch.cat([x[: ends[0] + first] @ w[0], x[ends[0] + first :] @ w[1]])

    args = randn(24, 32), randn(2, 32, 16), torch.tensor([8, 24], dtype=torch.int32)
    tells_apart(torch._grouped_mm, loop, lambda *a: loop(*a, first=1), *args)


def test_fake_quantization():
    def reference(x, scale):
        return torch.fake_quantize_per_channel_affine(x, scale, torch.zeros(8, dtype=torch.int32), 0, -8, 7)

    def kernel(x, scale, low=-8):
        return (x / scale[:, None]).round().clamp(low, 7) * scale[:, None]

    scale = torch.rand(8) + 0.1
    x = scale[:, None] * (torch.arange(-20, 20) / 2)
    tells_apart(reference, kernel, lambda *a: kernel(*a, low=-7), x, scale)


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


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_gradient_of_a_maximum_of_rounded_values(dtype):
    def reference(x, held=False):
        y = x.exp()
        return y / (y.detach() if held else y).amax(-1, keepdim=True)

    faulty = in_float32(lambda x: reference(x, held=True))
    tells_apart(reference, in_float32(reference), faulty, randn(16, 32, dtype=dtype), gradients=True)


def test_a_flipped_code_next_to_a_clamp():
    def quantize(x, scale, divide=torch.div, top=7):
        return divide(x, scale).round().clamp(-8, top).to(torch.int8)

    scale = torch.rand(64, 1) + 0.1
    x = scale * torch.arange(-9.5, 9, 0.25)
    honest = lambda *a: quantize(*a, lambda a, b: a * (1 / b))  # noqa: E731
    tells_apart(quantize, honest, lambda *a: quantize(*a, top=6), x, scale)


def test_attention_backward_from_a_saved_logsumexp():
    q, k, v = matrices(F32, *[(1, 2, 24, 16)] * 3)
    fused = F.scaled_dot_product_attention
    tells_apart(fused, fused, lambda *a: fused(*a, scale=0.2501), 6 * q, 6 * k, v, gradients=True)


def test_resize_backward_with_coordinates_in_float32():
    def resize(x):
        return F.interpolate(x, (3, 701), mode="bicubic")

    x = randn(1, 1, 2, 500, dtype=F32)
    tells_apart(resize, resize, lambda x: resize(x.half().float()), x, gradients=True)


def test_any_place_of_the_mode_will_do():
    def first_place(x, shift=0):
        values = x.mode(-1).values
        return values, (x == values[:, None]).int().argmax(-1) + shift

    x = randn(16, 40, dtype=F32)
    x[:, 3] = x[:, 20]
    tells_apart(lambda x: x.mode(-1), first_place, lambda x: first_place(x, 1), x)


def test_a_cast_to_integers_may_see_a_value_that_was_rounded_up():
    def reference(x):
        return (x * 25).to(torch.int8)

    x = randn(64, 64).clamp(-5, 5)
    ulprit.check(reference, reference, (x,))
    tells_apart(reference, in_float32(reference), lambda x: (x * 25).round().to(torch.int8), x)


def test_a_weight_gradient_that_cancels_across_the_batch():
    def reference(grad, x):
        return torch.nn.grad.conv2d_weight(x, (8, 8, 1, 1), grad)

    def one_by_one(grad, x):
        terms = torch.einsum("nohw,nihw->oinhw", grad, x).flatten(2)
        return torch.from_numpy(terms.numpy().cumsum(-1)[..., -1:, None])

    grad = torch.randn(4, 8, 1, 1)
    grad, x = (grad - grad.mean(0)).repeat(1, 1, 32, 32), 1 + torch.rand(4, 8, 32, 32)
    tells_apart(reference, one_by_one, lambda grad, x: reference(grad, x.half().float()), grad, x)


def test_an_op_without_a_rule_still_convicts_a_clear_error():
    def reference(x):
        return x.logcumsumexp(-1)

    report = tells_apart(reference, in_float32(reference), lambda x: reference(x) * 0.95, randn(4, 50))
    assert "logcumsumexp is an estimate" in report.notes[0]
