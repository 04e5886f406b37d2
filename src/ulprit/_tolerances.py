"""Fixed tolerances by dtype.

Look a row up by a name, a `Format` or a dtype of any framework. Rows have vLLM's shape::

    DEFAULT_TOLERANCES[torch.float16] == DEFAULT_TOLERANCES["float16"] == {"atol": 1e-3, "rtol": 1e-3}

Iterating gives names. Bool and the integers other than int8 have no row (`KeyError`; `in` and `get`
work as usual), and `compare` takes a dtype without a row as exact.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

from ulprit import formats
from ulprit._errors import UsageError

_COMPLEX = ("complex32", "complex64", "complex128")
_FP4 = ("float4_e2m1fn", "float4_e2m1fn_x2")
_EXACT = (0.0, 0.0)


@functools.lru_cache(maxsize=256)
def row_name(dtype: object) -> str:
    """The name under which a table holds a dtype."""
    name = formats._dtype_name(dtype)
    return name if name in _COMPLEX else formats.get(dtype).name


def checked(name: str, value: Any) -> float:
    """A tolerance as a float. A negative or NaN one would fail or pass everything without saying why."""
    try:
        number = math.nan if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not number >= 0:
        raise UsageError(f"{name} must be a number that is zero or more, not {value!r}.")
    return number


class Tolerances(Mapping[Any, Mapping[str, float]]):
    """A read-only table from a dtype to ``{"atol": ..., "rtol": ...}``."""

    def __init__(self, pairs: dict[str, tuple[float, float]]) -> None:
        self._pairs = pairs

    def __getitem__(self, dtype: object) -> Mapping[str, float]:
        try:
            atol, rtol = self._pairs[row_name(dtype)]
        except (UsageError, KeyError, TypeError):
            raise KeyError(dtype) from None
        return MappingProxyType({"atol": atol, "rtol": rtol})

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __repr__(self) -> str:
        return repr({name: dict(row) for name, row in self.items()})


def loosest(table: Tolerances, first: str, second: str) -> tuple[float, float]:
    """(atol, rtol) for two dtypes, by their row names: the larger of each, as in PyTorch."""
    one = table._pairs.get(first, _EXACT)
    if first == second:
        return one
    other = table._pairs.get(second, _EXACT)
    return max(one[0], other[0]), max(one[1], other[1])


_VLLM: dict[str, tuple[float, float]] = {
    "float64": (1e-8, 1e-8),
    "float32": (1e-5, 1.3e-6),
    "float16": (1e-3, 1e-3),
    "bfloat16": (1e-3, 1.6e-2),
    "float8_e4m3fn": (0.1, 0.1),
    "float8_e5m2": (0.2, 0.2),
    "float4_e2m1fn": (0.3, 0.3),
    "float4_e2m1fn_x2": (0.3, 0.3),
    "int8": (1.0, 0.0),
}
DEFAULT_TOLERANCES = Tolerances(
    {
        **_VLLM,
        # Each takes the row of vLLM's format with as many significant bits.
        "tf32": _VLLM["float16"],
        "float8_e4m3fnuz": _VLLM["float8_e4m3fn"],
        "float8_e5m2fnuz": _VLLM["float8_e5m2"],
        "float6_e2m3fn": _VLLM["float8_e4m3fn"],
        "float6_e3m2fn": _VLLM["float8_e5m2"],
        "complex32": _VLLM["float16"],
        "complex64": _VLLM["float32"],
        "complex128": _VLLM["float64"],
        # Neighbouring scales differ by a factor of two: a tolerance that admits a step admits a halved block.
        "float8_e8m0fnu": _EXACT,
    }
)
# The table in the documentation of torch.testing.assert_close.
TORCH_TOLERANCES = Tolerances(
    {
        "float64": (1e-7, 1e-7),
        "float32": (1e-5, 1.3e-6),
        "float16": (1e-5, 1e-3),
        "bfloat16": (1e-5, 1.6e-2),
        "complex32": (1e-5, 1e-3),
        "complex64": (1e-5, 1.3e-6),
        "complex128": (1e-7, 1e-7),
    }
)


def resolve(tolerances: object) -> Tolerances:
    """The table that a `tolerances=` argument selects."""
    if tolerances is None:
        return DEFAULT_TOLERANCES
    if isinstance(tolerances, str) and tolerances == "torch":
        return TORCH_TOLERANCES
    if isinstance(tolerances, Tolerances):
        return tolerances
    if not isinstance(tolerances, Mapping):
        raise UsageError(f'tolerances must be "torch" or a mapping from dtypes to rows, not {tolerances!r}.')
    pairs = {}
    for dtype, row in tolerances.items():
        # A bare pair is refused: vLLM writes (atol, rtol) and PyTorch (rtol, atol).
        if not isinstance(row, Mapping) or set(row) != {"atol", "rtol"}:
            raise UsageError(f'The row for {dtype} must be {{"atol": ..., "rtol": ...}}, not {row!r}.')
        pairs[row_name(dtype)] = checked("atol", row["atol"]), checked("rtol", row["rtol"])
    # Packing changes no value, so a row for either form of fp4 serves both.
    for name, twin in (_FP4, _FP4[::-1]):
        if name in pairs:
            pairs.setdefault(twin, pairs[name])
    return Tolerances(DEFAULT_TOLERANCES._pairs | pairs)
