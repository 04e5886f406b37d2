"""Seeding the global generators for a user's function, and putting them back."""

import contextlib
import random
import sys
from collections.abc import Iterator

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
