"""A budget away from its reference: in a safetensors file of kind "budget", or in a pickle."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ulprit._budget import storage
from ulprit._budget.oracle import Oracle
from ulprit._errors import UnfollowableError, UsageError
from ulprit._readers import model, safetensors_files
from ulprit._results import text
from ulprit._runtime import files
from ulprit._values import arrays
from ulprit._values.arrays import Array

KIND = "budget"
HELD = "held "
"""Before the name of an input that the reference holds, such as a module's weight."""
# Of what this module and `storage` put in the container, which has a version of its own.
_VERSION = 1
_TABLE = "budget."


@dataclass(frozen=True)
class SavedInputs:
    """By label, in the order of the call."""

    arrays: dict[str, Array] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    """The numbers, flags and strings, as they print."""


def tables_of(oracle: Oracle) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and the JSON data that stand for an oracle in a file. Raises `UnfollowableError`."""
    tables, data = storage.export(oracle)
    for item in oracle.basis.expected:
        if not all(isinstance(key, str) or type(key) is int for key in item.path or ()):
            raise UsageError(f"{item.name} cannot be stored: the keys of outputs must be str or int.")
    return {_TABLE + name: table for name, table in tables.items()}, data


def oracle_among(stored: dict[str, Array], data: dict[str, Any]) -> Oracle:
    """From all of a file's arrays, and the data that `tables_of` gave."""
    tables = {
        name.removeprefix(_TABLE): array.values() if array.format.is_float else array.bits
        for name, array in stored.items()
        if name.startswith(_TABLE)
    }
    return storage.restore(tables, data)


def write(path: str | os.PathLike[str], oracle: Oracle, inputs: SavedInputs) -> None:
    try:
        tables, data = tables_of(oracle)
    except UnfollowableError as error:
        raise UsageError(f"There is no budget to save: the reference {error}.") from None
    metadata = {
        "version": _VERSION,
        "budget": data,
        "arrays": list(inputs.arrays),
        "others": list(inputs.others.items()),
    }
    safetensors_files.write(path, inputs.arrays | tables, kind=KIND, metadata=metadata)


def _require_known(version: object) -> None:
    if version != _VERSION:
        raise UsageError(f"this budget has version {version!r}, and ulprit reads {_VERSION}. Upgrade ulprit.")


def read(path: str | os.PathLike[str]) -> tuple[Oracle, SavedInputs]:
    if not os.path.isfile(path):
        why = "it is not a file" if os.path.exists(path) else "there is no such file"
        raise UsageError(f"{path}: {why}.")
    stored = safetensors_files.load(path, kind=KIND)
    with model.naming(Path(path)):
        _require_known(stored.metadata.get("version"))
        try:
            given = {name: stored.arrays[name] for name in stored.metadata["arrays"]}
            others, data = dict(stored.metadata["others"]), stored.metadata["budget"]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"the budget is damaged: {error!r}.") from None
        # Copied, so that the file may be replaced or removed.
        given = {name: array._replace(bits=array.bits.copy()) for name, array in given.items()}
        return oracle_among(stored.arrays, data), SavedInputs(given, others)


def pickled(oracle: Oracle, inputs: SavedInputs) -> dict[str, Any]:
    """Holds no code of the reference, and nothing of PyTorch's."""
    given = {name: (np.array(a.bits), a.dtype_name) for name, a in inputs.arrays.items()}
    state = {"version": _VERSION, "arrays": given, "others": inputs.others}
    try:
        return state | {"budget": storage.export(oracle)}
    except UnfollowableError as error:
        return state | {"obstacle": (str(error), oracle.basis.expected, oracle.conventions)}


def unpickled(state: dict[str, Any]) -> tuple[Oracle, SavedInputs]:
    _require_known(state["version"])
    given = {name: Array(bits, *arrays.describe(dtype)) for name, (bits, dtype) in state["arrays"].items()}
    inputs = SavedInputs(given, state["others"])
    if "budget" in state:
        return storage.restore(*state["budget"]), inputs
    return storage.unfollowable(*state["obstacle"]), inputs


def _stem(label: str, oracle: Oracle) -> str:
    """The reference's name for an input, as far as a file's name can hold it."""
    name = label.removeprefix(HELD)
    if label.startswith("argument "):
        key, bracket, rest = label.removeprefix("argument ").partition("[")
        word = oracle.conventions.parameter(label) or (f"argument {key}" if key.isdecimal() else key)
        name = word + bracket + rest
    return re.sub(r"[^\w.]+", "_", name).strip("_.") or "argument"


def write_inputs(folder: Path, oracle: Oracle, inputs: SavedInputs) -> list[str]:
    """Writes each array as raw little-endian values in row order. Gives a line on each input."""
    contents: dict[Path, bytes] = {}
    lines = []
    for label, array in inputs.arrays.items():
        stem = _stem(label, oracle)
        # Some file systems do not tell X from x.
        while any(other.stem.lower() == stem.lower() for other in contents):
            stem += "_"
        path = folder / f"{stem}.bin"
        contents[path] = np.asarray(array.bits, f"<u{array.format.itemsize}").tobytes()
        lines.append(f"{path}: {label}, {array.dtype_name}, {text.shape_text(array.shape)}")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and a folder is needed.")
    for path, content in contents.items():
        if path.exists() and not (path.is_file() and path.read_bytes() == content):
            raise UsageError(f"{path} exists and holds other values. Remove it, or choose another folder.")
    for path, content in contents.items():
        files.write(path, content)
    return lines + [f"{oracle.conventions.named(label)} = {value}" for label, value in inputs.others.items()]
