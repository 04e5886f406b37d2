"""underflow: an intermediate leaves the bottom of its format's range."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit._diagnosis import injection, ranges
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.injection import FLOAT16, FLOAT32
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit.formats import Format

_FIX = "keep that value in a wider format, or scale it up first, and do not flush subnormals."


def _flush(format: Format, x: Tensor) -> Tensor:
    return x.masked_fill(x.abs() < format.smallest_normal, 0)


def limited(failure: FailedOutput) -> Iterator[Hypothesis]:
    if not failure.allowance.discrete:
        said = f"setting the subnormal values of {failure.named()} to zero"
        flushed = _flush(failure.allowance.format, torch.from_numpy(failure.truth)).numpy()
        yield Hypothesis(Cause.UNDERFLOW, said, _FIX, flushed)
    for site, low, _ in failure.once(ranges.extents):
        node = site[0]
        for format in (f for f in (FLOAT16, FLOAT32) if low < f.smallest_normal):
            falls = (
                f"the result of {node.title} falls to {low:.3g}, below {format}'s normal range from "
                f"{format.smallest_normal:.3g}"
            )
            for how, change in (("limiting it so", ranges.limit), ("flushing it to zero", _flush)):
                result = injection.on_results(failure, site, functools.partial(change, format))
                yield Hypothesis(Cause.UNDERFLOW, f"{falls}; {how}", _FIX, result, node.location)
        for name, value in injection.scalars(node).items():
            if abs(value) < FLOAT16.smallest_subnormal / 2 and FLOAT16 in injection.suspects(failure):
                said = f"the constant {value:.3g} is zero in float16; making it zero"
                result = injection.on_scalar(failure, site, name, 0.0)
                yield Hypothesis(Cause.UNDERFLOW, said, _FIX, result, node.location)


def through_exp(failure: FailedOutput) -> Iterator[Hypothesis]:
    """The logarithm of a probability that the reference never forms, or that logarithm's negative."""
    truth, got = failure.truth, failure.got
    sign = -1 if (truth[failure.bad] > 0).all() else 1
    for format in (FLOAT32, FLOAT16):
        # The probability's inverse would overflow sooner, with the same infinities further on.
        if ((sign * truth < -math.log(format.max)) & np.isfinite(got)).any():
            exact, seen = (torch.from_numpy(sign * values).exp() for values in (truth, got))
            nearest, held = (ranges.limit(format, p, rounded=True) for p in (exact, seen))
            # An exp and then a division round twice, and may end on the other neighbour.
            kept = held.where((held - exact).abs() < format.smallest_subnormal, nearest)
            said = f"taking {failure.named()} as the logarithm of a value that is kept in {format}"
            fix = "stay in logarithms: use log_softmax or logsigmoid, not the log of a probability."
            prediction = np.where(kept.numpy() < format.smallest_normal, sign * kept.log().numpy(), truth)
            yield Hypothesis(Cause.UNDERFLOW, said, fix, prediction)


def scaled_up(failure: FailedOutput) -> Iterator[Diagnosis]:
    shift, evidence = failure.once(ranges.by_scaling)
    if shift > 0:
        yield Diagnosis(cause=Cause.UNDERFLOW, evidence=evidence, fix=_FIX)


EXPERIMENTS = [
    Experiment(Rank.EDIT, limited),
    Experiment(Rank.EDIT, through_exp),
    Experiment(Rank.RANGE, scaled_up),
]
