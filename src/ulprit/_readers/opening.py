"""The way in: a path becomes its `Contents`, be it a file, a shard index or a folder."""

from dataclasses import replace
from pathlib import Path

from ulprit._errors import UsageError
from ulprit._readers import folders, model, single_files
from ulprit._readers.model import Contents, Hints


def _is_index(path: Path) -> bool:
    """Read as plain JSON, two indexes would be compared by their metadata, and pass."""
    if not path.is_file():
        return False
    start = single_files.start_of(path)
    return path.name.lower().endswith(".index.json") or (
        b"{" in start[:8] and b'"weight_map":' in start and single_files.is_text(start)
    )


def read_all(path: Path, hints: Hints) -> Contents:
    """Whatever is there, which may be no tensor at all."""
    if path.is_dir():
        contents = folders.read(path, hints)
    elif _is_index(path):
        contents = folders.read_shards(path, hints)[0]
    else:
        contents = single_files.read(path, hints)
    tensors = contents.tensors if contents.is_text else model.in_natural_order(contents.tensors)
    return replace(contents, tensors=model.numbered(tensors), skipped=model.numbered(contents.skipped))


def require_tensors(path: Path, contents: Contents) -> Contents:
    if not contents.tensors:
        with model.naming(path):
            raise UsageError(model.why_empty(contents))
    return contents


def read(path: Path, hints: Hints) -> Contents:
    """The tensors of a file, of a shard index, or of a folder of such files. There is at least one."""
    return require_tensors(path, read_all(path, hints))
