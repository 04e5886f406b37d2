"""Number formats as data: a few parameters each, from which limits, decoding and rounding follow."""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ulprit._errors import UsageError

__all__ = ["Format", "get", "names"]

_Floats = NDArray[np.float64]
_Rounding = Literal["nearest-even", "toward-zero"]
_Overflow = Literal["auto", "saturate", "nonfinite"]
# Which codes are not finite numbers:
#   ieee    the top exponent holds the infinities and NaNs
#   fn      no infinity; all ones is NaN
#   fnuz    no infinity and no -0, whose code is NaN
#   finite  none
#   scale   as fn, but with no sign, no zero and no subnormals
_Kind = Literal["ieee", "fn", "fnuz", "finite", "scale", "int", "uint"]


@dataclass(frozen=True)
class Format:
    """One way to store numbers. Get one from `get`."""

    name: str
    bits: int
    """The bits of one value; in a packed format two values share a byte."""
    _kind: _Kind = field(repr=False)
    exponent_bits: int = field(default=0, repr=False)
    _bias: int = field(default=0, repr=False)
    packed: bool = field(default=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def signed(self) -> bool:
        return self._kind not in ("uint", "scale")

    @property
    def has_infinity(self) -> bool:
        return self._kind == "ieee"

    @property
    def has_nan(self) -> bool:
        return self.is_float and self._kind != "finite"

    @property
    def itemsize(self) -> int:
        """The bytes of the integer that holds a code. tf32 fills the top of a float32."""
        return next(size for size in (1, 2, 4, 8) if 8 * size >= self.bits)

    @functools.cached_property
    def precision(self) -> int:
        """Significant bits, with the implicit one of a float."""
        return self.bits - self.signed - self.exponent_bits + self.is_float

    @functools.cached_property
    def eps(self) -> float:
        """The gap between 1 and the next value."""
        return 2.0 ** (1 - self.precision) if self.is_float else 1.0

    @functools.cached_property
    def unit_roundoff(self) -> float:
        """Half of `eps`: the largest relative error of rounding a normal value to nearest."""
        return self.eps / 2

    @functools.cached_property
    def smallest_normal(self) -> float:
        return 2.0 ** ((self._kind != "scale") - self._bias) if self.is_float else 1.0

    @functools.cached_property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return self.smallest_normal * (1 if self._kind == "scale" else self.eps)

    @property
    def max(self) -> float:
        """The largest finite value; an exact `int` for integer formats."""
        if not self.is_float:
            return (1 << self.precision) - 1
        exponent = (1 << self.exponent_bits) - 1 - self._bias - (self._kind in ("ieee", "scale"))
        return (2 - self.eps * (2 if self._kind == "fn" else 1)) * 2.0**exponent

    @property
    def min(self) -> float:
        """The lowest finite value."""
        if self.is_float:
            return -self.max if self.signed else self.smallest_normal
        return -self.max - 1 if self.signed else 0

    def decode(self, bits: ArrayLike) -> _Floats:
        """The values of integer codes. A packed format doubles the last axis, low nibble first."""
        codes = np.asarray(bits)
        if codes.dtype.kind not in "iub":
            raise UsageError(
                f"decode takes integer codes, not {codes.dtype}: view the bits as integers first."
            )
        codes = (codes != 0 if self.name == "bool" else codes).astype(np.uint64)
        if self.packed:
            codes = np.atleast_1d(codes)
            pairs = np.stack([codes, codes >> np.uint64(4)], -1)
            codes = pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1])
        codes = (codes >> np.uint64(self._padding)) & np.uint64((1 << self.bits) - 1)
        if self.bits == 64:
            return np.array(np.asarray(codes).view(self.name), dtype=np.float64)
        wide = codes.astype(np.int64)
        sign_bit = self.signed << (self.bits - 1)
        if not self.is_float:
            return np.asarray(wide - 2 * (wide & sign_bit), dtype=np.float64)
        stored = self.precision - 1
        exponent, fraction = (wide & ~sign_bit) >> stored, wide & ((1 << stored) - 1)
        normal = (exponent > 0) | (self._kind == "scale")
        power = (exponent + ~normal - self._bias - stored).astype(np.int32)
        size = np.ldexp(fraction + normal * 2.0**stored, power)
        size = np.where(size > self.max, np.where(self.has_infinity & (fraction == 0), np.inf, np.nan), size)
        if self._kind == "fnuz":
            size = np.where(wide == sign_bit, np.nan, size)
        return np.where(wide & sign_bit, -size, size)

    def round(
        self, values: ArrayLike, *, rounding: _Rounding = "nearest-even", overflow: _Overflow = "auto"
    ) -> _Floats:
        """Round float64 values to this format, once.

        `overflow` decides a result beyond `max`, infinities included: "saturate" gives `max`;
        "nonfinite" gives infinity, or NaN in a format without one; "auto" gives infinity where the
        format has one and saturates elsewhere. Toward zero, a finite value never overflows. NaN stays NaN.
        """
        if rounding not in ("nearest-even", "toward-zero"):
            raise UsageError(f"rounding must be 'nearest-even' or 'toward-zero', not {rounding!r}.")
        if overflow not in ("auto", "saturate", "nonfinite"):
            raise UsageError(f"overflow must be 'auto', 'saturate' or 'nonfinite', not {overflow!r}.")
        x = _reals(values)
        gap = np.where(np.isfinite(x), self.ulp(x), 1.0)
        with np.errstate(all="ignore"):
            y = (np.rint if rounding == "nearest-even" else np.trunc)(x / gap)
            if self._kind == "scale" and rounding == "nearest-even":
                # With no fraction bits, "even" is a property of the exponent's code.
                y = np.where(x / gap == 1.5, 1 + (np.frexp(x)[1] - 1 + self._bias) % 2, y)
            y = y * gap
        if self._kind == "scale":
            y = np.where(x < 0, np.nan, np.maximum(y, self.min))
        # The largest 64-bit integers are not float64 values; take the nearest inside the range.
        top = float(self.max) if float(self.max) == self.max else np.nextafter(float(self.max), 0)
        inside = np.clip(y, float(self.min), top)
        if overflow == "nonfinite" or (overflow == "auto" and self.has_infinity):
            beyond = np.isinf(x) if rounding == "toward-zero" else inside != y
            special = np.copysign(np.inf, y) if self.has_infinity else np.nan
            inside = np.where(beyond & ~np.isnan(y), special, inside)
        return np.asarray(inside if self.is_float and self._kind != "fnuz" else inside + 0.0)

    def ulp(self, values: ArrayLike) -> _Floats:
        """The gap between this format's values at each magnitude, as if it had no upper limit."""
        size = np.abs(_reals(values))
        with np.errstate(invalid="ignore"):  # a signalling NaN
            exponent = np.frexp(np.maximum(size, self.smallest_normal))[1]
        gap = np.ldexp(1.0, exponent - self.precision) if self.is_float else 1.0
        return np.where(np.isfinite(size), gap, np.nan)

    @property
    def _padding(self) -> int:
        return 32 - self.bits if self.name == "tf32" else 0

    def _encode(self, values: ArrayLike) -> NDArray[np.unsignedinteger[Any]]:
        """The codes of values, after rounding to nearest; one per value, also for a packed format."""
        x = self.round(values)
        holder = np.dtype(f"u{self.itemsize}")
        if self.name == "float64":
            return x.view(holder)
        if not self.has_nan and np.isnan(x).any():
            raise UsageError(f"{self.name} has no code for NaN.")
        if not self.is_float:
            whole = x.astype(np.int64 if self.signed else np.uint64).astype(holder)
            return np.asarray(whole & holder.type((1 << self.bits) - 1))
        size = np.where(np.isfinite(x), np.abs(x), 1.0)
        stored = self.precision - 1
        exponent = np.frexp(np.maximum(size, self.smallest_normal))[1].astype(np.int64) - 1 + self._bias
        codes = ((exponent - 1) << stored) + (size / self.ulp(size)).astype(np.int64)
        sign_bit = self.signed << (self.bits - 1)
        codes = np.where(np.isinf(x), ((1 << self.exponent_bits) - 1) << stored, codes)
        codes = codes | np.signbit(x) * sign_bit
        nan = sign_bit if self._kind == "fnuz" else (1 << (self.bits - self.signed)) - 1
        return np.asarray(np.where(np.isnan(x), nan, codes) << self._padding).astype(holder)


