"""`check` on references as people write them: in place, as modules, with branches and with custom ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from check_support import BF16, F16, F32, FP8, in_float32, matrices, randn, tells_apart, verdict
from torch import nn

import ulprit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
