"""special-values: zeros, infinities, NaN or empty rows are treated differently."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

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


def _filled(array: Any) -> Iterator[tuple[str, Floats]]:
    """Lengths with none that is zero, or a mask with no row that is all alike."""
    format, values = editing.format_of(array), editing.values_of(array)
    if not format.is_float and format.bits >= 32 and (values == 0).any():
        yield "the zeros in {} are replaced by ones", values + (values == 0)
    for value in (True, False) if format.name == "bool" and values.ndim else ():
        if (rows := (values == value).all(-1)).any():
            filled = values.copy()
            filled[..., 0] = np.where(rows, not value, values[..., 0])
            yield f"one element is changed in each row of {{}} that is all {value}", filled


def empty_sequences(failure: FailedOutput) -> Iterator[Diagnosis]:
    """For a kernel that gives no number, or gives one where the answer is zero or no number."""
    got, truth = failure.got[failure.bad], failure.truth[failure.bad]
    if not len(got) or (np.isfinite(got + truth) & (truth != 0)).any():
        return
    for name, array in arrays_of(failure.call).items():
        for said, values in _filled(array):
            other = failure.rerun(editing.replaced(failure.call, {name: editing.with_values(array, values)}))
            if other is not None and other.passes:
                yield _found(f"the kernel passes once {said.format(failure.named(name))}.")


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
