"""The native chains of ops give what PyTorch gives in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from ulprit import _native
from ulprit._aten import ops
from ulprit._check.checking import Standard
from ulprit._tape import row_loops
from ulprit._tape.machine import Machine


@pytest.fixture(autouse=True)
def at_any_cost(monkeypatch):
    monkeypatch.setattr(row_loops, "_IN_A_TILE", 10**9)


def tape_of(reference, *args):
    return Standard.of(reference, (args, {})).program((args, {})).tape


def in_float64(reference, args):
    exact = reference(*(arg.double().clone() if arg.is_floating_point() else arg for arg in args))
    return list(exact) if isinstance(exact, tuple) else [exact]


def between_other_ops(tape):
    chained = row_loops.Chained(tape)
    machine = Machine(chained)
    machine.run(*chained.tape)
    return [node.name for node in chained.tape.nodes], [machine.read(ref) for ref in chained.tape.results]


UNARY, BINARY = (
    "abs neg clone relu exp sigmoid tanh sqrt rsqrt reciprocal",
    "add sub rsub mul div maximum minimum",
)
OPS = {name: lambda x, y, _, name=name: getattr(torch, name)(x) for name in UNARY.split()}
OPS |= {name: lambda x, y, _, name=name: getattr(torch, name)(x, y) for name in BINARY.split()}
OPS |= {
    "pow": lambda x, y, _: x**3,
    "hardtanh": lambda x, y, _: F.hardtanh(x, -2, 3),
    "clamp": lambda x, y, _: x.clamp(y, y.abs()),
    "clamp_min": lambda x, y, _: x.clamp_min(0.5),
    "clamp_max": lambda x, y, _: x.clamp_max(y),
    "where": lambda x, y, mask: torch.where(mask, x, y),
    "masked_fill": lambda x, y, mask: x.masked_fill(mask, -math.inf),
}


def test_every_op_with_a_loop_is_tried():
    assert set(OPS) == {rule.name for rule in ops.TABLE if rule.loop}


@pytest.mark.parametrize("name", OPS)
def test_an_op_on_every_bfloat16_value(native_core, name):
    torch.manual_seed(0)
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(64, -1)
    args = x, x.flatten()[torch.randperm(2**16)].view_as(x), torch.rand(x.shape) < 0.5
    (found,), (exact,) = row_loops.results_of(tape_of(OPS[name], *args)), in_float64(OPS[name], args)
    torch.testing.assert_close(found, exact, rtol=4e-15, atol=1e-307, equal_nan=True)


def rms_norm_in_place(x, residual, w):
    total = x + residual
    scaled = total * total.square().mean(-1, keepdim=True).add_(1e-6).rsqrt()
    return scaled.mul_(1 + w), total


def gated(x):
    gate, up = x.clone().chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up


CHAINS = {
    rms_norm_in_place: [(3, 5, 531), (3, 5, 531), (531,)],
    gated: [(7, 1030)],
    lambda x, w, b: F.layer_norm(x, w.shape, w, b): [(9, 300), (300,), (300,)],
    lambda x: x.softmax(-1): [(4, 2, 777)],
    lambda x: (x.exp().sum(-1), x.amax(0)): [(11, 19)],
    lambda x, y: (x.T[::2] * 2 - y[:, None]).reshape(-1): [(6, 10), (5,)],
    lambda x: F.silu(x)[1:, ::3] / F.silu(x)[0, 2]: [(5, 12)],
    lambda x: F.silu(x): [(140_001,)],
    lambda x: x - x.mean(-1, keepdim=True): [(40, 1)],
}


@pytest.mark.parametrize("reference", CHAINS)
def test_a_chain_is_one_loop(native_core, reference):
    torch.manual_seed(0)
    args = [torch.randn(shape).half() for shape in CHAINS[reference]]
    found = row_loops.results_of(tape_of(reference, *args))
    torch.testing.assert_close(found, in_float64(reference, args), rtol=1e-12, atol=1e-13)


def test_every_build_gives_the_same_bits(monkeypatch):
    tape, found = tape_of(lambda x: gated(x).softmax(-1).sigmoid(), torch.randn(9, 1030).half()), []
    for core in _native.available().values():
        monkeypatch.setattr(_native, "core", core)
        found += row_loops.results_of(tape)
    assert all(torch.equal(one, found[0]) for one in found)


def half_overwritten(x):
    y = x * 2
    y[:, ::2] = x[:, 1::2]
    return y + 1


@pytest.mark.parametrize(
    "reference",
    [
        half_overwritten,
        lambda x: x.erf() * 2,
        lambda x: x / x.sum(),
        lambda x: x.div(0.3, rounding_mode="floor"),
        lambda x: x.abs() ** 0.5,
        lambda x: (x * 4).long() * 0.5,
        lambda x: (x * x[0]).view(4, 12) + 1,
    ],
)
def test_other_tapes_are_left_to_pytorch(reference):
    assert row_loops.results_of(tape_of(reference, torch.randn(6, 8).half())) is None


def test_a_masked_softmax_between_products_is_one_node(native_core):
    def attention(q, k):
        return (q @ k.T / 8).masked_fill(torch.ones(300, 300).triu(1) > 0, -math.inf).softmax(-1) @ k

    args = torch.randn(300, 8), torch.randn(300, 8)
    names, found = between_other_ops(tape_of(attention, *args))
    assert names.count("chain") == 1 and not {"exp", "div", "masked_fill"} & set(names)
    torch.testing.assert_close(found, in_float64(attention, args), rtol=1e-12, atol=1e-13)


STEPS = [
    lambda x, y: x + y,
    lambda x, y: x * y[0],
    lambda x, y: x.T - y,
    lambda x, y: x.tanh(),
    lambda x, y: x.erf(),
    lambda x, y: x - y.mean(-1, keepdim=True),
    lambda x, y: x + y.amax(0),
    lambda x, y: x * y.sum(1),
    lambda x, y: x.softmax(-1),
    lambda x, y: x.mul_(0.5),
    lambda x, y: (x[2:4].add_(1), x)[1],
    lambda x, y: x.reshape(3, 12).sigmoid().view(6, 6),
    lambda x, y: x[:, 3:4].expand(6, 6) + y[1, 2],
    lambda x, y: x.flatten()[3:33].view(5, 6).sum(0) + y,
]


def test_random_programs():
    loops = 0
    for seed in range(150):

        def reference(x, y, seed=seed):
            rng, values = random.Random(seed), [x.clone(), y.clone()]
            for _ in range(rng.randint(1, 6)):
                values.append(rng.choice(STEPS)(values[-1], rng.choice(values)))
            return values[-1], rng.choice(values)

        torch.manual_seed(seed)
        args = torch.randn(6, 6), torch.randn(6, 6)
        tape, exact = tape_of(reference, *args), in_float64(reference, args)
        whole = row_loops.results_of(tape)
        loops += whole is not None
        for found in filter(None, (whole, between_other_ops(tape)[1])):
            torch.testing.assert_close(found, exact, rtol=1e-11, atol=1e-12, msg=f"seed {seed}")
    assert 40 < loops < 140
