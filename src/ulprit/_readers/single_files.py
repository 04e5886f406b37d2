"""One file, which is known by its content first and by its name second."""

import atexit
import math
import shutil
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import archives, model, numpy_files, safetensors_files, safetensors_format, torch_files
from ulprit._readers.model import Contents, Hints, UnreadableError
from ulprit._values import arrays

TENSOR_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth")
RAW_SUFFIXES = (".bin", ".raw")
# The pickled magic number that opens a file of PyTorch before 1.6.
_OLD_TORCH = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
# What text does not hold: the controls, but for bell, backspace, white space, Ctrl-Z and escape.
_CONTROLS = frozenset(map(chr, set(range(32)) - {7, 8, 9, 10, 11, 12, 13, 26, 27}))
_SNIFF = 4096
# Each format's signature is shorter than this, so a file of this length that lacks it was not just cut.
_SIGNATURE = 16
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"GGUF": "a GGUF file, which ulprit does not read. Save its tensors as safetensors.",
    b"\x89HDF": "an HDF5 file, which ulprit does not read. Save its arrays as .npz.",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first.",
}


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SNIFF)


def is_text(start: bytes) -> bool:
    text = model.decoded(start)
    # One stray character in twenty leaves room for a log's debris; one in ten of random bytes is a control.
    # Random bytes that pass for UTF-16 give ASCII once in 500 characters, and printed numbers are ASCII.
    return 20 * sum(letter in _CONTROLS for letter in text) <= len(text) <= 20 * sum(map(str.isascii, text))


def _spooled(pipe: Path, limit: int) -> Path:
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = Path(folder, pipe.name)
    with pipe.open("rb") as source, copy.open("wb") as target:
        while block := source.read(1 << 20):
            target.write(block)
            if target.tell() > limit:
                raise UsageError(f"the pipe gives more than the {limit:,} bytes of --inflate-limit.")
    return copy


def _mapped(path: Path, hints: Hints) -> tuple[Path, NDArray[np.uint8]]:
    source = _spooled(path, hints.inflate_limit) if path.is_fifo() else path
    if not source.is_file():
        raise UsageError("it is not a regular file." if source.exists() else "there is no such file.")
    with source.open("rb") as file:
        return source, model.mapped(file)


def _text_bytes(data: NDArray[np.uint8]) -> bytes:
    model.require_few(len(data), model.TEXT_LIMIT, f"bytes ({model.TEXT_LIMIT >> 20} MiB)")
    return data.tobytes()


def read_text(path: Path, hints: Hints) -> bytes | None:
    """None for a file that is not text."""
    with model.naming(path):
        data = _mapped(path, hints)[1]
        return _text_bytes(data) if is_text(data[:_SNIFF].tobytes()) else None


def read(path: Path, hints: Hints, *, binary_only: bool = False) -> Contents:
    with model.naming(path):
        source, data = _mapped(path, hints)
        if (contents := _binary(source, data, hints)) is not None:
            return contents
        if binary_only:
            raise UnreadableError("it is text.")
        content = _text_bytes(data)
        # Compiling its patterns would add a tenth to the time for two checkpoints.
        from ulprit._readers import text

        return text.read_all(content, hints)


def _binary(path: Path, data: NDArray[np.uint8], hints: Hints) -> Contents | None:
    """None for text."""
    start, suffix = data[:_SNIFF].tobytes(), path.suffix.lower()
    if not start:
        raise UsageError("the file is empty.")
    if start.startswith(numpy_files.MAGIC):
        return numpy_files.read_npy(data, hints)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with archives.opened(path, hints.inflate_limit) as archive:
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                return torch_files.read(path, data, archive, hints)
            if "xl/workbook.xml" in archive.namelist():
                raise UnreadableError("it is a spreadsheet. Save it as CSV.")
            return numpy_files.read_npz(path, data, archive, hints)
    if _OLD_TORCH in start[:32]:
        return torch_files.read(path, data, None, hints)
    if safetensors_format.recognises(start):
        return safetensors_files.contents(data)
    for signature, what in _FOREIGN.items():
        if start.startswith(signature):
            raise UnreadableError(f"it is {what}")
    if suffix in TENSOR_SUFFIXES and not (len(start) >= _SIGNATURE and is_text(start)):
        if suffix == ".safetensors":
            return safetensors_files.contents(data)
        if start[0] == 0x80 and data[-1] == ord("."):
            raise UnreadableError("it is a plain pickle, which is never loaded. Save it with torch.save.")
        raise UsageError(f"it does not start as a {suffix} file does: it is cut, or in another format.")
    if hints.shape is not None and (suffix in RAW_SUFFIXES or not is_text(start)):
        return _raw(data, hints.dtype, hints.shape)
    if not is_text(start) or (suffix in RAW_SUFFIXES and not start.isascii()):
        raise UnreadableError(
            "it is binary, in no format that ulprit knows. For raw values give --dtype and --shape; "
            "save text as UTF-8."
        )
    return None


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
