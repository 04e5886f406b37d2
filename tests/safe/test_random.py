import math

import numpy as np
import pytest
import torch

import ulprit
from ulprit import _native, formats, safe
from ulprit.safe import _random, _storage, _stream

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=["native", "device"])
def route(request, monkeypatch):
    """The route of a GPU tensor is taken here by CPU tensors."""
    if request.param == "device":
        monkeypatch.setattr(_storage, "in_host_memory", lambda x: False)


def twins(seed=0, spent=0):
    pair = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
    for generator in pair:
        torch.rand(spent, generator=generator)
    return pair


def assert_as_pytorch(got, expected, rate, ours, theirs):
    """Fills both tensors, and returns how many zeros were repaired."""
    assert safe.exponential_(got, rate, generator=ours) is got
    zeros = expected.exponential_(rate, generator=theirs) == 0
    assert torch.equal(got, expected.masked_fill(zeros, formats.get(got.dtype).smallest_subnormal))
    assert torch.equal(ours.get_state(), theirs.get_state())
    return int(zeros.sum())


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_the_native_stream_is_pytorchs(native_core, dtype):
    assert _stream.matches_pytorch.__wrapped__()
    for spent, size, rate in [
        (0, 1248, 1),
        (1, 1025, 0.37),
        (623, 1536, 1e-5),
        (624, 3001, 1e38),
        (5, 2000, 1e-320),
    ]:
        assert_as_pytorch(*torch.empty(2, size, dtype=dtype), rate, *twins(spent=spent))


def test_samples_beside_a_rounding_tie_are_pytorchs(native_core):
    """Each rate puts one sample on a float32 tie, where the fast logarithm alone would be a coin toss."""
    draws = torch.empty(40, dtype=torch.float64).exponential_(generator=twins()[0])
    for draw in draws.tolist():
        assert_as_pytorch(*torch.empty(2, 1024), draw / (1 + 2**-24), *twins())


def test_the_ends_of_the_uniform_range(native_core):
    """The state is given as spent up to 0, so its words come out as they are, tempered."""
    words = np.zeros(624, np.uint32)
    words[2:4] = 0x12DD9BB3  # tempers to all ones
    out = np.empty(2, np.float32)
    used = native_core.safe_exponential(
        words, 0, 1.0, _storage.encoding(formats.get("float32")), out.view("u4")
    )
    assert used == 4
    assert out.tolist() == [2.0**-149, float(np.float32(53 * math.log(2)))]


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_zeros_change(route, dtype):
    rate = 2**-10 / formats.get(dtype).smallest_subnormal if dtype != torch.float64 else 3
    repaired = assert_as_pytorch(*torch.empty(2, 100_000, dtype=dtype), rate, *twins())
    assert repaired > 20 or dtype == torch.float64


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, ::2, 3:].transpose(0, 2),
        lambda x: x[:, None, :, 1],
        lambda x: x.as_strided((40, 40), (1, 1)),
        lambda x: x[0, 0, 0],
        lambda x: x[:0],
    ],
)
def test_views_are_filled_in_pytorchs_order(view):
    got, expected = torch.zeros(2, 30, 40, 7, dtype=torch.float16)
    assert_as_pytorch(view(got), view(expected), 1, *twins())
    assert torch.equal(got, expected)


def test_the_default_generator_keeps_its_spare_normal_sample():
    def after(fill):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(3)
            torch.randn(1)
            return torch.cat([fill(torch.empty(5000)), torch.randn(3)])

    assert torch.equal(after(safe.exponential_), after(torch.Tensor.exponential_))


@pytest.mark.parametrize("rate", [1, 2, 8])
def test_no_zeros_in_1e8_float16_draws(rate):
    x, generator = torch.empty(10**7, dtype=torch.float16), twins()[0]
    assert min(safe.min(safe.exponential_(x, rate, generator=generator)) for _ in range(10)) == 2**-24


def test_an_infinite_rate_gives_zero(route):
    ours, theirs = twins()
    assert not safe.exponential_(torch.ones(2000).half(), math.inf, generator=ours).any()
    torch.ones(2000).half().exponential_(math.inf, generator=theirs)
    assert torch.equal(ours.get_state(), theirs.get_state())


def test_fp8_is_drawn_in_float32():
    ours, theirs = twins()
    got = safe.exponential_(torch.empty(5000, dtype=torch.float8_e4m3fn), 64, generator=ours)
    wide = torch.empty(5000).exponential_(64, generator=theirs)
    assert torch.equal(got.float(), wide.to(got.dtype).float().clamp_min(2**-9))


@pytest.mark.parametrize("shift", [8, 6000])
def test_another_state_layout_falls_back_to_pytorch(monkeypatch, shift):
    fields = _stream._LAYOUT.descr
    monkeypatch.setattr(_stream, "_LAYOUT", np.dtype([*fields[:-1], ("new", "u1", shift), fields[-1]]))
    monkeypatch.setattr(_stream, "matches_pytorch", _stream.matches_pytorch.__wrapped__)
    assert not _stream.matches_pytorch()
    assert assert_as_pytorch(*torch.empty(2, 9000, dtype=torch.float16), 2**16, *twins())


