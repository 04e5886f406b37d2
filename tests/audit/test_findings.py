"""What the audit must find. Where PyTorch is at fault, the test first shows that without ulprit."""

import math

import pytest
import torch
from audit_support import Faulty, audited, brief, line, randn
from torch import nn
from torch.nn import functional

import ulprit

HALF, BFLOAT = torch.float16, torch.bfloat16
aten = torch.ops.aten
both_modes = pytest.mark.parametrize("ranges_only", [False, True])


@both_modes
def test_exponential_zero_that_is_divided_by(ranges_only):
    torch.manual_seed(20)
    with ulprit.audit(ranges_only=ranges_only) as audit:
        noise = torch.empty(8192, dtype=HALF).exponential_()  # draw
        race = torch.full((8192,), 1e-4, dtype=HALF) / noise  # divide
    assert noise[5833] == 0 and race.argmax() == 5833
    assert brief(audit) == [
        ("outside-support", "exponential_", line("draw")),
        ("underflow", "div", line("divide")),
    ]
    draw, division = audit.findings
    assert draw.example.index == division.example.index == (5833,)
    assert division.origin == draw and "ulprit.safe.exponential_" in draw.fix


def test_embedding_backward_is_named_at_its_forward_line():
    weight = randn(10, 8, dtype=BFLOAT).requires_grad_()
    with ulprit.audit() as audit:
        rows = functional.embedding(torch.zeros(4096, dtype=torch.long), weight)  # look up
        rows.sum().backward()
    assert weight.grad[0, 0] == 256
    (finding,) = audit.findings
    assert (finding.op, finding.location) == ("embedding_dense_backward", line("look up"))
    assert finding.backward and (finding.example.got, finding.example.exact, finding.elements) == (
        256,
        4096,
        8,
    )


@pytest.mark.parametrize("spread", [0.25, 0])
def test_embedding_backward_is_a_narrow_accumulator(spread):
    rows = functional.embedding(
        torch.zeros(4096, dtype=torch.long), randn(10, 8, dtype=BFLOAT).requires_grad_()
    )
    (finding,) = audited(rows.backward, 1 + spread * randn(4096, 8, dtype=BFLOAT)).findings
    assert finding.cause == "narrow-accumulator" and "table in float32" in finding.fix


@both_modes
def test_log_softmax_overflows_inside(ranges_only):
    with ulprit.audit(ranges_only=ranges_only) as audit:
        result = functional.log_softmax(torch.zeros(1, 65520, dtype=HALF), -1)  # here
    assert result.isinf().all()
    assert brief(audit) == [("overflow", "_log_softmax", line("here"))]
    assert audit.findings[0].example.exact == pytest.approx(-math.log(65520))


@both_modes
def test_normalize_of_a_zero_row(ranges_only):
    x = randn(4, 8, dtype=HALF)
    assert audited(functional.normalize, x, ranges_only=ranges_only).ok
    x[2] = 0
    with ulprit.audit(ranges_only=ranges_only) as audit:
        result = functional.normalize(x)  # here
    assert result[2].isnan().all()
    assert brief(audit) == [("underflow", "clamp_min", line("here")), ("underflow", "div", line("here"))]
    assert audit.findings[1].origin == audit.findings[0] and audit.findings[0].example.exact == 1e-12


@both_modes
def test_norm_that_squares_300_and_never_shows_a_nan(ranges_only):
    x = torch.full((2, 8), 300.0, dtype=HALF)
    with ulprit.audit(ranges_only=ranges_only) as audit:
        squares = x * x  # square
        result = x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-6)
    assert (result == 0).all()
    assert brief(audit) == [("overflow", "mul", line("square"))]
    example = audit.findings[0].example
    assert (example.got, example.exact, example.inputs) == (math.inf, 90000, (300, 300))


