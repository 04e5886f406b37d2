"""Python source for the values of a call."""

import dataclasses
import enum
import functools
import inspect
import math
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulprit._values import arrays, editing

# A value that can only be pickled is left to the reader if it takes more bytes than this.
_LONGEST_PICKLE = 1 << 16
# A storage beyond this many bytes is mapped, and not filled.
_LARGEST_FILLED = 1 << 28
_STRIDED = """def strided(values, strides):
    steps = [step // values.itemsize for step in strides]
    reach = [(n - 1) * step for n, step in zip(values.shape, steps)]
    memory = np.full(sum(map(abs, reach)) + 1, 77).astype(values.dtype)
    view = np.lib.stride_tricks.as_strided(memory[-sum(min(0, r) for r in reach) :], values.shape, strides)
    view[...] = values
    return view
"""
_VIEW = """def view(memory, values, strides, offset):
    once = tuple(slice(None if step else 1) for step in strides)
    tensor = memory.as_strided(values.shape, strides, offset)
    tensor[once] = values[once]
    return tensor
"""


def _module_name(module: Any) -> str | None:
    if module.__name__ != "__main__":
        return str(module.__name__) if all(map(str.isidentifier, module.__name__.split("."))) else None
    file = getattr(module, "__file__", None) or ""
    return Path(file).stem if os.path.isfile(file) and Path(file).stem.isidentifier() else None


def home_of(value: Any) -> tuple[str, str] | None:
    """The module and the dotted name by which it can be imported."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    names = [getattr(value, key, None) for key in ("__qualname__", "__name__")]
    for name in (name for name in names if isinstance(name, str)):
        found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        same = found is value or (callable(found) and inspect.unwrap(found) is inspect.unwrap(value))
        if same and (module_name := _module_name(module)):
            return module_name, name
    for owner in filter(None, (module, sys.modules.get("__main__"))):
        keys = [key for key, item in vars(owner).items() if item is value and key[0] != "_"]
        if keys and (module_name := _module_name(owner)):
            return module_name, keys[0]
    return None


def _number(value: float | complex) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    return repr(value) if math.isfinite(value) else f"float('{value}')"


class Literals:
    """Collects the imports and the helpers that the source needs."""

    def __init__(self, flat: Callable[[Any], str] | None = None) -> None:
        """`flat` gives source for an array's values as a contiguous tensor; by default, a list of them."""
        self._flat = flat or self._spelled
        self.imports, self.helpers = {"import torch"}, dict[str, None]()
        self.lines: list[str] = []
        """They name the arrays, so that one that is given twice is one."""
        self._names: dict[int, str] = {}
        self.complete = True

    def _spelled(self, array: Any) -> str:
        values = arrays.to_torch(array)
        if editing.format_of(array).packed:
            return (
                f"torch.tensor({values.view(torch.uint8).tolist()}, dtype=torch.uint8).view({values.dtype})"
            )
        shape = f".reshape({tuple(values.shape)})" * (not values.numel())
        return f"torch.tensor({self.of(values.tolist())}, dtype={values.dtype}){shape}"

    def _tensor(self, tensor: torch.Tensor, flat: str) -> str:
        device = "" if tensor.is_cpu else f".to({str(tensor.device)!r})"
        size = tensor.untyped_storage().nbytes() if tensor.layout is torch.strided else 0
        if not size or (tensor.is_contiguous() and size == tensor.numel() * tensor.itemsize):
            return flat + device + ".requires_grad_()" * tensor.requires_grad
        if size > _LARGEST_FILLED and tensor.is_cpu:
            self.imports.add("import mmap")
            space = f"mmap.mmap(-1, {size}, flags=mmap.MAP_PRIVATE | 0x4000)"
            memory = f"torch.frombuffer({space}, dtype=torch.uint8).view({tensor.dtype})"
        else:
            fill = 77 if tensor.is_floating_point() else 0
            memory = f"torch.full(({size // tensor.itemsize},), {fill}).to({tensor.dtype}){device}"
        self.helpers[_VIEW] = None
        view = f"view({memory}, {flat}{device}, {tensor.stride()}, {tensor.storage_offset()})"
        return view + ".requires_grad_()" * tensor.requires_grad

    def _foreign(self, array: Any, flat: str) -> str:
        if array.dtype.kind == "V":
            self.imports.add("import ml_dtypes  # noqa: F401")
        native = f"{flat}.reshape(-1).view(torch.uint8).numpy().view({array.dtype.name!r})"
        native += f".reshape({tuple(array.shape)})"
        if not isinstance(array, np.ndarray):
            self.imports.add("import jax")
            return f"jax.numpy.asarray({native})"
        if array.flags.c_contiguous:
            return native
        self.imports.add("import numpy as np")
        self.helpers[_STRIDED] = None
        return f"strided({native}, {array.strides})"

    def _array(self, array: Any) -> str:
        if id(array) not in self._names:
            rebuilt = self._tensor if isinstance(array, torch.Tensor) else self._foreign
            self._names[id(array)] = name = f"array_{len(self._names)}"
            self.lines.append(f"{name} = {rebuilt(array, self._flat(array))}")
        return self._names[id(array)]

    def _imported(self, value: Any) -> str | None:
        home = home_of(value)
        if home is None:
            return None
        self.imports.add(f"import {home[0]}")
        return ".".join(home)

    def _call(self, function: Any, args: Any = (), kwargs: Any = None) -> str | None:
        name = self._imported(function)
        parts = [*map(self.of, args), *(f"{key}={self.of(value)}" for key, value in (kwargs or {}).items())]
        return None if name is None else f"{name}({', '.join(parts)})"

    def _plain(self, value: Any) -> str | None:
        kind = type(value)
        if value is None or value is Ellipsis or kind in (bool, int, str, bytes, range, torch.Size):
            return repr(value)
        if kind in (float, complex):
            return _number(value)
        if kind in (tuple, list):
            items = ", ".join(map(self.of, value))
            return f"[{items}]" if kind is list else f"({items}{',' * (len(value) == 1)})"
        if kind is dict:
            return "{" + ", ".join(f"{self.of(key)}: {self.of(item)}" for key, item in value.items()) + "}"
        if kind is slice:
            return f"slice({self.of(value.start)}, {self.of(value.stop)}, {self.of(value.step)})"
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return str(value)
        return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else None

    def _made(self, value: Any) -> str | None:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return (name := self._imported(kind)) and f"{name}({self.of(value.value)})"
        if isinstance(value, np.generic):
            return self._call(kind, [value.item()])
        if arrays.is_array(value):
            return self._array(value)
        if isinstance(value, functools.partial):
            return self._call(functools.partial, [value.func, *value.args], value.keywords)
        if inspect.ismethod(value):
            return f"{self.of(value.__self__)}.{value.__name__}"
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._call(kind, value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._call(
                kind, (), {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
            )
        return self._imported(value)

    def _pickled(self, value: Any) -> str | None:
        try:
            data = pickle.dumps(value)
        except Exception:
            return None
        if len(data) > _LONGEST_PICKLE or b"__main__" in data:
            return None
        self.imports.add("import pickle")
        return f"pickle.loads({data!r})"

    def of(self, value: Any) -> str:
        """`...` for what cannot be written, which makes the source incomplete."""
        source = self._plain(value) or self._made(value) or self._pickled(value)
        self.complete &= source is not None
        return source or "..."
