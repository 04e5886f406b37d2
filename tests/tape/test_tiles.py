"""A tape that is cut gives what the reference itself gives in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ulprit._check.checking import Standard
from ulprit._error_model import scale
from ulprit._tape import machine, sweeping, tiling
from ulprit._tape.tiling import UnitLayout


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module, name, value in (
        (scale, "LARGE", 0),
        (scale, "_FOR_EACH_NODE", 0),
        (tiling, "_FINE", 16),
        (sweeping, "_CACHED", 500),
        (sweeping, "_FOR_EACH_NODE", 0),
        (sweeping, "_REPEATED", 100),
        (machine, "_LARGE", 100),
    ):
        monkeypatch.setattr(module, name, value)


def program_of(reference, *args):
    return Standard.of(reference, (args, {})).program((args, {}))


def causal(q, k, v):
    future = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
    return (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v


def rotated_in_place(x, angles):
    out = x.clone()
    out[..., ::2] = x[..., ::2] * angles.cos() - x[..., 1::2] * angles.sin()
    return out.transpose(0, 1)


def with_residual(x, residual, w):
    total = x + residual
    return F.rms_norm(total, w.shape, w, 1e-6), total, total.amax(-1)


def merged_heads(x, w):
    return F.linear(x.permute(1, 0, 2).flatten(1), w).cumsum(1)


def gathered(table, x):
    return table[torch.arange(len(x)) * 7 % len(table)] * x


REFERENCES = {
    causal: [(5, 13, 4), (5, 13, 4), (5, 13, 3)],
    rotated_in_place: [(7, 11, 8), (11, 4)],
    with_residual: [(3, 9, 16), (3, 9, 16), (16,)],
    merged_heads: [(3, 21, 4), (10, 12)],
    gathered: [(200, 8), (19, 8)],
    torch.matmul: [(37, 9), (9, 29)],
    F.conv1d: [(11, 3, 20), (6, 3, 3)],
    lambda x: F.max_pool2d(x, 2) + F.pad(F.avg_pool2d(x, 3), (1, 0, 0, 1)): [(5, 7, 6, 6)],
    lambda x: x - x.mean(0): [(31, 17)],
    lambda x: x + x.T: [(23, 23)],
}


@pytest.mark.parametrize("reference", REFERENCES)
def test_tiles_and_parts_give_the_float64_answer(reference):
    torch.manual_seed(0)
    args = [torch.randn(shape).half() for shape in REFERENCES[reference]]
    program, exact = program_of(reference, *args), reference(*(arg.double() for arg in args))
    exact = list(exact) if isinstance(exact, tuple) else [exact]
    assert program.tiling is not None
    torch.testing.assert_close(program.truth, exact, rtol=1e-12, atol=1e-12)
    rng, axes = np.random.default_rng(0), program.tiling.axes
    units = [np.sort(rng.choice(count, -(-count // 3), replace=False)) for count in program.tiling.counts]
    wanted = [UnitLayout(axes, i, whole.shape).take_tensor(whole, units) for i, whole in enumerate(exact)]
    torch.testing.assert_close(program.part(units).truth, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "reference",
    [lambda x: x / x.sum(), lambda x: x * 2 if (x * 3).max() > 1 else x],
    ids=["mixes", "branches"],
)
def test_what_cannot_be_cut_is_replayed_whole(reference):
    x = torch.rand(40, 30).half()
    program = program_of(reference, x)
    torch.testing.assert_close(program.truth, [reference(x.double())], rtol=1e-12, atol=0)
    assert not program.live or program.tiling is None


def test_of_a_large_input_only_what_is_gathered_is_widened(monkeypatch):
    sizes, decode = [], machine.rounding.backend.decode
    monkeypatch.setattr(machine.rounding.backend, "decode", lambda x: sizes.append(x.numel()) or decode(x))
    cache, pages = torch.randn(500, 4, 8).bfloat16(), torch.tensor([3, 400])
    program = program_of(lambda cache, pages: cache[pages].sum() + cache[7].sum(), cache, pages)
    assert program.truth[0] == cache[[3, 400, 7]].double().sum()
    assert max(sizes) == 2 * 4 * 8
