"""Formats against gfloat and ml_dtypes: every code, every tie, and both sides of every tie."""

import functools

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ulprit import UsageError, formats

FLOATS = [name for name in formats.names() if formats.get(name).is_float and not formats.get(name).packed]
NARROW = [name for name in FLOATS if formats.get(name).bits <= 16]
INTEGERS = [name for name in formats.names() if "int" in name]
GFLOAT = {
    "float32": gfloat.formats.format_info_binary32,
    "float16": gfloat.formats.format_info_binary16,
    "bfloat16": gfloat.formats.format_info_bfloat16,
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}
MODES = {"nearest-even": gfloat.RoundMode.TiesToEven, "toward-zero": gfloat.RoundMode.TowardZero}


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, None) or {"tf32": "float32"}.get(name, name))


def assert_same(found, wanted):
    """Equal, also in the sign of zero."""
    assert_array_equal(found, wanted)
    number = ~np.isnan(wanted)
    assert_array_equal(np.signbit(found)[number], np.signbit(wanted)[number])


@functools.cache
def table(name):
    """(codes, values) by ml_dtypes or NumPy: all of them up to 19 bits, and a sample with each end beyond."""
    format, dtype = formats.get(name), dtype_of(name)
    if format.bits <= 19:
        codes = np.arange(2**format.bits) << (13 if name == "tf32" else 0)
    else:
        sample = np.random.default_rng(0).integers(0, 2**format.bits, 50_000, np.uint64)
        powers = np.arange(2 ** (format.exponent_bits + 1), dtype=np.uint64) << np.uint64(
            format.precision - 1
        )
        codes = np.concatenate([sample, powers, powers + np.uint64(1), powers - np.uint64(1)])
    codes = codes.astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return codes, codes.view(dtype).astype(np.float64)


@functools.cache
def gaps(name):
    """(lower value, upper value, whether the lower code is even) for the gaps between non-negative values."""
    codes, values = table(name)
    step = 1 << (13 if name == "tf32" else 0)
    with np.errstate(invalid="ignore"):
        upper = (codes + codes.dtype.type(step)).view(dtype_of(name)).astype(np.float64)
    kept = ~np.signbit(values) & np.isfinite(upper) & (upper > values)
    return values[kept], upper[kept], codes[kept] // step % 2 == 0


@pytest.mark.parametrize("name", FLOATS)
def test_every_code_decodes_and_encodes(name):
    format = formats.get(name)
    codes, values = table(name)
    assert_same(format.decode(codes), values)
    assert_same(format.round(values), values)
    number = ~np.isnan(values)
    assert_array_equal(format._encode(values)[number], codes[number])
    assert np.isnan(format.decode(format._encode(values[~number]))).all()


@pytest.mark.parametrize("name", GFLOAT)
def test_decoding_agrees_with_gfloat(name):
    codes, _ = table(name)
    assert_same(formats.get(name).decode(codes), gfloat.decode_ndarray(GFLOAT[name], codes.astype(np.int64)))


@pytest.mark.parametrize("name", [name for name in FLOATS if name != "float64"])
@pytest.mark.parametrize("share", [2.0**-28, 0.49, 0.5 - 2.0**-28, 0.5, 0.5 + 2.0**-28, 0.51, 1 - 2.0**-28])
def test_each_gap_rounds_to_the_right_neighbour(name, share):
    format = formats.get(name)
    low, high, even = gaps(name)
    between = low + (high - low) * share
    nearest = np.where(even, low, high) if share == 0.5 else low if share < 0.5 else high
    for sign in (1, -1) if format.signed else (1,):
        zero = 0.0 if name.endswith("fnuz") else -0.0  # adding +0 turns -0 into +0
        assert_same(format.round(sign * between), sign * nearest + zero)
        assert_same(format.round(sign * between, rounding="toward-zero"), sign * low + zero)
    assert_array_equal(format.ulp(-between), high - low)
    assert_array_equal(format.ulp(low), high - low)


