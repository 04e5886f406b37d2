"""Calls a kernel, and leaves the caller's generators and modules as they were."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ulprit._calling.devices import synchronised
from ulprit._calling.poison import Poison, poisoning
from ulprit._runtime.seeding import keeping_random_state
from ulprit._values import trees
from ulprit._values.arrays import same_bits
from ulprit._values.calls import Call

Observer = Callable[[Call | None], None]
"""Is told the arguments of each call, then None at its end. A kernel that exits never comes to that end."""
_observers: list[Observer] = []


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def _tell(call: Call | None) -> None:
    for observer in _observers:
        observer(call)


@contextlib.contextmanager
def _keeping_buffers(values: list[Any]) -> Iterator[None]:
    """A module in training mode updates its running statistics, which are the caller's."""
    buffers = [
        (b, b.clone())
        for value in values
        if isinstance(value, torch.nn.Module)
        for _, b in trees.leaves(list(value.buffers()))
    ]
    try:
        yield
    finally:
        for buffer, before in buffers:
            if not same_bits(buffer, before):
                buffer.data.copy_(before)


def call_kernel(kernel: Callable[..., Any], call: Call, poison: Poison | None = None) -> Any:
    """Raises what the kernel raises, or `DeviceDiedError`."""
    owner = inspect.unwrap(kernel)
    values = [getattr(owner, "__self__", owner), *(value for _, value in trees.leaves(call))]
    poisoned = poisoning(poison or Poison())
    _tell(call)
    try:
        with synchronised(values), keeping_random_state(values), _keeping_buffers(values), poisoned:
            output = kernel(*call[0], **call[1])
    except Exception:
        _tell(None)
        raise
    _tell(None)
    return output
