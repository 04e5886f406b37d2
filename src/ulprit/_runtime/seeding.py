"""Seeding the global generators for a user's function, and putting them back."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds `random`, NumPy, and PyTorch if it is loaded."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
            for generator in (torch.default_generator, *on_gpus):
                stack.callback(generator.set_state, generator.get_state())
            # This also reaches a device that is first used inside the block.
            torch.manual_seed(seed % 2**64)
        yield


@contextlib.contextmanager
def keeping_random_state(values: list[Any]) -> Iterator[None]:
    """Puts back PyTorch's, NumPy's and Python's generators, and those among `values`."""
    import torch

    devices = {v.device for v in values if isinstance(v, torch.Tensor) and not v.is_cpu}
    states = [(torch.get_device_module(d), d, torch.get_device_module(d).get_rng_state(d)) for d in devices]
    generators = [
        (g, g.get_state()) for g in (torch.default_generator, *values) if isinstance(g, torch.Generator)
    ]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for generator, state in generators:
            generator.set_state(state)
        for module, device, state in states:
            module.set_rng_state(state, device)
