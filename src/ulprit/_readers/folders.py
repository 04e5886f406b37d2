"""A folder: every file in it and below it, either read or listed as skipped."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ulprit._errors import UsageError
from ulprit._readers import model, single_files
from ulprit._readers.model import Contents, FileTensor, Hints
from ulprit._values.arrays import Array

# What tools and file managers leave behind. It differs between any two copies of a folder.
_LITTER = frozenset({".git", ".cache", "__pycache__", ".ipynb_checkpoints", ".DS_Store", "Thumbs.db"})
# Files that hold tensors under some conventions and anything else under others.
_PERHAPS_TENSORS = (*single_files.RAW_SUFFIXES, ".ckpt")
# A file with no more tensors than this is a dump, of which a folder may have more than can be held open.
_DUMP = 16


def read_shards(index: Path, hints: Hints) -> tuple[Contents, set[Path]]:
    """The content of the files that an index names, and their paths."""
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
        shard = single_files.read(index.parent / name, hints)
        contents.extend(shard)
        found |= {(entry.name, name) for entry in shard.tensors} | {(e.name, name) for e in shard.skipped}
    for tensor, name in homes.items():
        if (tensor, name) not in found:
            raise UsageError(f"{index}: it places {tensor!r} in {name}, which does not hold it.")
    return contents, {index.parent / name for name in files}


def _reloaded(path: Path, hints: Hints, position: int) -> Array:
    return single_files.read(path, hints).tensors[position].load()


def _unmapped(path: Path, hints: Hints) -> Contents:
    """Each mapping holds a file open, so a dump is opened again when its values are needed."""
    contents = single_files.read(path, hints, binary_only=True)
    # PyTorch's loader would read the whole file again for each tensor.
    if len(contents.tensors) <= (_DUMP if path.suffix in (".npz", ".safetensors") else 1):
        contents.tensors = [
            replace(tensor, load=functools.partial(_reloaded, path, hints, position))
            for position, tensor in enumerate(contents.tensors)
        ]
    return contents


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _skipped(name: str, path: Path, reason: str, is_tensor: bool) -> model.Skipped:
    if not path.is_file():
        return model.Skipped(name, "it is not a regular file.", None, is_tensor)
    return model.Skipped(name, reason, functools.partial(_digest, path), is_tensor, path)


def _is_litter(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm") and path.is_file():
        with path.open("rb") as file:
            return b"<title>ulprit: " in file.read(1024)
    return path.name in _LITTER or path.name.startswith("._")


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder with its files. Links are followed, except back to a folder that is being walked."""
    entries = sorted(
        (p for p in folder.iterdir() if not _is_litter(p)), key=lambda p: (model.natural(p.name), p)
    )
    yield folder, [path for path in entries if not path.is_dir()]
    above |= {folder.resolve()}
    for path in entries:
        if path.is_dir() and path.resolve() not in above:
            if len(above) > model.MAX_DEPTH:
                raise UsageError(f"{path}: its folders are nested deeper than {model.MAX_DEPTH} levels.")
            yield from _walk(path, above)


def _are_shards(parts: dict[Path, Contents]) -> bool:
    """Shards hold each name once, however they are split. Any other files are told apart by their names."""
    tensors: list[FileTensor] = [tensor for part in parts.values() for tensor in part.tensors]
    names = {tensor.name for tensor in tensors} - {""}
    return len(names) == len(tensors) and {path.suffix for path in parts} in ({".safetensors"}, {".bin"})


def _one_level(files: list[Path], hints: Hints) -> Contents:
    contents, parts = Contents([]), {}
    indexes = [path for path in files if path.name.endswith(".safetensors.index.json")]
    indexes += [path for path in files if path.name.endswith(".bin.index.json")]
    taken = set(indexes)
    for index in indexes:
        shards, paths = read_shards(index, hints)
        contents.extend(shards, "" if index == indexes[0] else index.name.removesuffix(".index.json"))
        taken |= paths
    for path in (path for path in files if path not in taken):
        suffix = path.suffix.lower()
        certain, reason = suffix in single_files.TENSOR_SUFFIXES, "it is not a file of tensors."
        if path.is_file() and (certain or suffix in _PERHAPS_TENSORS):
            try:
                parts[path] = _unmapped(path, hints)
                continue
            except UsageError as error:
                if certain and not isinstance(error, model.UnreadableError):
                    raise
                reason = str(error).partition(f"{path.name}: ")[2]
        contents.skipped.append(_skipped(path.name, path, reason, certain or suffix in _PERHAPS_TENSORS))
    weights = {path: part for path, part in parts.items() if part.tensors}
    shards_only = not indexes and _are_shards(weights)
    for path, part in parts.items():
        contents.extend(part, "" if shards_only and path in weights else path.stem)
    return contents


def read(folder: Path, hints: Hints) -> Contents:
    """A tensor's name is its file's path within the folder, without the suffix, and then its own."""
    contents = Contents([], is_folder=True)
    for place, files in _walk(folder, frozenset()):
        contents.extend(_one_level(files, hints), "/".join(place.relative_to(folder).parts))
    return contents
