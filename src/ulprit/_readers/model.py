"""What every reader gives: named tensors, whose values are loaded only when they are needed."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit._values import arrays
from ulprit._values.arrays import Array

# NumPy 1 takes 32 axes, and a complex array needs one for its components.
MAX_DEPTH = 31
# Above what people put in one compressed archive, and a few seconds' work to inflate.
INFLATE_LIMIT = 4 << 30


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
    """Half the width of the interval that each number stands for; NaN where no number was shown."""
    positions: tuple[NDArray[np.int64], ...]
    """For each axis, the indices shown. Negative ones count from the end."""
    lengths: tuple[int | None, ...]
    """None for an axis whose length the text does not give."""
    bracketed: bool = False
    """Whether brackets give the shape. Otherwise it may be no more than the layout of the lines."""
    columns: tuple[str, ...] = ()
    """The names in a table's header."""

    @property
    def whole(self) -> bool:
        return all(n == len(shown) for n, shown in zip(self.lengths, self.positions, strict=True))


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


@dataclass
class Contents:
    tensors: list[FileTensor]
    notes: list[str] = field(default_factory=list)
    asides: list[FileTensor] = field(default_factory=list)
    """Single labelled numbers beside a log's tensors, which may or may not be results."""


def held(name: str, array: Array) -> FileTensor:
    shape = array.shape
    if array.format.packed:
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
    return FileTensor(name=name, shape=shape, dtype=array.dtype_name, load=lambda: array)


def numbered(tensors: Sequence[FileTensor]) -> list[FileTensor]:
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
        raise UsageError(f"{source}: {error}") from None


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
