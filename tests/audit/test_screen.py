"""The screen must pass nothing that the oracle would fail, and should spare it the ops of a healthy model."""

import numpy as np
import pytest
import torch
from audit_support import Faulty, audited, randn

import ulprit
from ulprit._aten import schemas
from ulprit._audit import floors, screen
from ulprit._audit.step import Execution
from ulprit._check import Standard

aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
CONVOLUTION = [1], [0], [1], False, [0], 1
# Each takes `r`, which gives a random tensor of a shape.
CALLS = {
    "exp": lambda r: (aten.exp.default, r(500)),
    "tanh": lambda r: (aten.tanh.default, r(500)),
    "power": lambda r: (aten.pow.Tensor_Scalar, r(500), 3),
    "halving": lambda r: (aten.div.Tensor, r(500), 2),
    "addcmul": lambda r: (aten.addcmul.default, r(500), r(500), r(500)),
    "lerp": lambda r: (aten.lerp.Scalar, r(500), r(500), 0.1),
    "mm": lambda r: (aten.mm.default, r(8, 600), r(600, 40)),
    "addmm": lambda r: (aten.addmm.default, r(40) * 50, r(8, 30), r(30, 40)),
    "bmm": lambda r: (aten.bmm.default, r(2, 8, 30), r(2, 30, 20)),
    "sum": lambda r: (aten.sum.dim_IntList, r(200, 50), [1]),
    "mean": lambda r: (aten.mean.dim, r(50, 200), [0]),
    "convolution": lambda r: (aten.convolution.default, r(2, 4, 8, 8), r(3, 4, 3, 3), r(3), *CONVOLUTION),
    "table": lambda r: (aten.embedding_dense_backward.default, r(40, 50), torch.arange(40) % 4, 6, -1, False),
    "softmax": lambda r: (aten._softmax.default, r(10, 50), 1, False),
    "log_softmax": lambda r: (aten._log_softmax.default, r(40, 50), 1, False),
    "layer_norm": lambda r: (aten.native_layer_norm.default, r(40, 64), [64], r(64), r(64), 1e-5),
    "attention": lambda r: (ATTENTION, r(1, 2, 24, 16), r(1, 2, 24, 16), r(1, 2, 24, 16), 0.0, True),
}
VALUES = {
    "normal": lambda x: x,
    "offset": lambda x: x + 3,
    "uneven": lambda x: x * (x.flip(-1) * 1.5).exp() / 8 * (x.roll(1) > -0.5),
}


def executed(name, values="normal", dtype=torch.float32):
    seeds = iter(range(9))
    overload, *args = CALLS[name](lambda *shape: VALUES[values](randn(*shape, seed=next(seeds))).to(dtype))
    op = schemas.describe(overload)
    arguments = op.arguments(args, {})
    return Execution(op, op.name, arguments, op.results(arguments)), tuple(args)


@pytest.mark.parametrize(
    ("name", "values", "dtype"),
    [(name, values, torch.float32) for name in CALLS for values in VALUES]
    + [(name, "normal", torch.bfloat16) for name in ("addmm", "layer_norm", "attention")],
)
def test_a_floor_is_below_the_oracles_standard_error(name, values, dtype):
    step, args = executed(name, values, dtype)
    allowances = Standard.of(step.op.overload, (args, {})).oracle((args, {})).basis.as_written.final
    *_, closest = floors.standard_errors(step, step.exact())
    for floor, allowance in zip(closest, allowances, strict=True):
        floor = floor.nan_to_num(0, 0, 0).numpy().reshape(-1)
        ratios = floor[floor > 0] / allowance.sigma[floor > 0]
        # The oracle estimates each from 48 runs, which leaves it a tenth off on average.
        assert ratios.max(initial=0) < 1.7 and (not len(ratios) or np.mean(ratios) < 1.1)


@pytest.mark.parametrize("name", CALLS)
def test_pytorchs_float32_kernels_need_no_oracle(name):
    assert not screen.screen(executed(name)[0], ulprit.Contract()).unsettled


def test_a_fault_in_quiet_columns_beside_loud_ones():
    a, b = randn(16, 64), randn(64, 64, seed=1)
    b[:, :8] *= 1e5
    with Faulty(aten.mm.default, lambda a, b: a @ b * (1 + 1e-3 * (torch.arange(64) >= 8))):
        assert audited(torch.mm, a, b).verdict == "bug"


def test_an_earlier_pass_does_not_speak_for_a_later_call():
    """The first call's errors are large but honest. The second's are smaller, and are not."""
    x, calls = randn(8, 256), []

    def kernel(x, *args, **kwargs):
        calls.append(x)
        return aten.var.correction(x, *args, **kwargs) * (1 + 8e-6 * (len(calls) > 1))

    with Faulty(aten.var.correction, kernel), ulprit.audit() as audit:
        (x + 1000).var(-1)
        assert audit.ok
        x.var(-1)
    assert audit.verdict == "bug"


def test_a_wider_side_output_is_judged():
    def kernel(*args):
        y, mean, inverse = aten.native_layer_norm.default(*args)
        return y, mean, inverse * 1.01

    def norm():
        torch.nn.functional.layer_norm(randn(8, 64, dtype=torch.bfloat16), (64,), randn(64))

    assert audited(norm).ok
    with Faulty(aten.native_layer_norm.default, kernel):
        (finding,) = audited(norm).findings
    assert finding.dtype == "bfloat16" and "Output 2" in finding.summary


def test_a_nan_that_is_discarded_excuses_no_other_element():
    x = randn(256)
    with Faulty(aten.log.default, lambda x: x.log() * 1.001):
        (finding,) = audited(lambda: torch.where(x > 0, x.log(), 0)).findings
    assert finding.op == "log" and finding.example.inputs[0] > 0
