"""The second level: what it admits, and each way in which errors fail to look like rounding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit
from ulprit import Contract
from ulprit._budget import storage

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
STRICT = Contract(strict=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=F16):
    return torch.randn(shape).to(dtype)


def check(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, diagnose=False, **options)


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def partials(a, b, count):
    return [product(*pair) for pair in zip(a.chunk(count, 1), b.chunk(count), strict=True)]


def split_k(a, b):
    return torch.stack(partials(a, b, 4)).float().sum(0).to(a.dtype)


def matrices(dtype=F16, k=2048):
    return randn(16, k, dtype=dtype), randn(k, 64, dtype=dtype)


def test_a_pass_says_its_level():
    args = matrices()
    plain, split = (check(kernel, product, *args) for kernel in (product, split_k))
    assert (plain.level, plain.outputs[0].level) == ("as-written", "as-written")
    assert (split.level, split.to_dict()["level"]) == ("working-precision", "working-precision")
    assert "working precision" in split.summary and "times the budget of the reference as written" in str(
        split
    )
    strict = check(split_k, product, *args, contract=STRICT)
    assert (strict.verdict, strict.level, strict.outputs[0].level) == ("bug", None, None)


def test_a_report_has_the_loosest_level_of_its_outputs():
    report = check(
        lambda a, b: (product(a, b), split_k(a, b)), lambda a, b: (product(a, b),) * 2, *matrices()
    )
    assert [output.level for output in report.outputs] == ["as-written", "working-precision"]
    assert report.level == "working-precision"


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_errors_must_not_grow_with_the_length_of_a_sum(dtype):
    args = matrices(dtype)
    judge = ulprit.budget(product, args).judge
    assert judge(sum(partials(*args, 4))).level == "working-precision"
    report = judge(sum(partials(*args, 32)))
    assert report.verdict == "bug" and "times as large" in str(report)


@pytest.mark.parametrize("factor", [0.9995, 1.0005])
def test_errors_must_not_be_biased(factor):
    a, b = matrices()
    report = ulprit.budget(product, (a, b)).judge((split_k(a, b).float() * factor).half())
    assert report.verdict == "bug" and "they go with" in str(report)


def test_errors_must_not_be_confined():
    a, b = matrices(BF16, 1024)
    output = product(a, b)
    row, column = divmod(int((output.float().abs() - 24).abs().argmin()), 64)
    output[row, column] += 0.5
    report = ulprit.budget(product, (a, b)).judge(output)
    assert report.verdict == "bug" and "confined" in str(report)


def gelu(x):
    return F.gelu(x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_errors_must_not_be_smooth(dtype):
    x = randn(64, 512, dtype=dtype)
    judge = ulprit.budget(gelu, (x,)).judge
    assert judge(x * 0.5 * (1 + torch.erf(x * 0.5**0.5))).level == "working-precision"
    assert judge(F.gelu(x.float(), approximate="tanh").to(dtype)).verdict == "bug"


def test_errors_must_not_be_amplified_beyond_the_conditioning():
    x = (torch.rand(4096) * 0.01).half()
    assert check(lambda x: (1 + x).log(), lambda x: (1 + x.float()).log().half(), x).verdict == "bug"
    rows = randn(16, 256) + 30

    def one_pass(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    assert check(one_pass, lambda x: x.float().var(-1, correction=0).half(), rows).verdict == "bug"


def test_positions_stay_wide():
    def turn(x, frequencies, held=F32):
        angles = (torch.arange(len(x))[:, None] * frequencies).to(held).float()
        return (x * angles.cos()).to(x.dtype)

    args = randn(256, 16, dtype=BF16), 100.0 ** -torch.linspace(0, 1, 16)
    assert check(lambda *args: turn(*args, held=BF16), turn, *args).verdict == "bug"


def scan(q, k, v, log_decay, state_dtype=F32):
    state, rows = torch.zeros(q.shape[1], v.shape[1]), []
    for t in range(len(q)):
        state = (state * log_decay[t].exp() + k[t].float()[:, None] * v[t].float()).to(state_dtype).float()
        rows.append((q[t].float()[:, None] * state).sum(0))
    return torch.stack(rows).to(q.dtype)


def chunked(q, k, v, log_decay):
    total = log_decay.cumsum(0)
    weights = q.float() @ k.float().T * (total[:, None] - total).tril().exp().tril()
    return (weights.to(q.dtype).float() @ v.float()).to(q.dtype)


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_scan_may_be_chunked(dtype):
    args = (*(randn(48, 16, dtype=dtype) for _ in range(3)), F.logsigmoid(torch.randn(48)))
    assert (report := check(chunked, scan, *args)).ok, report


@pytest.mark.slow
def test_a_long_memory_may_not_be_kept_narrow():
    args = (*(randn(160, 8) for _ in range(3)), torch.full((160,), -1e-3))
    assert check(lambda *args: scan(*args, F16), scan, *args).verdict == "bug"


def test_softmax_backward_may_take_its_row_sums_from_the_stored_output():
    def gradient(p, v, do, from_output=False):
        dp = do.float() @ v.float().T
        rows = (p @ v.float()).to(v.dtype) * do.float() if from_output else p * dp
        return (p * (dp - rows.sum(-1, keepdim=True))).to(v.dtype)

    args = (torch.randn(32, 32) * 8).softmax(-1), randn(32, 64, dtype=BF16) + 4, randn(32, 64, dtype=BF16)
    assert check(lambda *args: gradient(*args, True), gradient, *args).level == "working-precision"


def test_a_float64_reference_does_not_ask_for_float64_intermediates():
    def update(m, g):
        return 0.9 * m + (1 - 0.9) * g * g

    args = randn(1024, dtype=F32), randn(1024, dtype=F32)
    assert (
        check(update, lambda m, g: update(m.double(), g.double()).float(), *args).level == "working-precision"
    )


def test_a_narrower_port_is_stated():
    def layer(x, w):
        return F.silu(x @ w)

    def port(x, w):
        return layer(x.half(), w.half()).float()

    args = matrices(F32, 256)
    assert check(port, layer, *args).verdict == "bug"
    assert check(port, layer, *args, contract=Contract(working_dtype=F16)).level == "working-precision"
    coarser = check(
        lambda x, w: layer(x.bfloat16(), w.bfloat16()).float(),
        layer,
        *args,
        contract=Contract(working_dtype=F16),
    )
    assert coarser.verdict == "bug"


def test_softmax_weights_may_be_fp8_where_the_inputs_are():
    def attend(q, k, v, held=F32):
        scores = q.float() @ k.float().T / 6
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights.to(held).float() @ v.float() / weights.sum(-1, keepdim=True)).bfloat16()

    def kernel(*args):
        return attend(*args, torch.float8_e4m3fn)

    args = [randn(64, 32, dtype=torch.float8_e4m3fn) for _ in range(3)]
    assert check(kernel, attend, *args).level == "working-precision"
    assert check(kernel, attend, *(x.bfloat16() for x in args)).verdict == "bug"


def test_a_partial_sum_may_overflow_only_near_the_top_of_the_range():
    x = torch.tensor([[3.0, 3.0, -3.0, -1.0], [1.0, -1.0, 2.0, 1.0]]).mul(15000).half()
    assert check(lambda x: sum(x.unbind(-1)), lambda x: x.float().sum(-1).half(), x).verdict == "inconclusive"
    squares = check(
        lambda x: (x * x).float().mean(-1).sqrt().half(), lambda x: x.float().norm(dim=-1).half() / 2, x / 100
    )
    assert squares.verdict == "bug"


def test_float32_subnormals_may_be_flushed():
    def kernel(x, y):
        return torch.where(x.abs() < 2.0**-126, 0, x) * y + x

    args = torch.rand(256) * 2.0 ** torch.linspace(-135, -110, 256), torch.full((256,), 2.0**100)
    assert check(kernel, lambda x, y: x * y + x, *args).level == "working-precision"


def test_a_stored_budget_has_both_levels():
    args = matrices()
    live = ulprit.budget(product, args)
    stored = ulprit.Budget(storage.restore(*storage.export(live._oracle)))
    outputs = product(*args), split_k(*args), sum(partials(*args, 64)), split_k(*args) * 1.002
    assert [stored.judge(output).level for output in outputs] == [
        "as-written",
        "working-precision",
        None,
        None,
    ]


def in_lanes(terms, lanes):
    sums = np.cumsum(terms.numpy().reshape(len(terms), -1, lanes, terms.shape[-1]), axis=1, dtype=np.float32)
    return torch.from_numpy(sums[:, -1].sum(1, dtype=np.float32))


def softmax_gradient():
    p = (torch.randn(4, 50176) * 2).softmax(-1) * 1e-3
    p[:, 11], p[:, 262] = 1 - 1e-3, -1
    return (p * 128).half(), (torch.randn(50176, 8) * 0.02 + 0.3).half()


def alternating(period):
    signs = (-1.0) ** (torch.arange(8192) // period)
    return (torch.rand(4, 8192) + 1) * signs, torch.rand(8192, 8) + 1


@pytest.mark.parametrize("lanes", [1, 4, 8, 16, 64])
@pytest.mark.parametrize("data", [softmax_gradient, lambda: alternating(1), lambda: alternating(4)])
def test_float32_lanes_are_honest_on_any_data(data, lanes):
    a, b = (x.float() for x in data())
    terms = a[:, :, None] * b
    for reference, args, output in (
        (torch.mm, (a, b), in_lanes(terms, lanes)),
        (torch.mm, (b.T, a.T), in_lanes(terms, lanes).T),
        (lambda x: x.sum(1), (terms,), in_lanes(terms, lanes)),
    ):
        assert (report := ulprit.budget(reference, args, contract=STRICT).judge(output)).verdict != "bug", (
            report
        )


def test_a_scan_may_store_partial_sums_of_values_that_cancel_exactly():
    def reference(x):
        return x.float().cumsum(-1).to(BF16)

    def in_tiles(x):
        inside = x.float().unflatten(-1, (-1, 16)).cumsum(-1)
        before = F.pad(inside[..., -1].cumsum(-1), (1, -1))
        return (inside.to(BF16) + before[..., None]).flatten(-2).to(BF16)

    def one_by_one(x):
        return sum(F.pad(x, (i, -i)) for i in range(256))

    x = (torch.randint(-1, 2, (16, 256)) * 1.4921875).to(BF16)
    assert check(in_tiles, reference, x).level == "working-precision"
    assert check(one_by_one, reference, randn(16, 256, dtype=BF16)).verdict == "bug"


def test_a_stored_activation_may_turn_subnormal():
    def reference(gate, up):
        return (F.silu(gate.float()) * up).half()

    args = randn(4096) * 8, randn(4096) * 30
    assert check(lambda gate, up: gate * gate.sigmoid() * up, reference, *args).level == "working-precision"
    flushing = check(lambda gate, up: gate * F.threshold(gate.sigmoid(), 2.0**-14, 0) * up, reference, *args)
    assert flushing.verdict == "bug"


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_convolution_may_go_through_the_fft(dtype):
    def reference(x, taps):
        return F.conv1d(F.pad(x, (63, 0)).float(), taps.flip(-1).float()).to(dtype)

    def kernel(x, taps, n=128):
        return torch.fft.irfft(torch.fft.rfft(x.float(), n) * torch.fft.rfft(taps.float(), n))[..., :64].to(
            dtype
        )

    args = F.pad(randn(8, 1, 60, dtype=dtype), (4, 0)), randn(1, 1, 64, dtype=dtype)
    assert check(kernel, reference, *args).level == "working-precision"
    assert check(lambda *args: kernel(*args, 64), reference, *args).verdict == "bug"


class RunningGateGradient(torch.autograd.Function):
    """Takes the log-decay's gradient as the sum of q dq - k dk over the later steps."""

    @staticmethod
    def forward(context, q, k, v, log_decay, factor):
        context.args, context.factor = (q, k, v, log_decay), factor
        return scan(q, k, v, log_decay)

    @staticmethod
    def backward(context, cotangent):
        q, k, v = (x.detach().float().requires_grad_() for x in context.args[:3])
        with torch.enable_grad():
            dq, dk, dv = torch.autograd.grad(scan(q, k, v, context.args[3]), (q, k, v), cotangent.float())
        dq, dk = (x.to(cotangent.dtype) for x in (dq, dk))
        terms = (q * dq - k * dk).sum(-1)
        return dq, dk, dv, terms.flip(0).cumsum(0).flip(0) * context.factor, None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "rounding"), (1.02, "bug")])
