"""The kernels with known answers, through `check` and `stress`. benchmarks/accuracy.py scores all of them."""

import pytest
import torch
from zoo import core, deciding, more, production, reported, shipped

import ulprit

PLAIN = core.CASES + more.CASES
SHIPPED = production.CASES + reported.CASES + shipped.CASES + deciding.CASES
# Its one fault is a rounding to the working dtype, which only the first level can tell from an honest one.
ONLY_STRICTLY = {"cross_entropy_with_narrow_normaliser"}
LAST = slice(-1, None)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def each(cases, dtypes=slice(None)):
    pairs = [(case, dtype) for case in cases for dtype in case.dtypes[dtypes]]
    return pytest.mark.parametrize(("case", "dtype"), pairs, ids=[f"{c.name}-{str(d)[6:]}" for c, d in pairs])


def check(case, dtype, **options):
    torch.manual_seed(0)
    return ulprit.check(case.kernel, case.reference, case.inputs(dtype), raise_exception=False, **options)


def stress(case, dtype, **options):
    return ulprit.stress(
        case.kernel, case.reference, case.inputs, dtype=dtype, raise_exception=False, **options
    )


def assert_named(case, report):
    assert report.verdict == "bug" and report.causes, str(report)
    assert report.causes[0] in case.cause.split("|"), str(report)


@each([case for case in PLAIN if not case.cause])
def test_kernels_of_the_first_contract_pass_as_written(case, dtype):
    report = check(case, dtype)
    assert report.level == "as-written" and not report.causes, str(report)


@each([case for case in SHIPPED if not case.cause])
def test_production_algorithms_pass(case, dtype):
    report = check(case, dtype)
    assert report.verdict == "rounding" and not report.causes, str(report)


@pytest.mark.slow
@each([case for case in PLAIN if case.cause and not case.hidden], LAST)
def test_plain_faults_are_caught_and_named(case, dtype):
    assert_named(case, check(case, dtype, contract=ulprit.Contract(strict=case.name in ONLY_STRICTLY)))


@pytest.mark.slow
@each([case for case in core.CASES if case.cause and case.hidden], LAST)
def test_hidden_faults_are_found_and_named(case, dtype):
    assert_named(case, stress(case, dtype))


@pytest.mark.slow
@each([case for case in production.CASES + reported.CASES if case.cause], LAST)
def test_faults_of_production_kernels_are_found(case, dtype):
    report = stress(case, dtype, also=["aliases"], diagnose=False)
    assert report.verdict == "bug", str(report)


@pytest.mark.slow
@each([case for case in core.CASES if not case.cause][::2], LAST)
def test_honest_kernels_survive_the_search(case, dtype):
    report = stress(case, dtype)
    assert report.verdict == "rounding", str(report)


@pytest.mark.slow
@each([case for case in production.CASES + reported.CASES if not case.cause][::3], LAST)
def test_production_algorithms_survive_the_search(case, dtype):
    report = stress(case, dtype)
    assert report.verdict == "rounding", str(report)
