"""One pair of leaves: their attributes first, by PyTorch's rules, and then their values."""

import cmath
import math
import sys
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ulprit import _tolerances
from ulprit._compare import device, values
from ulprit._compare.values import LeafResult, Options, differs
from ulprit._errors import UnsupportedTypeError
from ulprit._results.text import shape_text
from ulprit._values import arrays

_NUMBERS = (int, float, complex)
_KINDS = ("bool", "int", "float", "complex")  # each holds the values of those before it
_PYTHON_ROWS = dict(zip(_KINDS, ("bool", "int64", "float64", "complex128"), strict=True))
_SPARSE_INDICES = {
    "sparse_coo": ("indices",),
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}
_leaf_types: set[type] = {type(None), bool, *_NUMBERS}


def is_leaf(value: object) -> bool:
    if type(value) in _leaf_types:
        return True
    if isinstance(value, (*_NUMBERS, np.ndarray, np.generic, arrays.Array)) or arrays.is_torch(value):
        _leaf_types.add(type(value))
        return True
    return arrays.is_jax(value)


def outcomes(actual: Any, expected: Any, path: str, options: Options) -> list[LeafResult]:
    torch = sys.modules.get("torch")
    if torch and _alike(actual, expected, torch, options):
        return [values.of_tensors(actual, expected, path, options)]
    if (
        type(actual) is type(expected) is np.ndarray
        and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        and not options.check_stride
    ):
        name = arrays.dtype_name(actual.dtype)
        sides = arrays.as_array(actual), arrays.as_array(expected)
        return [values.of_arrays(*sides, path, options.tolerance(name, name), options)]
    if actual is None or expected is None:
        names = ["None" if side is None else type(side).__name__ for side in (actual, expected)]
        return [] if actual is expected else [differs(path, "types", *names)]
    if isinstance(actual, (*_NUMBERS, np.generic)) and isinstance(expected, (*_NUMBERS, np.generic)):
        return [_scalars(actual, expected, path, options)]
    if not options.allow_subclasses and type(actual) is not type(expected):
        raise UnsupportedTypeError(
            "allow_subclasses=False asks for one type, "
            f"not {type(actual).__name__} and {type(expected).__name__}."
        )
    if torch and (special := _composite(actual, expected, path, options)) is not None:
        return special
    one, other = _describe(actual), _describe(expected)
    if problems := _attributes(one, other, path, options):
        return problems
    # A Python number has no precision of its own to loosen the array's tolerance.
    rows = [side.row for side in (one, other) if side.device is not None]
    tolerance = options.tolerance(rows[0], rows[-1])
    if one.layout == other.layout and one.layout in _SPARSE_INDICES:
        return _sparse(actual, expected, _SPARSE_INDICES[one.layout], path, options)
    return [_values(_dense(actual), _dense(expected), path, tolerance, options)]


def _alike(actual: Any, expected: Any, torch: Any, options: Options) -> bool:
    """Whether both are tensors of the common sort, which needs no further look."""
    return bool(
        type(actual) is type(expected) is torch.Tensor
        and actual.dtype is expected.dtype
        and actual.layout is expected.layout is torch.strided
        and not (actual.is_nested or expected.is_nested or actual.is_quantized or options.check_stride)
        and actual.shape == expected.shape
        and device.on_host(actual)
        and device.on_host(expected)
    )


class _Operand(NamedTuple):
    dtype: str
    row: str
    shape: tuple[int, ...]
    """With one entry for each value of a packed array."""
    device: str | None
    """None for a Python number, which goes with any."""
    layout: str = "strided"
    strides: tuple[float, ...] | None = None
    scheme: str | None = None


