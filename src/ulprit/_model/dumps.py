"""The port's tensors: from a module that is run, from a mapping, or from files."""

import collections
import functools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ulprit import _readers
from ulprit._aten import watch
from ulprit._budget.allowance import Floats
from ulprit._calling.invocation import call_kernel
from ulprit._errors import UsageError
from ulprit._model import hooks, precision
from ulprit._model.graph import Role, place_name
from ulprit._readers import FileTensor, Hints
from ulprit._values import arrays, trees
from ulprit._values.arrays import Array
from ulprit._values.calls import Call
from ulprit._values.copies import Inputs

# Raw files are read as bytes, and get their dtype and shape from the place that they fit.
_BYTES = "uint8"


@dataclass(eq=False, frozen=True)
class Dumped:
    name: str
    shape: tuple[int, ...]
    load: Callable[[], Array]
    raw: bool = False
    """Its dtype is unknown, and `shape` counts bytes."""
    slack: Floats | None = None
    """For printed numbers: half the width of the interval that each stands for."""
    parts: tuple["Dumped", ...] = ()
    """What it was cut from, or joined from."""


@dataclass
class Dump:
    tensors: list[Dumped]
    module: Module | None = None
    """The port, if it was run here."""
    unread: dict[str, str] = field(default_factory=dict)
    """Why each of these gave no tensor, as the end of a sentence."""
    notes: list[str] = field(default_factory=list)

    @property
    def from_module(self) -> bool:
        """Then its names are the port's own module paths, and no claim that the model has the same."""
        return self.module is not None


def held(name: str, array: Array) -> Dumped:
    return Dumped(name, array.shape, lambda: array)


def _from_file(tensor: FileTensor, raw: bool) -> Dumped:
    slack = None if tensor.printed is None else tensor.printed.slack
    return Dumped(
        tensor.name,
        tensor.shape,
        functools.cache(tensor.load) if slack is not None else tensor.load,
        raw,
        slack,
    )


def read(path: Path, hints: Hints) -> Dump:
    contents = _readers.read(path, replace(hints, dtype=hints.dtype or _BYTES, shape=(-1,)))
    dump = Dump([], unread={entry.name: entry.reason for entry in contents.skipped if entry.is_tensor})
    for tensor in contents.tensors:
        if tensor.printed is not None and not tensor.printed.whole:
            dump.unread[tensor.name or path.name] = "the text shows only some of its values."
        else:
            raw = hints.dtype is None and tensor.dtype == _BYTES and len(tensor.shape) == 1
            dump.tensors.append(_from_file(replace(tensor, name=tensor.name or path.stem), raw))
    return dump


def _of_mapping(port: Mapping[Any, Any]) -> Dump:
    dump = Dump([])
    for name, value in port.items():
        found = [(key, x) for key, x in trees.leaves(value, objects=False) if arrays.is_array(x)]
        for number, (key, x) in enumerate(found):
            dump.tensors.append(held(place_name(str(name), Role.OUTPUT, key, not number), arrays.as_array(x)))
        if not found:
            dump.unread[str(name)] = f"it is a {type(value).__name__}, and holds no array."
    return dump


def _results(output: Any) -> Iterable[Dumped]:
    for key, x in trees.leaves(output, objects=False):
        if arrays.is_array(x) and math.prod(x.shape):
            yield held(place_name("", Role.RESULT, key, False), arrays.as_array(x))


class _Capture:
    """Keeps what each module takes and gives, and one copy of a tensor that is passed on unchanged."""

    def __init__(self) -> None:
        self.seen: list[tuple[str, Role, Any]] = []
        self._copies: watch.ByStorage[list[Tensor]] = watch.ByStorage()

    def _kept(self, x: Any) -> Any:
        if not hooks.is_plain(x):
            return None
        copies = self._copies.get(x) or []
        same = next((c for c in copies if c.shape == x.shape and arrays.same_bits(c, x)), None)
        if same is None:
            same = x.detach().to("cpu", copy=True)
            self._copies.set(x, [*copies, same])
        return same

    def _snapshot(self, value: Any) -> Any:
        container = trees.opened(value, objects=False)
        if container is None:
            return self._kept(value)
        return {key: self._snapshot(item) for key, item in container.items.items()}

    def enter(self, path: str, _: Module, call: Call) -> None:
        # The compiler follows a hook as it does the model, so there it must be plain code.
        if path and not torch.compiler.is_compiling():
            self.seen.append(
                (path, Role.INPUT, (list(map(self._snapshot, call[0])), self._snapshot(call[1])))
            )

    def leave(self, path: str, _: Module, output: Any) -> None:
        if path and not torch.compiler.is_compiling():
            self.seen.append((path, Role.OUTPUT, self._snapshot(output)))
        elif path and isinstance(output, (Tensor, tuple)):
            items = output if isinstance(output, tuple) else (output,)
            self.seen.append(
                (path, Role.OUTPUT, [x.clone() if isinstance(x, Tensor) else None for x in items])
            )

    def tensors(self) -> Iterable[Dumped]:
        counts = collections.Counter[object]()
        for path, role, value in self.seen:
            counts[path, role] += 1
            owner = path if counts[path, role] == 1 else f"{path} #{counts[path, role]}"
            yield from (held(name, arrays.as_array(x)) for name, x in hooks.named_tensors(owner, role, value))


def _of_module(port: Module, model: Module, call: Call) -> Dump:
    capture = _Capture()
    with hooks.observing(port, capture.enter, capture.leave):
        output = call_kernel(port, precision.call_for(port, model, Inputs(*call).for_reference()))
    dump = Dump([*capture.tensors(), *_results(output)], port)
    if not capture.seen and any(hooks.uncompiled(port).children()):
        dump.notes.append(
            "The port ran no hook of its modules, so only its result was judged. "
            "If it is compiled, check it before its first call, or after torch.compiler.reset()."
        )
    return dump


def of(port: Any, model: Module, call: Call) -> Dump:
    if isinstance(port, Dump):
        return port
    if isinstance(port, Module):
        return _of_module(port, model, call)
    if isinstance(port, (str, os.PathLike)):
        return read(Path(port), Hints())
    if isinstance(port, Mapping):
        return _of_mapping(port)
    if arrays.is_array(port) and not isinstance(port, np.generic):
        return Dump([held("output", arrays.as_array(port))])
    raise UsageError(
        "port must be a module, a mapping from names to arrays, or the path of a dump, "
        f"not {type(port).__name__}."
    )
