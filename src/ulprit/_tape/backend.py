"""Where a tape is replayed: on the host, or on its tensors' own device. All that differs stands here.

The tape and the error model make their tensors inside `replaying`, bring stored ones in by `fetch` and
`decode`, and round through the loops at the end of this file.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ulprit import _native
from ulprit._aten.schemas import describe
from ulprit._errors import UnfollowableError
from ulprit._tape import device_loops
from ulprit._values import arrays

HOST = torch.device("cpu")
# A replay may take this share of a device's free memory, since the kernel has yet to run there.
_SHARE = 1 / 2

_Done = TypeVar("_Done")
_current = ContextVar("ulprit_replay", default=HOST)


def device() -> torch.device:
    return _current.get()


@contextlib.contextmanager
def replaying(on: torch.device = HOST) -> Iterator[None]:
    """Sets aside the caller's grad mode, inference mode and default device."""
    default, outer = on if torch.get_default_device() != on else contextlib.nullcontext(), _current.set(on)
    try:
        with torch.inference_mode(False), torch.no_grad(), default:
            yield
    finally:
        _current.reset(outer)


def offered(own: torch.device, size: float) -> torch.device:
    """The tensors' own device if it has float64 and room for so many bytes, and else the host."""
    try:
        torch.ones(1, dtype=torch.float64, device=own).exp()
        return own if size <= _SHARE * torch.get_device_module(own).mem_get_info(own)[0] else HOST
    except (AttributeError, RuntimeError, TypeError):
        return HOST


def attempt(on: torch.device, work: Callable[[torch.device], _Done]) -> _Done:
    """A device may lack an op in float64, run out of memory, or have died. The host has the last word."""
    if on != HOST:
        with contextlib.suppress(RuntimeError, UnfollowableError):
            return work(on)
    return work(HOST)


def share_threads() -> None:
    """From here on, the native loops run in PyTorch's threads. For work that has PyTorch use them too."""
    _native.core.join_host_threads()


def has_kernel(op: Any) -> bool:
    return describe(op).on_host


def fetch(stored: Tensor) -> Tensor:
    """The same bits on the replay's device. Widen only after this: MPS has no float64."""
    return stored.to(device())


def to_host(value: Tensor) -> Tensor:
    return value.to(HOST)


def decode(stored: Tensor) -> Tensor:
    """A new float64 tensor with the values of a stored one."""
    if device() != HOST:
        return fetch(stored).to(torch.float64, copy=True)
    return torch.from_numpy(arrays.as_array(stored).values())


def generator(seed: int) -> torch.Generator:
    """Random numbers are drawn on the host, so that a seed means the same everywhere."""
    return torch.Generator(HOST).manual_seed(seed)


def uniform(shape: tuple[int, ...], source: torch.Generator, dtype: torch.dtype = torch.float64) -> Tensor:
    return fetch(torch.rand(shape, dtype=dtype, generator=source, device=HOST))


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device() != HOST or not size:
        return torch.empty(shape, dtype=dtype, device=device())
    # NumPy asks for huge pages, which makes a large array several times cheaper to fill.
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def empty_like(x: Tensor) -> Tensor:
    """For a float64 or complex128 tensor whose elements fill a block of memory."""
    if not x.is_cpu:
        return x.new_empty_strided(x.shape, x.stride())
    memory = np.empty(x.numel(), np.complex128 if x.is_complex() else np.float64)
    return torch.from_numpy(memory).as_strided(x.shape, x.stride())


# The loops take such tensors, all with the same strides. native/budget has their other parameters.


def _memory(x: Tensor) -> Any:
    if x.dtype is torch.float64 and x.is_cpu and x.is_contiguous():
        return x.numpy()
    real = torch.view_as_real(x) if x.is_complex() else x
    flat = real.as_strided((real.numel(),), (1,))
    return flat.numpy() if x.is_cpu else flat


def _loops(x: Tensor) -> Any:
    return _native.core if x.is_cpu else device_loops


def representable(x: Tensor, *parameters: Any) -> bool:
    return bool(_loops(x).representable(_memory(x), *parameters))


def perturb(source: Tensor, target: Tensor, *parameters: Any) -> None:
    memory = _memory(source)
    _loops(source).perturb(memory, memory if target is source else _memory(target), *parameters)


def scatter(source: Tensor, target: Tensor, sigma: Tensor, *parameters: Any) -> None:
    _loops(source).scatter(_memory(source), _memory(target), _memory(sigma), *parameters)


def quantize(source: Tensor, target: Tensor, *parameters: Any) -> None:
    _loops(source).quantize(_memory(source), _memory(target), *parameters)


def measure_terms(rows: Tensor, *parameters: Any) -> Tensor:
    """Four figures for each row of a contiguous matrix."""
    figures = rows.new_empty((len(rows), 4))
    _loops(rows).measure_terms(*(x.numpy() if x.is_cpu else x for x in (rows, figures)), *parameters)
    return figures
