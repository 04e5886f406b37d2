"""What every reader gives: named tensors, whose values are loaded only when they are needed."""

import contextlib
import hashlib
import json
import math
import mmap
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._results.text import printable
from ulprit._values import arrays
from ulprit._values.arrays import Array

# NumPy 1 takes 32 axes, and a complex array needs one for its components.
MAX_DEPTH = 31
# Above what people put in one compressed archive, and a few seconds' work to inflate.
INFLATE_LIMIT = 4 << 30
# Some ten million printed values, which take a minute to read. Whoever has more has saved tensors.
TEXT_LIMIT = 128 << 20
# A line takes up to 600 bytes while it is read, and a printed tensor 2,000 and a millisecond to judge.
LINE_LIMIT, PRINTED_TENSOR_LIMIT = 2_000_000, 100_000
READ = "\0"
"""Stands in an `UnreadText` for values that went into a tensor. Decoded text holds no such character."""


class UnreadableError(UsageError):
    """The file or entry is sound, but of a kind that ulprit does not read."""


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user states about a file that the file does not say."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    decimal: str | None = None
    """Either "point" or "comma"."""
    inflate_limit: int = INFLATE_LIMIT


@dataclass(frozen=True, kw_only=True)
class Printed:
    """What is known of a tensor that was read from text, beyond the values shown."""

    slack: NDArray[np.float64]
    """Half the width of the interval that each number stands for."""
    positions: tuple[NDArray[np.int64], ...]
    """For each axis, the indices shown. Negative ones count from the end."""
    lengths: tuple[int | None, ...]
    """None for an axis whose length the text does not give."""
    bracketed: bool = False
    """Whether brackets give the shape. Otherwise it may be no more than the layout of the lines."""
    columns: tuple[str, ...] = ()
    """The names in a table's header."""
    line: int = 0
    scattered: NDArray[np.int64] | None = None
    """Where the values fill no grid: the index of each, a row each. The values are then flat."""
    may_be_whole: bool = False
    """Whether the text lists every index from the first, and only does not say that it has ended."""

    @property
    def whole(self) -> bool:
        shown = zip(self.lengths, self.positions, strict=True)
        return self.scattered is None and all(n == len(positions) for n, positions in shown)

    def indices(self) -> NDArray[np.int64]:
        """The index of each value shown, a row each."""
        if self.scattered is not None:
            return self.scattered
        return np.stack([axis.ravel() for axis in np.meshgrid(*self.positions, indexing="ij")], -1)


