import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import ulprit
from ulprit import formats, safe
from ulprit._values import arrays
from ulprit.safe import _storage

SHARED = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
NUMPY_ONLY = ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def probes(source, target, specials):
    """Every tie of the target and its neighbours in the source, and every 16-bit pattern of the source."""
    format = formats.get(target)
    grid = format.decode(np.arange(2**format.bits))
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    tiny = formats.get(source).smallest_subnormal
    x = np.concatenate([grid, ties, ties * (1 + 2**-23), ties * (1 - 2**-23), [tiny, -tiny, -0.0]]).astype(
        source
    )
    size = x.itemsize
    patterns = np.arange(2 ** min(16, 8 * size), dtype=f"u{size}") << max(0, 8 * size - 16)
    x = np.concatenate([x, patterns.view(source)])
    limit = np.inf if format.has_infinity else format.max
    return x if specials else x[np.abs(x.astype(np.float64)) <= limit]


def assert_repaired(x, got, ordinary):
    x, got, ordinary = map(arrays.as_array, (x, got, ordinary))
    assert got.format == ordinary.format
    lost = (ordinary.values() == 0) & (np.abs(x.values()) > 0)
    np.testing.assert_array_equal(got.bits[~lost], ordinary.bits[~lost])
    np.testing.assert_array_equal(
        got.values()[lost], np.sign(x.values()[lost]) * got.format.smallest_subnormal
    )
    return lost.sum()


@pytest.mark.parametrize("target", SHARED + NUMPY_ONLY)
def test_numpy_casts_differ_only_where_a_value_is_lost(native_core, target):
    for source, specials in itertools.product(["float32", "float64", "bfloat16", "float16"], [False, True]):
        x = probes(source, target, specials)
        repaired = assert_repaired(x, safe.cast_no_underflow(x, target), x.astype(target))
        assert repaired or x.itemsize == 2


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("target", [*SHARED, "float32", "float8_e8m0fnu"])
def test_pytorch_casts_differ_only_where_a_value_is_lost(monkeypatch, on_device, target):
    monkeypatch.setattr(_storage, "in_host_memory", lambda x: not on_device)
    dtype = getattr(torch, target)
    sources = ["float32", "float64", "bfloat16", "float16", "float8_e5m2"]
    for source, specials in itertools.product(sources, [False, True]):
        x = arrays.to_torch(probes(source, target if target in SHARED else "bfloat16", specials))
        assert_repaired(x, safe.cast_no_underflow(x, dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4"])
def test_any_strides_and_size(native_core, dtype):
    base = (np.random.default_rng(0).standard_normal((7, 300, 290)) * 1e-7).astype(dtype)
    small = base[:, :30]
    views = [
        base,
        small.T,
        small[::-1, 1:, ::3],
        np.broadcast_to(base[0, 0], (3, 290)),
        base[:0],
        base[0, 0, :3],
    ]
    for x in views:
        got = safe.cast_no_underflow(x, np.float16)
        assert got.shape == x.shape
        assert_repaired(x, got, x.astype(np.float16))


def test_scalars_integers_and_memory_format():
    assert safe.cast_no_underflow(np.float32(-1e-30), "float16") == np.float16(-(2**-24))
    assert safe.cast_no_underflow(torch.tensor(1e-30), "float16") == 2**-24
    assert safe.cast_no_underflow(torch.arange(3), torch.bfloat16).tolist() == [0, 1, 2]
    image = torch.full((2, 3, 4, 5), 1e-9).to(memory_format=torch.channels_last)
    for x in (image, image[:, :, ::2], image[:1].expand(4, -1, -1, -1)):
        got = safe.cast_no_underflow(x, torch.float16)
        assert got.stride() == x.half().stride()
        assert (got == 2**-24).all()


def test_packed_fp4_matches_the_unpacked_cast():
    x = probes("float32", "float4_e2m1fn", specials=True)
    x = x[~np.isnan(x)]
    x = x[: len(x) // 4 * 4].reshape(2, -1)
    got = safe.cast_no_underflow(torch.from_numpy(x), torch.float4_e2m1fn_x2)
    expected = safe.cast_no_underflow(x, ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert got.dtype == torch.float4_e2m1fn_x2
    np.testing.assert_array_equal(got.view(torch.uint8), expected[:, ::2] | expected[:, 1::2] << 4)


@pytest.mark.parametrize("on_device", [False, True])
def test_the_gradient_is_the_ordinary_casts(monkeypatch, on_device):
    monkeypatch.setattr(_storage, "in_host_memory", lambda x: not on_device)
    x = torch.tensor([1e-12, -1e-12, 0, 3, torch.inf], requires_grad=True)
    y = safe.cast_no_underflow(x, torch.float16)
    y.backward(torch.arange(1.0, 6).half())
    assert y.tolist() == [2**-24, -(2**-24), 0, 3, torch.inf]
    assert x.grad.tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("x", "dtype", "message"),
    [
        (torch.ones(2), torch.int8, "floating-point"),
        (torch.ones(2), "float17", "not a known format"),
        (torch.ones(3), torch.float4_e2m1fn_x2, "must be even"),
        (torch.full((2,), torch.nan), torch.float4_e2m1fn_x2, "no code for NaN"),
        (np.ones(2), "float4_e2m1fn_x2", "NumPy has no"),
        (1.0, "float16", "not float"),
    ],
)
def test_bad_input(x, dtype, message):
    with pytest.raises(ulprit.UsageError, match=message):
        safe.cast_no_underflow(x, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_output_beyond_the_cache_has_the_bits_of_its_parts(dtype, native_core):
    torch.manual_seed(0)
    part = torch.randn(4099) * 2.0 ** torch.randint(-145, 20, (4099,))
    whole = safe.cast_no_underflow(part.repeat(4100), dtype).view(4100, -1)
    assert (whole.view(torch.int16) == safe.cast_no_underflow(part, dtype).view(torch.int16)).all()
