"""wrong-region: a part of the inputs is ignored or leaks, or a part of the output is wrong."""

from collections.abc import Iterator

import numpy as np

from ulprit._diagnosis.dependencies import dependencies
from ulprit._diagnosis.failure import FailedOutput, Mask
from ulprit._diagnosis.observations import assumes_a_sign
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause

_FIX = "check the loop bounds, the tail, the tile borders and the mask."
# A region is at most this share of the output, and keeps this share of its bad elements on other values.
_REGION, _KEPT = 0.7, 0.9
_SHUFFLES = 3


def _found(evidence: str) -> Diagnosis:
    return Diagnosis(cause=Cause.WRONG_REGION, evidence=evidence, fix=_FIX)


def ignored(failure: FailedOutput) -> Iterator[Diagnosis]:
    push = failure.once(dependencies).ignored
    # A choice that goes wrong, as of experts, leaves zeros that nothing moves.
    if push is not None and (failure.got[push.ignored].any() or not failure.once(assumes_a_sign)):
        yield _found(
            f"the kernel ignores {push.where(failure)}: changing it leaves {push.ignored.sum():,} bad "
            "elements as they are, although they depend on it."
        )


def leak(failure: FailedOutput) -> Iterator[Diagnosis]:
    push = failure.once(dependencies).leak
    if push is not None:
        yield _found(
            f"changing {push.where(failure)} moves {push.leaked.sum():,} bad elements "
            "that do not depend on it."
        )


def _extent(mask: Mask) -> Mask:
    """The smallest product of index sets that holds the mask."""
    extent = np.ones_like(mask)
    for axis in range(mask.ndim):
        extent &= mask.any(tuple(a for a in range(mask.ndim) if a != axis), keepdims=True)
    return extent


def fixed(failure: FailedOutput) -> Iterator[Diagnosis]:
    """Whether the bad elements stay where they are when the values move."""
    if not 0 < failure.bad.mean() <= _REGION:
        return
    rng, bad = np.random.default_rng(0), failure.bad.reshape(failure.shape)
    for _ in range(_SHUFFLES):
        other = failure.rerun(failure.edit(lambda x: rng.permutation(x.reshape(-1)).reshape(x.shape)))
        if other is None or not other.bad.any() or np.array_equal(other.truth, failure.truth):
            continue
        again = other.bad.reshape(failure.shape)
        region = bad if (again & bad).sum() >= _KEPT * again.sum() else _extent(bad)
        if region.mean() <= _REGION and (again & region).sum() >= _KEPT * again.sum():
            yield _found(
                f"the bad elements lie within {failure.box(bad)}, and stay in their places "
                "when the float inputs' values are shuffled."
            )
        return


EXPERIMENTS = [
    Experiment(Rank.DEPENDENCY, ignored),
    Experiment(Rank.REGION, fixed),
    Experiment(Rank.LEAK, leak),
]
