"""The tensor cores' model against MMA-Sim, which gives the hardware's very bits."""

import pytest
import torch
from mmasim.arithmetic.fdpa import t_fdpa

import ulprit
from ulprit import Contract

F16, BF16, F32, E4M3 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
# The fraction bits that terms are cut to, and the terms in a block.
AMPERE, HOPPER, ADA_FP8, HOPPER_FP8, BLACKWELL_FP8 = (24, 8), (25, 16), (13, 16), (13, 32), (25, 32)
LENGTHS = [256, pytest.param(2048, marks=pytest.mark.slow), pytest.param(8192, marks=pytest.mark.slow)]


def on_cores(a, b, core, span=None):
    """With `span`, each run of so many terms is added up apart, and then in float32."""
    bits, block = core
    (m, k), n = a.shape, b.shape[1]
    shape = (m, n, k // (span or k), span or k)
    rows, columns = a.view(m, 1, *shape[2:]).expand(shape), b.T.reshape(1, *shape[1:]).expand(shape)
    total = torch.zeros(shape[:3])
    for left, right in zip(rows.split(block, -1), columns.split(block, -1), strict=True):
        total = t_fdpa(left, right, total, bits, "RZ-E8M13" if bits == 13 else "RZ-FP32", -133)
    return total.sum(-1)


def in_bfloat16(a, b):
    total = torch.zeros(len(a), b.shape[1], dtype=BF16)
    for left, right in zip(a.float().split(4, 1), b.float().split(4), strict=True):
        total = (total + left @ right).bfloat16()
    return total


def operands(dtype, k, draw=torch.randn):
    generator = torch.Generator().manual_seed(k)
    return draw(16, k, generator=generator).to(dtype), draw(k, 16, generator=generator).to(dtype)


def budget(args, dtype, contract=None):
    return ulprit.budget(lambda a, b: (a.float() @ b.float()).to(dtype), args, contract=contract)


def tells_apart(args, exact_bits, dtypes, contract=None):
    for dtype in dtypes:
        judge = budget(args, dtype, contract).judge
        assert (report := judge(exact_bits.to(dtype))).ok, report
        for wrong in exact_bits * 1.02, exact_bits * 0.98, in_bfloat16(*args):
            assert (report := judge(wrong.to(dtype))).verdict == "bug", report


@pytest.mark.parametrize("k", LENGTHS)
@pytest.mark.parametrize(("core", "dtype"), [(AMPERE, F16), (AMPERE, BF16), (HOPPER, F16)])
def test_16_bit_products_pass_by_default(core, dtype, k):
    args = operands(dtype, k)
    tells_apart(args, on_cores(*args, core), [dtype, F32])


@pytest.mark.parametrize("k", LENGTHS)
@pytest.mark.parametrize(("core", "span"), [(ADA_FP8, 128), (HOPPER_FP8, 128), (BLACKWELL_FP8, None)])
def test_promoted_fp8_passes_by_default(core, span, k):
    args = operands(E4M3, k)
    tells_apart(args, on_cores(*args, core, span), [BF16, F16, F32])


@pytest.mark.parametrize("k", LENGTHS)
@pytest.mark.parametrize("core", [ADA_FP8, HOPPER_FP8])
def test_unpromoted_fp8_passes_by_name(core, k):
    args = operands(E4M3, k)
    output = on_cores(*args, core)
    tells_apart(args, output, [BF16, F32], Contract(tensor_cores=True))
    assert budget(args, F32, Contract(tensor_cores=True, strict=True)).judge(output).ok
    assert k < 2048 or budget(args, F32).judge(output).verdict == "bug"


@pytest.mark.parametrize("k", LENGTHS[:2])
@pytest.mark.parametrize(
    ("dtype", "core", "span", "contract"),
    [
        (F16, AMPERE, None, None),
        (E4M3, HOPPER_FP8, 128, None),
        (E4M3, ADA_FP8, None, Contract(tensor_cores=True)),
    ],
)
def test_terms_of_one_sign_lose_more_and_still_pass(dtype, core, span, contract, k):
    args = operands(dtype, k, torch.rand)
    # Where all the sums are within their error of each other, a pass says nothing.
    args = args[0].float().mul(torch.arange(1, 17)[:, None]).to(dtype), args[1]
    assert (report := budget(args, F32, contract).judge(on_cores(*args, core, span))).ok, report


def test_the_strict_contract_has_no_tensor_cores():
    args = operands(E4M3, 256)
    output = on_cores(*args, HOPPER_FP8, 128)
    assert budget(args, F32).judge(output).level == "working-precision"
    assert budget(args, F32, Contract(strict=True)).judge(output).verdict == "bug"


def test_float32_products_are_held_to_float32():
    a, b = operands(F32, 256)
    high_a, high_b = a.bfloat16().float(), b.bfloat16().float()
    low_a, low_b = (a - high_a).bfloat16().float(), (b - high_b).bfloat16().float()
    assert budget((a, b), F32).judge(low_a @ high_b + high_a @ low_b + high_a @ high_b).verdict == "bug"
    cut = [(x.view(torch.int32) >> 13 << 13).view(F32) for x in (a, b)]
    output = on_cores(*cut, (24, 4))
    assert budget((a, b), F32).judge(output).verdict == "bug"
    assert budget((a, b), F32, Contract(tf32=True)).judge(output).ok
