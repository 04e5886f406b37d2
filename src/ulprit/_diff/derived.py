"""Blocks that are just the difference of two others.

Such a block is mostly rounding noise, so at its own scale it would differ wholly from run to run.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ulprit._diff import dtypes, judging, noise, scanning
from ulprit._diff.alignment import Pair
from ulprit._diff.noise import Bound, Floats, Floor
from ulprit._diff.results import TensorDiff
from ulprit._diff.scanning import PairSample
from ulprit._results.verdict import Verdict

_NAME = re.compile(r"(?i)(?<![a-z])(?:(?:abs|max|rel)?diffs?|differences?|deltas?|errs?|errors?)(?![a-z])")
# A difference is printed or saved beside its operands. The bound keeps the search linear in a checkpoint.
NEIGHBOURS = 6


def _explains(block: PairSample, x: PairSample, y: PairSample, eps: float, named: bool) -> bool:
    """Whether both sides are x - y, y - x or |x - y|; or, as one number, the largest or mean |x - y|."""
    forms: Sequence[Callable[[Floats], Floats]] = (np.positive, np.negative, np.abs)
    summary = len(block.a) == 1 and len(x.a) > 1
    if summary:
        forms = (lambda d: np.abs(d).max(), lambda d: np.abs(d).mean())
    sides = [
        (block.a, block.slack_a, x.a, y.a, x.slack_a + y.slack_a),
        (block.b, block.slack_b, x.b, y.b, x.slack_b + y.slack_b),
    ]
    checks = [
        (d, u - v, own + (slack.max() if summary else slack) + eps * np.abs(d))
        for d, own, u, v, slack in sides
    ]
    # Where the operands' digits are too few, any small block would fit, and only its name can tell.
    if not named and all((np.abs(d) <= room).all() for d, _, room in checks):
        return False
    return any(all((np.abs(d - form(exact)) <= room).all() for d, exact, room in checks) for form in forms)


def may_be_operand(other: TensorDiff, block: TensorDiff) -> bool:
    """Each operand is also the difference of the other and the block, so the block must be the smallest."""
    if not (other.compared and other.rtol and other.atol and block.rtol and block.atol is not None):
        return False
    # The floor's two parts are in the ratio of the tensor's scale.
    return other.atol / other.rtol > 2 * block.atol / block.rtol


def rejudge(
    result: TensorDiff,
    pair: Pair,
    others: Sequence[tuple[str, Pair, PairSample]],
    choices: judging.UserChoices,
) -> TensorDiff:
    """The result at the scale of its operands, if it has any among `others`."""
    named = bool(_NAME.search(result.name))
    block = scanning.sample(pair)
    format = dtypes.working_format(pair, block, choices.dtypes)[0]
    operands = [o for o in others if pair.count == 1 or np.array_equal(o[2].places, block.places)]
    for (first, x_pair, x), (second, y_pair, y) in itertools.combinations(operands, 2):
        if (
            x_pair.count != y_pair.count
            or len(x.a) != len(y.a)
            or not _explains(block, x, y, format.eps, named)
        ):
            continue
        bounds = []
        for operand, sample in ((x_pair, x), (y_pair, y)):
            floor = noise.estimate(
                dtypes.working_format(operand, sample, choices.dtypes)[0], noise.scale(sample.a, sample.b)
            )
            largest = float(np.abs(sample.a).max(where=noise.without_masks(sample.a), initial=0))
            bounds.append([float(bound.allowed(largest)) for bound in floor])
        near, far = (Bound(format.eps, float(total)) for total in np.sum(bounds, 0))
        judged = judging.against_floor(pair, block, format, Floor(near, far), own_scale=None)
        note = f"It is the difference of {first!r} and {second!r}, so it was judged at their scale."
        return replace(judged, name=result.name, notes=(note, *judged.notes, *pair.notes))
    if named and pair.a.slack is not None and result.verdict == Verdict.BUG:
        larger = [
            name
            for name, _, sample in others
            if noise.scale(sample.a, sample.b).bulk * np.sqrt(format.eps) > result.max_abs
        ]
        if larger and np.isfinite(block.a).all() and np.isfinite(block.b).all():
            note = f"It is named as a difference and is tiny beside {larger[0]!r}, but no operands fit it."
            return replace(result, verdict=Verdict.INCONCLUSIVE, notes=(*result.notes, note))
    return result