@dataclass(frozen=True, kw_only=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    """Of the values at hand; a packed format counts both values of a byte."""
    dtype: str | None
    """None where text does not say."""
    load: Callable[[], Array]
    printed: Printed | None = None
    notes: tuple[str, ...] = ()
    """Each choice that the reader made, a sentence each."""
    other_reading: "FileTensor | None" = None
    """The same text read another way, for when only that fits the other file's shape."""


class UnreadText(NamedTuple):
    """What is left of a line or a string once its tensors are taken out."""

    place: str
    text: str


@dataclass(frozen=True)
class Skipped:
    """A file of a folder or an entry of a file that gave no tensor."""

    name: str
    reason: str
    digest: Callable[[], object] | None
    """Gives equal values for equal content. None where the content is out of reach."""
    is_tensor: bool = True
    """False for what would not be a tensor in any other file either."""
    path: Path | None = None


@dataclass
class Contents:
    """All of a file or folder: whatever is not in `tensors` is in `skipped` or `unread`."""

    tensors: list[FileTensor]
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unread: list[UnreadText] = field(default_factory=list)
    is_text: bool = False
    is_folder: bool = False

    def add_printed(self, tensor: FileTensor) -> None:
        self.tensors.append(tensor)
        require_few(len(self.tensors), PRINTED_TENSOR_LIMIT, "tensors")

    def extend(self, part: "Contents", prefix: str = "") -> None:
        def within(name: str) -> str:
            return f"{prefix}/{name}" if prefix and name else prefix or name

        self.tensors += [replace(tensor, name=within(tensor.name)) for tensor in part.tensors]
        self.skipped += [replace(entry, name=within(entry.name)) for entry in part.skipped]
        self.unread += [UnreadText(within(place), text) for place, text in part.unread]
        self.notes += part.notes


def require_few(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnreadableError(
            f"the text is past the limit of {limit:,} {what}. "
            "Cut it to the lines that matter, or save the tensors as safetensors or .npy."
        )


def why_empty(contents: Contents) -> str:
    cause = "it holds no tensors."
    if contents.is_text:
        cause = (
            "the text holds no numbers in a form that ulprit reads: "
            "lists in brackets, rows of numbers, '[i] = value' lines or JSON."
        )
    skipped = sorted(contents.skipped, key=lambda entry: not entry.is_tensor)[:3]
    return " ".join([cause, *(f"{entry.name!r} was skipped: {entry.reason}" for entry in skipped)])


def held(name: str, array: Array) -> FileTensor:
    shape = array.shape
    if array.format.packed:
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    return FileTensor(name=name, shape=shape, dtype=array.dtype_name, load=lambda: array)


def natural(name: str) -> list[tuple[int, str]]:
    """A key that sorts layer 2 before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts)]


def in_natural_order(tensors: list[FileTensor]) -> list[FileTensor]:
    """An order in which like names already ascend is kept, since it is most often that of execution."""
    last: dict[str, list[tuple[int, str]]] = {}
    for tensor in tensors:
        pattern, key = re.sub(r"[0-9]+", "0", tensor.name), natural(tensor.name)
        if key < last.get(pattern, key):
            return sorted(tensors, key=lambda tensor: natural(tensor.name))
        last[pattern] = key
    return tensors


_Named = TypeVar("_Named", FileTensor, Skipped)


def numbered(tensors: Sequence[_Named]) -> list[_Named]:
    """Repeats of a name become "name #2" and so on, and so are matched in order."""
    counts: dict[str, int] = {}
    result = []
    for tensor in tensors:
        name = tensor.name
        while name in counts:
            counts[tensor.name] += 1
            name = f"{tensor.name} #{counts[tensor.name]}".strip()
        counts[name] = 1
        result.append(replace(tensor, name=name))
    return result


def checked_shape(shape: object, what: str) -> tuple[int, ...]:
    if not isinstance(shape, (list, tuple)) or not all(type(n) is int and n >= 0 for n in shape):
        raise UsageError(f"the shape of {what} is not a list of sizes.")
    if len(shape) > MAX_DEPTH:
        raise UsageError(f"{what} has {len(shape)} axes; the limit is {MAX_DEPTH}.")
    # An empty tensor needs no bytes, so nothing else bounds its other axes.
    if math.prod(max(n, 1) for n in shape) >= 1 << 56:
        raise UsageError(f"the header claims more values for {what} than any file holds.")
    return tuple(shape)


def mapped(file: IO[bytes]) -> NDArray[np.uint8]:
    """A file's bytes, which the system pages in and out as they are read."""
    if not file.seek(0, 2):
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def digest(content: NDArray[np.uint8], outline: object = None) -> object:
    return outline, hashlib.sha256(content.data).digest()


def decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace")


def byte_count(dtype: str, shape: Sequence[int]) -> int:
    format, is_complex = arrays.describe(dtype)
    return math.prod(shape) * format.itemsize * (1 + is_complex)


def view(data: NDArray[np.uint8], dtype: str, shape: Sequence[int], byte_order: str = "<") -> Array:
    format, is_complex = arrays.describe(dtype)
    bits: NDArray[Any] = data.view(f"{byte_order}u{format.itemsize}")
    return Array(bits.reshape((*shape, 2) if is_complex else shape), format, is_complex)


@contextlib.contextmanager
def naming(source: Path | str) -> Iterator[None]:
    """Puts the file's name before the message of a `UsageError`."""
    try:
        yield
    except UsageError as error:
        kind = UnreadableError if isinstance(error, UnreadableError) else UsageError
        raise kind(printable(f"{source}: {error}")) from None


_DTYPE_WORDS = {
    "float": "float32",
    "long": "int64",
    "int": "int32",
    "cfloat": "complex64",
    "cdouble": "complex128",
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)},
}


def dtype_named(word: str) -> str | None:
    """The dtype that PyTorch, NumPy, JAX or a Rust library calls by this word."""
    word = word.lower().rpartition(".")[2]
    try:
        format, is_complex = arrays.describe(_DTYPE_WORDS.get(word, word))
    except UsageError:
        return None
    return f"complex{2 * format.bits}" if is_complex else format.name
