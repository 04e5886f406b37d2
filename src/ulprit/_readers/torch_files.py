"""Files of `torch.save`, through PyTorch's weights-only loader, which runs none of a pickle's code."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._readers import archives, model
from ulprit._values import arrays

# Containers may share their parts, so a small pickle can describe a huge tree. No checkpoint is near this.
_MAX_NODES = 1_000_000


def _load(path: Path, in_place: bool) -> object:
    try:
        import torch
    except ImportError:
        raise UsageError("reading a .pt file needs PyTorch: install ulprit with its [torch] extra.") from None
    try:
        with warnings.catch_warnings(action="ignore"), torch.sparse.check_sparse_tensor_invariants():
            return torch.load(path, map_location="cpu", weights_only=True, mmap=in_place)
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        # PyTorch's own message advises turning the protection off.
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"its pickle asks to run {asked[1]}, and only weights are ever loaded. "
                "Save plain tensors or a state_dict instead."
            ) from None
        if "TorchScript" in str(error):
            raise UsageError("it is a TorchScript program. Save its state_dict instead.") from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise UsageError(
            f"it is cut, corrupt or not a file of weights ({type(error).__name__}: {cause:.200})."
        ) from None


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


def read(
    path: Path, data: NDArray[np.uint8], archive: zipfile.ZipFile | None, hints: model.Hints
) -> model.Contents:
    members = archive.infolist() if archive else []
    # Mapping takes a member's bytes as they lie, whether or not they are compressed.
    in_place = bool(members) and all(m.compress_type == zipfile.ZIP_STORED for m in members)
    if in_place:
        for member in members:
            archives.stored_bytes(data, member)
    contents, skipped, expanded = model.Contents([]), [], 0
    for name, value in _leaves(_load(path, in_place)):
        if arrays.is_torch(value):
            # Sparse and broadcast tensors stand for more values than the file holds.
            size = value.numel() * value.element_size()
            expanded += size if size > len(data) else 0
            archives.require_within(expanded, hints.inflate_limit)
            value = value.dequantize() if value.is_quantized else value
        elif isinstance(value, (float, np.ndarray)):
            # A Python float is most often the `.item()` of a float32 tensor.
            with np.errstate(over="ignore"):
                narrow = np.asarray(value, np.float32)
            value = narrow if np.array_equal(narrow, np.asarray(value), equal_nan=True) else value
        elif not (isinstance(value, int) and abs(value) < 1 << 63):
            skipped.append(name)
            continue
        with model.naming(name or "its tensor"):
            contents.tensors.append(model.held(name, arrays.as_array(value)))
    if skipped:
        contents.notes.append(
            f"Entries that hold no numbers were skipped: {len(skipped)}, first {skipped[0]!r}."
        )
    return contents