def _reals(values: ArrayLike) -> _Floats:
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"The values must be real numbers that NumPy can read as float64: {error}") from None


_FP4 = Format("float4_e2m1fn", 4, "finite", 2, 1)
_ALL = (
    Format("float64", 64, "ieee", 11, 1023),
    Format("float32", 32, "ieee", 8, 127),
    Format("tf32", 19, "ieee", 8, 127),
    Format("float16", 16, "ieee", 5, 15),
    Format("bfloat16", 16, "ieee", 8, 127),
    Format("float8_e4m3fn", 8, "fn", 4, 7),
    Format("float8_e5m2", 8, "ieee", 5, 15),
    Format("float8_e4m3fnuz", 8, "fnuz", 4, 8),
    Format("float8_e5m2fnuz", 8, "fnuz", 5, 16),
    Format("float8_e8m0fnu", 8, "scale", 8, 127),
    Format("float6_e2m3fn", 6, "finite", 2, 1),
    Format("float6_e3m2fn", 6, "finite", 3, 3),
    _FP4,
    replace(_FP4, name="float4_e2m1fn_x2", packed=True),
    *(Format(f"int{bits}", bits, "int") for bits in (4, 8, 16, 32, 64)),
    *(Format(f"uint{bits}", bits, "uint") for bits in (4, 8, 16, 32, 64)),
    Format("bool", 1, "uint"),
)
_BY_NAME = {format.name: format for format in _ALL}
_ALIASES = {
    "double": "float64",
    "fp64": "float64",
    "fp32": "float32",
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
}


def names() -> tuple[str, ...]:
    """The name of every format."""
    return tuple(_BY_NAME)


def get(name_or_dtype: object) -> Format:
    """The format with this name, or of this PyTorch, NumPy, ml_dtypes or JAX dtype."""
    if isinstance(name_or_dtype, Format):
        return name_or_dtype
    name = _dtype_name(name_or_dtype)
    try:
        return _BY_NAME[_ALIASES.get(name, name)]
    except KeyError:
        raise UsageError(f"{name_or_dtype!r} is not a known format. Known: {', '.join(_BY_NAME)}.") from None


def _dtype_name(dtype: Any) -> str:
    if isinstance(dtype, type):
        with contextlib.suppress(TypeError):  # an abstract type, such as np.floating
            return str(np.dtype(dtype).name)
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
