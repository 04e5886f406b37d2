"""The values of two arrays of one shape, through the native pass."""

import functools
import math
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

from ulprit import _native, _tolerances
from ulprit._compare import failure
from ulprit._compare.result import Failure
from ulprit._values import arrays
from ulprit.formats import Format

if TYPE_CHECKING:
    import torch

# In the order of `Form` in native/compare_layout.hpp.
REAL, COMPLEX, PACKED = range(3)


class Options(NamedTuple):
    given: tuple[float, float] | None
    """(atol, rtol), which replace the table."""
    table: _tolerances.Tolerances
    brief: bool
    """Whether a leaf that passes may leave its totals short, which is quicker."""
    equal_nan: bool
    allow_subclasses: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool

    def tolerance(self, first: str, second: str) -> tuple[float, float]:
        return self.given or _tolerances.loosest(self.table, first, second)


class LeafResult(NamedTuple):
    """What one pair of leaves adds to a `Comparison`."""

    path: str
    size: int
    max_abs: float
    max_ulp: float
    flushed: int
    largest: float
    """Of |expected|; infinite if a value is not finite."""
    atol: float
    rtol: float
    failure: Failure | None

    @staticmethod
    def problem(path: str, words: str) -> "LeafResult":
        return LeafResult(path, 0, 0.0, 0.0, 0, 0.0, 0.0, 0.0, Failure(path=path, problem=words))

    def admits_zeros(self) -> bool:
        # Two roundings cannot halve the allowance, so most leaves are spared the exact test.
        if self.largest == math.inf or self.largest > 2 * (self.atol + self.rtol * self.largest):
            return False
        if self.rtol >= 1 or self.atol == math.inf:
            return True
        return Fraction(self.largest) * (1 - Fraction(self.rtol)) <= Fraction(self.atol)


def differs(path: str, what: str, actual: object, expected: object) -> LeafResult:
    return LeafResult.problem(path, f"the {what} differ: got {actual}, expected {expected}")


@functools.cache
def plan(actual: Format, actual_complex: bool, expected: Format, expected_complex: bool) -> tuple[Any, ...]:
    """What the core needs to know of two formats."""
    sides = [
        (_native.codec(format), COMPLEX if is_complex else PACKED if format.packed else REAL)
        for format, is_complex in ((actual, actual_complex), (expected, expected_complex))
    ]
    unit = failure.ulp_format(actual, expected)
    # Zero is the end of an unsigned range, but a value there counts as flushed.
    lowest = actual.min if actual.signed else -math.inf
    highest = actual.max if actual.bits > 1 else math.inf
    return *sides[0], *sides[1], unit.precision if unit.is_float else 0, unit.smallest_normal, lowest, highest


def unpacked(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """The shape with one entry for each value."""
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if arrays.describe(dtype)[0].packed else shape


def of_arrays(
    actual: arrays.Array,
    expected: arrays.Array,
    path: str,
    tolerance: tuple[float, float],
    options: Options,
) -> LeafResult:
    ours, theirs = (
        side.bits[None] if side.format.packed and not side.shape else side.bits for side in (actual, expected)
    )
    how = plan(actual.format, actual.complex, expected.format, expected.complex)
    found = _native.core.compare(ours, theirs, how, *tolerance, options.equal_nan, options.brief)
    shape = unpacked(actual.shape, actual.dtype_name)
    return _outcome(found, path, tolerance, (actual.dtype_name, expected.dtype_name), shape)


@functools.cache
def _tensor_plan(dtype: "torch.dtype") -> tuple[tuple[Any, ...], str, int, bool, bool]:
    format, is_complex = arrays.describe(dtype)
    how = plan(format, is_complex, format, is_complex)
    return how, arrays.dtype_name(dtype), format.itemsize, is_complex, format.packed


def of_tensors(actual: "torch.Tensor", expected: "torch.Tensor", path: str, options: Options) -> LeafResult:
    """As `of_arrays` for strided tensors of one dtype, without the cost of making NumPy arrays."""
    how, name, itemsize, is_complex, packed = _tensor_plan(actual.dtype)
    tolerance = options.tolerance(name, name)
    if packed:
        return of_arrays(arrays.as_array(actual), arrays.as_array(expected), path, tolerance, options)
    ours, theirs = (
        arrays.borrow(actual, itemsize, is_complex),
        arrays.borrow(expected, itemsize, is_complex),
    )
    found = _native.core.compare(ours, theirs, how, *tolerance, options.equal_nan, options.brief)
    return _outcome(found, path, tolerance, (name, name), actual.shape)


def _outcome(
    found: Any, path: str, tolerance: tuple[float, float], dtypes: tuple[str, str], shape: tuple[int, ...]
) -> LeafResult:
    size, max_abs, max_ulp, flushed, largest, details = found
    if details:
        totals = max_abs, max_ulp, flushed
        details = failure.explain(failure.Details(*details), totals, path, tolerance, dtypes, tuple(shape))
    return LeafResult(path, size, max_abs, max_ulp, flushed, largest, *tolerance, details)
