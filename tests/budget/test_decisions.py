"""A kernel may settle a near tie either way, and all that follows must fit what it chose."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from zoo.deciding_quantisers import E4M3, blocked, fp4, packed

import ulprit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def route(logits):
    return tuple(logits.float().softmax(-1).topk(4, sorted=False))


def first_twice(x):
    return x[:, [0, 0, 2, 3]]


ROUTERS = {
    "as it is": (lambda w, e: (w, e), "rounding"),
    "both reversed": (lambda w, e: (w.flip(1), e.flip(1)), "rounding"),
    "weights reversed": (lambda w, e: (w.flip(1), e), "bug"),
    "other experts": (lambda w, e: (w, (e + 7) % 48), "bug"),
    "one other expert": (lambda w, e: (w, e.index_put((torch.tensor(3),) * 2, (e[3, 3] + 1) % 48)), "bug"),
    "one expert twice": (lambda w, e: (first_twice(w), first_twice(e)), "bug"),
}


@pytest.mark.parametrize(("change", "verdict"), ROUTERS.values(), ids=ROUTERS)
def test_unsorted_winners_are_judged_with_their_weights(change, verdict):
    logits = torch.randn(12, 48).half()
    report = ulprit.budget(route, (logits,)).judge(change(*route(logits)))
    assert report.verdict == verdict, report


def keep(x, winners):
    return torch.zeros_like(x).scatter(1, winners, x.gather(1, winners))


def keep_best(x):
    return keep(x.tanh(), x.tanh().topk(3).indices)


@pytest.mark.parametrize("winners", [[0, 1, 2], [21, 22, 23]])
@pytest.mark.slow
def test_exact_ties_may_go_by_index_on_any_number_of_rows(winners):
    x = torch.full((3000, 24), 0.5)
    judge = ulprit.budget(keep_best, (x,)).judge
    assert judge(keep(x.tanh(), torch.tensor(winners).expand(3000, 3))).verdict == "rounding"
    assert judge(keep(x.tanh(), torch.tensor(winners[:2]).expand(3000, 2))).verdict != "rounding"


def nvfp4(x, from_the_stored_scale=True):
    blocks, top = blocked(x, 16)
    outer = top.max() / (448 * 6)
    wanted = (top / 6 / outer).clamp(2**-6, 448)
    stored = wanted.to(E4M3)
    return packed(fp4(blocks / (outer * (stored.float() if from_the_stored_scale else wanted)))), stored


def test_codes_must_fit_the_scale_that_is_returned():
    x = torch.randn(32, 256).bfloat16()
    judge = ulprit.budget(nvfp4, (x,)).judge
    assert judge(nvfp4(x)).verdict == "rounding"
    assert judge(nvfp4(x, from_the_stored_scale=False)).verdict == "bug"


def through_fp8(x):
    step = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / step).to(E4M3).float() * step


def mlp(x, up, down, cast=through_fp8):
    return (cast(F.gelu((cast(x) @ up.float()).to(x.dtype))) @ down.float()).to(x.dtype)


@pytest.mark.slow
def test_a_bias_does_not_hide_in_the_noise_of_a_cast():
    args = torch.randn(48, 96).bfloat16(), *(torch.randn(2, 96, 96) / 10).bfloat16()
    judge = ulprit.budget(mlp, args).judge
    assert judge(mlp(*args)).verdict == "rounding"
    assert judge(mlp(*args, cast=torch.Tensor.float)).verdict == "rounding"
    assert judge(mlp(*args) * 1.03).verdict == "bug"


def test_a_stored_budget_passes_nothing_that_the_search_fails():
    logits = torch.randn(12, 48).half()
    stored = pickle.loads(pickle.dumps(ulprit.budget(route, (logits,))))
    verdicts = {name: stored.judge(change(*route(logits))).verdict for name, (change, _) in ROUTERS.items()}
    assert verdicts["as it is"] == "rounding"
    for name, (_, right) in ROUTERS.items():
        assert verdicts[name] in (right, "inconclusive"), name


def test_a_stored_budget_keeps_codes_and_scales_together():
    x = torch.randn(32, 256).bfloat16()
    stored = pickle.loads(pickle.dumps(ulprit.budget(nvfp4, (x,))))
    assert stored.judge(nvfp4(x)).verdict == "rounding"
    assert stored.judge(nvfp4(x, from_the_stored_scale=False)).verdict == "bug"
