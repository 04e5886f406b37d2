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


class _NotNumbers(UsageError):
    pass


class _Header(NamedTuple):
    dtype: str
    byte_order: str
    shape: tuple[int, ...]
    fortran: bool
    size: int


def _dtype(descr: object, hints: model.Hints) -> tuple[str, str]:
    found = re.fullmatch(r"([<>|=]?)([biufcV])(\d{1,2})", descr) if isinstance(descr, str) else None
    if found is None:
        raise _NotNumbers(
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
            raise UsageError(
                f"its values are {size}-byte codes of no stated format, as NumPy saves bfloat16 and fp8. "
                f"State it, for example --dtype {'bfloat16' if size == 2 else 'float8_e4m3fn'}."
            )
        return hints.dtype, order
    name = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
    name += "" if kind == "b" else str(8 * size)
    arrays.describe(name)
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
    if size > total or length > _MAX_HEADER:
        raise UsageError(f"the header claims {size:,} bytes of a file of {total:,}. It is cut or corrupt.")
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
    if needed != total - size:
        cause = "It is cut or corrupt" if needed > total - size else "It is corrupt, or holds several arrays"
        raise UsageError(
            f"the header claims {needed:,} bytes of data, but the file holds {total - size:,}. {cause}."
        )
    return _Header(dtype, order, shape, bool(fortran), size)


def _array(data: NDArray[np.uint8], header: _Header) -> Array:
    if not header.fortran:
        return model.view(data[header.size :], header.dtype, header.shape, header.byte_order)
    array = model.view(data[header.size :], header.dtype, header.shape[::-1], header.byte_order)
    axes = len(header.shape)
    return array._replace(bits=array.bits.transpose(*range(axes)[::-1], *range(axes, array.bits.ndim)))


def read_npy(data: NDArray[np.uint8], hints: model.Hints) -> model.Contents:
    header = _header(io.BytesIO(data[: _MAX_HEADER + 12].tobytes()), len(data), hints)
    return model.Contents([model.held("", _array(data, header))])


def _load(path: Path, data: NDArray[np.uint8], member: zipfile.ZipInfo, header: _Header) -> Array:
    with model.naming(path):
        stored = member.compress_type == zipfile.ZIP_STORED
        content = archives.stored_bytes(data, member) if stored else archives.inflated_bytes(path, member)
        if len(content) != member.file_size:
            raise UsageError(f"the archive's directory claims more for {member.filename!r} than it holds.")
        return _array(content, header)


def read_npz(
    path: Path, data: NDArray[np.uint8], archive: zipfile.ZipFile, hints: model.Hints
) -> model.Contents:
    contents = model.Contents([])
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name == member.filename:
            contents.notes.append(f"{name!r} was skipped: it is not an .npy file.")
            continue
        with model.naming(name), archives.explaining(), archive.open(member) as file:
            try:
                header = _header(file, member.file_size, hints)
            except _NotNumbers as error:
                if "pickled" in str(error):
                    raise
                contents.notes.append(f"{name!r} was skipped: {error}")
                continue
        format, is_complex = arrays.describe(header.dtype)
        outline = np.broadcast_to(np.uint8(0), header.shape + (2,) * is_complex)
        tensor = model.held(name, Array(outline, format, is_complex))
        contents.tensors.append(replace(tensor, load=functools.partial(_load, path, data, member, header)))
    return contents
