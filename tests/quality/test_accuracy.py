"""The kernels with known answers, through `check` and `stress`. benchmarks/accuracy.py scores all of them."""

import pytest
import torch
from zoo import core, more

import ulprit

CASES = core.CASES + more.CASES
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def each(cases, dtypes=slice(None)):
    pairs = [(case, dtype) for case in cases for dtype in case.dtypes[dtypes]]
    return pytest.mark.parametrize(("case", "dtype"), pairs, ids=[f"{c.name}-{str(d)[6:]}" for c, d in pairs])


def check(case, dtype):
    torch.manual_seed(0)
    return ulprit.check(case.kernel, case.reference, case.inputs(dtype), raise_exception=False)


def stress(case, dtype):
    return ulprit.stress(case.kernel, case.reference, case.inputs, dtype=dtype, raise_exception=False)


@each([case for case in CASES if not case.cause])
def test_honest_kernels_pass(case, dtype):
    report = check(case, dtype)
    assert report.verdict == "rounding" and not report.causes, str(report)


@each([case for case in CASES if case.cause and not case.hidden], slice(-1, None))
def test_plain_faults_are_caught_and_named(case, dtype):
    report = check(case, dtype)
    assert report.verdict == "bug" and report.causes[:1] and report.causes[0] in case.cause.split("|"), str(
        report
    )


@each([case for case in core.CASES if case.cause and case.hidden], slice(-1, None))
def test_hidden_faults_are_found_and_named(case, dtype):
    report = stress(case, dtype)
    assert report.verdict == "bug" and report.causes[:1] and report.causes[0] in case.cause.split("|"), str(
        report
    )


@each([case for case in core.CASES if not case.cause][::2], slice(-1, None))
def test_honest_kernels_survive_the_search(case, dtype):
    report = stress(case, dtype)
    assert report.verdict == "rounding", str(report)
