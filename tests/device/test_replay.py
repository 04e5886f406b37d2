"""Replays on the tensors' own device give the host's verdicts. Needs a GPU or the stand-in."""

import sys

import pytest
import torch
import torch.nn.functional as F
from zoo import core, production

import ulprit
from ulprit._budget import resident
from ulprit._error_model import scale
from ulprit._tape import backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a device")


@pytest.fixture
def places(monkeypatch):
    """For each piece of work that was offered to a device: where it was done."""
    found, attempt = [], backend.attempt

    def noting(on, work):
        tried = []
        done = attempt(on, lambda device: tried.append(device.type) or work(device))
        found.extend(tried[-1:] * (on != backend.HOST))
        return done

    monkeypatch.setattr(backend, "attempt", noting)
    return found


def judged(kernel, reference, args):
    return ulprit.check(kernel, reference, args, raise_exception=False, diagnose=False)


@pytest.mark.parametrize("case", core.CASES[::3] + production.CASES[::4], ids=lambda case: case.name)
def test_the_verdict_is_the_hosts(case, places, monkeypatch):
    torch.manual_seed(0)
    args, device_for = case.inputs(case.dtypes[-1]), scale.device_for
    host = judged(case.kernel, case.reference, args)
    monkeypatch.setattr(scale, "WORTH_A_DEVICE", 0)
    monkeypatch.setattr(scale, "device_for", lambda tape, _, **k: device_for(tape, torch.device("cuda"), **k))
    report = judged(case.kernel, case.reference, args)
    assert (report.verdict, report.level) == (host.verdict, host.level) and "cpu" not in places


def norm(x):
    return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def with_one_wrong(x):
    y = norm(x)
    y[701, 33] += 0.25
    return y


@pytest.fixture
def returned(monkeypatch):
    """The size of each float64 tensor that ulprit copies to the host."""
    sizes = []

    def noting(method):
        def copy(tensor, *args, **kwargs):
            result = method(tensor, *args, **kwargs)
            ours = sys._getframe(1).f_globals["__name__"].startswith("ulprit")
            if ours and tensor.is_cuda and result.is_cpu and tensor.dtype == torch.float64:
                sizes.append(tensor.numel())
            return result

        return copy

    for name in ("to", "cpu"):
        monkeypatch.setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
    return sizes


def attention(q, k, v):
    return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)


def flash(q, k, v):
    return F.scaled_dot_product_attention(q[None], k[None], v[None])[0]


LARGE = {"norm": (norm, norm, [(1024, 1024)]), "attention": (flash, attention, [(32, 128, 64)] * 3)}


@pytest.mark.parametrize("name", LARGE)
def test_of_a_large_pass_only_parts_come_back(name, places, returned):
    kernel, reference, shapes = LARGE[name]
    torch.manual_seed(0)
    args = [torch.randn(shape).half().cuda() for shape in shapes]
    (there,) = judged(kernel, reference, args).outputs
    assert set(places) == {"cuda"} and 0 < max(returned) <= args[0].numel() / 8
    (here,) = ulprit.budget(reference, [arg.cpu() for arg in args]).judge(kernel(*args)).outputs
    assert (there.verdict, there.level, there.worst.index) == ("rounding", here.level, here.worst.index)
    assert there.worst.allowed == pytest.approx(here.worst.allowed)


def test_one_wrong_element_is_found_there(places, monkeypatch):
    monkeypatch.setattr(resident, "_ON_A_DEVICE", 300_000)
    (output,) = judged(with_one_wrong, norm, (torch.randn(1024, 1024, device="cuda").half(),)).outputs
    assert (output.verdict, output.outside, output.worst.index) == ("bug", 1, (701, 33))
    assert set(places) == {"cuda"} and output.heat_map


def test_of_the_noisy_runs_only_sums_come_back(places, returned, monkeypatch):
    def reference(x):
        return (x / x.float().abs().mean()).softmax(-1)

    monkeypatch.setattr(scale, "WORTH_A_DEVICE", 0)
    x = torch.randn(128, 256, device="cuda").half()
    budget = ulprit.budget(reference, (x,))
    assert budget.judge(reference(x)).ok and budget._oracle.basis.as_written.final[0].calibrated
    # The truth, and the sums of three stages with 48 runs.
    assert set(places) == {"cuda"} and returned.count(x.numel()) == 4


def test_the_host_takes_over_the_judging(places, monkeypatch):
    def judge(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backend.device_loops, "judge", judge)
    args = (torch.randn(1024, 1024, device="cuda").half(),)
    assert judged(norm, norm, args).ok and places == ["cuda", "cpu"]
    assert judged(with_one_wrong, norm, args).verdict == "bug"


def test_the_host_takes_over_when_memory_runs_out(places, monkeypatch):
    def scatter(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(scale, "WORTH_A_DEVICE", 0)
    monkeypatch.setattr(backend.device_loops, "scatter", scatter)
    assert judged(norm, norm, (torch.randn(8, 64, device="cuda").half(),)).ok
    assert places == ["cuda", "cpu"]


def test_a_device_without_room_is_left_alone(places, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1 << 20, 1 << 30))
    assert judged(norm, norm, (torch.randn(1024, 1024, device="cuda").half(),)).ok and not places
