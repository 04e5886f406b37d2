"""The path for tensors on an accelerator, run on CPU tensors."""

import compare_oracle as oracle
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ulprit
from ulprit._compare import device
from ulprit._values import arrays

pytestmark = pytest.mark.filterwarnings("ignore::ulprit.VacuousComparisonWarning")
NAMES = [name for name in oracle.DTYPES if hasattr(torch, name) and not name.endswith("int4")]
CHUNK = 64


@pytest.fixture
def fetched(monkeypatch):
    """Treats CPU tensors as a device's. Gives the sizes of those that are brought to the host."""
    sizes, borrow = [], arrays.borrow
    monkeypatch.setattr(device, "on_host", lambda tensor: False)
    monkeypatch.setattr(device, "CHUNK", CHUNK)
    monkeypatch.setattr(
        arrays, "borrow", lambda tensor, *rest: sizes.append(tensor.numel()) or borrow(tensor, *rest)
    )
    return sizes


def verify(case, fetched):
    actual, expected = arrays.to_torch(case.actual), arrays.to_torch(case.expected)
    if actual.ndim > 1:
        actual = actual.mT.contiguous().mT
    fetched.clear()
    result = ulprit.compare(actual, expected, **case.options)
    mismatches, flushed, max_abs, max_ulp = case.totals()
    assert (result.size, result.mismatches, result.flushed) == (case.picks.size, mismatches, flushed)
    assert result.max_abs == pytest.approx(max_abs, rel=1e-15, abs=1e-323)
    assert (
        result.max_ulp == pytest.approx(max_ulp, rel=2e-7, abs=1e-30) or result.max_ulp == max_abs == np.inf
    )
    assert result.vacuous == ulprit.compare(case.actual, case.expected, **case.options).vacuous
    assert mismatches or max(fetched, default=0) <= CHUNK


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("has_float64", [True, False])
def test_agrees_with_the_oracle(name, has_float64, fetched, monkeypatch):
    monkeypatch.setattr(device, "NO_FLOAT64", () if has_float64 else ("cpu",))
    shapes = [(), (CHUNK,), (CHUNK + 1,), (3, 30), (2, 70), (2, 2, 33), (0, 3)]
    for seed, other in enumerate([name] * 21 + NAMES if has_float64 else [name] * 7):
        verify(oracle.make_case(seed, name, other, shapes[seed % len(shapes)]), fetched)


class Sizes(TorchDispatchMode):
    """Notes the size of every tensor that is made, views aside."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.made.append(result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64, torch.complex64])
@pytest.mark.parametrize("tolerance", [{}, {"atol": 0, "rtol": 0}])
def test_a_pass_stays_on_the_device_in_bounded_chunks(dtype, tolerance, fetched):
    expected = torch.arange(-300, 300).reshape(2, 3, 100).to(dtype) * (
        2**53 + 1 if dtype == torch.int64 else 1
    )
    actual = expected.mT.contiguous().mT
    if dtype == torch.int8 and not tolerance:
        actual ^= 1  # every error is exactly at the bound
    with Sizes() as sizes:
        ulprit.assert_close(actual, expected, **tolerance)
    assert fetched == []
    assert 0 < max(sizes.made) <= CHUNK


def test_only_undecided_elements_come_to_the_host(fetched):
    actual, expected = torch.ones(200, requires_grad=True), torch.ones(200)
    expected[70] = 1.5
    assert ulprit.compare(actual, expected, atol=0.5, rtol=0).max_abs == 0.5
    assert fetched == [1, 1]


def test_a_failure_is_explained_as_on_the_host(fetched):
    expected = torch.arange(1.0, 601).reshape(6, 100)
    actual = expected.clone()
    actual[:, -2:] = 0
    assert ulprit.compare(actual, expected) == ulprit.compare(actual.numpy(), expected.numpy())


def test_packed_fp4(fetched):
    def packed(codes):
        return torch.as_tensor(codes, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    codes = np.full((3, 50), 0x54)
    others = codes.copy()
    others[2, 40] = 0x64  # 4 for 3, and 2 as it was
    for atol in (1, 2):
        result = ulprit.compare(packed(others), packed(codes), atol=atol, rtol=0)
        assert (result.ok, result.size, result.max_abs) == (True, 300, 1)
    assert fetched == [1, 1]
    assert ulprit.compare(packed(others), packed(codes), atol=0.5, rtol=0).failures[0].worst[0].index == (
        2,
        81,
    )
    assert ulprit.compare(packed(0x54), packed(0x54)).size == 2
