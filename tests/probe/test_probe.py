import json
import math
import subprocess
import sys

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat.formats import format_info_bfloat16, format_info_binary16

import ulprit

SHORT = (64, 259)


def running(x, narrow, lanes=1):
    """Rounds every addition in each lane with `narrow`, and combines the lanes exactly."""
    x = np.pad(np.asarray(x, np.float64), ((0, 0), (0, -x.shape[1] % lanes)))
    total = np.zeros((len(x), lanes))
    for start in range(0, x.shape[1], lanes):
        total = narrow(total + x[:, start : start + lanes])
    return total.sum(1)


def through(dtype):
    return lambda values: values.astype(dtype).astype(np.float64)


def to_bits(bits, whole=np.rint):
    def narrow(values):
        fraction, exponent = np.frexp(values)
        return np.ldexp(whole(fraction * 2.0**bits), exponent - bits)

    return narrow


def in_blocks(x, size, inner):
    return np.stack([inner(x[:, start : start + size]) for start in range(0, x.shape[1], size)], 1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("accumulator", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_accumulator_is_found_whatever_the_dtype(dtype, accumulator):
    found = ulprit.probe(lambda x: running(x, through(accumulator)), dtype, lengths=SHORT)
    assert found.accumulator == np.dtype(accumulator).name
    assert (found.precision, found.at_least) == (ml_dtypes.finfo(accumulator).nmant + 1, False)
    assert (found.lanes, found.blocks, found.rounding) == (1, 1, "nearest-even")


@pytest.mark.parametrize(("bits", "name"), [(11, "tf32"), (14, "float16"), (25, "float32"), (53, "float64")])
def test_widths_are_measured_to_the_bit(bits, name):
    found = ulprit.probe(lambda x: running(x, to_bits(bits)), np.float32, lengths=SHORT)
    assert (found.precision, found.accumulator, found.at_least) == (bits, name, False)


def test_a_sum_wider_than_the_dtype_can_show_is_a_lower_bound():
    found = ulprit.probe(lambda x: [math.fsum(row) for row in x.tolist()], np.float16, lengths=SHORT)
    # From 2^15 down to 2^-24.
    assert (found.accumulator, found.precision, found.at_least) == ("float64", 40, True)
    assert (found.rounding, found.lanes, found.blocks) == (None, None, None)


@pytest.mark.parametrize("info", [format_info_binary16, format_info_bfloat16], ids=lambda info: info.name)
@pytest.mark.parametrize(
    ("mode", "name"),
    [
        (gfloat.RoundMode.TiesToAway, "nearest-away"),
        (gfloat.RoundMode.TowardZero, "toward-zero"),
        (gfloat.RoundMode.TowardPositive, "up"),
        (gfloat.RoundMode.TowardNegative, "down"),
    ],
)
def test_rounding_modes(info, mode, name):
    def reduce(x):
        return running(x, lambda values: gfloat.round_ndarray(info, values, mode), lanes=4)

    found = ulprit.probe(reduce, np.float16, lengths=[64])
    assert (found.rounding, found.precision, found.lanes, found.notes) == (name, info.precision, 4, ())


def test_stochastic_rounding():
    random = np.random.default_rng(0)
    narrow = to_bits(8, lambda values: np.floor(values + random.random(values.shape)))
    found = ulprit.probe(lambda x: running(x, narrow, lanes=2), np.float32, lengths=SHORT)
    assert (found.rounding, found.accumulator, found.lanes, found.notes) == ("stochastic", "bfloat16", 2, ())


@pytest.mark.parametrize("lanes", [2, 3, 7, 12, 32, 96, 256])
@pytest.mark.parametrize("order", [1, -1])
def test_lanes(lanes, order):
    found = ulprit.probe(
        lambda x: running(x[:, ::order], through(np.float16), lanes), np.float16, lengths=[1027]
    )
    assert (found.accumulator, found.lanes, found.blocks) == ("float16", lanes, 1)


@pytest.mark.parametrize("merge", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("inner", [np.float16, np.float32, np.float64])
def test_blocks(inner, merge):
    def reduce(x):
        return running(in_blocks(x, 96, lambda part: running(part, through(inner))), through(merge))

    found = ulprit.probe(reduce, np.float32, lengths=[480])
    assert found.accumulator == min(map(np.dtype, (inner, merge))).name
    if inner != np.float64 or merge != np.float64:
        assert (found.blocks, found.measurements[0].block_length) == (5, 96)


def test_narrow_partial_sums_are_told_from_narrow_lanes():
    def reduce(x):
        return in_blocks(x, 32, lambda part: part.astype(np.float32).cumsum(1)[:, -1].astype(x.dtype)).sum(
            1, float
        )

    found = ulprit.probe(reduce, np.float16, lengths=[16, 256])
    assert [m.precision for m in found.measurements] == [24, 11]
    assert (found.accumulator, found.blocks) == ("float16", 8)
    assert "first running sum has 24 bits" in found.notes[0]


@pytest.mark.parametrize("halves", [lambda x: (x[:, ::2], x[:, 1::2]), lambda x: np.split(x, 2, 1)])
def test_a_tree_has_no_lanes(halves):
    def reduce(x):
        while x.shape[1] > 1:
            x = np.add(*halves(x))
        return x

    found = ulprit.probe(reduce, np.float16, lengths=[256])
    assert (found.accumulator, found.lanes, found.blocks) == ("float16", None, None)


def test_terms_that_are_paired_before_they_reach_a_lane():
    def reduce(x):
        return running(x.reshape(len(x), -1, 2, 8).sum(2).reshape(len(x), -1), through(np.float16), lanes=8)

    found = ulprit.probe(reduce, np.float16, lengths=[256])
    assert (found.accumulator, found.lanes, found.blocks) == ("float16", 8, 1)


def test_the_shape_stays_the_same_within_a_length():
    # NumPy adds down a column in float16, unless there is only one.
    found = ulprit.probe(lambda x: x.T.copy().sum(0), np.float16, lengths=[64])
    assert (found.accumulator, found.lanes) == ("float16", 1)


def test_a_narrow_tail_is_found():
    def reduce(x):
        body = x.shape[1] // 8 * 8
        return running(x[:, :body], through(np.float32), 8) + running(x[:, body:], through(np.float16))

    found = ulprit.probe(reduce, np.float16, lengths=SHORT)
    assert [m.precision for m in found.measurements] == [24, 11]


def test_a_row_that_is_split_only_when_it_is_alone():
    def reduce(x):
        size = x.shape[1] // (2 if len(x) == 1 else 1)
        return in_blocks(x, size, lambda part: part.sum(1, np.float32).astype(x.dtype)).sum(1, np.float32)

    found = ulprit.probe(reduce, np.float16, lengths=[64])
    assert [(m.single_row, m.precision) for m in found.measurements] == [(False, 24), (True, 11)]
    assert (found.accumulator, found.blocks) == ("float16", 2)


def test_compensation_is_noted():
    def kahan(x):
        total = lost = np.zeros(len(x), x.dtype)
        for column in x.T:
            term = column - lost
            lost, total = (total + term) - total - term, total + term
        return total

    found = ulprit.probe(kahan, np.float16, lengths=[64])
    assert found.accumulator == "float16"
    assert "compensated" in found.notes[0]


def flush(x):
    return np.where(np.abs(x) < 2.0**-14, 0, x)


@pytest.mark.parametrize(
    ("reduce", "note"),
    [
        (lambda x: flush(x).sum(1, np.float32), "Subnormal inputs become zero."),
        (lambda x: flush(x.sum(1, np.float32)), "Subnormal results become zero."),
        (lambda x: x[:, :-1].sum(1, np.float32) + flush(x[:, -1]), "Subnormal inputs become zero."),
    ],
)
def test_flushed_subnormals(reduce, note):
    found = ulprit.probe(reduce, np.float16, lengths=SHORT)
    assert (found.flushes_subnormals, found.notes, found.accumulator) == (True, (note,), "float32")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_processor_s_own_flush_mode(dtype):
    assert ulprit.probe(lambda x: x.sum(-1), dtype, lengths=[64]).flushes_subnormals is False
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no flush mode")
    try:
        assert ulprit.probe(lambda x: x.sum(-1), dtype, lengths=[64]).flushes_subnormals is True
    finally:
        torch.set_flush_denormal(False)


def test_numpy_adds_in_eight_lanes_and_blocks_of_128():
    # As numpy/_core/src/umath/loops_utils.h.src has it.
    found = ulprit.probe(lambda x: x.sum(-1), np.float32, lengths=[4096])
    assert (found.accumulator, found.lanes, found.measurements[0].block_length) == ("float32", 8, 128)


@pytest.mark.parametrize("dtype", ["float16", torch.bfloat16])
def test_pytorch_sums_and_means(dtype):
    assert ulprit.probe(lambda x: x.sum(-1), dtype, lengths=SHORT).accumulator == "float32"
    mean = ulprit.probe(lambda x: x.mean(-1), dtype, lengths=SHORT)
    assert (mean.accumulator, mean.rounding) == ("float32", "nearest-even")
    assert mean.notes[0].startswith("Not measured at n = 259")


def test_lengths_that_are_refused_or_summed_wrongly_are_named():
    def reduce(x):
        if x.shape[1] < 16:
            raise ValueError("too short")
        return x[:, : x.shape[1] // 8 * 8].sum(1, np.float32)

    found = ulprit.probe(reduce, np.float16, lengths=[7, *SHORT])
    assert [m.length for m in found.measurements] == [64]
    assert "n = 7: it raised ValueError: too short" in found.notes[0]
    assert "n = 259: it is not a sum" in found.notes[1]
    assert json.loads(found.to_json())["accumulator"] == "float32"


@pytest.mark.parametrize(
    ("reduce", "dtype", "lengths", "message"),
    [
        (lambda x: x.max(1), np.float16, SHORT, "not a sum"),
        (lambda x: (x * x).sum(1), np.float32, SHORT, "not in proportion"),
        (lambda x: np.zeros(len(x)), np.float32, SHORT, "a lone 1 gives 0"),
        (lambda x: x.sum(), np.float32, SHORT, "one sum for each row"),
        (lambda x: x.sum(dim=1), np.float32, SHORT, "raised TypeError"),
        (lambda x: None, np.float32, SHORT, "NoneType"),
        (None, np.float32, SHORT, "must be a function"),
        (np.sum, np.int8, SHORT, "signed float dtype"),
        (np.sum, np.float32, [2], "at least 3"),
        (np.sum, np.float32, 64, "list of integers"),
    ],
)
def test_misuse(reduce, dtype, lengths, message):
    with pytest.raises(ulprit.UsageError, match=message):
        ulprit.probe(reduce, dtype, lengths=lengths)


def test_a_numpy_probe_needs_no_pytorch():
    code = "import sys, numpy, ulprit; ulprit.probe(lambda x: x.sum(1), numpy.float16, lengths=[8]); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
