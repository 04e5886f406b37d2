"""What `probe` measured."""

from dataclasses import dataclass

from ulprit._results import text
from ulprit._results.base import PlainResult


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """The reduction at one row length."""

    length: int
    precision: int
    """The significant bits of the narrowest partial sum."""
    at_least: bool = False
    """No term was lost, so `precision` is only as many bits as the dtype's range can show."""
    lanes: int | None = None
    """How many running sums take terms in turn. None where there is no running sum, as in a tree."""
    blocks: int | None = None
    """Into how many consecutive stretches the row is cut, each with running sums of its own."""
    block_length: int | None = None
    single_row: bool = False
    """Measured with one row to a call, where a kernel may split the row over its threads."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Arithmetic(PlainResult):
    """How a reduction adds. A field is None where the experiments do not settle it."""

    dtype: str
    accumulator: str
    """The format of the narrowest partial sum; for a width that none has, the widest format within it."""
    precision: int
    at_least: bool
    rounding: str | None
    """nearest-even, nearest-away, toward-zero, away-from-zero, up, down, odd or stochastic."""
    lanes: int | None
    blocks: int | None
    """`lanes` and `blocks` are those of the longest row that shows `precision`."""
    flushes_subnormals: bool | None
    measurements: tuple[Measurement, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        flush = {True: "flushed to zero", False: "kept", None: "not measurable"}[self.flushes_subnormals]
        lines = [f"Rounding: {self.rounding or 'not measurable'}. Subnormals: {flush}."]
        lines += [*map(_line, self.measurements), *self.notes]
        return text.message(self._headline(), lines)

    def _headline(self) -> str:
        return f"{self.dtype} terms are added in {self.accumulator} ({_bits(self)})"


def _bits(found: Arithmetic | Measurement) -> str:
    return f"{'at least ' * found.at_least}{found.precision} bits"


def _line(found: Measurement) -> str:
    parts = [_bits(found)]
    if found.lanes:
        parts.append(f"{found.lanes} lanes" if found.lanes > 1 else "one running sum")
    if found.blocks and found.blocks > 1:
        parts.append(f"{found.blocks:,} blocks of {found.block_length:,}")
    return f"n = {found.length:,}{', one row to a call' * found.single_row}: {', '.join(parts)}"
