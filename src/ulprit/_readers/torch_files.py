"""Files of `torch.save`, through PyTorch's weights-only loader, which runs none of a pickle's code."""

import contextlib
import functools
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import archives, model
from ulprit._readers.model import UnreadableError
from ulprit._values import arrays
from ulprit._values.arrays import Array

# Containers may share their parts, so a small pickle can describe a huge tree. No checkpoint is near this.
_MAX_NODES = 1_000_000
# Where NumPy 1 and 2 keep the functions that rebuild a pickled array or scalar.
_NUMPY = [
    "numpy.ndarray",
    "numpy.dtype",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]


class _NumpyPickle:
    """Stands in for NumPy's constructors, which can make pointers of a file's bytes. It only takes notes."""

    def __init__(self, *arguments: object) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> NDArray[Any]:
        match self.arguments, self.state:
            case _, (1, tuple(shape), _NumpyPickle() as dtype, bool(fortran), bytes(content)):
                pass
            case (_NumpyPickle() as dtype, bytes(content)), _:
                shape, fortran = (), False
            case _:
                raise UsageError("it holds pickled Python objects, which are never loaded.")
        match dtype.arguments, dtype.state:
            case (str(code), *_), (_, "<" | ">" | "|" as order, *_) if re.fullmatch(r"[biufc]\d\d?", code):
                with contextlib.suppress(TypeError, ValueError):
                    return np.frombuffer(content, order + code).reshape(shape, order="F" if fortran else "C")
        raise UsageError("it is a NumPy array that does not hold numbers.")


def _load(path: Path, in_place: bool, protocol: int, verified: bool) -> object:
    try:
        import torch
    except ImportError:
        raise UnreadableError(
            "reading a .pt file needs PyTorch: install ulprit with its [torch] extra."
        ) from None
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.sparse.check_sparse_tensor_invariants(),
            torch.serialization.safe_globals([(_NumpyPickle, name) for name in _NUMPY]),
        ):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=in_place)
    except MemoryError:
        raise
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        # PyTorch's own message advises turning the protection off.
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise UnreadableError(
                f"its pickle asks to run {asked[1]}, and only weights are ever loaded. "
                "Save plain tensors or a state_dict instead."
            ) from None
        if "TorchScript" in str(error):
            raise UnreadableError("it is a TorchScript program. Save its state_dict instead.") from None
        if protocol != torch.serialization.DEFAULT_PROTOCOL and "Unsupported operand" in str(error):
            raise UnreadableError(
                f"it was saved with pickle protocol {protocol}, which PyTorch's weights-only loader does "
                "not read. Save it again without pickle_protocol."
            ) from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        cause = f"{type(error).__name__}: {cause:.200}"
        if verified:
            raise UnreadableError(f"PyTorch's weights-only loader does not read it ({cause}).") from None
        raise UsageError(f"it is cut, corrupt or not a file of weights ({cause}).") from None


def _leaves(root: object) -> Iterator[tuple[str, object]]:
    pending: list[tuple[tuple[str, ...], object]] = [((), root)]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        path, value = pending.pop()
        if len(path) > model.MAX_DEPTH:
            raise UsageError(f"its containers are nested deeper than {model.MAX_DEPTH} levels.")
        if isinstance(value, (list, tuple)) and value and all(type(item) is float for item in value):
            yield ".".join(path), np.array(value)
        elif isinstance(value, (Mapping, list, tuple)):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending += [((*path, str(key)), item) for key, item in items][::-1]
        else:
            yield ".".join(path), value
    raise UsageError(f"it holds more than {_MAX_NODES:,} items.")


def _protocol(data: NDArray[np.uint8], archive: zipfile.ZipFile | None) -> int:
    start = data[:2].tobytes()
    if archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archives.explaining(), archive.open(name) as file:
            start = file.read(2)
    # Pickles name their protocol from 2 on.
    return start[-1] if start.startswith(pickle.PROTO) else 1


def _as_array(value: Any) -> Array:
    if isinstance(value, _NumpyPickle):
        value = value.array()
    elif arrays.is_torch(value):
        value = value.dequantize() if value.is_quantized else value
    elif isinstance(value, (float, np.ndarray)):
        # A Python float is most often the `.item()` of a float32 tensor.
        with np.errstate(over="ignore"):
            narrow = np.asarray(value, np.float32)
        value = narrow if np.array_equal(narrow, np.asarray(value), equal_nan=True) else value
    return arrays.as_array(value)


def _digest(value: Any) -> object:
    """For an entry that is no array of a known format."""
    if isinstance(value, _NumpyPickle):
        return pickle.dumps(value)
    if value.is_meta:
        return value.dtype, value.shape
    if value.is_nested:
        return [_digest(part) for part in value.unbind()]
    content = value.detach().to_dense().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return model.digest(content, (value.dtype, value.shape))


def read(
    path: Path, data: NDArray[np.uint8], archive: zipfile.ZipFile | None, hints: model.Hints
) -> model.Contents:
    members = archive.infolist() if archive else []
    # Mapping takes a member's bytes as they lie, whether or not they are compressed.
    in_place = bool(members) and all(m.compress_type == zipfile.ZIP_STORED for m in members)
    if in_place:
        for member in members:
            archives.stored_bytes(data, member)
    root = _load(path, in_place, _protocol(data, archive), in_place and any(m.CRC for m in members))
    contents, expanded = model.Contents([]), 0
    for name, value in _leaves(root):
        if arrays.is_torch(value):
            # Sparse and broadcast tensors stand for more values than the file holds.
            size = value.numel() * value.element_size() * (not value.is_meta)
            expanded += size if size > len(data) else 0
            archives.require_within(expanded, hints.inflate_limit)
        elif isinstance(value, (bytes, bytearray, set)):
            outline = repr(sorted(map(repr, value)) if isinstance(value, set) else value)
            contents.skipped.append(model.Skipped(name, "it is no array.", outline.__str__, is_tensor=False))
            continue
        elif type(value) is int and abs(value) >= 1 << 63:
            contents.skipped.append(
                model.Skipped(name, "it needs over 64 bits.", functools.partial(hex, value))
            )
            continue
        elif not isinstance(value, (_NumpyPickle, np.ndarray, float, complex, int)):
            contents.unread.append(model.UnreadText(repr(name), f"{name}: {value}"))
            continue
        try:
            contents.tensors.append(model.held(name, _as_array(value)))
        except UsageError as error:
            contents.skipped.append(model.Skipped(name, str(error), functools.partial(_digest, value)))
    return contents
