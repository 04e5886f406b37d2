"""Seeding the global generators for a user's function, and putting them back."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Restorers = dict[Any, Callable[[], Any]]
"""For each generator, what puts it back."""


def _restorers(values: list[Any]) -> Restorers:
    found: Restorers = {
        random: functools.partial(random.setstate, random.getstate()),
        np.random: functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for g in (torch.default_generator, *on_gpus, *(v for v in values if isinstance(v, torch.Generator))):
            found[id(g)] = functools.partial(g.set_state, g.get_state())
        for device in {
            v.device for v in values if isinstance(v, torch.Tensor) and not (v.is_cpu or v.is_cuda)
        }:
            module = torch.get_device_module(device)
            found[device] = functools.partial(module.set_rng_state, module.get_rng_state(device), device)
    return found


class _Keeper:
    """Generators belong to the whole process, and blocks in several threads overlap without nesting.

    So a block puts them back only if no other thread is inside one, and the last to end puts back the states
    from before the first began.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[int] = []
        self._oldest: Restorers = {}

    @contextlib.contextmanager
    def keeping(self, values: list[Any]) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            restorers = _restorers(values)
            self._oldest = restorers | self._oldest
            self._threads.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(thread)
                if not self._threads:
                    restorers, self._oldest = self._oldest, {}
                if set(self._threads) <= {thread}:
                    for restore in restorers.values():
                        restore()


_KEEPER = _Keeper()
# Two seeded functions at once would draw from each other's streams.
_ONE_AT_A_TIME = threading.RLock()


def keeping_random_state(values: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Puts back PyTorch's, NumPy's and Python's generators, and those among `values`."""
    return _KEEPER.keeping(values)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds `random`, NumPy, and PyTorch if it is loaded."""
    with _ONE_AT_A_TIME, keeping_random_state([]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            # This also reaches a device that is first used inside the block.
            torch.manual_seed(seed % 2**64)
        yield
