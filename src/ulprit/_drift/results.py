"""The result of comparing two recordings, and its text."""

from dataclasses import dataclass
from enum import StrEnum

from ulprit._results import text
from ulprit._results.base import VerdictResult
from ulprit._results.verdict import Cause, Level, Verdict

# More than a screenful helps nobody; --json and --html list every line.
_LISTED = 8


class DriftKind(StrEnum):
    ROUNDING = "rounding"
    KERNEL = "kernel"
    SPECIAL_VALUES = "special-values"
    PRECISION = "precision"
    ARGUMENTS = "arguments"
    OPS = "ops"
    SHAPE = "shape"
    RANDOM = "random"
    INPUTS = "inputs"
    UNJUDGED = "unjudged"


HEADLINES = {
    DriftKind.ROUNDING: "{} differs by rounding",
    DriftKind.KERNEL: "{} differs by more than rounding",
    DriftKind.SPECIAL_VALUES: "{} changed how it overflows or where it gives NaN",
    DriftKind.PRECISION: "{} changed its precision",
    DriftKind.ARGUMENTS: "{} has different arguments",
    DriftKind.OPS: "the runs compute different things up to {}",
    DriftKind.SHAPE: "{} changed its shape",
    DriftKind.RANDOM: "the runs have different random inputs, from {}",
    DriftKind.INPUTS: "the runs have different inputs, first read by {}",
    DriftKind.UNJUDGED: "{} differs and could not be judged",
}


@dataclass(frozen=True, kw_only=True)
class OpDiff:
    """The sizes are norms, relative to the norm of the exact result."""

    op: str
    verdict: Verdict
    kind: DriftKind
    index_a: int | None
    index_b: int | None
    location: str | None
    location_b: str | None
    called_from: str | None
    code: str
    inherited: float | None = None
    added: float | None = None
    error_a: float | None = None
    error_b: float | None = None
    nearer: str | None = None
    count: int = 1
    """How often this op on this line had this verdict. The figures are those of the first time."""
    notes: tuple[str, ...] = ()
    level: Level | None = None
    """For rounding against a budget: the level that it needed."""
    cause: Cause | None = None

    @property
    def title(self) -> str:
        return f"{self.op} at {self.location}" if self.location else self.op

    def lines(self) -> list[str]:
        lines = [self.code] if self.code else []
        if self.location_b not in (None, self.location):
            lines.append(f"In B it is at {self.location_b}.")
        if self.called_from:
            lines.append(f"Called from {self.called_from}.")
        lines += self.notes
        if self.level == Level.WORKING:
            lines.append("It is within the budget of working precision only.")
        if self.inherited is not None and self.added is not None:
            lines.append(f"Relative difference: {self.inherited:.2g} inherited, {self.added:.2g} added here.")
        elif self.added is not None:
            lines.append(f"Relative difference: {self.added:.2g}.")
        if self.error_a is not None and self.error_b is not None:
            side = f"{self.nearer.upper()} is" if self.nearer else "Neither is"
            lines.append(
                f"{side} nearer the exact value: A is off by {self.error_a:.2g} and B by {self.error_b:.2g}."
            )
        return lines


@dataclass(frozen=True, kw_only=True)
class Tried:
    python: str
    torch: str
    changed: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Drift(VerdictResult):
    verdict: Verdict
    summary: str
    a: str
    b: str
    identical: bool
    first_difference: OpDiff | None
    first_beyond_rounding: OpDiff | None
    ops: tuple[OpDiff, ...]
    matched: int
    differing: int
    only_in_a: int
    only_in_b: int
    environment: dict[str, tuple[str | None, str | None]]
    notes: tuple[str, ...]
    first_changed: str | None = None
    tried: tuple[Tried, ...] = ()
    level: Level | None = None
    """For rounding: the loosest level that any op needed against its budget."""

    def remarks(self) -> list[str]:
        alone = [f"{n:,} only in {side}" for side, n in (("A", self.only_in_a), ("B", self.only_in_b)) if n]
        counts = ", ".join(
            [f"{self.matched:,} in both runs", f"{self.differing:,} of them differing", *alone]
        )
        lines = [*self.notes, f"Ops: {counts}.", f"A is {self.a}; B is {self.b}."]
        lines += [
            f"{name}: {a or 'not set'} in A, {b or 'not set'} in B."
            for name, (a, b) in self.environment.items()
            if a != b
        ]
        lines += [
            f"{t.python} (PyTorch {t.torch}): {'changed' if t.changed else 'unchanged'}." for t in self.tried
        ]
        if self.first_changed:
            lines.append(f"The first interpreter that changes is {self.first_changed}.")
        return lines

    def __str__(self) -> str:
        first, beyond = self.first_difference, self.first_beyond_rounding
        labels = {id(first): "First difference", id(beyond): "First beyond rounding"}
        if first is beyond:
            labels[id(first)] = "First difference, and beyond rounding"
        doubt = next((op for op in self.ops if op.verdict == Verdict.INCONCLUSIVE), None)
        labels.setdefault(id(doubt), "First in doubt")
        lines, others = [], []
        for op in self.ops:
            times = f", {op.count:,} times" * (op.count > 1)
            if id(op) in labels:
                lines.append(f"{labels[id(op)]}: {op.title} ({op.verdict}{times})")
                lines += [f"  {line}" for line in op.lines()]
            else:
                verdict = "" if op.verdict == Verdict.ROUNDING else f" ({op.verdict})"
                others.append((not verdict, f"Also: {HEADLINES[op.kind].format(op.title)}{verdict}{times}."))
        lines += [line for _, line in sorted(others, key=lambda other: other[0])[:_LISTED]]
        if len(others) > _LISTED:
            lines.append(
                f"... and {text.plural(len(others) - _LISTED, 'more op')}; --json and --html list them all."
            )
        return text.message(self._headline(), [*lines, *self.remarks()])
