"""`compare` against the exact oracle, on each build of the native core. Needs no framework."""

import bisect
import math
import os

import compare_oracle as oracle
import ml_dtypes
import numpy as np
import pytest

import ulprit
from ulprit import formats
from ulprit._values import arrays

pytestmark = [
    pytest.mark.usefixtures("native_core"),
    pytest.mark.filterwarnings("ignore::ulprit.VacuousComparisonWarning"),
]
# Raise it for a longer search.
ROUNDS = int(os.environ.get("ULPRIT_TEST_ROUNDS", "1"))
EXACT = {"atol": 0, "rtol": 0}


def verify(case):
    result = ulprit.compare(case.actual, case.expected, **case.options)
    mismatches, flushed, max_abs, max_ulp = case.totals()
    assert (result.ok, result.size) == (mismatches == 0, case.picks.size)
    assert (result.mismatches, result.flushed) == (mismatches, flushed)
    assert result.max_abs == pytest.approx(max_abs, rel=1e-15, abs=1e-323)
    # A difference beyond float64's range has no finite size in ULPs either.
    assert (
        result.max_ulp == pytest.approx(max_ulp, rel=2e-7, abs=1e-30) or result.max_ulp == max_abs == math.inf
    )
    if not result.ok:
        verify_failure(case, result.failures[0])
        with pytest.raises(AssertionError, match=r"^not close") as caught:
            ulprit.assert_close(case.actual, case.expected, **case.options)
        assert str(caught.value) == str(result)
    else:
        ulprit.assert_close(case.actual, case.expected, **case.options)
    return result


def verify_failure(case, failure):
    bad = ~case.close
    counts = np.bincount(case.picks.ravel(), minlength=len(bad)) * bad
    used = [(*pair, n) for pair, n in zip(case.pairs, counts, strict=True) if n]
    finite = [(a, e, n) for a, e, n in used if oracle.finite(a) and oracle.finite(e)]
    assert failure.non_finite == failure.mismatches - sum(n for *_, n in finite)
    assert len({one.index for one in failure.worst}) == len(failure.worst)
    assert len(failure.worst) == min(3, failure.mismatches - failure.non_finite) + bool(failure.non_finite)
    for one in failure.worst:
        assert bad[case.picks[one.index]]
        shown = [complex(*side) if isinstance(side, tuple) else side for side in (one.actual, one.expected)]
        assert repr(shown) == repr(list(case.pairs[case.picks[one.index]]))

    # An error within a rounding of a bin's edge may fall on either side of it.
    names = case.actual.dtype.name, case.expected.dtype.name
    sizes = [(oracle.to_float(oracle.size(a, e) / oracle.ulp(e, names)), n) for a, e, n in finite]
    below = np.cumsum([count for _, count in failure.ulp_histogram])
    if failure.max_abs < math.inf:
        for top, count in zip(oracle.BIN_TOPS, below, strict=False):
            assert (
                sum(n for x, n in sizes if x <= top)
                <= count
                <= sum(n for x, n in sizes if x <= top * (1 + 2e-7))
            )

    for atol, rtol in ((failure.passing_atol, failure.rtol), (failure.atol, failure.passing_rtol)):
        if atol is not None and rtol is not None:
            assert all(oracle.is_close(a, e, atol, rtol) for a, e, _ in used)
    if finite and failure.max_abs < 1e300:
        mean = sum((oracle.Fraction(a.real) - oracle.Fraction(e.real)) * int(n) for a, e, n in finite) / int(
            below[-1]
        )
        assert failure.bias == pytest.approx(float(mean), abs=1e-4 * failure.max_abs + 1e-323)


@pytest.mark.parametrize("name", oracle.DTYPES)
def test_one_dtype_agrees_with_the_oracle(name):
    common = name in ("float64", "float32", "float16", "bfloat16")
    verdicts = {
        verify(oracle.make_case(seed, name, name)).ok for seed in range(ROUNDS * (80 if common else 20))
    }
    assert verdicts == {True, False}


@pytest.mark.parametrize("name", oracle.DTYPES)
def test_mixed_dtypes_agree_with_the_oracle(name):
    for seed in range(ROUNDS):
        for other in oracle.DTYPES:
            verify(oracle.make_case(seed, name, other))


@pytest.mark.parametrize("shape", [(2**20 + 1,), (1031, 1021), (3, 350_001), (70_001, 5, 3)], ids=str)
def test_many_chunks_give_one_result_on_any_number_of_threads(shape, native_core):
    for seed, names in enumerate(
        [("bfloat16", "bfloat16"), ("float16", "float32"), ("float64", "int32")] * ROUNDS
    ):
        case = oracle.make_case(seed + len(shape) + shape[0], *names, shape)
        before = native_core.set_threads(4)
        try:
            threaded = verify(case).to_json()
            native_core.set_threads(1)
            assert ulprit.compare(case.actual, case.expected, **case.options).to_json() == threaded
        finally:
            native_core.set_threads(before)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float64", "int8"])
def test_one_wrong_element_is_found_at_every_border(name):
    expected = np.ones(2**19 + 3, oracle.dtype_of(name))
    for border in (0, 8, 16, 32, 2048, 61440, 2**18, 2**19, len(expected) - 1):
        for position in {max(border - 1, 0), border}:
            actual = expected.copy()
            actual[position] = 3
            (failure,) = ulprit.compare(actual, expected).failures
            assert (failure.mismatches, failure.worst[0].index) == (1, (position,))
            with pytest.raises(AssertionError, match=rf"Worst at \[{position}\]"):
                ulprit.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float64"])