def _describe(value: Any) -> _Operand:
    if arrays.is_torch(value):
        arrays.require_values(value)
        layout = str(value.layout).removeprefix("torch.")
        shape, strides = tuple(value.shape), value.stride() if layout == "strided" else None
        if value.is_quantized:
            dtype, scheme = str(value.dtype).removeprefix("torch."), str(value.qscheme())
            return _Operand(dtype, "float32", shape, str(value.device), layout, strides, scheme)
        name = arrays.dtype_name(value.dtype)
        return _Operand(name, name, values.unpacked(shape, name), str(value.device), layout, strides)
    if isinstance(value, arrays.Array):
        return _Operand(
            value.dtype_name, value.dtype_name, values.unpacked(value.shape, value.dtype_name), "cpu"
        )
    if not hasattr(value, "dtype"):
        kind = _kind(value)
        return _Operand(kind, _PYTHON_ROWS[kind], (), None)
    name = arrays.dtype_name(value.dtype)
    if arrays.is_jax(value):
        arrays.require_values(value)
        places = sorted({"cpu" if d.platform == "cpu" else str(d) for d in value.devices()})
        row_major = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(value.ndim))
        return _Operand(name, name, value.shape, ", ".join(places), strides=row_major)
    steps = [divmod(stride, value.itemsize) for stride in value.strides]
    in_elements = tuple(whole + rest / value.itemsize if rest else whole for whole, rest in steps)
    return _Operand(name, name, value.shape, "cpu", strides=in_elements)


def _attributes(one: _Operand, other: _Operand, path: str, options: Options) -> list[LeafResult]:
    found: list[tuple[str, object, object]] = []
    if one.shape != other.shape:
        found.append(("shapes", shape_text(one.shape), shape_text(other.shape)))
    elif options.check_stride and one.strides and other.strides and one.strides != other.strides:
        found.append(("strides", one.strides, other.strides))
    if one.scheme != other.scheme:
        found.append(("quantization schemes", one.scheme, other.scheme))
    if options.check_layout and one.layout != other.layout:
        found.append(("layouts", one.layout, other.layout))
    if options.check_device and one.device and other.device and one.device != other.device:
        found.append(("devices", one.device, other.device))
    if options.check_dtype and not _dtypes_agree(one, other):
        found.append(("dtypes", one.dtype, other.dtype))
    return [differs(path, *difference) for difference in found]


def _dtypes_agree(one: _Operand, other: _Operand) -> bool:
    if one.device and other.device:
        return one.dtype == other.dtype
    # As in NumPy and JAX, a Python number takes the dtype of an array that holds its kind.
    number, array = (other, one) if one.device else (one, other)
    return _KINDS.index(number.dtype) <= _KINDS.index(_kind_of_row(array.row))


def _kind_of_row(row: str) -> str:
    format, is_complex = arrays.describe(row)
    return "complex" if is_complex else "float" if format.is_float else "bool" if row == "bool" else "int"


def _kind(number: Any) -> str:
    if isinstance(number, np.generic):
        return _kind_of_row(arrays.dtype_name(number.dtype))
    return next(kind.__name__ for kind in (bool, *_NUMBERS) if isinstance(number, kind))


def _scalars(actual: Any, expected: Any, path: str, options: Options) -> LeafResult:
    """As in PyTorch, two scalars need only be of one kind, and two truth values must be equal."""
    kinds = _kind(actual), _kind(expected)
    if options.check_dtype and kinds[0] != kinds[1]:
        return differs(path, "dtypes", *kinds)
    rows = [_PYTHON_ROWS[kind] for kind in kinds]
    if options.table is not _tolerances.TORCH_TOLERANCES:
        rows = [_describe(side).row for side in (actual, expected)]
    tolerance = (0.0, 0.0) if kinds == ("bool", "bool") else options.tolerance(*rows)
    return _values(actual, expected, path, tolerance, options)


def _values(
    actual: Any, expected: Any, path: str, tolerance: tuple[float, float], options: Options
) -> LeafResult:
    if any(isinstance(side, int) and not -(2**63) <= side < 2**64 for side in (actual, expected)):
        return _long_integers(actual, expected, path, tolerance)
    if device.holds_both(actual, expected):
        passed = device.outcome_if_close(actual, expected, path, tolerance, options)
        if passed:
            return passed
    return values.of_arrays(arrays.as_array(actual), arrays.as_array(expected), path, tolerance, options)


