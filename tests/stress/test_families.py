"""Each family finds a fault that ordinary inputs hide, and passes the same kernel once it is mended."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from stress_support import row_sum, rows, search, silu


def finds(family, faulty, mended, reference, inputs, **options):
    assert search(faulty, reference, inputs, only="", **options | {"also": ()}).ok
    report = search(faulty, reference, inputs, only=family, diagnose=False, **options)
    assert report.verdict == "bug", str(report)
    passed = search(mended, reference, inputs, only=family, **options)
    assert passed.ok and any(entry.startswith(family.split()[0]) for entry in passed.search.covered), passed
    return report


def test_a_padding_slot():
    def reference(x, cache, slots):
        cache[slots[slots >= 0]] = x[slots >= 0]

    def faulty(x, cache, slots):
        cache[slots] = x

    def inputs(dtype):
        return torch.randn(6, 8).to(dtype), torch.randn(32, 8).to(dtype), torch.randperm(31)[:6]

    assert "-1" in finds("integers", faulty, reference, reference, inputs).search.failing_input


def test_an_ignored_class():
    def reference(x, target):
        return F.cross_entropy(x.float(), target, reduction="none").to(x.dtype)

    def faulty(x, target):
        return reference(x, target.clamp(min=0))

    def inputs(dtype):
        return torch.randn(12, 20).to(dtype), torch.randint(20, (12,))

    assert "-100" in finds("integers", faulty, reference, reference, inputs).search.failing_input


def test_an_empty_sequence():
    def reference(x, offsets):
        return torch.stack([row_sum(x[a:b].T) for a, b in itertools.pairwise(offsets)])

    def faulty(x, offsets):
        ends = torch.maximum(offsets[1:], offsets[:-1] + 1)
        return torch.stack([row_sum(x[a:b].T) for a, b in zip(offsets[:-1], ends, strict=True)])

    def inputs(dtype):
        return torch.randn(24, 8).to(dtype), torch.tensor([0, 5, 12, 24])

    assert "empty" in finds("integers", faulty, reference, reference, inputs).search.failing_input


def test_repeated_indices():
    def reference(x, index):
        return torch.zeros(4096, 4).index_add_(0, index, x.float()).to(x.dtype)

    def faulty(x, index):
        return torch.zeros(4096, 4, dtype=x.dtype).index_put_((index,), x)

    def inputs(dtype):
        return torch.randn(24, 4).to(dtype), torch.randint(4096, (24,))

    finds("integers", faulty, reference, reference, inputs)


def test_a_permutation_stays_one():
    def kernel(x, order):
        return torch.empty_like(x).index_copy_(0, order.argsort(), x)

    def inputs(dtype):
        return torch.randn(16, 4).to(dtype), torch.randperm(16)

    report = search(kernel, lambda x, order: x[order], inputs, only="integers")
    assert report.ok and report.search.judged > 1


def test_a_fully_masked_row():
    def faulty(x, keep):
        return x.float().masked_fill(~keep, -math.inf).softmax(-1).to(x.dtype)

    def reference(x, keep):
        return faulty(x, keep).masked_fill(~keep, 0)

    def inputs(dtype):
        return torch.randn(8, 32).to(dtype), torch.rand(8, 32) < 0.7

    finds("masks", faulty, reference, reference, inputs)


@pytest.mark.parametrize(
    ("faulty", "changed"),
    [
        (lambda x, scale, relu, bias: affine(x, 1.0, relu, bias), "argument 1"),
        (lambda x, scale, relu, bias: affine(x, scale, False, bias), "argument 2 = True"),
        (lambda x, scale, relu, bias: affine(x, scale, relu, x[0] if bias is None else bias), "= None"),
    ],
)
def test_scalars_flags_and_none(faulty, changed):
    def inputs(dtype):
        return torch.randn(4, 16).to(dtype), 1.0, False, torch.randn(16).to(dtype)

    assert changed in finds("scalars", faulty, affine, affine, inputs).search.failing_input


def affine(x, scale, relu, bias):
    y = x.float() * scale + (0 if bias is None else bias.float())
    return (y.relu() if relu else y).to(x.dtype)


def test_a_weight_of_ones():
    def inputs(dtype):
        return torch.randn(4, 16).to(dtype), torch.ones(16, dtype=dtype)

    finds("parameters", lambda x, w: x * w * w, torch.mul, torch.mul, inputs)


def test_the_parameters_of_modules_are_varied_and_put_back():
    class WithoutBias(torch.nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, self.normalized_shape, self.weight)

    reference = torch.nn.LayerNorm(64).half()
    finds("parameters", WithoutBias(64).half(), copy.deepcopy(reference), reference, rows)
    assert (reference.weight == 1).all() and not reference.bias.any()


def test_a_broadcast_axis():
    def faulty(x, bias):
        return x + (bias if bias.shape[1] > 1 else bias[:1])

    def inputs(dtype):
        return torch.randn(2, 3, 4, 8).to(dtype), torch.randn(2, 3, 4, 8).to(dtype)

    finds("broadcasts", faulty, torch.add, torch.add, inputs)


def test_a_strided_cotangent():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, g):
            return 2 * g.as_strided(g.shape, (g.shape[1], 1))

    finds("cotangents layouts", Doubled.apply, lambda x: 2 * x, lambda x: x * 2, rows, gradients=True)


def test_nan_in_memory_that_nothing_depends_on():
    def reference(x):
        return row_sum(x[:, :40])

    def faulty(x):
        return row_sum(x * (torch.arange(64) < 40))

    assert "NaN" in finds("unused-memory", faulty, reference, reference, rows).search.failing_input


def test_a_nan_that_vanishes():
    finds("nans", lambda x: torch.where(x > 0, x, 0), torch.relu, torch.relu, rows)


def test_a_row_offset_that_wraps_at_32_bits():
    def faulty(x):
        memory = x.as_strided((x.untyped_storage().nbytes() // x.itemsize - x.storage_offset(),), (1,))
        starts = (torch.arange(len(x)) * x.stride(0)).to(torch.int32)
        return silu(memory[(starts.long()[:, None] + x.stride(1) * torch.arange(x.shape[1])).abs()])

    finds("layouts", faulty, silu, silu, rows)


def test_an_index_whose_offset_wraps_at_32_bits():
    def faulty(table, index):
        starts = (index * table.shape[1]).to(torch.int32).long().abs()
        return table.view(-1)[starts[:, None] + torch.arange(table.shape[1])]

    def reference(table, index):
        return table[index]

    def inputs(dtype):
        return torch.randn(32, 64).to(dtype), torch.randint(32, (5,))

    finds("far-indices", faulty, reference, reference, inputs)
    assert search(faulty, reference, inputs, only="far-indices").causes == ("overflow",)


def test_aliases_are_tried_on_request():
    def reference(x, out):
        out.copy_(x.flip(0))

    def faulty(x, out):
        for i, row in enumerate(x):
            out[-1 - i] = row

    def inputs(dtype):
        return torch.randn(4, 8).to(dtype), torch.zeros(4, 8, dtype=dtype)

    finds("aliases", faulty, reference, reference, inputs, also=["aliases"])
    assert search(faulty, reference, inputs, only="aliases").ok


def test_a_kernel_may_hold_rounded_values_as_integers_which_have_no_nan():
    def reference(x):
        return (x.float() * 8).round().clamp(-128, 127).sum(-1)

    report = search(
        lambda x: (x.float() * 8).round().clamp(-128, 127).char().sum(-1).float(), reference, only="nans"
    )
    assert report.ok, str(report)


def test_attention_is_searched_beyond_its_own_length_with_terms_of_one_sign():
    def inputs(dtype, n=256, d=8):
        return tuple(torch.randn(2, n, d).to(dtype) for _ in range(3))

    def reference(q, k, v):
        return ((q.float() @ k.float().mT).softmax(-1) @ v.float()).to(q.dtype)

    def kernel(q, k, v):
        seen.append((q.shape[1], bool(v.mean() > 0.5)))
        return reference(q, k, v)

    seen = []
    assert search(kernel, reference, inputs, only="lengths").ok
    assert (515, True) in seen


def test_an_argument_that_a_kernel_may_copy_and_write_to_keeps_its_shape():
    def kernel(x, residual):
        assert residual.shape == x.shape
        return x + residual

    report = search(kernel, torch.add, lambda dtype: (*rows(dtype), *rows(dtype)), only="broadcasts layouts")
    assert report.ok and not report.search.skipped


def test_a_quantiser_may_saturate_a_nan():
    def reference(x):
        return (x.float() * 8).clamp(-448, 448).to(torch.float8_e4m3fn)

    assert search(lambda x: reference(x.nan_to_num(-1000)), reference, only="nans").ok


def test_a_length_that_the_pages_were_counted_from_is_not_changed_alone():
    def inputs(dtype, length=100):
        return torch.randn(-(-length // 16), 16).to(dtype), length

    def reference(pages, length):
        return pages.flatten()[:length].float().sum()

    def kernel(pages, length):
        return pages[:-1].float().sum() + pages[-1, : (length - 1) % 16 + 1].float().sum()

    assert search(kernel, reference, inputs, only="scalars").ok


def test_a_swallowed_nan_is_no_underflow():
    report = search(lambda x: x.nan_to_num(0).relu(), torch.relu, only="nans")
    assert report.causes == ("special-values",)
