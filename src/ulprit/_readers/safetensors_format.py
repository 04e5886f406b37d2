"""Reading the safetensors format.

The library's NumPy binding loads no fp8 or fp4 and copies what it loads, so the header is read here.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._values.arrays import Array

# The library's own limit.
_MAX_HEADER = 100_000_000
DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def recognises(start: bytes) -> bool:
    return start[4:8] == bytes(4) and start[8:10] in (b'{"', b"{}", b"{ ", b"{\n")


def split(
    header: dict[str, Any], body: NDArray[np.uint8]
) -> tuple[dict[str, Array], dict[str, NDArray[np.uint8]]]:
    """Views of the tensors, and the bytes of those whose dtype ulprit does not know."""
    entries = {name: _entry(name, entry) for name, entry in header.items() if name != "__metadata__"}
    arrays, unknown, position = {}, {}, 0
    for name, (dtype, shape, start, end) in sorted(entries.items(), key=lambda item: item[1][2:]):
        if end > len(body):
            raise UsageError(
                f"the header claims {end:,} bytes of data, up to {name!r}, but the file holds "
                f"{len(body):,}. It is cut or corrupt."
            )
        if start != position or end < start:
            raise UsageError(f"the data of {name!r} overlap another tensor's or follow a gap.")
        if dtype is None:
            unknown[name] = body[start:end]
        else:
            arrays[name] = model.view(body[start:end], dtype, shape)
        position = end
    if position != len(body):
        raise UsageError(f"{len(body) - position:,} bytes follow the last tensor. The file is corrupt.")
    return arrays, unknown


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a name appears twice")
    return found


def json_object(text: object, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text, object_pairs_hook=_unique) if isinstance(text, (str, bytes)) else None
    except RecursionError:
        raise UsageError(f"{what} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{what} is corrupt: {error}.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{what} is not a JSON object.")
    return found


def read_header(data: NDArray[np.uint8]) -> tuple[dict[str, Any], NDArray[np.uint8]]:
    if len(data) < 8:
        raise UsageError(f"the file is cut: {len(data)} bytes cannot hold a safetensors header.")
    size = int.from_bytes(data[:8].tobytes(), "little")
    if size > len(data) - 8:
        raise UsageError(
            f"the safetensors header claims {size:,} bytes, but the file holds {len(data):,}. "
            "It is cut or corrupt."
        )
    if size > _MAX_HEADER:
        raise UsageError(f"the safetensors header has {size:,} bytes; the limit is {_MAX_HEADER:,}.")
    return json_object(data[8 : 8 + size].tobytes(), "the safetensors header"), data[8 + size :]


def _entry(name: str, entry: Any) -> tuple[str | None, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": stated, "data_offsets": [int(start), int(end)]}:
            shape = model.checked_shape(stated, repr(name))
        case _:
            raise UsageError(f"the header's entry for {name!r} lacks a dtype, a shape or two offsets.")
    if code not in DTYPES:
        return None, shape, start, end
    if code == "F4":
        # The header counts values, two to a byte.
        if not shape or shape[-1] % 2:
            return None, shape, start, end
        shape = (*shape[:-1], shape[-1] // 2)
    needed = model.byte_count(DTYPES[code], shape)
    if end - start != needed:
        raise UsageError(
            f"the header claims {needed:,} bytes for {name!r} by its shape, but gives it {end - start:,}."
        )
    return DTYPES[code], shape, start, end