def _long_integers(actual: Any, expected: Any, path: str, tolerance: tuple[float, float]) -> LeafResult:
    """Python's integers have no limit, and no format holds these."""
    sides = [side.item() if hasattr(side, "item") else side for side in (actual, expected)]
    if all(isinstance(side, int) or cmath.isfinite(side) for side in sides):
        (a, a_imaginary), (e, e_imaginary) = ((Fraction(side.real), Fraction(side.imag)) for side in sides)
        gap, size = (a - e) ** 2 + (a_imaginary - e_imaginary) ** 2, e**2 + e_imaginary**2
        # An infinite tolerance is as good as one beyond the gap.
        atol, rtol = (
            Fraction(x) if x < math.inf else (1 + gap) * (1 + 1 / (size or Fraction(1))) for x in tolerance
        )
        # sqrt(gap) <= atol + rtol sqrt(size), squared twice.
        left = gap - atol**2 - rtol**2 * size
        if left <= 0 or left**2 <= 4 * atol**2 * rtol**2 * size:
            error = float(min(abs(a - e), Fraction(sys.float_info.max)))
            return LeafResult(path, 1, error, error, int(a == 0 != e), math.inf, *tolerance, None)
    return differs(path, "numbers", *sides)


def _dense(value: Any) -> Any:
    if not arrays.is_torch(value):
        return value
    if value.is_quantized:
        return value.dequantize()
    return value if value.layout is sys.modules["torch"].strided else value.detach().to_dense()


def _sparse(
    actual: Any, expected: Any, indices: tuple[str, ...], path: str, options: Options
) -> list[LeafResult]:
    """The same places must be stored, and close values in them. Nothing is made dense."""
    actual, expected = actual.detach(), expected.detach()
    if actual.is_sparse:
        if actual.sparse_dim() != expected.sparse_dim():
            return [differs(path, "numbers of sparse axes", actual.sparse_dim(), expected.sparse_dim())]
        actual, expected = actual.coalesce(), expected.coalesce()
    if actual._nnz() != expected._nnz():
        return [differs(path, "numbers of stored values", actual._nnz(), expected._nnz())]
    options = options._replace(check_dtype=False, check_stride=False)
    for name in indices:
        parts = getattr(actual, name)(), getattr(expected, name)()
        found = outcomes(*parts, f"{path}.{name}()", options._replace(given=(0.0, 0.0)))
        if any(outcome.failure for outcome in found):
            return found
    return outcomes(actual.values(), expected.values(), f"{path}.values()", options)


def _composite(actual: Any, expected: Any, path: str, options: Options) -> list[LeafResult] | None:
    """Distributed and nested tensors are compared by their parts. None for any other."""
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(actual, distributed) or isinstance(expected, distributed):
        if not (isinstance(actual, distributed) and isinstance(expected, distributed)):
            raise UnsupportedTypeError(
                "Only one side is a DTensor. Pass its .full_tensor() or its .to_local()."
            )
        for name, words in (("placements", "placements"), ("device_mesh", "device meshes")):
            if getattr(actual, name) != getattr(expected, name):
                return [differs(path, words, getattr(actual, name), getattr(expected, name))]
        return outcomes(actual.to_local(), expected.to_local(), path, options)
    nested = [arrays.is_torch(side) and side.is_nested for side in (actual, expected)]
    if not any(nested):
        return None
    if not all(nested):
        return [differs(path, "layouts", *("nested" if side else "not nested" for side in nested))]
    if options.check_layout and actual.layout != expected.layout:
        return [differs(path, "layouts", actual.layout, expected.layout)]
    ours, theirs = actual.unbind(), expected.unbind()
    if len(ours) != len(theirs):
        return [differs(path, "lengths", len(ours), len(theirs))]
    pairs = enumerate(zip(ours, theirs, strict=True))
    return [outcome for i, pair in pairs for outcome in outcomes(*pair, f"{path}[{i}]", options)]
