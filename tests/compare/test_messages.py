"""What a failure says."""

import re

import compare_oracle as oracle
import ml_dtypes
import numpy as np
import pytest

import ulprit

S = np.s_


def failure(actual, expected, **options):
    (only,) = ulprit.compare(actual, expected, **options).failures
    return only


def test_the_whole_message():
    expected = np.tile(np.arange(1, 129), (8, 1)).astype(ml_dtypes.bfloat16)
    actual = expected.copy()
    actual[:, -2:] = 0
    assert str(ulprit.compare({"out": actual}, {"out": expected})).splitlines() == [
        "not close: at ['out'], 16 of 1,024 elements (1.56%) are outside atol=0.001, rtol=0.016 "
        "(bfloat16, 8 x 128)",
        "",
        "  Worst at [0, 127]: got 0, expected 128, off by 128, allowed 2.05.",
        "  Next  at [1, 127]: got 0, expected 128, off by 128, allowed 2.05.",
        "  Next  at [2, 127]: got 0, expected 128, off by 128, allowed 2.05.",
        "  Where: only in the last 2 columns (126 to 127).",
        "  Largest finite error: 128; in ULPs: 254.",
        "  Mismatches by ULPs: <=256: 16",
        "  Flushed to zero: 16 where the expected value is not zero.",
        "  Bias: the mismatches are -128 off on average, and all are nearer zero.",
        "  It would pass with atol=130.0, rtol=0.016.",
        "  A fixed tolerance cannot tell rounding from a bug; ulprit.check(kernel, reference, args) can.",
    ]


@pytest.mark.parametrize(
    ("shape", "wrong", "words"),
    [
        ((64, 100), S[:, -4:], "only in the last 4 columns (96 to 99)"),
        ((64, 100), S[:, -1], "only in the last column (99)"),
        ((64, 100), S[::2, :2], "only in every 2nd row from 0 and the first 2 columns"),
        ((64, 100), S[17], "only in row 17"),
        ((64, 100), S[[3, 40]], "only in rows 3 and 40"),
        ((64, 256), S[:, 31::32], "only in every 32nd column from 31"),
        ((64, 64), S[:, ::32], "only in columns 0 and 32"),
        ((64, 256), S[:, np.arange(256) % 32 >= 29], "only in columns 29 to 31 of every 32"),
        ((64, 100), S[16:32, 32:48], "only in rows 16 to 31 and columns 32 to 47"),
        ((4, 3, 50, 8), S[:, 1], "only in slice 1 of axis 1"),
        ((1, 5, 1, 9), S[:, :, :, 7], "only in column 7"),
        ((300, 301), S[:], "everywhere"),
        ((1000,), S[-17:], "only in the last 17 elements (983 to 999)"),
        ((100,), S[-2:], "only in the last 2 elements (98 to 99)"),
        ((300_001,), S[-100_000:], "only in the last 100,000 elements (200001 to 300000)"),
        ((300_001,), S[5::96], "only in every 96th element from 5"),
        ((70_000, 3), S[-2:, 1], "only in the last 2 rows (69998 to 69999) and column 1"),
    ],
)
def test_where_the_mismatches_sit_in_any_memory_order(native_core, shape, wrong, words):
    expected = np.ones(shape, np.float32)
    actual = expected.copy()
    actual[wrong] = 2
    rng = np.random.default_rng(0)
    for _ in range(6):
        assert failure(oracle.scatter(rng, actual), oracle.scatter(rng, expected)).where == words


def test_a_period_that_ignores_the_rows():
    actual = np.ones((100, 101))
    actual.flat[::32] = np.nan
    assert (
        failure(actual, np.ones((100, 101))).where == "only in every 32nd element from 0 in row-major order"
    )


def test_random_mismatches_are_seldom_given_a_pattern():
    rng, named = np.random.default_rng(0), 0
    for _ in range(300):
        actual = np.ones((64, 256))
        actual.flat[rng.choice(actual.size, rng.choice([2, 3, 5, 20, 500]), replace=False)] = 2
        named += failure(actual, np.ones((64, 256))).where != "scattered"
    assert named <= 15


