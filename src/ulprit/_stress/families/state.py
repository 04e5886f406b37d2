"""Calls that come after other calls: the same again, new values in the same buffers, large and then small."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ulprit._stress import wrappers
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Raising, Sizes, SkipError, Stage, Trial, Wrapper
from ulprit._values.calls import Call, arrays_of

# With the other trials, a fault in one call of 50 is then seen nine times in ten.
_REPEATS, _FEW_REPEATS = 24, 3
# A kernel that takes longer than this gets few.
_QUICK_SECONDS = 0.02


def _can_refill(call: Call, other: Call) -> bool:
    """Whether the other call's values fit into this one's arrays, and nothing else differs."""
    pairs = list(zip(tree_leaves(call[0]), tree_leaves(other[0]), strict=False))
    found = [(a, b) for a, b in pairs if isinstance(a, (Tensor, np.ndarray)) and a.ndim]
    scalars = [(a, b) for a, b in pairs if isinstance(a, (int, float))]
    return (
        len(found) == sum(bool(a.shape) for a in arrays_of(call).values()) > 0
        and all(a.shape == b.shape for a, b in found)
        and all(0 not in (a.stride() if isinstance(a, Tensor) else a.strides) for a, _ in found)
        and all(a == b for a, b in scalars)
    )


def _trials(scope: Scope) -> Iterator[Trial]:
    bench, sizes = scope.bench, scope.sizes

    def earlier(sizes: Sizes) -> tuple[object, ...]:
        return (scope.generator.make(Trial(sizes, draw=1))[0],)

    quick = bench.meter.quickest < _QUICK_SECONDS
    yield scope.trial(same_answer=True, calls=_REPEATS if quick else _FEW_REPEATS)
    yield scope.trial(draw=1)
    try:
        refills = _can_refill(scope.call, scope.generator.make(Trial(sizes, draw=1)))
    except SkipError:
        refills = False
    if refills:
        wrapper = Wrapper("after other values in the same buffers", wrappers.after_other_values, earlier)
        yield scope.trial(wrapper=wrapper, same_answer=True)
    if sizes and "sizes" in scope.families:
        # A workspace that the larger calls have filled is used only in part, up to an odd place.
        yield Trial({name: size - 3 if size > 8 else size for name, size in sizes.items()})
        if scope.last_skip is not None:
            yield Trial({name: size // 2 if size > 8 else size for name, size in sizes.items()})
        yield scope.trial(same_answer=True)


FAMILIES = [Family("state", Stage.STATE, _trials, Raising.REFUSAL)]
