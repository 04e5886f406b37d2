"""A large output is judged by a sample and by its suspect tiles, with the verdicts of the whole."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ulprit
from ulprit._budget import parts, sampled
from ulprit._budget.sampled import SampledOracle
from ulprit._error_model import scale
from ulprit._runtime import capacity
from ulprit._tape import record, tiling


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(scale, "LARGE", 0)
    monkeypatch.setattr(scale, "_FOR_EACH_NODE", 0)
    monkeypatch.setattr(tiling, "_FINE", 1024)
    monkeypatch.setattr(sampled, "_FOR_THE_SECOND_LEVEL", 2048)
    monkeypatch.setattr(parts, "_ELEMENTS", 2048)


def randn(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def attention(q, k, v):
    return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)


def flash(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def split_k(a, b):
    return sum(product(*pair).float() for pair in zip(a.chunk(4, 1), b.chunk(4), strict=True)).to(a.dtype)


def sampled_budget(reference, args):
    budget = ulprit.budget(reference, args)
    assert isinstance(budget._oracle, SampledOracle)
    return budget


def only_parts_were_simulated(budget):
    return "as_written" not in vars(budget._oracle.basis.program)


HONEST = {
    "norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), rms_norm, [(512, 128), 128], "as-written"),
    "attention": (flash, attention, [(4, 128, 64)] * 3, "as-written"),
    "split-k": (split_k, product, [(256, 512), (512, 192)], "working-precision"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes_and_one_wrong_element_anywhere_is_found(name):
    kernel, reference, shapes, level = HONEST[name]
    args = randn(*shapes)
    budget, right = sampled_budget(reference, args), kernel(*args).contiguous()
    report = budget.judge(right)
    assert (report.verdict, report.level) == ("rounding", level)
    step = 0.2 * right.float().std()
    for at in (0, right.numel() - 1, *np.random.default_rng(0).integers(right.numel(), size=3)):
        wrong = right.clone()
        wrong.view(-1)[at] += step if at else torch.nan
        report = budget.judge(wrong)
        assert report.verdict == "bug"
        if level == "as-written":
            assert report.outputs[0].worst.index == np.unravel_index(at, right.shape)
            assert report.outputs[0].outside == 1
    assert only_parts_were_simulated(budget)


def test_an_error_of_three_steps_is_found_in_any_row():
    args = randn((256, 128), (256, 128))
    budget = sampled_budget(torch.mul, args)
    for row in range(0, 256, 51):
        wrong = torch.mul(*args)
        wrong.view(torch.int16)[row, 5] += 3
        assert budget.judge(wrong).outputs[0].outside == 1


def test_a_small_column_is_held_to_its_own_size():
    q, k, v = randn(*[(4, 128, 64)] * 3)
    v[..., 9] *= 2.0**-10
    wrong = flash(q, k, v)
    wrong[3, 77, 9] = -3 * wrong[3, :, 9].abs().max()
    assert sampled_budget(attention, (q, k, v)).judge(wrong).verdict == "bug"


def test_a_bias_in_heads_that_the_sample_lacks_is_found():
    (x,) = randn((8, 16, 256))

    def reference(x):
        return (x.float() * 1.37).bfloat16()

    budget, truncated = sampled_budget(reference, (x,)), (x.float() * 1.37).view(torch.int32) >> 16
    sample = budget._oracle._outputs[0].layout.take(np.arange(x.numel()), budget._oracle._samples[0])
    wrong = truncated.short().view(torch.bfloat16)
    wrong.view(-1)[sample.ravel()] = reference(x).view(-1)[sample.ravel()]
    assert budget.judge(wrong).verdict == "bug"


def test_a_sample_of_zeros_does_not_make_a_pass_blind():
    x, w = randn((512, 64), 64)
    x[:-1] = 0
    assert sampled_budget(rms_norm, (x, w)).judge(rms_norm(x, w)).ok
    x[-1] = 0
    assert sampled_budget(rms_norm, (x, w)).judge(rms_norm(x, w)).verdict == "inconclusive"


def test_integers_that_float64_cannot_tell_apart():
    x = torch.arange(256 * 64).reshape(256, 64) + 2**60
    budget, wrong = sampled_budget(lambda x: x + 1, (x,)), x + 1
    assert budget.judge(wrong).ok
    wrong[201, 3] += 1
    assert budget.judge(wrong).outputs[0].worst.index == (201, 3)


def test_a_failure_says_that_its_count_is_an_estimate():
    args = randn((512, 128), 128)
    report = sampled_budget(rms_norm, args).judge(rms_norm(*args) * 1.25)
    assert report.verdict == "bug"
    assert report.outputs[0].outside > 0.99 * 512 * 128
    assert "estimated from theirs" in str(report)


def test_a_check_that_cannot_fit_says_what_it_needs(monkeypatch):
    monkeypatch.setattr(capacity, "_TRIFLE", 0)
    monkeypatch.setattr(capacity, "free_bytes", lambda: 2**20)
    args = randn((512, 256))
    for reference in (torch.exp, lambda x: x.flatten().cumsum(0)):
        report = ulprit.check(reference, reference, args, raise_exception=False)
        assert report.verdict == "inconclusive"
        assert "GiB of memory, and 0.000977 GiB are free" in report.summary


def test_the_free_memory_is_known_on_linux():
    assert capacity.shortage(2**26) is None
    assert capacity.free_bytes() == np.inf or "GiB are free" in capacity.shortage(2**60)


@pytest.mark.parametrize("rows", [8, 1024])
def test_a_check_frees_its_arrays_without_the_cycle_collector(rows):
    x = torch.randn(rows, 4096).bfloat16()
    ulprit.check(F.silu, F.silu, (x,))
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        ulprit.check(F.silu, F.silu, (x,))
        gc.collect()
        assert [item.shape for item in gc.garbage if type(item) is torch.Tensor] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize("op", [F.silu, F.gelu, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (1024,))])
def test_the_formula_of_a_large_op_is_recorded_without_being_computed(op, monkeypatch):
    (x,), hollow, made = randn((300, 1024)), record._hollow_result, []
    monkeypatch.setattr(record, "_hollow_result", lambda call: made.append(hollow(call)) or made[-1])
    budget = sampled_budget(op, (x,))
    assert any(result is not None for result in made)
    torch.testing.assert_close(budget._oracle.basis.program.truth, [op(x.double())], rtol=1e-9, atol=1e-13)
    assert budget.judge(op(x)).outputs[0].reference_verdict == "rounding"