def test_a_decay_may_get_its_gradient_from_a_running_sum(dtype, factor, verdict):
    args = (*(randn(24, 8, dtype=dtype) for _ in range(3)), F.logsigmoid(torch.randn(24)) / 4)
    report = check(lambda *args: RunningGateGradient.apply(*args, factor), scan, *args, gradients=True)
    assert report.verdict == verdict, report


@pytest.mark.parametrize("n", [3, 7, 10, 255])
def test_float32_constants_may_be_rounded(n):
    y = randn(1 << 14, dtype=F32)
    assert check(lambda y: (y + n) * (1 / n), lambda y: y / n + 1, y).ok
    assert check(lambda y: y * (1 / n) + 1, lambda y: (y + n) / n, y).ok
    assert check(lambda y: (y + n) * (1.000001 / n), lambda y: y / n + 1, y).verdict == "bug"


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_constant_may_be_added_before_the_scaling(dtype):
    y = randn(1 << 14, dtype=dtype)
    assert check(lambda y: (y + 10) * 0.1, lambda y: (y.float() / 10 + 1).to(dtype), y).ok


@pytest.mark.parametrize("draw", [torch.randn, torch.rand, lambda *shape: torch.full(shape, 1.37)])
@pytest.mark.parametrize("exponent", [-56, -60, -62, -70])
def test_products_below_float32s_normal_range_may_be_rounded_or_flushed(draw, exponent):
    torch.manual_seed(0)
    a, b = draw(16, 1024) * 2.0**exponent, draw(1024, 16) * 2.0**exponent
    judge, products = ulprit.budget(torch.mm, (a, b)).judge, a[:, :, None] * b
    tiled = sum(map(torch.mm, a.split(16, 1), b.split(16)))
    flushed = (products * (products.abs() >= 2.0**-126)).sum(1)
    assert "bug" not in {judge(output).verdict for output in (tiled, products.sum(1), flushed)}
    assert exponent < -56 or judge(tiled * 1.02).verdict == "bug"


