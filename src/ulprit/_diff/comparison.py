"""Comparing the tensors of two files, with no reference to say which is right."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from ulprit import formats
from ulprit._diff import alignment, chains, derived, inventory, judging, noise, scanning
from ulprit._diff.alignment import Pair, ShapeConflict
from ulprit._diff.inventory import Inventory, TensorPair
from ulprit._diff.judging import JudgedPair
from ulprit._diff.noise import Bound
from ulprit._diff.results import Diff, TensorDiff, against
from ulprit._diff.scanning import PairSample
from ulprit._errors import UsageError
from ulprit._readers import FileTensor, Hints, model, single_files
from ulprit._results import text, verdict
from ulprit._results.verdict import Verdict
from ulprit._runtime import terminal

# Fewer values than this are compared before a progress bar could be seen.
_LARGE = 1 << 24
_LISTED_DOUBTS = 12


def _judge(
    a: FileTensor, b: FileTensor, choices: judging.UserChoices, advance: Callable[[float], None]
) -> JudgedPair:
    pair = alignment.align(a, b)
    if isinstance(pair, ShapeConflict):
        notes = (pair.reason, *a.notes, *b.notes)
        shape = alignment.lengths(a)
        return JudgedPair(
            TensorDiff(name=a.name, verdict=pair.verdict, dtype=a.dtype, shape=shape, notes=notes)
        )
    size = math.prod(a.shape)
    with np.errstate(all="ignore"):
        result, profile = judging.judge(pair, choices, lambda fraction: advance(fraction * size))
    changed = [f"The dtypes differ: {a.dtype} against {b.dtype}."] * (len({a.dtype, b.dtype} - {None}) > 1)
    return JudgedPair(replace(result, name=a.name, notes=(*result.notes, *changed)), profile)


def diff_tensors(a: FileTensor, b: FileTensor, tolerance: tuple[float, float] | None) -> TensorDiff:
    """For one op's results, whose dtypes are known to be the ones that they were computed in."""
    choices = judging.UserChoices(tolerance=tolerance and Bound(*tolerance), dtypes=(a.dtype, b.dtype))
    return _judge(a, b, choices, lambda _: None).result


def _judge_all(pairs: list[TensorPair], choices: judging.UserChoices) -> list[JudgedPair]:
    total = sum(math.prod(first.shape) for first, _ in pairs)
    if total < _LARGE:
        return [_judge(*pair, choices, lambda _: None) for pair in pairs]
    # With two at a time, one tensor's estimates are made while the other's pass has the other cores.
    with terminal.progress("Comparing", total) as advance, ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda pair: _judge(pair[0], pair[1], choices, advance), pairs))


def _rejudge_differences(
    judged: list[TensorDiff], pairs: list[TensorPair], choices: judging.UserChoices
) -> None:
    near: dict[int, tuple[str, Pair, PairSample]] = {}
    for index, result in enumerate(judged):
        if not result.outside or not result.rtol:
            continue
        window = range(max(0, index - derived.NEIGHBOURS), min(len(judged), index + derived.NEIGHBOURS + 1))
        fitting = [i for i in window if i == index or derived.may_be_operand(judged[i], result)]
        near = {i: found for i, found in near.items() if i in window}
        for i in fitting if len(fitting) > 1 else ():
            if i not in near and isinstance(pair := alignment.align(*pairs[i]), Pair):
                near[i] = judged[i].name, pair, scanning.sample(pair)
        if index in near:
            others = [near[i] for i in fitting if i != index]
            with np.errstate(all="ignore"):
                judged[index] = derived.rejudge(result, near[index][1], others, choices)


def _verdicts(found: Inventory, choices: judging.UserChoices) -> tuple[list[TensorDiff], list[str]]:
    """The verdicts on the tensors and on the asides that differ, and a clause for each aside in doubt."""
    pairs = found.pairs + [pair for pair, _ in found.asides]
    each = _judge_all(pairs, choices)
    judged = [result for result, _ in each]
    if choices.tolerance is None:
        _rejudge_differences(judged, pairs, choices)
        judged = chains.reconsidered(judged, [profile for _, profile in each])
    results, clauses = judged[: len(found.pairs)], []
    for result, ((a, b), place) in zip(judged[len(found.pairs) :], found.asides, strict=True):
        if result.verdict != Verdict.ROUNDING:
            values = "" if a.shape else f": {against(*(scanning.value(t.load(), 0) for t in (a, b)))}"
            clauses.append(f"{result.name} differs at {place}{values}")
            note = f"What stands at {place} may be a result, or a setting or a measurement."
            result = replace(result, verdict=Verdict.INCONCLUSIVE, notes=(note,))
        if not result.identical:
            results.append(result)
    return results, clauses


