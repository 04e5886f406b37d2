"""Comparing the tensors of two files, with no reference to say which is right."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from ulprit import _readers
from ulprit._diff import alignment, derived, judging, matching, results, scanning
from ulprit._diff.alignment import Mismatch, Pair
from ulprit._diff.noise import Bound
from ulprit._diff.results import Diff, TensorDiff
from ulprit._diff.scanning import Sample
from ulprit._readers import FileTensor, Hints
from ulprit._results import text, verdict
from ulprit._results.verdict import Verdict
from ulprit._runtime import terminal

# Fewer values than this are compared before a progress bar could be seen.
_LARGE = 1 << 24


def _judge(
    a: FileTensor, b: FileTensor, options: judging.Options, advance: Callable[[float], None]
) -> TensorDiff:
    pair = alignment.align(a, b)
    if isinstance(pair, Mismatch):
        notes = (pair.reason, *a.notes, *b.notes)
        return TensorDiff(
            name=a.name, verdict=pair.verdict, dtype=a.dtype, shape=alignment.lengths(a), notes=notes
        )
    size = math.prod(a.shape)
    with np.errstate(all="ignore"):
        result = judging.judge(pair, options, lambda fraction: advance(fraction * size))
    changed = (
        (f"The dtypes differ: {a.dtype} against {b.dtype}.",)
        if a.dtype and b.dtype and a.dtype != b.dtype
        else ()
    )
    return replace(result, name=a.name, notes=(*result.notes, *changed))


def diff_tensors(a: FileTensor, b: FileTensor, tolerance: tuple[float, float] | None) -> TensorDiff:
    """For tensors whose dtypes are known to be the ones that they were computed in."""
    options = judging.Options(tolerance=tolerance and Bound(*tolerance), dtypes=(a.dtype, b.dtype))
    return _judge(a, b, options, lambda _: None)


def _judge_all(pairs: list[tuple[FileTensor, FileTensor]], options: judging.Options) -> list[TensorDiff]:
    total = sum(math.prod(first.shape) for first, _ in pairs)
    if total < _LARGE:
        return [_judge(*pair, options, lambda _: None) for pair in pairs]
    # With two at a time, one tensor's estimates are made while the other's pass has the other cores.
    with terminal.progress("Comparing", total) as advance, ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda pair: _judge(pair[0], pair[1], options, advance), pairs))


def _rejudge_differences(
    judged: list[TensorDiff], pairs: list[tuple[FileTensor, FileTensor]], options: judging.Options
) -> None:
    near: dict[int, tuple[str, Pair, Sample]] = {}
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
                judged[index] = derived.rejudge(result, near[index][1], others, options)


def _as_aside(result: TensorDiff) -> TensorDiff:
    if result.verdict != Verdict.BUG:
        return result
    note = "A lone number in a log may be a result, or a setting or a measurement."
    return replace(result, verdict=Verdict.INCONCLUSIVE, notes=(*result.notes, note))


def _summary(overall: Verdict, judged: list[TensorDiff], unmatched: int) -> str:
    guilty = [tensor for tensor in judged if tensor.verdict == overall]
    if not judged:
        return "no tensor of one file has a match in the other"
    if not guilty:
        return f"the matched tensors agree, but {results.count(unmatched, 'tensor')} had no match"
    if overall == Verdict.ROUNDING:
        what = "the tensors" if len(judged) == 1 else f"the {len(judged):,} pairs of tensors"
        if not all(tensor.identical for tensor in judged):
            return f"{what} agree within the tolerance"
        return f"{what} {'agree to the printed digits' if any(t.max_abs for t in judged) else 'are equal'}"
    first = guilty[0]
    more = f" and {results.count(len(guilty) - 1, 'other')}" if len(guilty) > 1 else ""
    if overall == Verdict.INCONCLUSIVE:
        return f"{first.title}{more} cannot be judged either way"
    place = f" at {text.index_text(first.worst.index)}" if first.worst else " in shape"
    return f"{first.title} differs{place}" + (
        f", and {results.count(len(guilty) - 1, 'other')} too" if more else ""
    )


def diff(
    a: Path, b: Path, *, hints: tuple[Hints, Hints], tolerance: tuple[float, float] | None = None
) -> Diff:
    """`tolerance` is (rtol, atol), in place of the estimated noise floor."""
    contents = _readers.read(a, hints[0]), _readers.read(b, hints[1])
    matches = matching.match(contents[0].tensors, contents[1].tensors)
    options = judging.Options(
        tolerance=tolerance and Bound(*tolerance), dtypes=(hints[0].dtype, hints[1].dtype)
    )
    partners = {tensor.name: tensor for tensor in contents[1].asides}
    asides = [(tensor, partners[tensor.name]) for tensor in contents[0].asides if tensor.name in partners]
    judged = _judge_all(matches.pairs + asides, options)
    if tolerance is None:
        _rejudge_differences(judged, matches.pairs + asides, options)
    judged[len(matches.pairs) :] = [_as_aside(t) for t in judged[len(matches.pairs) :] if t.differing]
    notes = [f"{path}: {note}" for path, found in zip((a, b), contents, strict=True) for note in found.notes]
    for path, found in zip((a, b), contents, strict=True):
        if lone := len(found.asides) - len(asides):
            notes.append(f"{path}: {results.count(lone, 'labelled number')} had no match in the other file.")
    if matches.by_order:
        notes.append("Tensors whose headings differ were matched by their order.")
    unmatched = len(matches.only_in_a) + len(matches.only_in_b)
    overall = verdict.worst([tensor.verdict for tensor in judged] + [Verdict.INCONCLUSIVE] * bool(unmatched))
    summary = _summary(overall, judged, unmatched)
    if overall == Verdict.ROUNDING and not any(tensor.compared for tensor in judged):
        overall, summary = Verdict.INCONCLUSIVE, "the tensors are empty, so nothing was compared"
    return Diff(
        verdict=overall,
        summary=summary,
        a=str(a),
        b=str(b),
        estimated=tolerance is None,
        tensors=tuple(judged),
        only_in_a=tuple(tensor.name for tensor in matches.only_in_a),
        only_in_b=tuple(tensor.name for tensor in matches.only_in_b),
        notes=tuple(notes),
    )