@pytest.mark.parametrize("group", [64, 1024])
@pytest.mark.parametrize("per_group", [False, True])
def test_a_zero_point_may_be_taken_out_of_a_float32_product(group, per_group):
    torch.manual_seed(0)
    shape = 1024 // group, group
    x, codes, scale = (
        torch.rand(4, *shape),
        torch.randint(16, (32, *shape)).byte(),
        torch.rand(32, shape[0], 1),
    )
    zero = torch.rand_like(scale) + 7 if per_group else 7.5

    def reference(x, codes, scale):
        return x.flatten(1) @ ((codes.float() - zero) * scale).flatten(1).T

    def apart(x):
        dots, sums = torch.einsum("mgk,ngk->mng", x, codes.float()), x.sum(-1)[:, None, :, None]
        return ((dots[..., None] - sums * zero) * scale).sum((-1, -2))

    judge = ulprit.budget(reference, (x, codes, scale)).judge
    assert judge(apart(x)).ok
    assert judge(apart(x.bfloat16().float())).verdict == "bug"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("top", [16, 256])
def test_a_groups_zero_point_may_be_stored_scaled_but_not_be_off_by_one(dtype, top):
    torch.manual_seed(0)
    codes, zeros = (
        torch.randint(top, (4, 32, 32)).byte(),
        torch.randint(top // 2 - 4, top // 2 + 4, (4, 1, 32)).byte(),
    )
    x, scales = torch.randn(16, 128).to(dtype), (0.01 + torch.rand(4, 1, 32) / 50).to(dtype)

    def reference(x, codes, zeros, scales):
        return (x.float() @ ((codes.float() - zeros.float()) * scales).flatten(0, 1)).to(dtype)

    def scaled(x, codes, zeros, scales):
        weights = (codes.float() * scales - zeros.to(dtype) * scales).to(dtype)
        return (x.float() @ weights.flatten(0, 1).float()).to(dtype)

    assert (
        ulprit.budget(reference, (x, codes, zeros, scales))
        .judge(reference(x, codes, zeros + 1, scales))
        .verdict
        == "bug"
    )
    x[:, 5] = 1000
    assert ulprit.check(scaled, reference, (x, codes, zeros, scales)).ok


def test_a_sigmoid_near_zero_is_rounded_in_steps_that_are_no_smooth_fault():
    torch.manual_seed(0)
    gate, up = (torch.randn(16, 256) / 256).bfloat16(), torch.randn(16, 256).bfloat16()
    ulprit.check(
        lambda g, u: g * g.sigmoid() * u, lambda g, u: (F.silu(g.float()) * u).bfloat16(), (gate, up)
    )


def test_partial_sums_may_round_to_zero_where_the_answer_is_a_few_subnormal_steps():
    torch.manual_seed(0)
    a, b = (torch.randn(16, 256) / 4096).half(), (torch.randn(256, 32) / 65536).half()

    def product(a, b):
        return (a.float() @ b.float()).half()

    split = sum(map(product, a.chunk(8, 1), b.chunk(8)))
    assert ulprit.budget(product, (a, b)).judge(split).verdict != "bug"


def test_arguments_that_are_stored_alike_are_no_smooth_fault():
    torch.manual_seed(0)
    x, bias = (torch.randn(16, 64) * 3e-5).half(), torch.randn(16, 1).half()
    ulprit.check(lambda x, b: F.silu(x + b), lambda x, b: F.silu(x.float() + b).half(), (x, bias))
