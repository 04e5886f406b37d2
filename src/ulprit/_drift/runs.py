"""The recording as a file, and as read back. The format is described in docs/drift.md."""

import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ulprit._aten import ops
from ulprit._drift.store import INFLATE_LIMIT, MOST_OPS
from ulprit._errors import UsageError
from ulprit._readers import model, safetensors_files
from ulprit._values.arrays import Array, describe

KIND = "recording"
_STEPS = "steps"
# Where and how a result is stored has no bearing on its values.
_INCIDENTAL = frozenset(
    {"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator", "out"}
)

Source = tuple[int, int]
"""A step's number, and which of its outputs."""


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor as one op read or wrote it."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    digest: str | None = None
    """None where the op does not look at the values."""
    source: Source | None = None
    """What last wrote its storage; None if no op did."""
    lazy: bool = False
    """It is negated or conjugated as it is read."""

    @property
    def axes(self) -> list[int]:
        """The axes along which the content runs, outermost first."""
        moving = (d for d, n in enumerate(self.shape) if n > 1 and self.strides[d])
        return sorted(moving, key=lambda d: -self.strides[d])

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 where they mean nothing."""
        return tuple(stride * (n > 1) for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def packing(self) -> tuple[int, ...]:
        """The strides within the content."""
        strides, size = [0] * len(self.shape), 1
        for axis in reversed(self.axes):
            strides[axis], size = size, size * self.shape[axis]
        return tuple(strides)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def lies_in(self, whole: "Value") -> bool:
        """Whether this is a view of just the memory that `whole` fills."""
        end = self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (
            self.dtype == whole.dtype
            and not (self.lazy or whole.lazy)
            and whole.steps == whole.packing
            and whole.offset
            <= self.offset
            <= end
            < whole.offset + math.prod(whole.shape[d] for d in whole.axes)
            and 0 not in self.shape + whole.shape
        )


@dataclass(frozen=True, slots=True, eq=False)
class RecordedOp:
    number: int
    op: str
    arguments: dict[str, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    written: tuple[str, ...] = ()
    generator: str | None = None
    """For an op that drew random numbers: the digest of the generator's state before it."""
    location: str | None = None
    code: str = ""
    called_from: str | None = None

    @property
    def rule(self) -> ops.Rule:
        namespace, name, _ = self.op.split(".")
        return ops.rule(ops.base_name(name) if namespace in ("aten", "python") else f"{namespace}::{name}")

    @property
    def name(self) -> str:
        return self.rule.known_as or self.rule.name

    @property
    def replayable(self) -> bool:
        return self.generator is None and self.op.startswith("aten.")

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name not in _INCIDENTAL}

    def tensors(self, *names: str) -> list[Value]:
        return [self.inputs[i] for name in names for i in _tensor_numbers(self.arguments[name])]


def _tensor_numbers(argument: Any) -> Iterator[int]:
    if isinstance(argument, list):
        for item in argument:
            yield from _tensor_numbers(item)
    elif isinstance(argument, dict) and "tensor" in argument:
        yield argument["tensor"]


class NotKeptError(Exception):
    """A tensor's values are not in the recording."""


@dataclass(eq=False)
class Run:
    path: Path
    steps: list[RecordedOp]
    status: int
    args: list[str]
    environment: dict[str, str]
    generators: dict[str, str]
    """The final states of Python's and NumPy's global generators, if the script used them."""
    blind_spots: list[str]
    _contents: Mapping[str, Array]
    _verified: set[str] = field(default_factory=set)

    @cached_property
    def digests(self) -> set[str | None]:
        return {value.digest for step in self.steps for value in step.inputs + step.outputs}

    def output(self, source: Source) -> Value:
        return self.steps[source[0]].outputs[source[1]]

    def keeps(self, value: Value) -> bool:
        return value.digest is None or value.digest in self._contents

    def array(self, value: Value) -> Array:
        """A view of the file, with the tensor's own order of strides."""
        try:
            format, is_complex = describe(value.dtype)
        except UsageError:
            raise NotKeptError from None
        if not self.keeps(value):
            raise NotKeptError
        width = format.itemsize * (1 + is_complex)
        shape, strides = value.shape, tuple(stride * width for stride in value.packing)
        if value.digest is None or 0 in shape:
            content, strides = np.zeros(width, np.uint8), (0,) * len(shape)
        else:
            content = self._content(value.digest, width * math.prod(shape[d] for d in value.axes))
        if is_complex:
            shape, strides = (*shape, 2), (*strides, format.itemsize)
        return Array(np.ndarray(shape, f"<u{format.itemsize}", content.data, 0, strides), format, is_complex)

    def _content(self, digest: str, size: int) -> Any:
        content = self._contents[digest].bits
        if content.nbytes != size or not (
            digest in self._verified or hashlib.sha256(content.data).hexdigest().startswith(digest)
        ):
            raise UsageError(f"{self.path}: a tensor does not match its digest. The recording is corrupt.")
        self._verified.add(digest)
        return content


