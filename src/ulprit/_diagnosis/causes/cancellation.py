"""cancellation: a formula that takes a small answer as the difference of large values."""

import functools
from collections.abc import Iterator

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis import roughness
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._values import editing

_FIX = "use a stable formula: subtract the mean before squaring, and use log1p and expm1 near zero."
# Taking an offset off rounds the inputs again, which moves the answer by up to this many allowances.
_SAME = 4


def offset(failure: FailedOutput) -> Iterator[Diagnosis]:
    """The answer does not depend on an offset, but the error does."""
    values = {name: editing.values_of(a) for name, a in editing.float_arguments(failure.call).items()}
    offsets = {
        name: float(np.median(x))
        for name, x in values.items()
        if x.size > 1 and abs(np.median(x)) > np.std(x) / 2
    }
    if 2 * failure.lost.sum() > len(failure.got):
        return
    for names in [[name] for name in offsets] + [list(offsets)] * (len(offsets) > 1):
        call = failure.edit(functools.partial(np.add, -offsets[names[0]]), names)
        truth = failure.truth_on(call)
        if truth is None or not np.median(np.abs(truth - failure.truth) / failure.allowed) < _SAME:
            continue
        if (centred := failure.rerun(call)) is None or not centred.passes:
            continue
        # A formula that takes a sign for granted passes on the other side of zero.
        mirrored = failure.rerun(failure.edit(functools.partial(np.add, -2 * offsets[names[0]]), names))
        if mirrored is None or not mirrored.passes or not roughness.is_smooth(failure):
            evidence = (
                f"taking {offsets[names[0]]:.3g} off {failure.named(*names)} leaves the answer "
                "as it is, and removes the errors."
            )
            yield Diagnosis(cause=Cause.CANCELLATION, evidence=evidence, fix=_FIX)


def _near_one(x: Floats) -> Floats:
    return np.sign(x) * np.random.default_rng(0).uniform(0.5, 1, x.shape)


def small_answers(failure: FailedOutput) -> Iterator[Diagnosis]:
    """Errors of one absolute size, that matter only where the answer is small."""
    error, size = np.abs(failure.got - failure.truth), np.abs(failure.truth)
    bad = failure.bad & np.isfinite(error)
    # An answer that is cancelled whole is off by all of itself, which is smooth.
    if not bad.any() or (roughness.is_smooth(failure) and 2 * (failure.got[bad] == 0).sum() <= bad.sum()):
        return
    step = float(error[bad].max())
    large = size > max(4 * np.median(size[bad]), np.quantile(size[~np.isnan(size)], 0.9))
    if large.any() and not failure.bad[large].any():
        seen = "the largest answers are right"
    else:
        ordinary = failure.rerun(failure.edit(_near_one))
        if ordinary is None or not ordinary.passes or step >= np.median(ordinary.allowed):
            return
        seen = "the kernel passes on inputs near 1, where so small an error does not count"
    evidence = (
        f"the bad elements are off by at most {step:.2g}, and {seen}: so errs a difference of larger values."
    )
    yield Diagnosis(cause=Cause.CANCELLATION, evidence=evidence, fix=_FIX)


EXPERIMENTS = [Experiment(Rank.OFFSET, offset), Experiment(Rank.SMALL_ANSWER, small_answers)]
