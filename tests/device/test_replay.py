"""Replays on the tensors' own device give the host's verdicts. Needs a GPU or the stand-in."""

import pytest
import torch
from zoo import core, production

import ulprit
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


def test_a_large_input_is_swept_there(places):
    args = (torch.randn(1024, 1024, device="cuda").half(),)
    assert judged(norm, norm, args).ok and judged(with_one_wrong, norm, args).verdict == "bug"
    assert places == ["cuda", "cuda"]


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
