"""Reading safetensors, and writing ulprit's own files in that format.

The library's NumPy binding loads no fp8 or fp4 and copies what it loads, so the header is read here.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import model
from ulprit._runtime import files
from ulprit._values import arrays as _arrays
from ulprit._values.arrays import Array

FORMAT_VERSION = 1
# The library orders metadata by a hash that changes from run to run, so everything goes under one key.
_KEY = "ulprit"
# The library's own limit.
_MAX_HEADER = 100_000_000
_DTYPES = {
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


class Stored(NamedTuple):
    """A safetensors file. `kind` is None unless ulprit wrote it."""

    arrays: dict[str, Array]
    kind: str | None
    metadata: dict[str, Any]


def write(
    path: str | os.PathLike[str], arrays: Mapping[str, object], *, kind: str, metadata: Mapping[str, Any]
) -> None:
    """Store arrays of any framework and strict JSON. Equal content gives equal bytes, whole or not at all."""
    import safetensors

    specs, as_bits, alive = {}, {}, []
    for name, value in arrays.items():
        array = _arrays.as_array(value)
        bits = np.asarray(array.bits, dtype=f"<u{array.format.itemsize}", order="C")
        dtype, shape = array.dtype_name, array.shape
        if dtype not in _DTYPES.values() or (array.format.packed and not shape):
            as_bits[name] = dtype
            dtype, shape = f"uint{8 * bits.itemsize}", bits.shape
        alive.append(bits)
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=shape, data_ptr=bits.ctypes.data, data_len=bits.nbytes
        )
    own = {"version": FORMAT_VERSION, "kind": kind, "dtypes": as_bits, "metadata": dict(metadata)}
    header = {_KEY: json.dumps(own, sort_keys=True, allow_nan=False, separators=(",", ":"))}
    with files.replacing(path) as scratch:
        # The library leaves its file readable by the owner alone, whatever the umask.
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            safetensors.serialize_file(specs, scratch, metadata=header)
        except safetensors.SafetensorError as error:
            raise UsageError(f"{path} could not be written: {error}") from None
        scratch.chmod(mode)


def load(path: str | os.PathLike[str], *, kind: str) -> Stored:
    """What `write` stored. The arrays are read-only views of the file."""
    with model.naming(Path(path)), open(path, "rb") as file:
        stored = parse(model.mapped(file))
        if stored.kind != kind:
            raise UsageError(
                f"this is {f'a {stored.kind}' if stored.kind else 'a plain file'}, not a {kind}."
            )
        return stored


def kind_of(path: str | os.PathLike[str]) -> str | None:
    """The kind that `write` was given, or None for any other file or folder."""
    if not os.path.isfile(path):
        return None
    with model.naming(Path(path)), open(path, "rb") as file:
        data = model.mapped(file)
        return _own(_header(data)[0]).get("kind") if recognises(data[:16].tobytes()) else None


def recognises(start: bytes) -> bool:
    return start[4:8] == bytes(4) and start[8:10] in (b'{"', b"{}")


def parse(data: NDArray[np.uint8]) -> Stored:
    header, body = _header(data)
    own = _own(header)
    entries = {name: _entry(name, entry) for name, entry in header.items() if name != "__metadata__"}
    arrays, position = {}, 0
    for name, (dtype, shape, start, end) in sorted(entries.items(), key=lambda item: item[1][2:]):
        if end > len(body):
            raise UsageError(
                f"the header claims {end:,} bytes of data, up to {name!r}, but the file holds "
                f"{len(body):,}. It is cut or corrupt."
            )
        if start != position:
            raise UsageError(f"the data of {name!r} overlap another tensor's or follow a gap.")
        array = model.view(body[start:end], dtype, shape)
        if name in own.get("dtypes", ()):
            format, is_complex = _arrays.describe(str(own["dtypes"][name]))
            if format.itemsize != array.format.itemsize or (is_complex and shape[-1:] != (2,)):
                raise UsageError(f"the stated dtype of {name!r} does not fit its data.")
            array = Array(array.bits, format, is_complex)
        arrays[name], position = array, end
    if position != len(body):
        raise UsageError(f"{len(body) - position:,} bytes follow the last tensor. The file is corrupt.")
    return Stored(arrays, own.get("kind"), own.get("metadata", {}))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a name appears twice")
    return found


def _json_object(text: object, what: str) -> dict[str, Any]:
    try:
        found = json.loads(text, object_pairs_hook=_unique) if isinstance(text, (str, bytes)) else None
    except RecursionError:
        raise UsageError(f"{what} is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(f"{what} is corrupt: {error}.") from None
    if not isinstance(found, dict):
        raise UsageError(f"{what} is not a JSON object.")
    return found


def _header(data: NDArray[np.uint8]) -> tuple[dict[str, Any], NDArray[np.uint8]]:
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
    return _json_object(data[8 : 8 + size].tobytes(), "the safetensors header"), data[8 + size :]


def _own(header: dict[str, Any]) -> dict[str, Any]:
    metadata = header.get("__metadata__")
    if not isinstance(metadata, dict) or _KEY not in metadata:
        return {}
    own = _json_object(metadata[_KEY], "ulprit's metadata")
    if type(own.get("version")) is int and own["version"] > FORMAT_VERSION:
        raise UsageError(
            f"it has format version {own['version']}, newer than this ulprit reads ({FORMAT_VERSION}). "
            "Upgrade ulprit."
        )
    for key, kind in (("version", int), ("kind", str), ("dtypes", dict), ("metadata", dict)):
        if not isinstance(own.get(key), kind):
            raise UsageError(f"ulprit's metadata is corrupt: it has no valid {key!r}.")
    return own


def _entry(name: str, entry: Any) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": stated, "data_offsets": [int(start), int(end)]}:
            shape = model.checked_shape(stated, repr(name))
        case _:
            raise UsageError(f"the header's entry for {name!r} lacks a dtype, a shape or two offsets.")
    if code not in _DTYPES:
        raise UsageError(f"{name!r} has dtype {code}, which ulprit cannot read.")
    if code == "F4":
        # The header counts values, two to a byte.
        if not shape or shape[-1] % 2:
            raise UsageError(f"the last axis of the fp4 tensor {name!r} does not fill whole bytes.")
        shape = (*shape[:-1], shape[-1] // 2)
    needed = model.byte_count(_DTYPES[code], shape)
    if end - start != needed:
        raise UsageError(
            f"the header claims {needed:,} bytes for {name!r} by its shape, but gives it {end - start:,}."
        )
    return _DTYPES[code], shape, start, end
