"""The native loops of `check`, against NumPy, ml_dtypes and plain Python."""

import math

import ml_dtypes
import numpy as np
import pytest

from ulprit import _native, formats

HALF = formats.get("float16")
GRID = HALF.eps, HALF.smallest_subnormal
SIZES = [0, 1, 3, 4, 517, 16385, 300_001]


def spread_out(size, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(size) * 2.0 ** rng.integers(-28, 14, size)


@pytest.mark.parametrize("size", SIZES)
def test_quantize_rounds_as_numpy_does(native_core, size):
    x, out = spread_out(size) * 8, np.empty(size)
    native_core.quantize(x, out, *GRID, 0.0, HALF.max, math.inf, 0)
    with np.errstate(over="ignore"):
        assert np.array_equal(out, x.astype(np.float16))
    native_core.quantize(x, out, *GRID, 0.0, HALF.max, HALF.max, -1)
    assert np.array_equal(out, HALF.round(x, rounding="toward-zero"))


def test_perturb_is_like_rounding(native_core):
    x, out = spread_out(40_000), np.empty(40_000)
    x[:4] = 1.5, 0, math.inf, math.nan
    x[4:6] = 0.1, -0.1
    native_core.perturb(x, out, *GRID, 0.0, False, 1.0, 0.97, 0.3, 0.0)
    assert np.array_equal(out[:4], x[:4], equal_nan=True) and out[4] == -out[5] != 0.1
    moves = (out[4:] - x[4:]) / HALF.ulp(x[4:])
    assert np.abs(moves).max() <= 0.5 and (out[4:] * x[4:] >= 0).all()
    assert moves[np.abs(x[4:]) > 2**-14].var() == pytest.approx(1 / 12, rel=0.03)
    assert native_core.representable(x[:4].copy(), *GRID, 0.0) and not native_core.representable(
        x[:5].copy(), *GRID, 0.0
    )


def test_scatter_has_the_stated_spread_and_moves_equal_values_alike(native_core):
    x, out = np.repeat(np.arange(20_000.0), 2), np.empty(40_000)
    native_core.scatter(x, out, np.full(40_000, 0.25), 7, 1.0, 0.0)
    assert np.array_equal(out[::2], out[1::2])
    assert (out - x).std() == pytest.approx(0.25, rel=0.02) and abs((out - x).mean()) < 0.01


def test_terms(native_core):
    terms, figures = np.zeros((3, 4099)), np.empty((3, 4))
    terms[0], terms[1, :2], terms[2] = 0.1, (3, -4), np.random.default_rng(0).standard_normal(4099)
    native_core.measure_terms(terms, figures, 2.0**-23, 2.0**-149)
    assert figures[:, 0].tolist() == [4099, 2, 4099] and figures[1, 1:].tolist() == [5, 4, 0]
    one_by_one = np.cumsum(terms[0].astype(np.float32))[-1] - 409.9
    assert figures[0, 3] > abs(one_by_one) > 100 * figures[2, 3]


@pytest.mark.parametrize(("lanes", "block"), [(1, 1), (8, 1), (1, 16)])
def test_narrow_sum_is_a_bfloat16_loop(native_core, lanes, block):
    terms, out = np.random.default_rng(0).integers(-99, 99, (5, 256)).astype(float), np.empty(5)
    native_core.narrow_sum(terms, out, 2.0**-7, lanes, block)
    sums = np.zeros((5, lanes), ml_dtypes.bfloat16)
    for step in terms.reshape(5, -1, lanes, block).sum(-1).swapaxes(0, 1):
        sums += step.astype(ml_dtypes.bfloat16)
    assert np.array_equal(out, sums.astype(float).sum(1))


def test_standard_errors(native_core):
    truth, squares, sigma = np.array([1, 2, math.inf, math.nan, 5.0]), np.zeros(5), np.empty(5)
    for run in [2, 2, math.inf, math.nan, math.nan], [-6, 2, math.inf, math.nan, 5]:
        native_core.accumulate(np.array(run, float), truth, squares)
    assert native_core.standard_errors(squares, truth, sigma, 2, False) == (2, 1)
    assert sigma.tolist() == [5, 0, 0, 0, math.inf]


def judge(core, got, truth, sigma, detail=False, saturates=False):
    arrays = (np.empty(len(got)), np.empty(len(got))) if detail else (None, None)
    rule = *GRID, HALF.max, 0.0, 8.0, 0.5, 0.0, 1 / 12, 16.0, saturates
    return core.judge(got.view(np.uint16), _native.codec(HALF), truth, sigma, rule, *arrays), arrays[0]


@pytest.mark.parametrize("size", SIZES[1:])
def test_judge_agrees_with_the_rounding_interval(native_core, size):
    rng, truth = np.random.default_rng(1), spread_out(size) / 8
    sigma = HALF.ulp(truth) * rng.choice([0, 0.05, 1], size)
    got = (truth + HALF.ulp(truth) * rng.standard_normal(size) * 0.3).astype(np.float16)
    low, high = ((truth + sign * 8 * sigma).astype(np.float16) for sign in (-1, 1))
    (outside, counted, _, squares, worst, at), _ = judge(native_core, got, truth, sigma)
    assert outside == ((got < low) | (got > high)).sum()
    ratios = judge(native_core, got, truth, sigma, detail=True)[1]
    assert (worst, at) == (ratios.max(), ratios.argmax())
    z = (got - truth) / np.hypot(sigma, HALF.ulp(truth) / math.sqrt(12))
    telling = np.abs(truth) + sigma + np.abs(got) > HALF.ulp(truth) / 2
    assert squares / max(counted, 1) == pytest.approx(
        (z[telling] ** 2).sum() / max(telling.sum(), 1), rel=0.03
    )


@pytest.mark.parametrize(
    ("got", "truth", "sigma", "fits"),
    [
        (math.nan, math.nan, 0, True),
        (1, math.nan, 0, False),
        (math.nan, 1, 0, False),
        (math.nan, 1, math.inf, True),
        (math.inf, 1e5, 0, True),
        (-math.inf, 1e5, 0, False),
        (65504, 1e5, 0, False),
        (math.inf, 6e4, 0, False),
        (math.inf, math.inf, 0, True),
        (65504, math.inf, 0, False),
    ],
)
def test_judge_on_values_that_are_not_finite(native_core, got, truth, sigma, fits):
    got, truth, sigma = (
        np.array([1] * 4 + [got], np.float16),
        np.array([1.0] * 4 + [truth]),
        np.array([0.0] * 4 + [sigma]),
    )
    assert judge(native_core, got, truth, sigma)[0][0] == (not fits)


def test_sizes_are_checked(native_core):
    four, five = np.zeros(4), np.zeros(5)
    for call in (
        lambda: native_core.accumulate(four, five, four),
        lambda: native_core.quantize(four, five, *GRID, 0.0, 1.0, 1.0, 0),
        lambda: native_core.scatter(four, four, five[::2], 0, 1.0, 0.0),
        lambda: native_core.measure_terms(four, four, *GRID),
        lambda: native_core.narrow_sum(four[None], four[:1], 0.1, 0, 1),
        lambda: judge(native_core, np.zeros(5, np.float16), four, four),
    ):
        with pytest.raises(ValueError):
            call()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_large_output_is_judged_as_each_element_is(native_core, dtype):
    """Most blocks of so large an output are cleared by a quicker test."""
    format, rng, size = formats.get(np.dtype(dtype).name), np.random.default_rng(0), 2**21
    truth = rng.standard_normal(size) * 2.0 ** rng.integers(-12, 4, size)
    got, sigma = truth.astype(dtype).view(f"u{format.itemsize}"), np.broadcast_to(0.0, size)
    rule = format.eps, format.smallest_subnormal, format.max, 0.0, 8.0, 0.5, 2.0**-23, 1 / 12, 16.0, False
    got[0], truth[0] = np.array(1, dtype).view(got.dtype), 2
    edges = rng.choice(size, 600, replace=False)
    # Just inside and just outside, on both sides of a power of two.
    got[edges] = np.array(1, dtype).view(got.dtype) - rng.integers(0, 2, 600).astype(got.dtype)
    values = got[edges].view(dtype).astype(float)
    hair = 1 + rng.choice([-1, 1], 600) * 2.0 ** rng.integers(-24, -8, 600)
    truth[edges] = values + (format.ulp(values) / 2 + 2.0**-23) * hair
    truth[edges[:3]] = math.inf, math.nan, 1e300
    ratios = np.empty(size)
    for _ in range(2):
        quick = native_core.judge(got, _native.codec(format), truth, sigma, rule, None, None)
        assert quick == native_core.judge(got, _native.codec(format), truth, sigma, rule, ratios, None)
        assert (quick[0], *quick[4:]) == ((ratios > 1).sum(), ratios.max(), ratios.argmax())
        truth[ratios > 1] = got[ratios > 1].view(dtype)


@pytest.mark.parametrize("size", SIZES[3:])
def test_errors_are_counted_by_their_ulps(native_core, size):
    truth, edges = spread_out(size) / 8, (0.5, 1, 2, 4, 16, 256)
    got = (truth * (1 + 2.0 ** np.random.default_rng(0).integers(-14, 0, size))).astype(np.float16)
    ulps = (np.abs(got - truth) / HALF.ulp(truth))[4:]
    got[:4], truth[:4] = (math.nan, math.inf, 1, math.inf), (math.nan, math.inf, math.nan, 1)
    counts = native_core.count_beyond(got.view(np.uint16), _native.codec(HALF), truth, *GRID, edges)
    assert counts == (*((ulps > edge).sum() for edge in edges), 2)
