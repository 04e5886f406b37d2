"""Each common slip is named in words, from the tape and the output alone."""

import pytest
import torch
import torch.nn.functional as F
from diagnosis_support import HEADS, TOKENS, WIDTH, Attention, gelu_new, gelu_python, tables, without_kernel

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_named(kernel, reference, args, cause, words):
    report = without_kernel(kernel(*args), reference, *args)
    assert report.causes[:1] == (cause,) and words in report.diagnoses[0].evidence, str(report)


IN_ATTENTION = [
    ({"base": 1e4}, {}, "wrong-formula", "RoPE's base is 10000, not 100000:"),
    ({"base": 2e4}, {}, "wrong-formula", "RoPE's base is 20000, not 100000:"),
    ({"neighbours": True}, {}, "wrong-layout", "RoPE's style is to pair neighbouring"),
    ({"ahead": 1}, {}, "wrong-region", "the mask is off by one: showing"),
    ({"window": 9}, {"window": 8}, "wrong-region", "window is off by one: making it one position wider"),
    ({"window": 7}, {"window": 8}, "wrong-region", "window is off by one: making it one position narrower"),
    ({"tiled": True}, {}, "wrong-layout", "head h % 2, not h // 3"),
    ({}, {"tiled": True}, "wrong-layout", "head h // 3, not h % 2"),
    ({"transposed": True}, {}, "wrong-layout", "o_proj.weight is transposed"),
]


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "fused"])
@pytest.mark.parametrize(("port", "model", "cause", "words"), IN_ATTENTION)
def test_slips_in_a_bfloat16_attention_block(port, model, cause, words, fused):
    """The eager block is given cos and sin, and the fused one computes them."""
    args = (torch.randn(1, TOKENS, HEADS * WIDTH).to(BF16), *(() if fused else tables(1e5, BF16)))
    assert_named(Attention(BF16, not fused, **port), Attention(BF16, fused, **model), args, cause, words)


def by_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def by_neighbours(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def as_complex(x, cos, sin):
    return torch.view_as_real(
        torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)
    ).flatten(-2)