def test_assert_close_spares_totals_but_not_the_verdict(name):
    """Large arrays take a shorter loop, and are walked again at the first mismatch."""
    for seed in range(12 * ROUNDS):
        verify(oracle.make_case(seed, name, name, (2**18 + 9,)))
    small = np.full(2**19, 2**-10, oracle.dtype_of(name))
    with pytest.warns(ulprit.VacuousComparisonWarning):
        ulprit.assert_close(small, small, atol=2**-10, rtol=0)


def test_every_pair_of_fp8_values():
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
    ordered = sorted(oracle.Fraction(x) for x in values.astype(float) if x == x)
    allowed = [oracle.Fraction(0.1) * (1 + abs(e)) for e in ordered]
    close = sum(
        bisect.bisect_right(ordered, e + gap) - bisect.bisect_left(ordered, e - gap)
        for e, gap in zip(ordered, allowed, strict=True)
    )
    assert ulprit.compare(*np.broadcast_arrays(values[:, None], values)).mismatches == 256**2 - close


def test_packed_fp4_is_compared_value_by_value():
    rng = np.random.default_rng(0)
    for shape in [(), (1,), (5, 1), (3, 1500), (4, 3, 7), (2100,)]:
        codes = np.asarray(rng.integers(0, 256, (2, *shape), np.uint8))
        packed = [
            arrays.Array(oracle.scatter(rng, codes[i, ...]), formats.get("float4_e2m1fn_x2")) for i in (0, 1)
        ]
        nibbles = (
            np.stack([codes & 15, codes >> 4], -1).reshape(2, *shape[:-1], -1).view(ml_dtypes.float4_e2m1fn)
        )
        wanted = ulprit.compare(*nibbles).to_dict()
        for sides in (packed, (packed[0], nibbles[1]), (nibbles[0], packed[1])):
            found = ulprit.compare(*sides, check_dtype=False).to_dict()
            for one, other in zip(found["failures"], wanted["failures"], strict=True):
                one.update(dtype=other["dtype"], notes=other["notes"])  # these name the format
            assert found == wanted


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance", "ok"),
    [
        (np.int32(2**30 + 50), np.int32(2**30), {"atol": 1, "rtol": 0}, False),
        (np.int64(2**53 + 1), np.int64(2**53), EXACT, False),
        (np.int64(2**53 + 1), np.float64(2**53), EXACT, False),
        (np.int64(2**63 - 1), np.int64(-(2**63)), {"atol": 2.0**64, "rtol": 0}, True),
        (np.uint64(2**64 - 1), np.int64(-1), EXACT, False),
        (np.uint64(2**64 - 1), np.int64(-2), {"atol": 2.0**64, "rtol": 0}, False),
        (np.int8(127), np.int8(-128), {"atol": 1, "rtol": 0}, False),
        (np.uint8(0), np.uint8(1), {"atol": 1, "rtol": 0}, True),
        (np.float16(60000), np.float16(-60000), {"atol": 0, "rtol": 2}, True),
        (np.float32(3e38), np.float32(-3e38), {"atol": 0, "rtol": 2}, True),
        (np.float32(3e38), np.float32(-3e38), {"atol": 0, "rtol": 1.9999999}, False),
        (np.float64(1.7e308), np.float64(-1.7e308), {"atol": 0, "rtol": 2}, True),
        (np.float64(1.7e308), np.float64(-1.7e308), {"atol": 0, "rtol": 1.99}, False),
        (np.float32(1), np.float32(-1e-30), {"atol": 1, "rtol": 0}, False),
        (np.float64(1), np.float64(-5e-324), {"atol": 1, "rtol": 0}, False),
        (np.float64(1), np.float64(-5e-324), {"atol": 1, "rtol": 1}, True),
        (np.float32(2**-148), np.float32(2**-149), {"atol": 0, "rtol": 0.75}, False),
        (np.complex64(4 + 5j), np.complex64(1 + 1j), {"atol": 5, "rtol": 0}, True),
        (np.complex64(4 + 5j), np.complex64(1 + 1j), {"atol": math.nextafter(5, 0), "rtol": 0}, False),
        (np.complex128(6 + 8j), np.complex128(3 + 4j), {"atol": 2.5, "rtol": 0.5}, True),
        (np.float32(np.inf), np.float32(1), {"atol": math.inf, "rtol": 0}, False),
        (np.float32(1), np.float32(np.inf), {"atol": 0, "rtol": 1}, False),
    ],
)
def test_verdicts_that_rounded_arithmetic_gets_wrong(actual, expected, tolerance, ok):
    assert oracle.is_close(oracle.exact(actual), oracle.exact(expected), **tolerance) == ok
    assert ulprit.compare(np.full(40, actual), np.full(40, expected), **tolerance, check_dtype=False).ok == ok


def test_a_nan_does_not_hide_the_largest_finite_error():
    expected = np.ones(5000, np.float32)
    actual = expected.copy()
    actual[[7, 8, 4999]] = 5, np.nan, np.inf
    result = ulprit.compare(actual, expected)
    assert (result.mismatches, result.max_abs, result.max_ulp) == (3, 4, 2**25)
    assert [one.index for one in result.failures[0].worst] == [(7,), (8,)]


def test_the_largest_error_is_not_rounded_to_float32():
    expected = np.zeros(5000, np.float32)
    expected[4000] = -(2.0**-40)
    assert ulprit.compare(np.ones(5000, np.float32), expected).max_abs == 1 + 2.0**-40