@pytest.mark.parametrize("name", GFLOAT)
@pytest.mark.parametrize("rounding", MODES)
def test_rounding_and_overflow_agree_with_gfloat(name, rounding):
    format = formats.get(name)
    low, high, _ = gaps(name)
    beyond = format.max + format.ulp(format.max) * np.array([0, 0.49, 0.5, 0.51, 1, 1.5, 1e6])
    values = np.concatenate([*(low + (high - low) * share for share in (0.49, 0.5, 0.51)), beyond, [np.inf]])
    values = np.concatenate([values, -values])
    wanted = {"saturate": gfloat.round_ndarray(GFLOAT[name], values, MODES[rounding], sat=True)}
    if format.has_nan:
        wanted["nonfinite"] = gfloat.round_ndarray(GFLOAT[name], values, MODES[rounding], sat=False)
    wanted["auto"] = wanted["nonfinite" if format.has_infinity else "saturate"]
    for overflow, rounded in wanted.items():
        assert_same(format.round(values, rounding=rounding, overflow=overflow), rounded)


# ml_dtypes rounds e8m0's ties up, and not to the even code.
@pytest.mark.parametrize("name", [name for name in NARROW if name != "float8_e8m0fnu"])
def test_rounding_agrees_with_the_casts_of_ml_dtypes(name):
    format = formats.get(name)
    low, high, _ = gaps(name)
    values = np.concatenate([low + (high - low) * share for share in (0.49, 0.5, 0.51)])
    with np.errstate(over="ignore"):
        # From float32, so that the cast rounds once.
        values = np.append(
            values, format.max + format.ulp(format.max) * np.array([0.49, 0.5, 0.51, 9])
        ).astype(np.float32)
        values = np.concatenate([values, -values])
        cast = values.astype(dtype_of(name)).astype(np.float64)
    assert_same(format.round(values, overflow="nonfinite" if format.has_nan else "saturate"), cast)


def test_float64_is_rounded_once():
    assert formats.get("float16").round(1 + 2**-11 + 2**-40) == 1 + 2**-10
    assert formats.get("bfloat16").round(1 + 2**-8 + 2**-40) == 1 + 2**-7


@pytest.mark.parametrize(
    ("name", "value", "auto", "saturate", "nonfinite"),
    [
        ("float8_e4m3fn", 464, 448, 448, 448),
        ("float8_e4m3fn", 465, 448, 448, np.nan),
        ("float8_e4m3fn", -np.inf, -448, -448, np.nan),
        ("float8_e4m3fnuz", 248, 240, 240, np.nan),
        ("float8_e5m2", -61440, -np.inf, -57344, -np.inf),
        ("float16", 65519.99, 65504, 65504, 65504),
        ("float16", 65520, np.inf, 65504, np.inf),
        ("float4_e2m1fn", 7, 6, 6, np.nan),
        ("float8_e8m0fnu", 2.0**128, 2.0**127, 2.0**127, np.nan),
        ("float8_e8m0fnu", 0, 2.0**-127, 2.0**-127, 2.0**-127),
        ("float8_e8m0fnu", -1, np.nan, np.nan, np.nan),
        ("float32", 1.7e308, np.inf, float(np.finfo(np.float32).max), np.inf),
        ("int8", 127.5, 127, 127, np.nan),
        ("uint8", -0.5, 0, 0, 0),
        ("uint8", -1, 0, 0, np.nan),
        ("int64", 2.0**63, 2**63 - 1024, 2**63 - 1024, np.nan),
    ],
)
def test_overflow_policies(name, value, auto, saturate, nonfinite):
    found = [formats.get(name).round(value, overflow=policy) for policy in ("auto", "saturate", "nonfinite")]
    assert_array_equal(found, np.array([auto, saturate, nonfinite], np.float64))


@pytest.mark.parametrize("name", [name for name in FLOATS if name != "tf32"])
def test_float_limits(name):
    format, info = formats.get(name), ml_dtypes.finfo(dtype_of(name))
    for limit in ("max", "min", "eps", "smallest_normal", "smallest_subnormal"):
        assert getattr(format, limit) == float(getattr(info, limit)), limit
    assert (format.bits, format.precision, format.exponent_bits) == (info.bits, info.nmant + 1, info.nexp)
    assert format.unit_roundoff == format.eps / 2
    assert format.itemsize == dtype_of(name).itemsize
    _, values = table(name)
    assert (format.has_nan, format.has_infinity) == (np.isnan(values).any(), np.isinf(values).any())
    assert format.signed == (values < 0).any()