def half_tables(base, start=100):
    return tuple(t[0, :, : WIDTH // 2] for t in tables(base, torch.float32, start))


@pytest.mark.parametrize(
    ("rope", "other"), [(by_halves, by_neighbours), (by_neighbours, by_halves), (as_complex, by_halves)]
)
def test_rope_is_found_however_it_is_written(rope, other):
    args = (torch.randn(2, TOKENS, WIDTH), *half_tables(5e5))
    assert_named(other, rope, args, "wrong-layout", "RoPE's style")
    assert_named(lambda x, c, s: rope(x, c, -s), rope, args, "wrong-formula", "RoPE turns the other way")
    assert_named(
        lambda x, *_: rope(x, *half_tables(1e4)), rope, args, "wrong-formula", "base is 10000, not 500000"
    )
    assert_named(
        lambda x, *_: rope(x, *half_tables(5e5, 101)), rope, args, "wrong-formula", "positions are off by one"
    )


def test_the_base_is_named_where_the_tables_are_the_output():
    inverse = 1e5 ** (-torch.arange(0, WIDTH, 2) / WIDTH)

    def reference(positions):
        angles = (inverse[None, :, None] @ positions[:, None].float()).mT.repeat(1, 1, 2)
        return angles.cos().to(BF16), angles.sin().to(BF16)

    args = (torch.arange(TOKENS)[None],)
    assert_named(lambda _: tables(1e4, BF16), reference, args, "wrong-formula", "base is 10000, not 100000")


@pytest.mark.parametrize(
    ("port", "model", "dtype", "words"),
    [
        (F.gelu, gelu_new, torch.float32, "is erf GELU, not tanh GELU"),
        (gelu_new, gelu_python, torch.float32, "is tanh GELU, not erf GELU"),
        (gelu_new, F.gelu, torch.float32, "is tanh GELU, not erf GELU"),
        (F.silu, gelu_new, BF16, "is SiLU, not tanh GELU"),
        (F.gelu, F.silu, BF16, "is erf GELU, not SiLU"),
    ],
)
def test_activations_in_an_mlp(port, model, dtype, words):
    x, up, down = (torch.randn(shape).to(dtype) for shape in ((16, 32), (32, 64), (64, 32)))
    assert_named(
        lambda x: port(x @ up / 4) @ down, lambda x: model(x @ up / 4) @ down, (x,), "wrong-formula", words
    )


def test_a_branch_that_is_one_percent_too_large():
    x, gate, up, down = (torch.randn(shape).to(BF16) for shape in ((32, 64), (64, 128), (64, 128), (128, 64)))

    def block(x):
        return x + (F.silu(x @ (gate / 8)) * (x @ (up / 8))) @ (down / 8)

    wide = lambda x: (x.float() + (block(x).float() - x.float()) * 1.01).to(BF16)  # noqa: E731
    assert_named(wide, block, (x,), "wrong-scale", "by 1.01")


def rms(x, eps=1e-5):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_with_eps_outside(x):
    wide = x.float()
    return (wide / (wide.pow(2).mean(-1, keepdim=True).sqrt() + 1e-5)).to(x.dtype)


@pytest.mark.parametrize(
    ("port", "model", "words"),
    [
        (lambda x: rms(x, 1e-6), rms, "eps is 1e-06, not 1e-05"),
        (rms, lambda x: rms(x, 1e-6), "eps is 1e-05, not 1e-06"),
        (rms_with_eps_outside, rms, "eps is added outside the square root"),
        (rms, rms_with_eps_outside, "eps is added inside the square root"),
        (
            lambda x: F.layer_norm(x, (64,), eps=1e-5),
            lambda x: F.layer_norm(x, (64,), eps=1e-12),
            "eps is 1e-05, not 1e-12",
        ),
    ],
)
def test_eps_and_its_place(port, model, words):
    x = torch.randn(16, 64) * torch.logspace(-3, -1.5, 16)[:, None]
    assert_named(port, model, (x.to(BF16),), "wrong-formula", words)


def test_exp2_for_exp():
    x = torch.randn(8, 64)
    assert_named(
        lambda x: F.normalize(x.exp2(), 1), lambda x: x.softmax(-1), (x,), "wrong-formula", "is exp2, not exp"
    )


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).int()


@pytest.mark.parametrize(
    ("port", "model", "cause", "words"),
    [
        (nibbles, lambda p: (nibbles(p) ^ 8) - 8, "wrong-formula", "sign extension is missing"),
        (lambda p: nibbles(p) - 8, lambda p: (nibbles(p) ^ 8) - 8, "wrong-formula", "an offset of 8"),
        (lambda p: nibbles(p) - 7, lambda p: nibbles(p) - 8, "wrong-formula", "zero point is off by one"),
        (
            lambda p: nibbles(p << 4 | p >> 4),
            nibbles,
            "wrong-layout",
            "argument 1 (packed) with its nibbles swapped",
        ),
    ],
)
def test_int4_weights(port, model, cause, words):
    def product(unpack):
        return lambda x, packed, scale: (x.float() @ (unpack(packed) * scale).T).to(x.dtype)

    args = torch.randn(4, 64).half(), torch.randint(256, (16, 32), dtype=torch.uint8), torch.rand(16, 1)
    assert_named(product(port), product(model), args, cause, words)


def fp8_codes(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def test_an_inverted_scale():
    args = torch.randn(8, 64), torch.rand(8, 1) + 0.1
    assert_named(lambda x, s: fp8_codes(x, 1 / s), fp8_codes, args, "wrong-scale", "the scale is inverted")


def exponent_by_bits(top):
    return (top.view(torch.int32) >> 23).float() - 127


@pytest.mark.parametrize(
    ("port", "model", "words"),
    [
        (lambda top: top.log2().ceil(), exponent_by_bits, "rule is ceil, not floor"),
        (lambda top: (top / 448).log2().ceil() + 8, lambda top: top.log2().floor(), "(rceil), not floor"),
        (
            exponent_by_bits,
            lambda top: (top / 448).log2().ceil() + 8,
            "rule is floor (the OCP rule), not ceil after",
        ),
    ],
)
def test_the_rounding_rule_of_an_mx_scale(port, model, words):
    def quantiser(rule):
        def quantise(x):
            exponent = rule(x.abs().amax(-1, keepdim=True)) - 8
            return fp8_codes(x, exponent.exp2()), (exponent + 127).to(torch.uint8)

        return quantise

    assert_named(quantiser(port), quantiser(model), (torch.randn(64, 32) * 1.5,), "wrong-scale", words)