def same(a: Run, x: Value, b: Run, y: Value) -> bool:
    """Whether two tensors are known to have the same bits."""
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return False
    if x.packing == y.packing:
        return x.digest == y.digest
    try:
        return np.array_equal(a.array(x).bits, b.array(y).bits)
    except NotKeptError:
        return False


def make_way(path: Path) -> None:
    """Before a long run: refuse a place that cannot be written, or that holds anything but a recording."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_recording(path))):
        raise UsageError(f"{path} exists and is not a recording, so it is not overwritten.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"The folder of {path} cannot be written.")


def is_recording(path: str | os.PathLike[str]) -> bool:
    return safetensors_files.kind_of(path) == KIND


def save(path: Path, metadata: dict[str, Any], steps: bytes, contents: dict[str, bytes]) -> None:
    if not metadata["steps"]:
        how = f"failed with status {metadata['status']} before it ran any" if metadata["status"] else "ran no"
        raise UsageError(
            f"{metadata['script']} {how} PyTorch op in its main thread, so nothing was recorded."
        )
    arrays = {name: np.frombuffer(content, np.uint8) for name, content in {_STEPS: steps, **contents}.items()}
    safetensors_files.write(path, arrays, kind=KIND, metadata=metadata)


def load(path: Path) -> Run:
    stored = safetensors_files.load(path, kind=KIND)
    about, steps = stored.metadata, list[RecordedOp]()
    with model.naming(path):
        try:
            if about["steps"] > MOST_OPS:
                raise UsageError(f"it has {about['steps']:,} ops; the limit is {MOST_OPS:,}.")
            lines = _lines(stored.arrays[_STEPS].bits.tobytes())
            _require(len(lines) <= about["steps"])
            for line in lines:
                steps.append(_step(json.loads(line), steps))
            _require(len(steps) == about["steps"])
            environment, generators = (
                {name: _typed(text, str) for name, text in about[key].items()}
                for key in ("environment", "generators")
            )
            args, blind_spots = (
                [_typed(text, str) for text in about[key]] for key in ("args", "blind_spots")
            )
            status = _typed(about["status"], int)
        except UsageError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError, zlib.error):
            raise UsageError(f"the recording is corrupt after {len(steps):,} ops.") from None
    return Run(path, steps, status, args, environment, generators, blind_spots, stored.arrays)


def _lines(compressed: bytes) -> list[bytes]:
    stream = zlib.decompressobj()
    text = stream.decompress(compressed, INFLATE_LIMIT + 1)
    if len(text) > INFLATE_LIMIT:
        raise UsageError(f"its list of ops inflates past the limit of {INFLATE_LIMIT >> 20} MiB.")
    _require(stream.eof)
    return text.splitlines()


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _typed(value: Any, *kinds: type) -> Any:
    _require(type(value) in kinds)
    return value


def _value(data: dict[str, Any], earlier: list[RecordedOp]) -> Value:
    shape, strides, source = tuple(data["shape"]), tuple(data["strides"]), data.get("source")
    _require(len(shape) == len(strides))
    _require(all(type(n) is int and n >= 0 for n in (*shape, *strides, data["offset"], *(source or ()))))
    if source is not None:
        step, index = source = tuple(source)
        _require(index < len(earlier[step].outputs))
    digest = _typed(data.get("digest"), str, type(None))
    return Value(_typed(data["dtype"], str), shape, strides, data["offset"], digest, source, "lazy" in data)


def _step(data: dict[str, Any], earlier: list[RecordedOp]) -> RecordedOp:
    inputs, outputs = (tuple(_value(value, earlier) for value in data[key]) for key in ("inputs", "outputs"))
    texts = {k: _typed(data[k], str) for k in ("generator", "location", "code", "called_from") if k in data}
    written = tuple(data.get("written", ()))
    step = RecordedOp(len(earlier), data["op"], data["arguments"], inputs, outputs, written, **texts)
    _require(step.op.count(".") == 2 and len(step.tensors(*step.arguments)) == len(inputs))
    _require(step.arguments.keys() >= set(written))
    return step
