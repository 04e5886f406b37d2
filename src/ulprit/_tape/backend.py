"""Where a tape is replayed. Every assumption that this is the host stands here, and nowhere else.

The tape and the error model make their tensors inside `replaying`, bring stored ones in by `fetch` and
`decode`, and round through the loops at the end of this file. Replay on another device needs another
form of each of these, and no other change.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit import _native
from ulprit._aten.schemas import describe
from ulprit._values import arrays


def device() -> torch.device:
    return torch.device("cpu")


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Sets aside the caller's grad mode, inference mode and default device."""
    elsewhere = torch.get_default_device() != device()
    with torch.inference_mode(False), torch.no_grad(), device() if elsewhere else contextlib.nullcontext():
        yield


def has_kernel(op: Any) -> bool:
    return describe(op).on_host


def fetch(stored: Tensor) -> Tensor:
    """The same bits on the replay's device. Widen only after this: MPS has no float64."""
    return stored.to(device())


def decode(stored: Tensor) -> Tensor:
    """A new float64 tensor with the values of a stored one."""
    return torch.from_numpy(arrays.as_array(stored).values())


def generator(seed: int) -> torch.Generator:
    return torch.Generator(device()).manual_seed(seed)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # NumPy asks for huge pages, which makes a large array several times cheaper to fill.
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size, np.uint8)) if size else torch.empty(0, dtype=torch.uint8)
    return memory.view(dtype).view(shape)


def empty_like(x: Tensor) -> Tensor:
    """For a float64 or complex128 tensor whose elements fill a block of memory."""
    memory = np.empty(x.numel(), np.complex128 if x.is_complex() else np.float64)
    return torch.from_numpy(memory).as_strided(x.shape, x.stride())


# The loops take such tensors, all with the same strides. native/budget has their other parameters.


def _memory(x: Tensor) -> NDArray[np.float64]:
    real = torch.view_as_real(x) if x.is_complex() else x
    return real.as_strided((real.numel(),), (1,)).numpy()


def representable(x: Tensor, *parameters: Any) -> bool:
    return bool(_native.core.representable(_memory(x), *parameters))


def perturb(source: Tensor, target: Tensor, *parameters: Any) -> None:
    _native.core.perturb(_memory(source), _memory(target), *parameters)


def scatter(source: Tensor, target: Tensor, sigma: Tensor, *parameters: Any) -> None:
    _native.core.scatter(_memory(source), _memory(target), _memory(sigma), *parameters)


def quantize(source: Tensor, target: Tensor, *parameters: Any) -> None:
    _native.core.quantize(_memory(source), _memory(target), *parameters)


def measure_terms(rows: Tensor, *parameters: Any) -> Tensor:
    """Four figures for each row of a contiguous matrix."""
    figures = np.empty((len(rows), 4))
    _native.core.measure_terms(rows.numpy(), figures, *parameters)
    return torch.from_numpy(figures)