@both_modes
@pytest.mark.parametrize("foreach", [False, True])
def test_float16_adam(foreach, ranges_only):
    weight = nn.Parameter(torch.ones(16, dtype=HALF))
    weight.grad = torch.full_like(weight, 1e-3)
    optimizer = torch.optim.Adam([weight], foreach=foreach)
    with ulprit.audit(ranges_only=ranges_only) as audit:
        optimizer.step()  # step
    assert weight.isinf().all()
    ops = ["_foreach_" * foreach + name for name in ("addcmul_", "add_", "addcdiv_")]
    assert brief(audit) == [("underflow", ops[0], line("step"))] + [
        ("underflow", op, audit.findings[0].location) for op in ops[1:]
    ]
    assert [f.origin for f in audit.findings] == [None, *audit.findings[:2]]


def test_a_nan_is_linked_to_its_origin_across_modules():
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    class Centre(nn.Module):
        def forward(self, x):
            return x - x.mean()

    model = nn.Sequential(nn.Identity(), nn.Sequential(Square(), nn.ReLU()), Centre(), nn.Tanh())
    audit = audited(model, torch.tensor([1.0, 300.0], dtype=HALF))
    assert [(f.cause, f.op, f.module) for f in audit.findings] == [
        ("overflow", "mul", "1.0"),
        ("overflow", "sub", "2"),
    ]
    assert audit.findings[1].origin == audit.findings[0] and math.isnan(audit.findings[1].example.got)


def test_one_flushed_value_is_followed_through_views_and_copies():
    p = torch.tensor([[0.5, 0.25], [1e-9, 0.125]])
    with ulprit.audit() as audit:
        narrow = p.half()  # cast
        moved = torch.cat([narrow.T, narrow.T])[2:].float() * 2
        assert audit.findings == ()
        moved.log()  # log
    assert brief(audit) == [("underflow", "_to_copy", line("cast")), ("underflow", "log", line("log"))]
    assert [f.example.index for f in audit.findings] == [(1, 0), (0, 1)]


def test_a_true_zero_is_not_blamed_on_a_flushed_neighbour():
    with ulprit.audit() as audit:
        narrow = torch.tensor([0.0, 1.0, 1.0, 1e-9]).half()
        torch.ones(2, dtype=HALF) / (narrow * 2)[:2]  # divide
    assert brief(audit) == [("special-values", "div", line("divide"))]


@both_modes
def test_most_of_a_tensor_flushed(ranges_only):
    x = torch.full((100_000,), 1e-9)
    x[:10_000] = 1
    with ulprit.audit(ranges_only=ranges_only) as audit:
        x.half()  # cast
    assert brief(audit) == [("underflow", "_to_copy", line("cast"))] and audit.findings[0].elements == 90_000


def test_an_exponential_that_vanishes_whole_is_no_tail():
    assert brief(audited(torch.exp, torch.full((64,), -20.0, dtype=HALF)))[0][:2] == ("underflow", "exp")


def test_gradients_that_underflow_ask_for_loss_scaling():
    layer, x = nn.Linear(16, 16, dtype=HALF), randn(4, 16, dtype=HALF)
    with ulprit.audit() as audit:
        (layer(x).float().sum() * 1e-9).backward()  # here
    assert brief(audit) == [("underflow", "_to_copy", line("here"))]
    assert audit.findings[0].backward and "GradScaler" in audit.findings[0].fix


@both_modes
def test_fp8_saturation(ranges_only):
    def cast(top):
        torch.tensor([1.0, top]).to(torch.float8_e4m3fn)

    assert audited(cast, 460.0, ranges_only=ranges_only).ok
    (finding,) = audited(cast, 600.0, ranges_only=ranges_only).findings
    assert (finding.cause, finding.dtype, finding.example.exact) == ("overflow", "float8_e4m3fn", 600)


def test_overflow_that_float64_shares():
    assert brief(audited(torch.exp, torch.tensor([1000.0])))[0][:2] == ("overflow", "exp")


