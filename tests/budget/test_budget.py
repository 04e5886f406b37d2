"""Verdicts at the edges of the contract, and what a report says."""

import dataclasses
import inspect
import json
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit
from ulprit import Contract


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, **options)


def row_sum(x):
    return x.float().sum(-1).to(x.dtype)


def narrow_lanes(x):
    return row_sum(sum(x.split(8, -1)))


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def test_a_failure_gives_the_worst_element_and_the_line():
    x = randn(64, 1024)
    with pytest.raises(
        AssertionError, match=r"^bug: narrow accumulator in output 0 \(float16, 64\)"
    ) as caught:
        ulprit.check(narrow_lanes, row_sum, (x,))
    report = pickle.loads(pickle.dumps(caught.value)).report
    (output,), (at,) = report.outputs, report.outputs[0].worst.index
    assert output.worst.exact == math.fsum(x[at].tolist()) and output.worst.got == narrow_lanes(x)[at]
    assert abs(output.worst.got - output.worst.exact) > output.worst.allowed
    assert output.reference_verdict == "rounding" and sum(count for _, count in output.ulp_histogram) == 64
    assert report.diagnoses[0].location == f"test_budget.py:{inspect.getsourcelines(row_sum)[1] + 1}"
    assert not report and "8 lanes" in str(report) and f"{output.outside} of 64 elements" in str(report)
    assert json.loads(report.to_json())["causes"] == ["narrow-accumulator"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.verdict = "rounding"


def test_a_pass_calls_the_kernel_once():
    calls = []
    assert check(lambda x: calls.append(1) or row_sum(x), row_sum, randn(8, 64)).ok and len(calls) == 1


def test_an_error_that_no_experiment_explains_gets_no_cause():
    noise = torch.Generator()
    report = check(
        lambda x: x.exp() * torch.rand(x.shape, generator=noise).add(0.5).half(), torch.exp, randn(32, 64)
    )
    assert report.verdict == "bug" and report.causes == ()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_stated_resolution_is_what_the_check_can_see(dtype):
    x = randn(32, 512, dtype=dtype)
    budget = ulprit.budget(softmax, (x,))
    resolution = budget.judge(softmax(x)).outputs[0].resolution
    exact = x.double().softmax(-1)
    assert budget.judge((exact * (1 + resolution / 2)).to(dtype)).ok
    assert budget.judge((exact * (1 + resolution * 2)).to(dtype)).verdict == "bug"


def test_zeros_fail_as_a_softmax_over_a_vocabulary():
    assert check(torch.zeros_like, softmax, randn(2, 151936)).verdict == "bug"


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (lambda x: (x.float() * 1e-10).half(), randn(64), "all zeros would pass"),
        (torch.relu, -randn(64).abs(), "does nothing would pass"),
        (torch.sigmoid, randn(64) + 20, "constant output would pass"),
        (torch.sqrt, -randn(64).abs() - 1, "NaN everywhere"),
        (torch.exp, randn(0), "no elements"),
        (torch.exp, randn(4, dtype=torch.float64), "Float64 cannot be the truth"),
    ],
)
def test_a_pass_that_proves_nothing_is_inconclusive(function, x, why):
    with pytest.raises(ulprit.CheckError, match=f"(?s)^inconclusive.*{why}"):
        ulprit.check(function, function, (x,))


