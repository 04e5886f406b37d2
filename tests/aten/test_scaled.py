"""Scaled products as references on the CPU, against operands that are dequantised element by element."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_quantized import to_blocked

import ulprit

pytestmark = pytest.mark.skipif(not hasattr(F, "scaled_mm"), reason="needs PyTorch 2.10")
FP8, FP4, E8M0 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
# For each recipe: the rows and columns that share a scale, and the scales' dtype.
RECIPES = {
    "TensorWise": (10**6, 10**6, torch.float32),
    "RowWise": (1, 10**6, torch.float32),
    "BlockWise1x128": (1, 128, torch.float32),
    "BlockWise128x128": (128, 128, torch.float32),
    "BlockWise1x32": (1, 32, E8M0),
    "BlockWise1x16": (1, 16, FP8),
}
CASES = [
    (FP8, "TensorWise", "TensorWise"),
    (FP8, "RowWise", "RowWise"),
    (FP8, "BlockWise1x128", "BlockWise1x128"),
    (FP8, "BlockWise1x128", "BlockWise128x128"),
    (FP8, "BlockWise128x128", "BlockWise1x128"),
    (FP8, "BlockWise1x32", "BlockWise1x32"),
    (FP4, "BlockWise1x32", "BlockWise1x32"),
    (FP4, "BlockWise1x16", "BlockWise1x16"),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operand(dtype, recipe, rows, columns):
    """The stored values, their scales with a row for each band of rows, and what they stand for."""
    if dtype == FP4:
        codes = torch.randint(0, 16, (rows, columns), dtype=torch.uint8)
        values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(np.float64))
        stored = (codes[:, 1::2] << 4 | codes[:, ::2]).view(FP4)
    else:
        stored = torch.randn(rows, columns).to(dtype)
        values = stored.double()
    height, width, scale_dtype = RECIPES[recipe]
    scales = (torch.rand(-(-rows // height), -(-columns // width)) * 4 - 2).exp2().to(scale_dtype)
    each = scales.double()[torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
    return stored, scales, values * each


def swizzled(scales):
    return to_blocked(scales.view(torch.uint8)).view(scales.dtype)


def assert_judged_by(exact, reference, *args):
    budget = ulprit.budget(reference, args)
    assert budget.judge(exact.bfloat16()).ok
    assert budget.judge((exact * 1.02).bfloat16()).verdict == "bug"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("dtype", "left", "right"), CASES)
def test_every_recipe(dtype, left, right, version):
    # 384 columns make 3 blocks of 128, which are padded to 4. Swizzled rows are padded to 256 and 128.
    rows = (256 if left == "BlockWise128x128" else 144), (256 if right == "BlockWise128x128" else 16)
    (a, sa, x), (b, sb, y) = operand(dtype, left, rows[0], 384), operand(dtype, right, rows[1], 384)
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if sa.itemsize == 1 else None
    if swizzle:
        sa, sb = swizzled(sa), swizzled(sb)
    elif version == 1 or right == "RowWise":
        sb = sb.T
    else:
        sa, sb = (F.pad(s, (0, 1)).T if r == "BlockWise128x128" else s for s, r in ((sa, left), (sb, right)))

    def reference(a, b, sa, sb):
        if version == 1:
            return torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.bfloat16)
        recipes = getattr(F.ScalingType, left), getattr(F.ScalingType, right)
        return F.scaled_mm(a, b.T, sa, recipes[0], sb, recipes[1], swizzle, swizzle)

    assert_judged_by(x @ y.T, reference, a, b, sa, sb)


def test_nvfp4_with_a_second_level_and_a_bias():
    (a, sa, x), (b, sb, y) = (operand(FP4, "BlockWise1x16", rows, 96) for rows in (32, 16))
    recipes, swizzle = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise], F.SwizzleType.SWIZZLE_32_4_4
    first, second, bias = torch.tensor([0.3]), torch.tensor([1.7]), torch.randn(16).bfloat16() * 8

    def reference(a, b, sa, sb):
        return F.scaled_mm(a, b.T, [sa, first], recipes, [sb, second], recipes, swizzle, swizzle, bias)

    assert_judged_by(x @ y.T * first * second + bias, reference, a, b, swizzled(sa), swizzled(sb))


def test_block_scales_that_are_not_swizzled():
    (a, sa, x), (b, sb, y) = (operand(FP8, "BlockWise1x32", rows, 64) for rows in (32, 16))
    recipe = F.ScalingType.BlockWise1x32
    assert_judged_by(x @ y.T, lambda a, b: F.scaled_mm(a, b.T, sa, recipe, sb, recipe), a, b)


@pytest.mark.parametrize("count", [15, 17])
def test_scales_of_the_wrong_size_get_pytorch_s_error(count):
    a, recipe = torch.randn(16, 32).to(FP8), F.ScalingType.RowWise
    with pytest.raises((ValueError, RuntimeError), match="scal"):
        ulprit.budget(
            lambda a: F.scaled_mm(a, a.T, torch.ones(count, 1), recipe, torch.ones(1, 16), recipe), (a,)
        )


@pytest.mark.parametrize("recipe", ["RowWise", "BlockWise1x32"])
@pytest.mark.parametrize("ranks", list(itertools.product((2, 3), repeat=2)))
def test_grouped_products(ranks, recipe):
    sizes, ragged = [32, 96], {(2, 2): 2, (2, 3): 0, (3, 2): 1}.get(ranks)
    shapes = [[size if axis == ragged else 64 for axis in range(3)] for size in sizes]
    left, right = ([operand(FP8, recipe, shape[side], shape[2]) for shape in shapes] for side in (0, 1))

    def joined(groups, rank):
        stored = [group[0].view(torch.uint8) for group in groups]
        scales = [group[1][:, 0] if recipe == "RowWise" else swizzled(group[1]) for group in groups]
        if rank == 3:
            return torch.stack(stored).view(FP8), torch.stack(scales)
        return torch.cat(stored, int(ragged == 2)).view(FP8), torch.cat(scales)

    (a, sa), (b, sb) = joined(left, ranks[0]), joined(right, ranks[1])
    products = [x[2] @ y[2].T for x, y in zip(left, right, strict=True)]
    exact = torch.cat(products, ragged) if ragged in (0, 1) else torch.stack(products)
    offsets = None if ragged is None else torch.tensor(sizes).cumsum(0).int()
    kind, swizzle = [getattr(F.ScalingType, recipe).value], [int(recipe != "RowWise")]

    def reference(a, b, sa, sb):
        return torch._scaled_grouped_mm_v2(a, b.mT, [sa], kind, swizzle, [sb], kind, swizzle, offsets)

    assert_judged_by(exact, reference, a, b, sa, sb)
    assert_judged_by(exact, lambda a, b: torch._scaled_grouped_mm(a, b.mT, sa, sb, offsets), a, b)


def test_packed_int4_weights_on_the_cpu():
    codes, scales = torch.randint(0, 16, (80, 64), dtype=torch.int32), torch.randn(2, 80, 2).bfloat16()
    x, packed = torch.randn(8, 64).bfloat16(), torch._convert_weight_to_int4pack_for_cpu(codes, 2)
    scale, zero = scales.double().repeat_interleave(32, 0).unbind(-1)
    exact = x.double() @ ((codes.T - 8) * scale + zero)
    assert_judged_by(exact, lambda x, w: torch._weight_int4pack_mm_for_cpu(x, w, 32, scales), x, packed)
