"""Kernels whose answer depends on earlier calls, or on chance."""

import itertools

import torch
from stress_support import row_sum, search, silu


def test_one_wrong_call_in_twenty():
    calls = itertools.count(1)
    report = search(lambda x: silu(x) * (1 if next(calls) % 20 else 1.25), silu, dtype=torch.bfloat16)
    assert report.verdict == "bug" and report.causes == ("nondeterministic",), str(report)


def test_an_accumulator_that_is_never_cleared_gets_no_cliff():
    sums = {}
    report = search(lambda x: sums.setdefault(x.shape, torch.zeros(x.shape)).add_(silu(x)).to(x.dtype), silu)
    assert report.causes[0] == "stale-state" and report.search.cliff is None, str(report)


def test_a_cache_keyed_by_address():
    known = {}
    report = search(lambda x: known.setdefault((x.data_ptr(), x.shape), silu(x)), silu)
    assert report.causes[0] == "stale-state", str(report)


def test_a_workspace_that_a_larger_call_has_filled():
    workspace = torch.zeros(64, 4096)

    def kernel(x):
        workspace[: len(x), : x.shape[1]] = x
        return workspace[: len(x), : -(-x.shape[1] // 8) * 8].sum(-1).to(x.dtype)

    report = search(kernel, row_sum, only="state sizes")
    assert report.causes[0] == "stale-state", str(report)


def test_another_order_of_summation_on_each_call_is_honest():
    generator = torch.Generator().manual_seed(0)

    def kernel(x):
        return x.float()[:, torch.randperm(x.shape[1], generator=generator)].cumsum(-1)[:, -1].to(x.dtype)

    assert search(kernel, row_sum, only="state offsets").ok
