"""The loops for a device against the native core's, on the host."""

import itertools
import math

import numpy as np
import pytest
import torch

from ulprit import _native, formats
from ulprit._tape import device_loops

each_format = pytest.mark.parametrize(
    "format", [formats.get(name) for name in ("float32", "bfloat16", "float8_e4m3fn")], ids=str
)


def values(format):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(3001) * 2.0 ** rng.integers(-140, 130, 3001)
    ties = (np.arange(-40, 40) + 0.5) * format.eps + 1
    return np.concatenate([x, ties, rng.standard_normal(500), [0, -0.0, 1, math.inf, -math.inf, math.nan]])


def both(name, x, shape, *parameters):
    native, other = np.empty(shape), torch.empty(shape, dtype=torch.float64)
    getattr(_native.core, name)(x, native, *parameters)
    given = [torch.from_numpy(p) if isinstance(p, np.ndarray) else p for p in parameters]
    getattr(device_loops, name)(torch.from_numpy(x), other, *given)
    return other.numpy(), native


@each_format
@pytest.mark.parametrize("direction", [-1, 0, 1])
def test_quantize(format, direction):
    x = values(format)
    limits = format.smallest_normal, format.max, math.inf
    other, native = both("quantize", x, x.shape, format.eps, format.smallest_subnormal, *limits, direction)
    assert other.tobytes() == native.tobytes()


@each_format
@pytest.mark.parametrize("always", [False, True])
def test_perturb(format, always):
    x, grid = values(format), (format.eps, format.smallest_subnormal)
    other, native = both("perturb", x, x.shape, *grid, 2.0**-120, always, 1.07, 0.93, 0.71, 0.2)
    np.testing.assert_allclose(other, native, rtol=1e-13)


@pytest.mark.parametrize("seed", [3, 2**64 - 5])
def test_scatter(seed):
    x = values(formats.get("float32"))
    np.testing.assert_allclose(*both("scatter", x, x.shape, np.abs(x[::-1]), seed, 0.8, -0.6), rtol=1e-12)


@each_format
def test_representable(format):
    grid = format.eps, format.smallest_subnormal, 2.0**-120
    for x in values(format)[::7, None].copy():
        assert device_loops.representable(torch.from_numpy(x), *grid) == _native.core.representable(x, *grid)
    assert device_loops.representable(torch.tensor([0, 1, math.nan]).double(), *grid)


@pytest.mark.parametrize("n", [0, 5, 64, 1001])
def test_measure_terms(n):
    x = np.random.default_rng(0).standard_normal(n)
    rows = np.stack([x, np.abs(x), np.full(n, 0.3), x * (x > 1), np.resize([1.0, -1.0], n)])
    np.testing.assert_allclose(*both("measure_terms", rows, (5, 4), 2.0**-23, 2.0**-149), rtol=1e-6)


SPECIAL = [0, 1e-9, -1e-5, 1, -3.3, 65504, 65519, -65520, 1e5, math.inf, -math.inf, math.nan]


def test_accumulate():
    run, truth = np.array(list(itertools.product(SPECIAL, repeat=2))).T.copy()
    native, other = np.ones(len(run)), torch.ones(len(run), dtype=torch.float64)
    _native.core.accumulate(run, truth, native)
    device_loops.accumulate(torch.from_numpy(run), torch.from_numpy(truth), other)
    assert np.array_equal(native, other.numpy())


@pytest.mark.parametrize("saturates", [False, True])
def test_judge(saturates):
    rng, half, size = np.random.default_rng(0), formats.get("float16"), 600_000
    truth = rng.standard_normal(size) * 2.0 ** rng.integers(-28, 14, size)
    got, sigma = (truth + half.ulp(truth) * rng.standard_normal((2, size)) - [[0], [1]] * truth) * [
        [1],
        [0.1],
    ]
    unusual = np.array(list(itertools.product(SPECIAL, SPECIAL, [0, 1e-6, 9, math.inf]))).T
    got, truth, sigma = (np.append(a, b) for a, b in zip((got, truth, abs(sigma)), unusual, strict=True))
    rule = half.eps, half.smallest_subnormal, half.max, 1e-7, 8.0, 1.5, 2.0**-23, 1 / 12, 16.0, saturates
    ratios, tensors = np.empty(len(got)), [torch.from_numpy(array) for array in (got, truth, sigma)]
    native = _native.core.judge(got, _native.codec(formats.get("float64")), truth, sigma, rule, ratios, None)
    assert np.array_equal(device_loops.ratios(*tensors, rule)[0].numpy(), ratios)
    found = device_loops.judge(0, *tensors, rule, len(got))
    assert found[:2] + found[4:] == native[:2] + native[4:] and found[2:4] == pytest.approx(
        native[2:4], rel=1e-3
    )
