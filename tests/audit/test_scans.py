"""The native scans against NumPy, and an op's parts against the whole op."""

import numpy as np
import pytest
import torch
from audit_support import randn

from ulprit import formats
from ulprit._aten import schemas
from ulprit._audit import scans
from ulprit._audit.step import Execution

aten = torch.ops.aten
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]


def spread(size, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(size) * 2.0 ** rng.integers(-40, 20, size)
    return np.where(rng.random(size) < 0.1, rng.choice([0, np.inf, -np.inf, np.nan, -1e30], size), values)


@pytest.mark.parametrize("size", [1, 7, 1025, 40_003])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_census(native_core, dtype, size):
    tensor = torch.from_numpy(spread(2 * size)).to(dtype)[::2]
    x = tensor.double().numpy()
    magnitude, counted = np.abs(x), np.isfinite(x) & (x > scans.mask_floor(formats.get(dtype)))
    lost = [
        ((magnitude > 0) & (formats.get(name).round(x) == 0)).sum() for name in ("float8_e4m3fn", "float16")
    ]
    counts = [np.isnan(x).sum(), (x == np.inf).sum(), (x == -np.inf).sum(), (x == 0).sum()]
    assert scans.census(tensor) == (*counts, *lost, np.float32(magnitude[counted].max(initial=0)), size)


@pytest.mark.parametrize("shape", [(3,), (5, 17), (3, 9001)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tally(native_core, dtype, shape):
    format, exact = formats.get(dtype), spread(shape)
    rounded = format.round(exact)

    def tally(got):
        return scans.tally(torch.from_numpy(got).to(dtype), torch.from_numpy(exact))

    seen, real = tally(rounded), np.isfinite(exact) & (exact != 0)
    assert (seen.misrounded, seen.nonzero) == (0, real.sum())
    assert (seen.beyond, seen.flushed) == ((real & np.isinf(rounded)).sum(), (real & (rounded == 0)).sum())
    assert seen.lost == pytest.approx(np.abs(exact[real & (rounded == 0)]).sum())
    exact.flat[-2] = 1
    for wrong in (1 + format.eps, 1 - format.eps / 2, np.nan, np.inf):
        rounded.flat[-2] = wrong
        assert tally(rounded).misrounded == 1


def test_tally_refuses_arrays_that_do_not_match(native_core):
    with pytest.raises(ValueError, match="wrong size"):
        scans.tally(torch.ones(64), torch.ones(32, dtype=torch.float64))


Q, MASK = randn(3, 4, 5, 8), randn(1, 1, 5, 5)


@pytest.mark.parametrize(
    ("overload", "args", "kwargs"),
    [
        (aten.add.Tensor, (randn(7, 1, 9), randn(5, 9)), {}),
        (aten._to_copy.default, (Q,), {"dtype": torch.float16}),
        (aten.addmm.default, (randn(11), randn(9, 6), randn(6, 11)), {}),
        (aten.baddbmm.default, (randn(1, 5), randn(3, 5, 8), randn(3, 8, 5)), {}),
        (aten._softmax.default, (Q, 1, False), {}),
        (aten.native_layer_norm.default, (Q, [5, 8], randn(5, 8), None, 1e-5), {}),
        (aten.convolution.default, (Q, randn(2, 4, 3, 3), None, [1], [0], [1], False, [0], 1), {}),
        (aten.embedding_dense_backward.default, (Q[0], torch.arange(20).view(4, 5) % 3, 6, -1, False), {}),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, (Q, Q, Q), {"attn_mask": MASK}),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, (Q, Q[:, :2], Q[:, 2:]), {}),
    ],
)
def test_parts_give_the_whole(overload, args, kwargs):
    op = schemas.describe(overload)
    arguments = op.arguments(args, kwargs)
    step = Execution(op, op.name, arguments, op.results(arguments))
    whole, parts = step.exact(), list(step.parts(40))
    assert len(parts) > 1 and sum(part.outputs[0].numel() for part in parts) == whole[0].numel()
    for part in parts:
        assert step.around(part.corner, 40).corner == part.corner
        for result, expected in zip(part.exact(), whole, strict=True):
            place = tuple(
                slice(start, start + n) for start, n in zip(part.corner, result.shape, strict=False)
            )
            torch.testing.assert_close(result, expected[place], rtol=1e-12, atol=1e-12)
