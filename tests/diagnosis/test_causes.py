"""A cause is named only if it is the right one."""

import pytest
import torch
import torch.nn.functional as F
from zoo import causes
from zoo.deciding_quantisers import blocked, fp4

import ulprit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(kernel, reference, *args):
    return ulprit.check(kernel, reference, args, raise_exception=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", causes.CASES, ids=lambda case: case.name)
def test_no_fault_of_the_zoo_is_misnamed(case):
    report = check(case.kernel, case.reference, *case.inputs(*case.dtypes))
    assert report.verdict == "bug", report
    assert set(report.causes[:1]) <= set(case.cause.split("|")), report
    assert report.causes or "No experiment shows a cause." in report.notes


def test_codes_packed_the_other_way_round_are_a_layout():
    def quantiser(low, high):
        def quantise(x):
            blocks, top = blocked(x, 16)
            codes = fp4(blocks * (6 / top))
            return codes[..., low::2] | codes[..., high::2] << 4

        return quantise

    report = check(quantiser(1, 0), quantiser(0, 1), torch.randn(8, 96).half())
    assert report.causes[:1] == ("wrong-layout",), report


def test_a_truncating_quantiser_before_a_product():
    def linear(to_integer):
        def run(x, w):
            blocks, top = blocked(x)
            return (to_integer(blocks * (127 / top)) * (top / 127)).flatten(1) @ w

        return run

    report = check(linear(torch.trunc), linear(torch.round), torch.randn(6, 512), torch.randn(512, 48))
    assert report.causes[:1] == ("truncation",), report


@pytest.mark.parametrize("cache", [torch.float16, torch.bfloat16])
def test_a_narrow_cache_is_no_narrow_accumulator(cache):
    def kernel(q, k, v):
        return causes.attend(q, k.to(cache), v.to(cache))

    report = check(kernel, causes.attend, *torch.randn(3, 2, 24, 32))
    assert report.causes[:1] == ("narrow-intermediate",), report
    assert "accumulate" not in report.diagnoses[0].fix


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 32), (torch.float16, 5)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("probability", "logarithm"),
    [
        (lambda x: x.softmax(-1), lambda x: x.log_softmax(-1)),
        (lambda x: x.clamp_max(0).exp() / (1 + (-x.abs()).exp()), F.logsigmoid),
    ],
    ids=["softmax", "sigmoid"],
)
def test_the_log_of_a_vanished_probability_is_an_underflow(probability, logarithm, sign, dtype, scale):
    def kernel(x):
        return sign * probability(x.float()).to(dtype).log()

    x = (torch.randn(32, 256).abs() * -scale - 1).to(dtype)
    report = check(kernel, lambda x: sign * logarithm(x), x)
    assert report.causes[:1] == ("underflow",), report


@pytest.mark.parametrize("lowest", [0, 120])
def test_the_log_of_an_infinite_exp_is_an_overflow(lowest):
    x = torch.randn(32, 256).abs() * -40 - lowest
    report = check(lambda x: -(-x).exp().log1p(), F.logsigmoid, x)
    assert report.causes[:1] == ("overflow",), report


@pytest.mark.parametrize("value", [-0.7, 3.3])
def test_an_answer_that_stands_still_on_equal_values_shows_no_leak(value):
    def from_raw_moments(x):
        return x.T @ x / len(x) - torch.outer(x.mean(0), x.mean(0))

    def covariance(x):
        return (x - x.mean(0)).T @ (x - x.mean(0)) / len(x)

    report = check(from_raw_moments, covariance, torch.full((256, 16), value))
    assert report.verdict == "bug", report
    assert set(report.causes[:1]) <= {"cancellation"}, report


def test_a_row_that_leaks_into_its_neighbour_is_a_region():
    report = check(
        lambda x: (x + x.roll(1, 0).square() / 8).cumsum(1), lambda x: x.cumsum(1), torch.randn(16, 64)
    )
    assert report.causes[:1] == ("wrong-region",), report
    assert "that do not depend on it" in report.diagnoses[0].evidence


def test_a_reproduction_outranks_a_fitted_factor():
    x = torch.randn(12, 128) / 25
    report = check(lambda x: F.rms_norm(x, (128,), eps=1e-6), lambda x: F.rms_norm(x, (128,), eps=1e-5), x)
    assert "eps is 1e-06, not 1e-05" in report.diagnoses[0].evidence, report


@pytest.mark.slow
def test_a_large_failure_is_diagnosed_on_a_part():
    def gated(activation):
        return lambda x, y: (activation(x.float()) * y).to(x.dtype)

    report = check(gated(F.gelu), gated(F.silu), *torch.randn(2, 1024, 2048).bfloat16())
    assert "erf GELU, not SiLU" in report.diagnoses[0].evidence, report
    assert any(note.startswith("The experiments looked at a part of") for note in report.notes)
