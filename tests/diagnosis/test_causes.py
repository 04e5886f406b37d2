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