@pytest.mark.parametrize("name", ["float16", "float64", "complex64"])
def test_the_worst_elements_are_those_furthest_outside(native_core, name):
    rng = np.random.default_rng(1)
    expected = rng.normal(size=(700, 500)).astype(name)
    actual = expected + rng.normal(size=expected.shape).astype(name)
    excess = np.abs(actual.astype(complex) - expected) - 0.5 * np.abs(expected.astype(complex))
    found = failure(np.asfortranarray(actual), expected, atol=0.1, rtol=0.5)
    assert [excess[one.index] for one in found.worst] == sorted(excess.ravel()[excess.ravel() > 3])[:-4:-1]
    assert excess.max() <= found.passing_atol <= 1.1 * excess.max()


def test_the_tolerances_that_would_pass_do_and_are_tight():
    expected = np.linspace(1, 9, 500, dtype=np.float32)
    message = str(ulprit.compare(expected * np.float32(1.0123), expected))
    offers = re.findall(r"with atol=(\S+), rtol=(\S+?)\.?(?: |$)", message, re.MULTILINE)
    assert offers == [("0.12", "1.3e-06"), ("1e-05", "0.013")]
    for atol, rtol in offers:
        ulprit.assert_close(expected * np.float32(1.0123), expected, atol=float(atol), rtol=float(rtol))
    assert failure(np.array([5, 9]), np.array([5, 6])).passing_atol == 3


@pytest.mark.parametrize("name", ["float32", "complex64"])
def test_each_kind_of_non_finite_mismatch_is_counted(native_core, name):
    nan, inf = np.nan, np.inf
    actual = np.array([nan, nan, nan, inf, -inf, inf, 1, 1, 1, 1, inf], name)
    expected = np.array([nan, 1, inf, 1, inf, nan, inf, -inf, nan, nan, inf], name)
    message = str(ulprit.compare(actual, expected))
    assert "1 NaN on both sides (equal_nan=True accepts that); 2 NaN; 3 infinite; 4 finite where" in message
    assert "No finite tolerance would pass." in message


@pytest.mark.parametrize(
    ("dtype", "ends", "count"),
    [(ml_dtypes.float8_e4m3fn, [448, -448], 2), (np.int8, [127, -128], 2), (np.uint8, [255, 0], 1)],
)
def test_saturation(native_core, dtype, ends, count):
    actual = np.array([*ends, ends[0], 3]).astype(dtype)
    found = failure(actual, np.array([1000, -1000, ends[0], 9], np.float32), check_dtype=False)
    assert (found.mismatches, found.saturated) == (3, count)
    assert any(note.startswith(f"Saturated: {count} ") for note in found.notes)


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        (lambda x: x * 0.99, "all are nearer zero."),
        (lambda x: x * 1.01, "all are at least as far from zero."),
        (lambda x: x + 0.25, "+0.25 off on average."),
    ],
)
def test_bias(native_core, change, ending):
    expected = np.tile(np.array([1, -2, -3, 4], np.float32), 1000)
    assert failure(change(expected), expected).notes[-1].endswith(ending)


def test_a_tolerance_finer_than_the_dtype_is_noted():
    expected = np.ones(3, ml_dtypes.bfloat16)
    for steps in (1, 9):
        actual = expected + ml_dtypes.bfloat16(steps * 2**-7)
        assert "finer than bfloat16 can meet" in str(ulprit.compare(actual, expected, atol=1e-5, rtol=1e-5))
    assert "finer" not in str(ulprit.compare(expected * 2, expected))
    assert "finer" not in str(ulprit.compare(np.array([1]), np.array([2])))


def test_close_values_are_shown_with_enough_digits():
    assert "got 1.0000000000000002, expected 1, off by 2.22e-16" in str(
        ulprit.compare(1 + 2**-52, 1.0, atol=0, rtol=0)
    )
    assert "got 9007199254740993, expected 9007199254740992" in str(ulprit.compare(2**53 + 1, 2**53))


def test_a_message_of_very_many_leaves_stays_short():
    result = ulprit.compare(list(range(1000)), list(range(1, 1001)))
    assert len(result.failures) == 1000
    assert "at [199], " in str(result)
    assert "And 800 more" in str(result)
    assert len(str(result).splitlines()) < 250
