"""Readers for tensors in files and logs. A file is known by its content first, and by its name second."""

import atexit
import codecs
import json
import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import archives, model, numpy_files, safetensors_files, safetensors_format, torch_files
from ulprit._readers.model import Contents, Hints
from ulprit._values import arrays

_TENSOR_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")
_RAW_SUFFIXES = (".bin", ".raw")
# The pickled magic number that opens a file of PyTorch before 1.6.
_OLD_TORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# Bytes that text does not hold: the controls, but for bell, backspace, white space, Ctrl-Z and escape.
_CONTROLS = frozenset(range(32)) - {7, 8, 9, 10, 11, 12, 13, 26, 27}
_SNIFF = 4096


def read(path: Path, hints: Hints) -> Contents:
    """The tensors of a file, of a shard index, or of a folder of such files."""
    if path.is_dir():
        contents = _folder(path, hints)
    elif _is_index(path):
        contents = _shards(path, hints)
    else:
        contents = _file(path, hints)
    if not contents.tensors:
        raise UsageError(" ".join([f"{path}: it holds no tensors.", *contents.notes]))
    return Contents(model.numbered(contents.tensors), contents.notes, model.numbered(contents.asides))


def _is_index(path: Path) -> bool:
    """Read as plain JSON, two indexes would be compared by their metadata, and pass."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFF)
    return path.name.lower().endswith(".index.json") or (
        b"{" in start[:8] and b'"weight_map":' in start and _is_text(start)
    )


def _spooled(pipe: Path) -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder, pipe.name)
    with pipe.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


def _file(path: Path, hints: Hints) -> Contents:
    with model.naming(path):
        source = _spooled(path) if path.is_fifo() else path
        if not source.is_file():
            raise UsageError("it is not a regular file." if source.exists() else "there is no such file.")
        with source.open("rb") as file:
            return _contents(source, model.mapped(file), hints)


def _contents(path: Path, data: NDArray[np.uint8], hints: Hints) -> Contents:
    start, suffix = data[:_SNIFF].tobytes(), path.suffix.lower()
    if not start:
        raise UsageError("the file is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise UsageError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith(numpy_files.MAGIC):
        return numpy_files.read_npy(data, hints)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with archives.opened(path, hints.inflate_limit) as archive:
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                return torch_files.read(path, data, archive, hints)
            if "xl/workbook.xml" in archive.namelist():
                raise UsageError("it is a spreadsheet. Save it as CSV.")
            return numpy_files.read_npz(path, data, archive, hints)
    if _OLD_TORCH in start[:32]:
        return torch_files.read(path, data, None, hints)
    if safetensors_format.recognises(start) or suffix == ".safetensors":
        header, body = safetensors_format.read_header(data)
        known, unknown = safetensors_format.split(header, body)
        for name in unknown:
            raise UsageError(f"{name!r} has dtype {header[name]['dtype']}, which ulprit cannot read.")
        return Contents([model.held(*item) for item in safetensors_files.verified(header, known).items()])
    if suffix in _TENSOR_SUFFIXES:
        pickled = " It may be a plain pickle, which is never loaded." if start[0] == 0x80 else ""
        raise UsageError(f"it does not start as a {suffix} file does, so it is cut or corrupt.{pickled}")
    if hints.shape is not None and (suffix in _RAW_SUFFIXES or not _is_text(start)):
        return _raw(data, hints.dtype, hints.shape)
    if start.startswith(b"\x1f\x8b"):
        raise UsageError("it is compressed with gzip. Unpack it first.")
    if not _is_text(start) or (suffix in _RAW_SUFFIXES and not start.isascii()):
        raise UsageError(
            "it is binary, in no format that ulprit knows. For raw values give --dtype and --shape; "
            "save text as UTF-8, or with a byte-order mark."
        )
    # Compiling its patterns would add a tenth to the time for two checkpoints.
    from ulprit._readers import text

    return text.read(data.tobytes(), hints)


def _is_text(start: bytes) -> bool:
    # One stray byte in twenty leaves room for a log's debris; one in ten of random bytes is a control.
    return start.startswith(_BOMS) or 20 * sum(byte in _CONTROLS for byte in start) <= len(start)


def _raw(data: NDArray[np.uint8], dtype: str | None, shape: tuple[int, ...]) -> Contents:
    if dtype is None:
        raise UsageError("raw values need --dtype as well as --shape.")
    per_item = 1 + arrays.describe(dtype)[0].packed
    count = len(data) // model.byte_count(dtype, ()) * per_item
    shape = tuple(count // -math.prod(shape) if n == -1 else n for n in shape)
    if shape[-1] % per_item:
        raise UsageError(f"the last axis of {dtype} values must be even, to fill whole bytes.")
    stored = (*shape[:-1], shape[-1] // per_item)
    if (needed := model.byte_count(dtype, stored)) != len(data):
        raise UsageError(
            f"{dtype} values of shape {shape} take {needed:,} bytes, but the file holds {len(data):,}."
        )
    return Contents([model.held("", model.view(data, dtype, stored))])


def _shards(index: Path, hints: Hints) -> Contents:
    with model.naming(index):
        try:
            homes = dict(json.loads(index.read_bytes())["weight_map"])
            files = sorted(set(homes.values()))
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
                raise UsageError("it names a shard outside its folder.")
        except UsageError:
            raise
        except RecursionError:
            raise UsageError("the shard index is nested too deeply.") from None
        except (ValueError, KeyError, TypeError):
            raise UsageError("the shard index is cut or corrupt: it has no valid weight_map.") from None
    contents, found = Contents([]), set()
    for name in files:
        shard = _file(index.parent / name, hints)
        contents.tensors += shard.tensors
        contents.notes += shard.notes
        found |= {(tensor.name, name) for tensor in shard.tensors}
    for tensor, name in homes.items():
        if (tensor, name) not in found:
            raise UsageError(f"{index}: it places {tensor!r} in {name}, which does not hold it.")
    return contents


def _unmapped(path: Path, hints: Hints) -> Contents:
    """Each mapping holds a file open, and a folder may have more dumps than a process may open."""
    contents = _file(path, hints)
    if len(contents.tensors) == 1 and path.suffix == ".npy":
        contents.tensors = [replace(contents.tensors[0], load=lambda: _file(path, hints).tensors[0].load())]
    return contents


def _folder(folder: Path, hints: Hints) -> Contents:
    indexes = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.index.json"))
    if len(indexes) > 1:
        raise UsageError(f"{folder}: it has several shard indexes. Name one, such as {indexes[0]}.")
    if indexes:
        return _shards(indexes[0], hints)
    files = sorted(path for path in folder.iterdir() if path.suffix in _TENSOR_SUFFIXES)
    if not files:
        raise UsageError(f"{folder}: the folder has no {', '.join(_TENSOR_SUFFIXES)} files.")
    parts = {path: _unmapped(path, hints) for path in files}
    names = [tensor.name for part in parts.values() for tensor in part.tensors]
    # Shards hold each name once, however they are split. Any other files are told apart by their names.
    shards = len(set(names)) == len(names) and all(path.suffix == ".safetensors" for path in files)
    contents = Contents([])
    for path, part in parts.items():
        prefix = "" if shards else f"{path.stem}/"
        contents.tensors += [replace(t, name=f"{prefix}{t.name}".rstrip("/")) for t in part.tensors]
        contents.notes += part.notes
    return contents
