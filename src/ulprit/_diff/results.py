"""The result of `ulprit diff`, and its text."""

from dataclasses import dataclass

from ulprit._results import text
from ulprit._results.base import VerdictResult
from ulprit._results.verdict import Verdict

# More than a screenful helps nobody; --json and --html list every tensor.
_LISTED = 12
_ESTIMATE = (
    "With no reference, the noise floor is an estimate from each tensor's dtype and scale; "
    "--rtol and --atol replace it."
)
_ORDER = {Verdict.BUG: 0, Verdict.INCONCLUSIVE: 1, Verdict.ROUNDING: 2}


@dataclass(frozen=True, kw_only=True)
class WorstValues:
    index: tuple[int, ...]
    """Negative where it counts from the end of an axis of unknown length."""
    a: float
    b: float
    allowed: float


@dataclass(frozen=True, kw_only=True)
class TensorDiff:
    name: str
    verdict: Verdict
    dtype: str | None = None
    """The format whose rounding was allowed for."""
    shape: tuple[int | None, ...] = ()
    compared: int = 0
    unseen: int | None = 0
    """How many values were not printed; None if the text does not say how many."""
    differing: int = 0
    outside: int = 0
    max_abs: float = 0.0
    rtol: float | None = None
    atol: float | None = None
    worst: WorstValues | None = None
    noise_around_zero: tuple[tuple[int, ...], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shape_text(self) -> str:
        return " x ".join("?" if n is None else str(n) for n in self.shape) or "scalar"

    @property
    def title(self) -> str:
        return f"{self.name or 'the tensor'} ({self.dtype + ', ' if self.dtype else ''}{self.shape_text})"

    @property
    def identical(self) -> bool:
        return self.verdict == Verdict.ROUNDING and not self.differing

    def lines(self) -> list[str]:
        lines = []
        if self.outside:
            lines.append(f"{self.outside:,} of {self.compared:,} values differ by more than the tolerance.")
        elif self.differing:
            lines.append(
                f"{self.differing:,} of {self.compared:,} values differ, by at most {self.max_abs:.3g}."
            )
        elif self.compared and self.unseen == 0:
            lines.append(f"The {self.compared:,} values compared agree.")
        if self.outside and self.worst:
            lines.append(
                f"Worst at {text.index_text(self.worst.index)}: {against(self.worst.a, self.worst.b)}, "
                f"allowed +-{self.worst.allowed:.2g}."
            )
        if self.differing and (self.rtol or self.atol):
            lines.append(f"Tolerance: rtol {self.rtol:.2g}, atol {self.atol:.2g}.")
        return [*lines, *self.notes]


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(VerdictResult):
    verdict: Verdict
    summary: str
    a: str
    b: str
    estimated: bool
    """Whether the tolerances are ulprit's estimates and not the user's."""
    tensors: tuple[TensorDiff, ...]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    notes: tuple[str, ...]

    def worst_first(self) -> list[TensorDiff]:
        return sorted(self.tensors, key=lambda tensor: (_ORDER[tensor.verdict], tensor.identical))

    def remarks(self, limit: int | None = None) -> list[str]:
        lines = []
        for path, names in ((self.a, self.only_in_a), (self.b, self.only_in_b)):
            if names:
                lines.append(f"Only in {path}: {text.listed([n or '(no name)' for n in names], limit)}.")
        lines += self.notes
        if self.estimated and any(tensor.differing and tensor.rtol for tensor in self.tensors):
            lines.append(_ESTIMATE)
        return lines

    def __str__(self) -> str:
        shown = [tensor for tensor in self.worst_first() if not tensor.identical or tensor.notes]
        lines = []
        for tensor in shown[:_LISTED]:
            lines += [f"{tensor.title}: {tensor.verdict}", *(f"  {line}" for line in tensor.lines())]
        if len(shown) > _LISTED:
            lines.append(f"... and {len(shown) - _LISTED:,} more tensors; --json and --html list them all.")
        if shown and (identical := len(self.tensors) - len(shown)):
            lines.append(f"No difference in {text.plural(identical, 'other tensor')}.")
        return text.message(self._headline(), [*lines, *self.remarks(_LISTED)])


def against(a: float, b: float) -> str:
    return " against ".join(text.apart(a, b))
