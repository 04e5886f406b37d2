"""Running the native exponential sampler on the state of a PyTorch CPU generator, whose layout is private."""

import functools
import threading

import numpy as np
import torch

from ulprit import _native
from ulprit._values import arrays
from ulprit.safe import _storage

_WORDS = 624
# The start of Generator.get_state(). `left` is one more than the words that remain unspent.
_LAYOUT = np.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _WORDS)]
)
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_commit = threading.Lock()


def fill(x: torch.Tensor, rate: float, generator: torch.Generator) -> bool:
    """Fill the contiguous `x` as `x.exponential_` would, but without zeros. False if PyTorch has to do it."""
    return x.dtype in _DTYPES and matches_pytorch() and _fill(x, rate, generator)


def _fill(x: torch.Tensor, rate: float, generator: torch.Generator) -> bool:
    before = generator.get_state()
    after = before.clone()
    state = after.numpy()[: _LAYOUT.itemsize].view(_LAYOUT)[0]
    words, used = state["words"].astype(np.uint32), _WORDS + 1 - int(state["left"])
    if used not in (_WORDS, int(state["next"])):
        return False
    array = arrays.as_array(x)
    used = _native.core.safe_exponential(words, used, rate, _storage.encoding(array.format), array.bits)
    state["words"], state["next"], state["left"] = words, used, _WORDS + 1 - used
    with _commit:
        # If another thread drew in the meantime, these samples repeat its own.
        if not torch.equal(generator.get_state(), before):
            return False
        generator.set_state(after)
    return True


@functools.cache
def matches_pytorch() -> bool:
    """Whether this PyTorch gives the same samples and end state, tried on generators of our own."""
    ours, theirs = torch.Generator(), torch.Generator()
    ours.manual_seed(0)
    theirs.manual_seed(0)
    try:
        # From a fresh state, then from odd and even positions; each run crosses several refills.
        for dtype, rate in zip(_DTYPES, (1.0, 0.3, 7.0), strict=True):
            got, expected = torch.empty(2, 1000, dtype=dtype, device="cpu")
            expected.exponential_(rate, generator=theirs)
            if not (_fill(got, rate, ours) and torch.equal(got, expected)):
                return False
            if not torch.equal(ours.get_state(), theirs.get_state()):
                return False
            for generator in (ours, theirs):
                torch.rand(1, generator=generator, dtype=torch.float32, device="cpu")
    except (ValueError, IndexError, RuntimeError):
        return False
    return True
