"""special-values: zeros, infinities, NaN or empty rows are treated differently."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.failure import FailedOutput, Mask
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._values import editing
from ulprit._values.calls import arrays_of

_FIX = "handle that case as the reference does: guard the division or the maximum, and let NaN through."
# An error this many times its allowance does not come and go by chance.
_CLEAR = 4.0
_SPECIAL: dict[str, Callable[[Floats], Mask]] = {
    "infinities and NaNs": lambda x: ~np.isfinite(x),
    "zeros": lambda x: x == 0,
}


def _found(evidence: str) -> Diagnosis:
    return Diagnosis(cause=Cause.SPECIAL_VALUES, evidence=evidence, fix=_FIX)


def _ordinary(test: Callable[[Floats], Mask], x: Floats) -> Floats:
    rng, usual = np.random.default_rng(0), x[np.isfinite(x) & (x != 0)]
    return np.where(test(x), rng.choice(usual, x.shape) if usual.size else rng.uniform(0.5, 1, x.shape), x)


def replaced(failure: FailedOutput) -> Iterator[Diagnosis]:
    if failure.ratios.max(initial=0) < _CLEAR:
        return
    if np.isnan(failure.truth[failure.bad]).all():
        yield _found("the kernel is wrong only where the reference is NaN.")
    for kind, test in _SPECIAL.items():
        floats = editing.float_arguments(failure.call)
        names = [name for name, array in floats.items() if test(editing.values_of(array)).any()]
        other = failure.rerun(failure.edit(functools.partial(_ordinary, test), names)) if names else None
        if other is not None and other.passes:
            yield _found(
                f"the kernel passes once the {kind} in {failure.named(*names)} become ordinary values."
            )


def empty_sequences(failure: FailedOutput) -> Iterator[Diagnosis]:
    """A length of zero, for a kernel that gives no number at all."""
    if not failure.bad.any() or np.isfinite(failure.got[failure.bad]).any():
        return
    for name, array in arrays_of(failure.call).items():
        if editing.format_of(array).is_float or editing.format_of(array).bits < 32:
            continue
        values = editing.values_of(array)
        if (values == 0).any():
            lengthened = editing.with_values(array, values + (values == 0))
            other = failure.rerun(editing.replaced(failure.call, {name: lengthened}))
            if other is not None and other.passes:
                yield _found(
                    f"the bad elements are not finite, and the kernel passes once the zeros in "
                    f"{failure.named(name)} are replaced by ones."
                )


def empty_rows(failure: FailedOutput) -> Iterator[Diagnosis]:
    got, truth = failure.got[failure.bad], failure.truth[failure.bad]
    if len(got) and ((np.isnan(got) & (truth == 0)) | np.isinf(truth)).all():
        yield _found(
            "the kernel is wrong only where the answer is infinite, or is exactly zero and it gives NaN, "
            "as on an empty row."
        )


EXPERIMENTS = [
    Experiment(Rank.SPECIAL, replaced),
    Experiment(Rank.EMPTY, empty_sequences),
    Experiment(Rank.EMPTY, empty_rows),
]
