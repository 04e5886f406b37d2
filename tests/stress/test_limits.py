"""Refusals, skipped inputs, and the bounds of a search."""

import enum
import math

import numpy as np
import pytest
import torch
from stress_support import row_sum, rows, search, silu

import ulprit


def test_a_refused_layout_is_listed_and_the_search_goes_on():
    def kernel(x):
        assert x.is_contiguous(), "needs dense rows"
        return silu(x)

    report = search(kernel, silu, only="layouts signs")
    assert report.ok and "needs dense rows" in str(report) and "signs" in " ".join(report.search.covered)


def test_a_search_that_was_mostly_refused_is_inconclusive():
    def kernel(x):
        assert x.shape == (8, 64)
        return silu(x)

    assert search(kernel, silu, only="sizes").verdict == "inconclusive"


def test_a_generator_that_ignores_the_dtype():
    report = search(silu, silu, lambda dtype: (torch.randn(4, 8),), only="signs")
    assert report.verdict == "inconclusive" and "float16 was asked for" in report.summary


def test_a_dtype_by_name_and_a_generator_without_one():
    assert search(silu, silu, dtype="float16", trials=2).outputs[0].dtype == "float16"
    with pytest.raises(ulprit.UsageError, match="def inputs"):
        search(silu, silu, lambda: rows(torch.float16))


def test_seconds_end_the_search_after_the_generators_own_input():
    report = search(silu, silu, seconds=1e-9)
    assert report.search.judged == 1 and "limit of 1e-09 seconds" in str(report)


def test_running_out_of_memory_is_no_bug():
    def kernel(x):
        if x.shape[1] > 300:
            raise MemoryError
        return row_sum(x)

    report = search(kernel, row_sum, only="lengths")
    assert report.ok and any("memory" in why for _, why in report.search.skipped)


def test_no_input_is_built_to_find_that_it_is_too_large():
    asked = []

    def inputs(dtype, n=4):
        asked.append(n**4)
        return (torch.randn(n, n, n, n).to(dtype),)

    assert search(row_sum, row_sum, inputs, only="lengths sizes").ok
    assert 4**4 < max(asked) <= 1 << 23


def test_the_kernels_own_growth_bounds_a_size():
    asked = []

    def kernel(x):
        asked.append(x.shape[1])
        assert asked[-1] < 1 << 15
        return (x.float() @ torch.eye(x.shape[1])).sum(-1).to(x.dtype)

    assert search(kernel, row_sum, only="lengths").ok
    assert 2049 <= max(asked) < 1 << 15


def test_a_gross_failure_is_reported_before_a_mild_one():
    def kernel(x):
        return silu(x) * (1.004 if x.abs().max() < 200 else 0)

    report = search(kernel, silu, only="scales")
    assert report.verdict == "bug" and any(words in str(report) for words in ("milder", "gets worse")), report


def test_a_test_that_cannot_be_written_loses_no_finding(tmp_path):
    (tmp_path / "file").touch()
    report = search(lambda x: 2 * silu(x), silu, write_test=tmp_path / "file" / "test_found.py")
    assert report.causes[0] == "wrong-scale" and "could not be written" in str(report)


class Mode(enum.Enum):
    PLAIN = 0


def doubled(x, _):
    return x * 2


def tripled(x, _):
    return x * 3


@pytest.mark.parametrize("extra", [-math.inf, torch.device("cpu"), np.float32(0.5), Mode.PLAIN, torch.relu])
def test_a_written_test_spells_out_plain_arguments(tmp_path, extra):
    path = tmp_path / "test_found.py"
    search(tripled, doubled, lambda dtype: (torch.randn(8).to(dtype), extra), write_test=path, trials=1)
    exec(path.read_text(), names := {"__file__": str(path)})
    with pytest.raises(ulprit.CheckError):
        names["test_regression"]()
