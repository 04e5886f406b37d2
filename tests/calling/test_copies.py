"""The kernel's copies: their guard bands, what they keep, and what they cost."""

import ctypes
import mmap
import random
import resource

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import ulprit
from ulprit._values import compaction
from ulprit._values.copies import Inputs


def half(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).half()


def silu(x):
    return F.silu(x.float()).to(x.dtype)


def report(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, **options)


def raw(array, offset):
    """The element that far from an array's first, wherever that is."""
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    return np.frombuffer((ctypes.c_uint16 * 1).from_address(address + 2 * offset), np.float16)


def far_rows(rows, stride, start=0):
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (start + rows * stride)), dtype=torch.float16)
    return memory.as_strided((rows, 16), (stride, 1), start).copy_(half(rows, 16))


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize(
    ("offset", "where"),
    [(32, "right after its last"), (-1, "2 bytes before its first"), (1032, "2,000 bytes after its last")],
)
def test_a_store_beyond_either_end(convert, offset, where):
    def kernel(x):
        raw(x, offset)[0] = 0
        return silu(torch.as_tensor(x))

    found = report(kernel, silu, convert(half(4, 8)))
    assert found.causes == ("out-of-bounds",) and "argument 0 (x)" in found.summary
    assert found.diagnoses[0].evidence.startswith("2 bytes") and where in found.diagnoses[0].evidence


@pytest.mark.parametrize("change", [lambda x, out: raw(x, 32), lambda x, out: raw(out, 32) + np.float16(0)])
def test_copying_or_adding_past_the_end_shows_too(change):
    def kernel(x, out):
        with np.errstate(invalid="ignore"):
            raw(out, 32)[:] = change(x, out)
        out.copy_(x)

    assert report(kernel, lambda x, out: [out.copy_(x), None][1], half(4, 8), half(4, 8) * 0).causes == (
        "out-of-bounds",
    )


@pytest.mark.parametrize("make", [lambda: torch.ones(4, 64).half()[:, :16], lambda: far_rows(4, 1 << 24)])
@pytest.mark.parametrize("scratch", [(), ("out",)])
def test_a_store_between_the_rows_of_a_view(make, scratch):
    def kernel(x, out, width=20):
        out.as_strided((4, width), out.stride()).fill_(0.3)
        return out.copy_(silu(x))

    args = half(4, 16), make()
    reference = lambda x, out: out.copy_(silu(x))  # noqa: E731
    ulprit.check(lambda x, out: kernel(x, out, 16), reference, args, overwrites=scratch)
    found = report(kernel, reference, *args, overwrites=scratch)
    assert found.causes == ("out-of-bounds",)
    assert "32 bytes around argument 1 (out)" in str(found) and "offset 16 " in str(found)


def test_a_store_outside_the_view_that_the_reference_makes_too():
    def padded(out):
        out.as_strided((4, 20), out.stride()).fill_(2)

    ulprit.check(padded, padded, (torch.ones(4, 64).half()[:, :16],))


def test_a_kernel_may_grow_its_workspace():
    def kernel(x, workspace):
        return workspace.resize_(x.shape).copy_(silu(x)).clone()

    ulprit.check(kernel, lambda x, workspace: silu(x), (half(4, 8), half(2)), overwrites="workspace")


def test_copies_keep_class_and_attributes():
    weight = torch.nn.Parameter(half(4, 8))
    weight.factor = 3

    def scaled(weight):
        assert type(weight) is torch.nn.Parameter
        return weight * weight.factor

    ulprit.check(scaled, scaled, (weight,), gradients=True)


def test_rows_that_lie_gigabytes_apart_cost_no_memory():
    x, seen = far_rows(3, 1 << 30, start=(1 << 30) + 3), []
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def kernel(x):
        seen.append((x.stride(), x.storage_offset(), x.data_ptr() % 256))
        return x.copy_(silu(x))

    ulprit.check(kernel, lambda x: x.copy_(silu(x)), (x,))
    assert seen == [(x.stride(), x.storage_offset(), x.data_ptr() % 256)]
    wrapping = lambda x: silu(x.as_strided(x.shape, (x.stride(0) % (1 << 16), 1)))  # noqa: E731
    assert report(wrapping, silu, x, diagnose=False).verdict == "bug"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200_000


def test_a_small_view_leaves_its_storage_behind_and_keeps_its_sharing():
    big = half(1 << 21)
    first, second = big[1_000_001:1_000_033], big[1_000_017:1_000_049]

    def kernel(a, b):
        assert (a.data_ptr() % 256, b.data_ptr() - a.data_ptr()) == (first.data_ptr() % 256, 32)
        return a.mul_(2).new_zeros(()) + b * 3

    ulprit.check(kernel, lambda a, b: a.mul_(2).new_zeros(()) + b * 3, (first, second))
    assert Inputs((first, second)).call[0][0].untyped_storage().nbytes() < 1 << 16


def test_a_reference_that_addresses_its_storage_gets_all_of_it():
    big = half(1 << 21)
    far_away = lambda x: x.as_strided((8,), (1,), 2_000_000) * 3  # noqa: E731
    ulprit.check(far_away, far_away, (big[:8],))
    ulprit.check(lambda x: big[2_000_000:2_000_008] * 3, far_away, (big[:8],))
    with pytest.raises(ulprit.UsageError, match="copied whole"):
        ulprit.check(far_away, far_away, (far_rows(2, 1 << 30),))


def test_a_compact_view_aliases_and_copies_as_the_view_does():
    draw, base = random.Random(0), torch.arange(4 * 5 * 6 * 7.0).reshape(4, 5, 6, 7)

    def aliases(x):
        results = [x.contiguous(), *(x.flatten(i, j) for i in range(4) for j in range(i, 4))]
        return [y.untyped_storage().data_ptr() == x.untyped_storage().data_ptr() for y in results]

    for _ in range(200):
        view = base[
            tuple(draw.choice([slice(None), slice(1, 3), slice(0, 1), slice(0, 4, 3)]) for _ in "abcd")
        ]
        view = view.permute(draw.sample(range(4), 4))
        view = view.expand([3 if n == 1 and draw.random() < 0.5 else n for n in view.shape])
        small = compaction.compact(view)
        assert torch.equal(small, view) and aliases(small) == aliases(view)


def test_a_tensor_subclass_is_copied_and_judged_by_its_parts():
    given = TwoTensor(half(4, 8), half(4, 8) + 1)
    before = given.b.clone()

    def tripled(x, second=3):
        assert type(x) is TwoTensor and x is not given
        return TwoTensor(x.a * 3, x.b * second)

    assert [o.name for o in ulprit.check(tripled, tripled, (given,)).outputs] == ["output a", "output b"]
    assert [o.verdict for o in report(lambda x: tripled(x, 3.1), tripled, given).outputs] == [
        "rounding",
        "bug",
    ]
    found = report(lambda x: TwoTensor(x.a * 3, x.b.mul_(3)), tripled, given)
    assert "changes argument 0['b']" in found.summary and torch.equal(given.b, before)