def test_row_that_is_masked_whole():
    with ulprit.audit() as audit:
        scores = randn(2, 8).masked_fill(torch.tensor([[True], [False]]), -math.inf)
        scores.softmax(-1).sum()  # softmax
    assert brief(audit) == [("special-values", "_softmax", line("softmax"))]


def test_the_gradient_that_where_does_not_protect():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    with ulprit.audit() as audit:
        y = torch.where(x > 0, x.log(), 0)  # log
        assert audit.findings == ()
        y.sum().backward()
    assert x.grad[0].isnan()
    assert brief(audit) == [("special-values", "div", line("log"))] and audit.findings[0].backward


def test_a_nan_that_is_hidden_in_one_place_and_used_in_another():
    with ulprit.audit() as audit:
        root = torch.tensor([-1.0, 4.0]).sqrt()  # root
        root.sum()
        root.nan_to_num()
    assert brief(audit) == [("special-values", "sqrt", line("root"))]


@both_modes
def test_eps_beside_one(ranges_only):
    with ulprit.audit(ranges_only=ranges_only) as audit:
        p = torch.tensor([20.0, 1.0]).sigmoid().clamp(1e-8, 1 - 1e-8)  # clamp
        (1 - p).log()  # log
    assert [f.location for f in audit.findings] == [line("clamp"), line("log")]
    assert audit.findings[0].cause == "narrow-intermediate"


@both_modes
def test_own_eps_that_is_zero_in_the_dtype(ranges_only):
    with ulprit.audit(ranges_only=ranges_only) as audit:
        torch.ones(4, dtype=HALF) + 1e-8  # dead
        torch.ones(4, dtype=HALF) + 1e-5
        torch.ones(4, dtype=BFLOAT) + 1e-8
    assert brief(audit) == [("underflow", "add", line("dead"))]


@pytest.mark.parametrize("in_place", [False, True])
def test_sum_that_stalls(in_place):
    total = torch.tensor(240.0, dtype=BFLOAT)
    with ulprit.audit() as audit:
        for _ in range(40):
            total = total.add_(1) if in_place else 1 + total  # add
    assert total == 256
    assert brief(audit) == [("narrow-accumulator", "add" + "_" * in_place, line("add"))]
    assert audit.findings[0].count == 24


@pytest.mark.parametrize(("dtype", "rate"), [(BFLOAT, 2**-12), (torch.float32, 2**-30)])
def test_weights_that_never_move(dtype, rate):
    model = nn.Sequential(nn.LayerNorm(16, bias=False, dtype=dtype))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    with ulprit.audit() as audit:
        model(randn(1, 16, dtype=dtype))
        model[0].weight.grad = torch.ones(16, dtype=dtype)
        optimizer.step()  # step
    assert (model[0].weight == 1).all()
    assert brief(audit) == [("narrow-accumulator", "add_", line("step"))] and audit.findings[0].module == "0"


def test_gradient_accumulation_that_stalls():
    weight = torch.ones(16, dtype=BFLOAT, requires_grad=True)
    weight.grad = torch.full_like(weight, 256)
    with ulprit.audit() as audit:
        loss = weight.sum()
        loss.backward()  # backward
    assert brief(audit) == [("narrow-accumulator", "add_", line("backward"))]


def _one_wrong(a, b):
    product = a @ b
    product[-2, -3] *= 1.01
    return product


@pytest.mark.parametrize(
    ("op", "kernel", "call"),
    [
        (aten.mm.default, lambda a, b: (a.half() @ b.half()).float(), lambda x: x @ x.T),
        (aten.mm.default, lambda a, b: a[:, :-1] @ b[:-1], lambda x: x @ x.T),
        (aten.tanh.default, lambda x: x.tanh() * (1 + 1e-5), torch.tanh),
        (aten._softmax.default, lambda x, dim, _: x.bfloat16().softmax(dim).float(), lambda x: x.softmax(-1)),
        (
            aten._to_copy.default,
            lambda x, **_: (x.view(torch.int32) & -65536).view(x.dtype).bfloat16(),
            torch.Tensor.bfloat16,
        ),
    ],
)
def test_faulty_kernels(op, kernel, call):
    x = randn(24, 40)
    assert audited(call, x).ok
    with Faulty(op, kernel):
        audit, cheap = audited(call, x), audited(call, x, ranges_only=True)
    assert [f.op for f in audit.findings] == [op._opname] and cheap.ok


