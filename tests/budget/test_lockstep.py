"""Noisy runs that are made in step are those that are made alone."""

import pytest
import torch

from ulprit import Contract
from ulprit._check.checking import Standard
from ulprit._error_model.lockstep import Lockstep


def scan(gates, x):
    state, states = torch.zeros_like(x[0]), []
    for gate, value in zip(gates, x, strict=True):
        state = gate * state + value
        states.append(state)
    return torch.stack(states), state


def delta_rule(k, v):
    state, outputs = torch.zeros(8, 8), []
    for key, value in zip(k.float(), v.float(), strict=True):
        error = value - (state * key[:, None]).sum(0)
        state = state * key.sigmoid()[0] + key[:, None] * error
        outputs.append((state.T * key).square().mul_(0.3).amax(1) * error[2])
    return torch.stack(outputs).to(k.dtype)


@pytest.mark.parametrize("contract", [Contract(), Contract(stochastic_rounding=True, flush_subnormals=True)])
@pytest.mark.parametrize("reference", [scan, delta_rule])
def test_each_run_has_the_same_bits(reference, contract, monkeypatch):
    torch.manual_seed(0)
    call, together, step = (tuple(torch.randn(2, 6, 8).bfloat16()), {}), [], Lockstep._step_together
    monkeypatch.setattr(Lockstep, "_step_together", lambda *a: together.append(step(*a)))
    simulation = Standard.of(reference, call, contract=contract).program(call).as_written
    runs = list(simulation.runs(range(3, 22)))
    torch.testing.assert_close(runs, [simulation.noisy(number) for number in range(3, 22)], rtol=0, atol=0)
    assert together and not torch.equal(runs[0][0], runs[1][0])
