"""Noise beyond one op's floor, as the layers of a model add up. No estimate can say if it is honest."""

from collections.abc import Sequence
from dataclasses import replace

from ulprit._diff import noise
from ulprit._diff.patterns import ErrorProfile
from ulprit._diff.results import TensorDiff
from ulprit._results.verdict import Verdict
from ulprit.formats import Format

# Levels in eps, for (16-bit, wider) formats. Two honest runs of SmolLM2-135M reach (3, 16) in their last
# layers; longer sums raise the second. A tensor may go up to `_AT_MOST` if the other tensors lead up to it.
_ALONE = (4, 128)
_AT_MOST = (16, 2048)
# One layer multiplies the relative noise by less than this, even where it cancels a loud channel.
_GROWTH = 8
_NOISE = "The difference looks like noise, and a long chain of ops can add up to that much."
_POINTER = (
    "In dumps of a model's layers, each tensor inherits the error of those before it, so an estimate cannot "
    "tell where a fault is. ulprit.check_model judges each layer by the error that it adds."
)


def _limit(limits: tuple[int, int], format: Format) -> float:
    return limits[noise.is_own_accumulator(format)] * format.eps


def may_explain(level: float, format: Format) -> bool:
    return format.is_float and not noise.is_quantised(format) and level <= _limit(_AT_MOST, format)


def reconsidered(results: Sequence[TensorDiff], profiles: Sequence[ErrorProfile | None]) -> list[TensorDiff]:
    """By rising level and not in the files' order, which need not be that of execution."""
    results, reached = list(results), 0.0
    largest: dict[tuple[int | None, ...], float] = {}
    order = sorted((p.has_outlier, p.level, i, p) for i, p in enumerate(profiles) if p)
    for has_outlier, level, index, profile in order:
        result = results[index]
        if result.verdict == Verdict.BUG:
            # Where a layer makes or cancels a huge activation, one value has the error of that activation.
            gap = abs(result.worst.a - result.worst.b) if has_outlier and result.worst else 0.0
            explained = profile.is_noise and gap <= largest.get(result.shape, 0.0)
            if not explained or level > max(_limit(_ALONE, profile.format), _GROWTH * reached):
                continue
            results[index] = replace(result, verdict=Verdict.INCONCLUSIVE, notes=(_NOISE, *result.notes))
        reached = max(reached, level)
        largest[result.shape] = max(largest.get(result.shape, 0.0), result.max_abs)
    return results


def earliest(results: Sequence[TensorDiff], verdict: Verdict) -> TensorDiff:
    """The first with this verdict. If the first layer lacks it, "lm_head" comes after the layers."""
    layers = [result for result in results if any(map(str.isdigit, result.name))]
    candidates = [*layers, *results] if layers and layers[0].verdict != verdict else results
    return next(result for result in candidates if result.verdict == verdict)


def advice(results: Sequence[TensorDiff]) -> list[str]:
    beyond = [result for result in results if result.outside and result.rtol and result.compared > 1]
    unsure = any(result.verdict == Verdict.INCONCLUSIVE for result in beyond)
    return [_POINTER] if unsure or len(beyond) > 2 else []