@pytest.mark.slow
def test_one_wrong_element_of_a_large_product_is_located():
    a, b = randn(1100, 16), randn(16, 1300, seed=1)
    with Faulty(aten.mm.default, _one_wrong):
        (finding,) = audited(torch.mm, a, b).findings
    assert (finding.example.index, finding.elements) == ((1098, 1297), 1)
    assert finding.example.exact == pytest.approx(float(a[1098].double() @ b[:, 1297].double()))


def test_a_contract_widens_the_budget():
    def tf32(a, b):
        return a.half().float() @ b.half().float()

    x = randn(24, 40)
    with Faulty(aten.mm.default, tf32):
        (finding,) = audited(torch.mm, x, x.T).findings
        assert "torch.backends.mkldnn.matmul.fp32_precision" in finding.fix and "tf32=True" in finding.fix
        assert audited(torch.mm, x, x.T, contract=ulprit.Contract(tf32=True)).ok


@pytest.mark.parametrize(
    ("op", "wrong", "call"),
    [
        (aten.rand.default, torch.tensor([0.5, 1.0]), lambda: torch.rand(2)),
        (aten.randn.default, torch.tensor([0.5, math.inf]), lambda: torch.randn(2)),
        (aten.bernoulli.default, torch.ones(2), lambda: torch.bernoulli(torch.tensor([0.5, 0.0]))),
        (aten.multinomial.default, torch.tensor([0, 1]), lambda: torch.tensor([1.0, 0, 1]).multinomial(2)),
        (aten.poisson.default, torch.tensor([1.0, -1.0]), lambda: torch.poisson(torch.ones(2))),
    ],
)
def test_impossible_draws(op, wrong, call):
    assert audited(call).ok
    with Faulty(op, lambda *args, **kwargs: wrong):
        (finding,) = audited(call).findings
    assert (finding.cause, finding.example.index) == ("outside-support", (1,))


def test_repeats_are_grouped_and_harm_ranks():
    with ulprit.audit() as audit:
        torch.ones(4, dtype=HALF) + 1e-8  # harmless so far
        torch.full((4,), 1e-9).half()  # flushed
        for _ in range(3):
            torch.full((5,), 1e9).half()  # infinite
    assert [f.location for f in audit.findings] == [
        line("infinite"),
        line("flushed"),
        line("harmless so far"),
    ]
    assert (audit.findings[0].count, audit.findings[0].elements) == (3, 15)


def test_fused_optimizers():
    def step(dtype, gradient, rate):
        weights = [nn.Parameter(torch.ones(size, dtype=dtype)) for size in (16, 32)]
        for weight in weights:
            weight.grad = torch.full_like(weight, gradient)
        torch.optim.Adam(weights, lr=rate, fused=True).step()

    assert audited(step, torch.float32, 1e-3, 1e-3).ok
    for settings, cause in (((HALF, 1e-3, 1e-2), "underflow"), ((BFLOAT, 1.0, 1e-4), "narrow-accumulator")):
        findings = audited(step, *settings).findings
        assert [(f.cause, f.op, f.elements) for f in findings] == [(cause, "_fused_adam_", 48)]


def test_an_op_outside_its_budget_ranks_by_how_far():
    x = randn(24, 40)
    with Faulty(aten.tanh.default, lambda x: x.tanh() * (1 + 2**-6)), ulprit.audit() as audit:
        x.bfloat16().tanh()  # two ULPs
        (x * 1e-9).half()  # flushed
        x.tanh()  # 100,000 ULPs
    assert [f.location for f in audit.findings] == [line("100,000 ULPs"), line("flushed"), line("two ULPs")]
