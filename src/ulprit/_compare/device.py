"""Tensors on an accelerator are compared there, a chunk at a time, in float64.

The device only proves elements close. The few that it cannot decide go to the native pass, which is exact;
the whole tensors come to the host only to explain a failure.
"""

import functools
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ulprit._compare import failure, values
from ulprit._compare.values import LeafResult, Options
from ulprit._values import arrays
from ulprit.formats import Format

if TYPE_CHECKING:
    from torch import Tensor

# About ten float64 temporaries of this many elements are alive at once: 160 MiB.
CHUNK = 1 << 21
# Devices without float64. Their chunks go to the host one at a time.
NO_FLOAT64 = ("mps",)
# As in native/compare_exact.hpp: far more than the roundings between an error and its allowance,
# inside the range where roundings are relative.
_MARGIN, _SMALL, _LARGE = 1 - 2.0**-48, 2.0**-900, 2.0**1000
_EXACT_INTEGERS = 2.0**53


def on_host(tensor: "Tensor") -> bool:
    return tensor.is_cpu


def holds_both(actual: Any, expected: Any) -> bool:
    tensors = arrays.is_torch(actual) and arrays.is_torch(expected)
    # Packed against unpacked has two stored shapes, and so no common chunks.
    return (
        tensors
        and not on_host(actual)
        and actual.device == expected.device
        and actual.shape == expected.shape
    )


def outcome_if_close(
    actual: "Tensor", expected: "Tensor", path: str, tolerance: tuple[float, float], options: Options
) -> LeafResult | None:
    parts = [LeafResult(path, 0, 0.0, 0.0, 0, 0.0, *tolerance, None)]
    for ours, theirs in _chunks(actual.detach(), expected.detach()) if actual.numel() else ():
        if actual.device.type not in NO_FLOAT64:
            proven, open_ = _prove(ours, theirs, tolerance, options.equal_nan)
            parts.append(proven)
            if open_ is None:
                continue
            ours, theirs = _select(ours, open_), _select(theirs, open_)
        parts.append(
            values.of_arrays(arrays.as_array(ours), arrays.as_array(theirs), path, tolerance, options)
        )
        if parts[-1].failure:
            return None
    return parts[0]._replace(
        size=sum(part.size for part in parts),
        max_abs=max(part.max_abs for part in parts),
        max_ulp=max(part.max_ulp for part in parts),
        flushed=sum(part.flushed for part in parts),
        largest=max(part.largest for part in parts),
    )


def _chunks(actual: "Tensor", expected: "Tensor") -> Iterator[tuple["Tensor", "Tensor"]]:
    """Views of at most CHUNK elements, each with at least one axis."""
    if actual.numel() <= CHUNK:
        yield (actual, expected) if actual.ndim else (actual[None], expected[None])
        return
    rows = CHUNK // (actual.numel() // len(actual))
    for start in range(0, len(actual), rows or 1):
        part = slice(start, start + rows) if rows else start
        yield from _chunks(actual[part], expected[part])


def _prove(
    actual: "Tensor", expected: "Tensor", tolerance: tuple[float, float], equal_nan: bool
) -> tuple[LeafResult, "Tensor | None"]:
    """The outcome of the elements that are surely close, and a mask of the others if there are any."""
    torch = sys.modules["torch"]
    formats = [arrays.describe(side.dtype)[0] for side in (actual, expected)]
    unit = failure.ulp_format(*formats)
    a, e = _widen(actual), _widen(expected)
    error, size = (a - e).abs(), e.abs()
    atol, rtol = tolerance
    if not unit.is_float and rtol == 0 and atol < _EXACT_INTEGERS / 2:
        atol = math.floor(atol) + 0.5  # no whole error lies near this bound
    close = (error < (atol + rtol * size) * _MARGIN - _SMALL) & (size < _LARGE) & (error < _LARGE) | (a == e)
    if equal_nan:
        close |= a.isnan() & e.isnan()
    for side, wide, format in ((actual, a, formats[0]), (expected, e, formats[1])):
        if format.precision > 53:
            same = (
                _bits(side) == _bits(expected if side is actual else actual)
                if formats[0] == formats[1]
                else False
            )
            close &= (wide.abs() < _EXACT_INTEGERS) | same
    if formats[0].packed:
        close = close.all(-1, keepdim=True).expand_as(close)
    counted = close & error.isfinite()
    error = torch.where(counted, error, 0)
    ulps = error
    if unit.is_float:
        binade = (size.nan_to_num().view(torch.int64) & 0x7FF0000000000000).view(torch.float64)
        ulps = error / binade.clamp(min=unit.smallest_normal) / unit.eps
    flushed = (a == 0) & (error != 0)
    largest = size.nan_to_num(math.inf, math.inf).max()
    totals = torch.stack([close.sum().double(), error.max(), ulps.max(), flushed.sum().double(), largest])
    count, max_abs, max_ulp, zeros, top = totals.tolist()
    proven = LeafResult("", int(count), max_abs, max_ulp, int(zeros), top, *tolerance, None)
    return proven, None if count == close.numel() else ~(close[..., 0] if formats[0].packed else close)


def _widen(tensor: "Tensor") -> "Tensor":
    """Exact, but for 64-bit integers. A packed tensor gets one more axis, of length 2."""
    torch = sys.modules["torch"]
    format, is_complex = arrays.describe(tensor.dtype)
    if format.is_float and format.itemsize == 1:
        # Not every device can convert these formats, and none can convert fp4.
        table: Tensor = torch.tensor(_table(format), device=tensor.device)
        return table[tensor.resolve_neg().view(torch.uint8).int()]
    return tensor.to(torch.complex128 if is_complex else torch.float64)


@functools.cache
def _table(format: Format) -> Any:
    decoded = format.decode(np.arange(256))
    return decoded.reshape(256, 2) if format.packed else decoded


def _bits(tensor: "Tensor") -> "Tensor":
    return tensor.resolve_neg().view(arrays.torch_dtype(f"int{8 * tensor.itemsize}"))


def _select(tensor: "Tensor", mask: "Tensor") -> "Tensor":
    # Masks index only the common dtypes.
    return tensor[mask] if tensor.itemsize > 8 else _bits(tensor.resolve_conj())[mask].view(tensor.dtype)