def _summary(overall: Verdict, judged: list[TensorDiff], found: Inventory, asides: list[str]) -> str:
    guilty = [tensor for tensor in judged[: len(found.pairs)] if tensor.verdict == overall]
    unmatched = sum(map(len, found.only_in))
    if not found.pairs:
        return next(iter(asides + found.doubts), "no tensor of one file has a match in the other")
    if not guilty:
        reason = (
            f"{text.plural(unmatched, 'tensor')} had no match" if unmatched else (*asides, *found.doubts)[0]
        )
        return f"the matched tensors agree, but {reason}"
    if overall == Verdict.ROUNDING:
        what = "the tensors" if len(judged) == 1 else f"the {len(judged):,} pairs of tensors"
        if not all(tensor.identical for tensor in judged):
            return f"{what} agree within the tolerance"
        return f"{what} {'agree to the printed digits' if any(t.max_abs for t in judged) else 'are equal'}"
    first, others = chains.earliest(judged, overall), text.plural(len(guilty) - 1, "other")
    if overall == Verdict.INCONCLUSIVE:
        return f"{first.title}{f' and {others}' * (len(guilty) > 1)} cannot be judged either way"
    place = f" at {text.index_text(first.worst.index)}" if first.worst else " in shape"
    return f"{first.title} differs{place}" + f", and {others} too" * (len(guilty) > 1)


def _result(
    judged: list[TensorDiff], asides: list[str], found: Inventory, names: tuple[str, str], estimated: bool
) -> Diff:
    incomplete = bool(found.doubts) or any(found.only_in)
    overall = verdict.worst([tensor.verdict for tensor in judged] + [Verdict.INCONCLUSIVE] * incomplete)
    summary = _summary(overall, judged, found, asides)
    if overall == Verdict.ROUNDING and not any(tensor.compared for tensor in judged):
        overall, summary = Verdict.INCONCLUSIVE, "the tensors are empty, so nothing was compared"
    doubts = [f"Not compared: {doubt}." for doubt in found.doubts[:_LISTED_DOUBTS]]
    if len(found.doubts) > _LISTED_DOUBTS:
        doubts.append(f"Not compared: {len(found.doubts) - _LISTED_DOUBTS:,} more.")
    return Diff(
        verdict=overall,
        summary=summary,
        a=names[0],
        b=names[1],
        estimated=estimated,
        tensors=tuple(judged),
        only_in_a=tuple(found.only_in[0]),
        only_in_b=tuple(found.only_in[1]),
        notes=(*doubts, *dict.fromkeys(found.notes), *(chains.advice(judged) if estimated else ())),
    )


def _choices(hints: tuple[Hints, Hints], tolerance: tuple[float, float] | None) -> judging.UserChoices:
    return judging.UserChoices(
        tolerance=tolerance and Bound(*tolerance), dtypes=(hints[0].dtype, hints[1].dtype)
    )


def diff(
    a: Path, b: Path, *, hints: tuple[Hints, Hints], tolerance: tuple[float, float] | None = None
) -> Diff:
    """`tolerance` is (rtol, atol), in place of the estimated noise floor."""
    choices = _choices(hints, tolerance)
    # Numbers that this lets through are not judged, so it is that of the format which text is taken to have.
    near = choices.tolerance or noise.estimate(formats.get("float32"), noise.Scale(0.0, 0.0)).near
    found = inventory.take((a, b), hints, near)
    return _result(*_verdicts(found, choices), found, (str(a), str(b)), tolerance is None)


def _with_stated_difference(result: TensorDiff, tensor: FileTensor, stated: float | None) -> TensorDiff:
    if stated is None or result.verdict != Verdict.ROUNDING:
        return result
    largest = float(np.abs(np.nan_to_num(tensor.load().values(), posinf=0, neginf=0)).max(initial=0))
    if stated <= (result.atol or 0) + (result.rtol or 0) * largest:
        return result
    note = f"The message states a difference of {stated:.3g}, which the printed digits hide."
    return replace(result, verdict=Verdict.INCONCLUSIVE, notes=(*result.notes, note))


def diff_failure(
    path: Path, *, hints: tuple[Hints, Hints], tolerance: tuple[float, float] | None = None
) -> Diff:
    """The two sides of each failed assertion in one text."""
    from ulprit._readers.text import failures

    data = None if path.is_dir() else single_files.read_text(path, hints[0])
    with model.naming(path):
        if data is None:
            raise UsageError(
                "name a second file to compare it with. One alone must be an assertion's message."
            )
        pairs, stated, doubts = failures.read(data, hints[0])
    found = Inventory(pairs=pairs, doubts=doubts)
    each = zip(_verdicts(found, _choices(hints, tolerance))[0], pairs, stated, strict=True)
    judged = [_with_stated_difference(result, pair[0], largest) for result, pair, largest in each]
    return _result(judged, [], found, (str(path), str(path)), tolerance is None)