def test_tf32_has_the_precision_of_float16_and_the_range_of_float32():
    tf32 = formats.get("tf32")
    assert (tf32.eps, tf32.smallest_normal, tf32.max) == (2**-10, 2**-126, (2 - 2**-10) * 2.0**127)


@pytest.mark.parametrize("name", INTEGERS)
def test_integers(name):
    format, dtype = formats.get(name), dtype_of(name)
    info = ml_dtypes.iinfo(dtype)
    assert (format.min, format.max, format.bits, format.is_float) == (info.min, info.max, info.bits, False)
    sample = np.random.default_rng(0).integers(0, 2**format.bits, 2000, np.uint64)
    codes = (
        np.arange(2**format.bits) if format.bits <= 16 else sample >> np.uint64(11) << np.uint64(11)
    ).astype(f"u{dtype.itemsize}")
    values = codes.view(dtype).astype(np.float64)
    assert_same(format.decode(codes), values)
    assert_array_equal(format._encode(values), codes)
    assert_same(format.round([0.5, 1.5, 2.5, 2.51, -0.25]), np.array([0.0, 2, 2, 3, 0]))
    assert_same(format.round([0.9, 1.5, -0.9], rounding="toward-zero"), np.array([0.0, 1, 0]))
    assert_array_equal(format.ulp([0, 1e9]), 1)


def test_any_byte_but_zero_is_true():
    assert_array_equal(formats.get("bool").decode(np.arange(256)), np.arange(256, dtype=np.uint8).view(bool))


def test_packed_fp4_has_its_first_element_in_the_low_nibble():
    packed = formats.get("float4_e2m1fn_x2")
    assert_array_equal(packed.decode([[0x21, 0xF7]]), [[0.5, 1, 6, -6]])
    assert_array_equal(packed.decode(0x21), [0.5, 1])
    assert packed.decode(np.zeros((0, 3), np.uint8)).shape == (0, 6)


def test_codes_may_be_signed_or_swapped():
    for holder in ("<i2", ">u2", ">i2"):
        assert formats.get("bfloat16").decode(np.array(0xBF80).astype(holder)) == -1


def test_a_ulp_has_no_upper_limit_and_is_nan_for_what_is_not_finite():
    assert_array_equal(
        formats.get("float16").ulp([0, 2.0**20, np.inf, np.nan]), [2**-24, 2**10, np.nan, np.nan]
    )
    assert_array_equal(formats.get("float64").ulp([0, 1, 1e300]), np.spacing([0, 1, 1e300]))


@pytest.mark.parametrize("name", formats.names())
def test_shapes_are_kept_and_inputs_left_alone(name):
    format = formats.get(name)
    for shape in [(), (0,), (2, 3), (3, 20_000)]:
        values = np.full(shape, 1.25).T
        for result in (format.round(values), format.ulp(values), format._encode(values)):
            assert isinstance(result, np.ndarray)
            assert result.shape == values.shape
            assert not np.shares_memory(result, values)
        assert (values == 1.25).all()
    assert np.isnan(format.round(np.nan))


def test_a_format_is_found_by_name_alias_or_dtype():
    bfloat16 = formats.get("bfloat16")
    for key in ("bf16", "torch.bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), bfloat16):
        assert formats.get(key) is bfloat16
    assert formats.get(np.dtype(">f4")) is formats.get("fp32")
    assert formats.get(float) is formats.get("float64")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: formats.get("float7"), "Known: float64"),
        (lambda: formats.get(np.complex64), "not a known format"),
        (lambda: formats.get(np.floating), "not a known format"),
        (lambda: formats.get(None), "not a known format"),
        (lambda: formats.get("float16").decode([1.0]), "integer codes"),
        (lambda: formats.get("float16").round(1, rounding="up"), "rounding must be"),
        (lambda: formats.get("float16").round(1, overflow="wrap"), "overflow must be"),
        (lambda: formats.get("float16").round(1j), "real numbers"),
        (lambda: formats.get("float16").round(np.array([1j])), "real numbers"),
        (lambda: formats.get("float16").ulp("one"), "real numbers"),
        (lambda: formats.get("float4_e2m1fn")._encode(np.nan), "no code for NaN"),
    ],
)
def test_misuse(call, words):
    with pytest.raises(UsageError, match=words):
        call()
