"""Fills the memory that a kernel gets from the `empty` functions of PyTorch and NumPy.

PyTorch's are caught in the dispatcher, under a key that is on only for the calling thread and its backward
passes. Unlike a dispatch mode, that sees into custom ops and C++ extensions, leaves compiled code compiled,
and costs other ops nothing.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._aten.settings import SharedSetting
from ulprit._values import fillers, memory

# The key that PyTorch keeps free for switching a fallback on in one thread.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(eq=False)
class Poison:
    """What fresh memory holds during one call."""

    zeros: bool = False
    """Zeros in place of `fillers.unwritten`, for the experiment that tells the two apart."""
    dtypes: set[Any] = field(default_factory=set)
    """Those that the kernel asked for."""

    def element(self, dtype: Any) -> tuple[int, int] | None:
        found = fillers.unwritten(dtype)
        if found is None:
            return None
        self.dtypes.add(dtype)
        return 0 if self.zeros else found[0], found[1]


_by_thread: dict[int, list[Poison]] = {}


def _own_poison() -> Poison | None:
    stack = _by_thread.get(threading.get_ident())
    return stack[-1] if stack else None


def _fill_tensor(tensor: Tensor) -> None:
    # A device's backward pass runs in a thread of PyTorch's, which inherits only the key.
    poison = _own_poison() or next((p for stack in list(_by_thread.values()) for p in stack[-1:]), None)
    # While code is traced, a fill would become part of its graph.
    traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    real = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    if poison is not None and real and not traced and (element := poison.element(tensor.dtype)):
        components = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        memory.fill(components.view(_INTEGERS[element[1]]), element[0])


def _allocate(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    with torch._C._SetExcludeDispatchKeyGuard(_KEY, True), torch._C.DisableTorchFunction():
        tensor: Tensor = op.redispatch(keys.remove(_KEY), *args, **kwargs)
        _fill_tensor(tensor)
    return tensor


def _register() -> list[torch.library.Library]:
    """For good: the dispatcher's tables cannot be changed safely while other threads may use them."""
    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    # The rest of the family is made of these two.
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        aten.impl(op, functools.partial(_allocate, op), _KEY_NAME, with_keyset=True)
    # Higher-order ops are dispatched in Python, from a table of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(_KEY)
    # Between two graphs of a compiled function, Dynamo would compile these frames too.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_allocate.__code__, frames._FrameExecStrategy(skip, skip))
    return [every, aten]


_LIBRARIES = _register()


class _FillingFunction:
    """Stands in for a function of NumPy. It equals that function, by which Numba looks up its own form."""

    def __init__(self, make: Callable[..., NDArray[Any]]) -> None:
        self._make = make
        functools.update_wrapper(self, make)

    def __call__(self, *args: Any, **kwargs: Any) -> NDArray[Any]:
        array, poison = self._make(*args, **kwargs), _own_poison()
        if poison is not None and type(array) is np.ndarray and (element := poison.element(array.dtype)):
            holder = np.dtype(f"u{element[1]}").newbyteorder(array.dtype.byteorder)
            array[..., None].view(holder).fill(element[0])
        return array

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._make

    def __hash__(self) -> int:
        return hash(self._make)


_FILLING = {name: _FillingFunction(vars(np)[name]) for name in ("empty", "empty_like")}


@contextlib.contextmanager
def _replacing_numpy_functions() -> Iterator[None]:
    before = {name: vars(np)[name] for name in _FILLING}
    vars(np).update(_FILLING)
    try:
        yield
    finally:
        vars(np).update(before)


_IN_NUMPY = SharedSetting(_replacing_numpy_functions)


@contextlib.contextmanager
def poisoning(poison: Poison) -> Iterator[None]:
    thread = threading.get_ident()
    _by_thread.setdefault(thread, []).append(poison)
    try:
        with _IN_NUMPY, torch._C._IncludeDispatchKeyGuard(_KEY):
            yield
    finally:
        _by_thread[thread].pop()
        if not _by_thread[thread]:
            del _by_thread[thread]
