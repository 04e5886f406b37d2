"""`.npy` and `.npz`. Object arrays are pickles, and are never loaded."""

import ast
import functools
import io
import re
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import archives, model
from ulprit._values import arrays
from ulprit._values.arrays import Array

MAGIC = b"\x93NUMPY"
# NumPy's own limit, beyond which parsing the header is not safe.
_MAX_HEADER = 10_000


class _StringsError(model.UnreadableError):
    """An array of strings is a label, not a tensor."""


class _Header(NamedTuple):
    dtype: str
    byte_order: str
    shape: tuple[int, ...]
    fortran: bool
    size: int
    end: int


def _dtype(descr: object, hints: model.Hints) -> tuple[str, str]:
    found = re.fullmatch(r"([<>|=]?)([biufcV])(\d{1,2})", descr) if isinstance(descr, str) else None
    if isinstance(descr, str) and descr[1:2] in ("U", "S"):
        raise _StringsError("it holds strings.")
    if found is None:
        raise model.UnreadableError(
            "it holds pickled Python objects, which are never loaded."
            if descr == "|O"
            else f"its dtype {descr!r:.80} is not a number format."
        )
    order, kind, size = ">" if found[1] == ">" else "<", found[2], int(found[3])
    # NumPy writes ml_dtypes' types as bytes of no meaning, except float8_e5m2, which it cannot read back.
    if (kind, size) == ("f", 1):
        return "float8_e5m2", order
    if kind == "V":
        if hints.dtype is None or model.byte_count(hints.dtype, ()) != size:
            raise model.UnreadableError(
                f"its values are {size}-byte codes of no stated format, as NumPy saves bfloat16 and fp8. "
                f"State it, for example --dtype {'bfloat16' if size == 2 else 'float8_e4m3fn'}."
            )
        return hints.dtype, order
    name = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
    name += "" if kind == "b" else str(8 * size)
    if model.dtype_named(name) is None:
        raise model.UnreadableError(f"ulprit cannot read its dtype {name}.")
    return name, order


def _header(file: IO[bytes], total: int, hints: model.Hints) -> _Header:
    start = file.read(8)
    if len(start) < 8 or not start.startswith(MAGIC):
        raise UsageError("it does not start as an .npy file does. It is cut or corrupt.")
    if not 1 <= start[6] <= 3:
        raise UsageError(f"it has .npy format version {start[6]}; ulprit reads versions 1 to 3.")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(file.read(width), "little")
    size = 8 + width + length
    if size > total:
        raise UsageError(f"the header claims {size:,} bytes of a file of {total:,}. It is cut or corrupt.")
    if length > _MAX_HEADER:
        raise model.UnreadableError(f"its header has {length:,} bytes; the limit is {_MAX_HEADER:,}.")
    text = file.read(length).decode("latin-1")
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(text)
        descr, stated, fortran = fields["descr"], fields["shape"], fields["fortran_order"]
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise UsageError("the .npy header is corrupt.") from None
    dtype, order = _dtype(descr, hints)
    shape = model.checked_shape(stated, "the array")
    needed = model.byte_count(dtype, shape)
    if needed > total - size:
        raise UsageError(
            f"the header claims {needed:,} bytes of data, but the file holds {total - size:,}. "
            "It is cut or corrupt."
        )
    return _Header(dtype, order, shape, bool(fortran), size, size + needed)


def _array(data: NDArray[np.uint8], header: _Header) -> Array:
    if not header.fortran:
        return model.view(data[header.size : header.end], header.dtype, header.shape, header.byte_order)
    array = model.view(data[header.size : header.end], header.dtype, header.shape[::-1], header.byte_order)
    axes = len(header.shape)
    return array._replace(bits=array.bits.transpose(*range(axes)[::-1], *range(axes, array.bits.ndim)))


def read_npy(data: NDArray[np.uint8], hints: model.Hints) -> model.Contents:
    """`numpy.save` may be called several times on one open file."""
    found = []
    while data[: len(MAGIC)].tobytes() == MAGIC:
        header = _header(io.BytesIO(data[: _MAX_HEADER + 12].tobytes()), len(data), hints)
        found.append(_array(data, header))
        data = data[header.end :]
    if len(data):
        raise UsageError(f"{len(data):,} bytes follow the last array. The file is cut or corrupt.")
    return model.Contents([model.held(f"arr_{i}" * (len(found) > 1), a) for i, a in enumerate(found)])


def _load(path: Path, data: NDArray[np.uint8], member: zipfile.ZipInfo, header: _Header) -> Array:
    with model.naming(path):
        stored = member.compress_type == zipfile.ZIP_STORED
        content = archives.stored_bytes(data, member) if stored else archives.inflated_bytes(path, member)
        if len(content) != header.end:
            raise UsageError(f"the archive is corrupt: {member.filename!r} is not of its stated size.")
        return _array(content, header)


def _digest(member: zipfile.ZipInfo) -> tuple[int, int]:
    return member.file_size, member.CRC


def read_npz(
    path: Path, data: NDArray[np.uint8], archive: zipfile.ZipFile, hints: model.Hints
) -> model.Contents:
    contents = model.Contents([])
    for member in archive.infolist():
        if member.filename.endswith("/"):
            continue
        name, digest = member.filename.removesuffix(".npy"), functools.partial(_digest, member)
        if name == member.filename:
            contents.skipped.append(model.Skipped(name, "it is not an .npy file.", digest, is_tensor=False))
            continue
        with model.naming(name), archives.explaining(), archive.open(member) as file:
            try:
                header = _header(file, member.file_size, hints)
            except model.UnreadableError as error:
                contents.skipped.append(
                    model.Skipped(name, str(error), digest, type(error) is not _StringsError)
                )
                continue
        format, is_complex = arrays.describe(header.dtype)
        outline = np.broadcast_to(np.uint8(0), header.shape + (2,) * is_complex)
        tensor = model.held(name, Array(outline, format, is_complex))
        contents.tensors.append(replace(tensor, load=functools.partial(_load, path, data, member, header)))
    return contents