def test_draws_of_another_thread_are_not_repeated(monkeypatch):
    ours, theirs = twins()
    assert _stream.matches_pytorch()
    native = _native.core.safe_exponential

    def interrupted(*args):
        torch.rand(9, generator=ours)
        return native(*args)

    monkeypatch.setattr(_native.core, "safe_exponential", interrupted)
    torch.rand(9, generator=theirs)
    assert_as_pytorch(*torch.empty(2, 2000), 1, ours, theirs)


def test_autograd_sees_the_write(route):
    weight, x = torch.ones(2000, requires_grad=True), torch.ones(2000)
    product = (weight * x).sum()
    safe.exponential_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        safe.exponential_(weight)
    assert (weight == 1).all()
    safe.exponential_(weight * 2).sum().backward()
    assert not weight.grad.any()
    with torch.no_grad():
        assert (safe.exponential_(weight) != 1).any()
    with torch.inference_mode():
        assert safe.exponential_(torch.zeros(2000)).all()


def test_the_zero_that_makes_pytorch_draw_an_impossible_category(route):
    probs = torch.zeros(6000, dtype=torch.float16)
    probs[1] = 1
    ours, theirs = twins(seed=20)
    noise = torch.empty(6000, dtype=torch.float64).exponential_(generator=theirs)
    assert noise.half()[5833] == 0
    assert safe.multinomial(probs, 1, generator=ours).tolist() == [1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("count", "replacement"), [(1, False), (1, True), (7, False), (50, True)])
def test_multinomial_is_pytorchs(route, dtype, count, replacement):
    weights = torch.rand(300, 200, generator=twins()[0]).sub(0.3).relu().to(dtype)
    for probs in (weights, weights.T, weights[0], weights[0].expand(9, -1), weights[:0], weights * 1000):
        ours, theirs = twins()
        got = safe.multinomial(probs, count, replacement, generator=ours)
        assert torch.equal(got, torch.multinomial(probs, count, replacement, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_the_native_race_breaks_ties_as_pytorch_does(native_core, dtype):
    """Quotients crowd into a few codes: of normal size, subnormal, and at the edge of overflow."""
    format, generator = formats.get(dtype), twins()[0]
    for scale in (1, 8 * format.smallest_subnormal, format.max):
        jitter = torch.rand(2, 300, 1100, generator=generator, dtype=torch.float64)
        weights, noise = (1 - 9 * format.eps * jitter).to(dtype)
        weights = (weights.double() * scale).to(dtype)
        weights[:, ::7] = -0.0
        noise = noise.T.contiguous().T
        assert torch.equal(_random._native_winner(weights, noise), (weights / noise).argmax(-1, keepdim=True))


@pytest.mark.parametrize("dtype", DTYPES)
def test_quotients_that_underflow_draw_no_impossible_category(route, dtype):
    tiny = formats.get(dtype).smallest_subnormal
    probs = torch.tensor([0, tiny, 0, tiny, 0], dtype=torch.float64).to(dtype).expand(2000, -1)
    for count in (1, 2):
        assert safe.multinomial(probs, count, generator=twins()[0]).unique().tolist() == [1, 3]
    assert safe.multinomial(probs[0], 2, generator=twins(seed=1)[0]).sort().values.tolist() == [1, 3]


def test_weights_whose_sum_overflows():
    drawn = safe.multinomial(torch.tensor([3e38, 3e38, 0]), 4000, True, generator=twins()[0])
    assert torch.bincount(drawn, minlength=3).tolist() == pytest.approx([2000, 2000, 0], rel=0.1)


def test_out_fp8_and_weights_that_need_gradients():
    out = torch.empty(0, dtype=torch.int64)
    assert safe.multinomial(torch.eye(3).to(torch.float8_e5m2), 1, out=out) is out
    assert out.tolist() == [[0], [1], [2]]
    assert safe.multinomial(torch.eye(2, requires_grad=True), 1).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *(
            (lambda x, rate=rate: safe.exponential_(x, rate), "lambd must be")
            for rate in (0, -1, math.nan, "1")
        ),
        (lambda x: safe.exponential_(x.view(torch.int32)), "floating-point"),
        (lambda x: safe.exponential_(x.numpy()), "takes a PyTorch tensor"),
        (lambda x: safe.exponential_(x[0].expand(2, -1)), "share one place"),
        (lambda x: safe.exponential_(x, generator=0), "torch.Generator"),
        *((lambda x, k=k: safe.multinomial(x * k, 1), "negative number") for k in (-1, math.nan, math.inf)),
        (lambda x: safe.multinomial(x * torch.tensor([[1], [0]]), 2, True), "all zero"),
        (lambda x: safe.multinomial(x.tril(), 2), "only 1 are possible"),
        (lambda x: safe.multinomial(x, 4), "4 of 3 categories"),
        (lambda x: safe.multinomial(x, 0), "positive integer"),
        (lambda x: safe.multinomial(x[None], 1), "1 or 2 dimensions"),
        (lambda x: safe.multinomial(x[:, :0], 1, True), "from 1 to"),
        (lambda x: safe.multinomial(x, 1, out=x), "int64"),
    ],
)
def test_bad_input_changes_neither_tensor_nor_generator(route, call, message):
    x, state = torch.ones(2, 3), torch.get_rng_state()
    with pytest.raises(ulprit.UsageError, match=message):
        call(x)
    assert (x == 1).all()
    assert torch.equal(torch.get_rng_state(), state)