def test_an_answer_that_is_zero_by_the_mathematics_can_pass_and_fail():
    def centred_sum(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    x = randn(8, 64, dtype=torch.float32)
    assert check(centred_sum, centred_sum, x).ok
    assert check(lambda x: centred_sum(x) + 1e-3, centred_sum, x).verdict == "bug"


def test_a_reference_that_overflows_in_its_own_dtypes_convicts_no_kernel():
    def norm(x):
        return (x * x).float().sum(-1).sqrt().half()

    x = randn(8, 64) * 300
    assert check(norm, norm, x).verdict == "inconclusive"
    exact = check(lambda x: x.float().norm(dim=-1).half(), norm, x)
    assert exact.ok and exact.outputs[0].reference_verdict == "bug"


def test_a_copy_must_be_exact_and_one_op_correctly_rounded():
    x = torch.tensor([1.0, 3.0, 0.3]).half()
    for step in (-1, 1):
        off = (x.view(torch.int16) + torch.tensor([step, 0, 0], dtype=torch.int16)).view(torch.float16)
        assert ulprit.budget(torch.clone, (x,)).judge(off).verdict == "bug"
        assert ulprit.budget(lambda x: x * x, (x,)).judge(torch.cat([off[:1], (x * x)[1:]])).verdict == "bug"


def test_an_answer_too_large_for_the_output():
    x = torch.tensor([1.0, 12.0, -3.0]).half()
    assert check(torch.exp, torch.exp, x).ok
    assert check(lambda x: x.exp().clamp_max(65504), torch.exp, x).verdict == "bug"


def test_integers_beyond_float64_are_compared_exactly():
    x = torch.tensor([2**60, 5])
    assert check(lambda x: x + 1, lambda x: 1 + x, x).ok
    assert check(lambda x: x + torch.tensor([2, 1]), lambda x: 1 + x, x).verdict == "bug"


def tf32_product(a, b):
    return (a.view(torch.int32) >> 13 << 13).view(torch.float32) @ (b.view(torch.int32) >> 13 << 13).view(
        torch.float32
    )


def rounded_at_random(x):
    wide = (x.float() * 3).view(torch.int32)
    noise = torch.randint(1 << 16, x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return (wide + noise >> 16 << 16).view(torch.float32).bfloat16()


def fp8_tensor_core(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for left, right in zip(a.float().split(16, 1), b.float().split(16), strict=True):
        total = ((total + left @ right).view(torch.int32) >> 10 << 10).view(torch.float32)
    return total


def flushing(x):
    return torch.where(softmax(x) < 2**-14, 0, softmax(x))


FP8 = torch.float8_e4m3fn
WIDENINGS = {
    "accumulator": (narrow_lanes, row_sum, (randn(64, 256),), Contract(accumulator=torch.float16)),
    "tf32": (
        tf32_product,
        torch.mm,
        (randn(32, 64, dtype=torch.float32), randn(64, 33, dtype=torch.float32)),
        Contract(tf32=True),
    ),
    "flush": (flushing, softmax, (randn(8, 4096),), Contract(flush_subnormals=True)),
    "stochastic": (
        rounded_at_random,
        lambda x: x * 3,
        (randn(64, 64, dtype=torch.bfloat16),),
        Contract(stochastic_rounding=True),
    ),
    "tensor cores": (
        fp8_tensor_core,
        lambda a, b: a.float() @ b.float(),
        (randn(32, 512, dtype=FP8), randn(512, 33, dtype=FP8)),
        Contract(tensor_cores=True),
    ),
}


@pytest.mark.parametrize("name", WIDENINGS)
def test_a_contract_admits_what_it_names_and_no_gross_error(name):
    kernel, reference, args, contract = WIDENINGS[name]
    output = kernel(*args)
    assert ulprit.budget(reference, args).judge(output).verdict == "bug"
    widened = ulprit.budget(reference, args, contract=contract)
    assert widened.judge(output).ok, str(widened.judge(output))
    assert widened.judge(output * 1.25).verdict == "bug"


@pytest.mark.parametrize("options", [{"accumulator": "int8"}, {"accumulator": "f17"}, {"tf32": "yes"}])
def test_a_bad_contract(options):
    with pytest.raises(ulprit.UsageError):
        Contract(**options)


def test_judge_takes_an_output_from_elsewhere():
    x = randn(16, 256, dtype=torch.bfloat16)
    budget = ulprit.budget(F.silu, (x,))
    wide = x.float().numpy()
    output = (wide / (1 + np.exp(-wide))).astype(ml_dtypes.bfloat16)
    assert budget.judge(output).ok and budget.judge(np.asfortranarray(output)).ok
    assert "float32, 16 x 256, but the reference gives bfloat16" in budget.judge(wide).summary


def test_judge_needs_the_arguments_that_change_in_place():
    x = randn(64)
    budget = ulprit.budget(lambda x: x.mul_(3).sum(), (x,))
    assert budget.judge((x * 3).sum()).verdict == "inconclusive"
    assert budget.judge((x * 3).sum(), args=(x * 3,)).ok
    assert budget.judge((x * 3).sum(), args=(x,)).verdict == "bug"


def test_a_verdict_does_not_depend_on_what_was_judged_before():
    x = randn(16, 256)
    budget, good = ulprit.budget(softmax, (x,)), softmax(x)
    first = budget.judge(good)
    assert not budget.judge(good * 1.002).ok
    assert budget.judge(good) == first == ulprit.budget(softmax, (x,)).judge(good)


def test_another_formula_passes_where_the_reference_is_exact_by_luck():
    a, b = randn(512, 512, dtype=torch.float32), randn(512, 512, 1, dtype=torch.float32)[..., 0]
    assert check(lambda a, b: 0.75 * a + 0.25 * b, lambda a, b: a + (b - a) * 0.25, a, b).ok
    assert not check(lambda a, b: 0.75 * a + 0.25001 * b, lambda a, b: a + (b - a) * 0.25, a, b).ok


def test_arithmetic_on_whole_numbers_does_not_blur_a_code():
    def codes(x):
        return ((x.float() / 0.3).round().clamp(-8, 7) + 8).to(torch.uint8)

    x = randn(64, 64)
    assert ulprit.budget(codes, (x,)).judge(codes(x) - 1).outputs[0].outside > 0.99 * x.numel()
