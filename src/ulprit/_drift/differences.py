"""What was found of one difference between the runs, before it is put down to an op."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._drift.results import DriftKind
from ulprit._drift.sizes import flat
from ulprit._results import text
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Level, Verdict, loosest
from ulprit._values.arrays import Array

SEVERITY = {Verdict.ROUNDING: 0, Verdict.INCONCLUSIVE: 1, Verdict.BUG: 2}
Diagnose = Callable[[], Diagnosis | None]


@dataclass(frozen=True)
class Difference:
    verdict: Verdict
    kind: DriftKind
    notes: tuple[str, ...] = ()
    inherited: float | None = None
    added: float | None = None
    error_a: float | None = None
    error_b: float | None = None
    nearer: str | None = None
    level: Level | None = None
    equivalent: bool = False
    """Whether the two sides are the same function, which is more than being within rounding."""
    diagnose: Diagnose | None = None
    """For a bug against a budget. It takes seconds, so it waits until the difference is known to stand."""

    def but(self, verdict: Verdict, kind: DriftKind, *notes: str) -> "Difference":
        return dataclasses.replace(self, verdict=verdict, kind=kind, notes=(*notes, *self.notes))


def unjudged(why: str) -> Difference:
    return Difference(Verdict.INCONCLUSIVE, DriftKind.UNJUDGED, (why,))


NOT_KEPT = unjudged("Its tensors are not in both recordings. Record with a larger --max-size.")


def worst(differences: Sequence[Difference]) -> Difference:
    """For the outputs of one op."""
    found = max(differences, key=lambda one: (SEVERITY[one.verdict], bool(one.added)))
    return dataclasses.replace(
        found,
        level=loosest(one.level for one in differences),
        equivalent=all(one.equivalent for one in differences),
    )


def of_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> Difference:
    note = f"The result is {text.shape_text(a)} in A and {text.shape_text(b)} in B."
    return Difference(Verdict.BUG, DriftKind.SHAPE, (note,))


def largest(a: Array, b: Array, sizes: Floats, truth: Floats | None = None, whose: str = "") -> str:
    """A sentence on the element where `sizes` is largest."""
    at = int(np.argmax(np.nan_to_num(np.abs(sizes), nan=np.inf)))
    shape = a.bits.shape if not a.format.packed else (2 * a.bits.size,)
    place = f"At {text.index_text(tuple(map(int, np.unravel_index(at, shape))))}, " if shape else ""
    inputs = f" for {whose}'s inputs" if whose else ""
    exact = "" if truth is None else f"; the exact value{inputs} is {truth[at]:.9g}"
    first, second = text.apart(flat(a)[at], flat(b)[at])
    return f"{place}A has {first} and B has {second}{exact}."
