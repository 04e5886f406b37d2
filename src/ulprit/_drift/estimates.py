"""Judges values that have no budget as `ulprit diff` would, by an estimate from their dtype and scale."""

from collections.abc import Sequence

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diff import noise
from ulprit._drift import differences
from ulprit._drift.differences import Difference
from ulprit._drift.results import DriftKind
from ulprit._drift.sizes import distance, flat, relative
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import Array
from ulprit.formats import Format


def against_floor(format: Format, first: Floats, second: Floats) -> Verdict:
    gap, size = np.abs(distance(first, second)), np.nan_to_num(np.maximum(abs(first), abs(second)), posinf=0)
    near, far = (
        noise.estimate(format, noise.scale(first, second))
        if format.is_float
        else noise.for_whole_numbers(format, first, second)
    )
    if (gap <= near.allowed(size)).all():
        return Verdict.ROUNDING
    return Verdict.INCONCLUSIVE if (gap <= far.allowed(size)).all() else Verdict.BUG


def verdict(a: Array, b: Array) -> Verdict:
    if a.shape != b.shape or a.complex != b.complex:
        return Verdict.BUG
    return against_floor(min(a.format, b.format, key=lambda f: f.bits), flat(a), flat(b))


def difference(a: Sequence[Array], b: Sequence[Array]) -> Difference:
    found = []
    for first, second in zip(a, b, strict=True):
        if first.shape != second.shape or first.complex != second.complex:
            return differences.of_shapes(first.shape, second.shape)
        word, gap = verdict(first, second), distance(flat(first), flat(second))
        notes = () if word == Verdict.ROUNDING else (differences.largest(first, second, gap),)
        kind = DriftKind.ROUNDING if word == Verdict.ROUNDING else DriftKind.KERNEL
        found.append(Difference(word, kind, notes, added=relative(gap, flat(first))))
    return differences.worst(found)
