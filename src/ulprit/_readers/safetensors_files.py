"""ulprit's own files: arrays and JSON in a safetensors file with a kind, a version and a checksum."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import model, safetensors_format
from ulprit._runtime import files
from ulprit._values.arrays import Array, as_array, describe

# Version 1 had no checksum, and is otherwise the same.
FORMAT_VERSION = 2
# The library orders metadata by a hash that changes from run to run, so everything goes under one key.
_KEY = "ulprit"
_CHECKSUM = "sha256"


class Stored(NamedTuple):
    arrays: dict[str, Array]
    kind: str
    metadata: dict[str, Any]


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, allow_nan=False, separators=(",", ":"))


def _checksum(arrays: Mapping[str, Array], own: Mapping[str, Any]) -> str:
    """Of all that a reader uses: the metadata, and each array's name, dtype, shape and little-endian bits."""
    described = {key: value for key, value in own.items() if key != _CHECKSUM}
    outlines = {name: (array.dtype_name, array.bits.shape) for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([described, outlines], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].bits.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(
    path: str | os.PathLike[str], arrays: Mapping[str, object], *, kind: str, metadata: Mapping[str, Any]
) -> None:
    """Store arrays of any framework and strict JSON. Equal content gives equal bytes, whole or not at all."""
    import safetensors

    specs, as_bits, packed = {}, {}, {}
    for name, value in arrays.items():
        array = as_array(value)
        bits = np.asarray(array.bits, dtype=f"<u{array.format.itemsize}", order="C")
        dtype, shape = array.dtype_name, array.shape
        if dtype not in safetensors_format.DTYPES.values() or (array.format.packed and not shape):
            as_bits[name] = dtype
            dtype, shape = f"uint{8 * bits.itemsize}", bits.shape
        packed[name] = array._replace(bits=bits)
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=shape, data_ptr=bits.ctypes.data, data_len=bits.nbytes
        )
    own = {"version": FORMAT_VERSION, "kind": kind, "dtypes": as_bits, "metadata": dict(metadata)}
    # Summed as it will be read back, when JSON has made strings of all keys.
    header = {_KEY: _canonical({**own, _CHECKSUM: _checksum(packed, json.loads(_canonical(own)))})}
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
    """What `write` stored, once its checksum holds. The arrays are read-only views of the file."""
    with model.naming(Path(path)), open(path, "rb") as file:
        header, body = safetensors_format.read_header(model.mapped(file))
        own = _own(header)
        if own.get("kind") != kind:
            raise UsageError(f"this is a {own.get('kind', 'plain file')}, not a {kind}.")
        return Stored(_verified(header, safetensors_format.split(header, body)[0]), kind, own["metadata"])


def kind_of(path: str | os.PathLike[str]) -> str | None:
    """The kind that `write` was given, or None for any other file or folder."""
    if not os.path.isfile(path):
        return None
    with model.naming(Path(path)), open(path, "rb") as file:
        data = model.mapped(file)
        if not safetensors_format.recognises(data[:16].tobytes()):
            return None
        return _own(safetensors_format.read_header(data)[0]).get("kind")


def contents(data: NDArray[np.uint8]) -> model.Contents:
    """Any safetensors file, whoever wrote it."""
    header, body = safetensors_format.read_header(data)
    known, unknown = safetensors_format.split(header, body)
    known = _verified(header, known)
    # The library's order is by dtype and alphabet, and says nothing.
    found = model.Contents([model.held(name, known[name]) for name in sorted(known, key=model.natural)])
    for name, content in unknown.items():
        dtype, shape = header[name]["dtype"], header[name]["shape"]
        reason = f"ulprit cannot read dtype {dtype:.20} of shape {shape}."
        found.skipped.append(model.Skipped(name, reason, functools.partial(model.digest, content, reason)))
    if isinstance(metadata := header.get("__metadata__"), dict):
        notes = sorted((key, value) for key, value in metadata.items() if key != _KEY)
        found.unread += [model.UnreadText("the metadata", f"{key}: {value}") for key, value in notes]
    return found


def _verified(header: dict[str, Any], arrays: dict[str, Array]) -> dict[str, Array]:
    """The arrays as `write` was given them. Those of a file that ulprit did not write pass through."""
    own, restored = _own(header), dict(arrays)
    for name in arrays.keys() & own.get("dtypes", ()):
        format, is_complex = describe(str(own["dtypes"][name]))
        bits = arrays[name].bits
        if format.itemsize != bits.itemsize or (is_complex and bits.shape[-1:] != (2,)):
            raise UsageError(f"the stated dtype of {name!r} does not fit its data.")
        restored[name] = Array(bits, format, is_complex)
    if (_CHECKSUM in own or own.get("version", 1) > 1) and own.get(_CHECKSUM) != _checksum(restored, own):
        raise UsageError(
            f"the {own['kind']} is corrupt: it fails its checksum, so it has changed since it was written. "
            "Restore it, or write it again."
        )
    return restored


def _own(header: dict[str, Any]) -> dict[str, Any]:
    metadata = header.get("__metadata__")
    if not isinstance(metadata, dict) or _KEY not in metadata:
        return {}
    own = safetensors_format.json_object(metadata[_KEY], "ulprit's metadata")
    if type(own.get("version")) is int and own["version"] > FORMAT_VERSION:
        raise UsageError(
            f"it has format version {own['version']}, newer than this ulprit reads ({FORMAT_VERSION}). "
            "Upgrade ulprit."
        )
    for key, kind in (("version", int), ("kind", str), ("dtypes", dict), ("metadata", dict)):
        if not isinstance(own.get(key), kind):
            raise UsageError(f"ulprit's metadata is corrupt: it has no valid {key!r}.")
    return own
