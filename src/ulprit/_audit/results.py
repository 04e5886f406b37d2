"""What an audit found, as frozen data and as text."""

from dataclasses import dataclass

from ulprit._results import text
from ulprit._results.base import VerdictResult
from ulprit._results.verdict import Cause, Level, Verdict


@dataclass(frozen=True, kw_only=True)
class Example:
    """One element of an op's result. `exact` is float64's value on the same inputs; a draw has none."""

    index: tuple[int, ...]
    got: float
    exact: float | None = None
    inputs: tuple[float, ...] = ()
    """For an elementwise op: the operands that gave it."""

    def __str__(self) -> str:
        got, exact = text.apart(self.got, self.got if self.exact is None else self.exact)
        where = f"At {text.index_text(self.index)}: got" if self.index else "Got"
        truth = "" if self.exact is None else f", exact {exact}"
        source = f", from {' and '.join(f'{x:.5g}' for x in self.inputs)}" if self.inputs else ""
        return f"{where} {got}{truth}{source}."


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One kind of loss at one op of one line in one module, however often it happened."""

    cause: Cause | None
    """None only for an op outside its budget whose errors fit no known cause."""
    op: str
    location: str
    """The innermost line outside PyTorch, as "file.py:12". For a backward op, that of its forward op."""
    caller: str | None
    """If `location` is in an installed package: the line of your own that led there."""
    module: str | None
    backward: bool
    dtype: str
    summary: str
    count: int
    """The calls in which it happened."""
    elements: int
    """The elements that it hit, over all those calls."""
    example: Example
    fix: str
    origin: "Finding | None" = None
    """The earlier finding that this one follows from."""

    @property
    def place(self) -> str:
        module = f" in module {self.module}" if self.module else ""
        return f"{self.location}{module}{', backward' * self.backward}"

    @property
    def title(self) -> str:
        return f"{self.cause or 'outside the budget'}: {self.op} ({self.dtype}) at {self.place}"

    def _lines(self) -> list[str]:
        lines = [
            self.summary,
            f"{self.example} {text.plural(self.elements, 'element')} in {text.plural(self.count, 'call')}.",
        ]
        if self.caller:
            lines.append(f"Reached from {self.caller}.")
        if self.origin:
            lines.append(f"Origin: {self.origin.op} at {self.origin.place}.")
        return lines if self.origin and self.origin.fix == self.fix else [*lines, f"Fix: {self.fix}"]

    def __str__(self) -> str:
        return "\n  ".join(map(text.printable, [self.title, *self._lines()]))


@dataclass(frozen=True, kw_only=True)
class Unjudged:
    """An op that could not be judged, with the first place where that happened."""

    op: str
    reason: str
    count: int
    location: str
    module: str | None

    def __str__(self) -> str:
        module = f" in module {self.module}" if self.module else ""
        return (
            f"{self.op}, {text.plural(self.count, 'call')}, first at {self.location}{module}: {self.reason}"
        )


@dataclass(frozen=True, kw_only=True)
class Headroom:
    """How the results of one module's own ops would fit a narrower format, unscaled."""

    module: str | None
    backward: bool
    largest: float
    """The largest finite size, masks left out."""
    float16: float
    """The format's largest value over `largest`: below 1, it overflows."""
    float8_e4m3fn: float
    float8_e5m2: float
    flushed_float16: float
    """The share of the nonzero values that would become zero."""
    flushed_float8_e4m3fn: float


HEADROOM_HEADER = ("Module", "Largest", "float16", "e4m3fn", "e5m2", "Flushed in float16", "in e4m3fn")


def headroom_cells(row: Headroom) -> tuple[str, ...]:
    factors = (f"{x:.3g}x" for x in (row.float16, row.float8_e4m3fn, row.float8_e5m2))
    shares = (f"{x:.1%}" for x in (row.flushed_float16, row.flushed_float8_e4m3fn))
    return (
        (row.module or "(no module)") + ", backward" * row.backward,
        f"{row.largest:.4g}",
        *factors,
        *shares,
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def _indented(lines: list[str]) -> str:
    return "\n".join(f"  {text.printable(line)}" for line in lines)


def _families(findings: tuple[Finding, ...]) -> list[list[Finding]]:
    """Findings that differ only in their module, as in the layers of one model, are told once."""
    families: dict[object, list[Finding]] = {}
    for f in findings:
        key = f.cause, f.op, f.location, f.backward, f.dtype, f.fix, f.origin and f.origin.location
        families.setdefault(key, []).append(f)
    return list(families.values())


@dataclass(frozen=True, kw_only=True)
class ScriptEnd:
    """How the script of `ulprit audit` ended."""

    status: int
    error: str | None
    """The exception that it raised, as Python prints it below the traceback."""

    def __str__(self) -> str:
        raised = f" ({self.error.splitlines()[0]})" if self.error else ""
        return f"the script exited with status {self.status}{raised}"


@dataclass(frozen=True, kw_only=True, repr=False)
class AuditResult(VerdictResult):
    verdict: Verdict
    summary: str
    findings: tuple[Finding, ...]
    judged: int
    unjudged: tuple[Unjudged, ...]
    headroom: tuple[Headroom, ...]
    notes: tuple[str, ...]
    ranges_only: bool
    script: ScriptEnd | None
    level: Level | None
    """For a pass: the loosest level of rounding that any op needed."""

    def __str__(self) -> str:
        blocks = [text.printable(self._headline())]
        for first, *others in _families(self.findings):
            also = ", ".join(dict.fromkeys(f.module or "(no module)" for f in others))
            blocks.append(_indented(str(first).splitlines() + [f"  Also in {also}."] * bool(also)))
        if self.unjudged:
            blocks.append(_indented(["Not judged:", *(f"  {item}" for item in self.unjudged)]))
        if self.ranges_only and self.headroom:
            table = _table([HEADROOM_HEADER, *map(headroom_cells, self.headroom)])
            blocks.append(_indented(["Headroom, the least first:", *table]))
        if self.notes:
            blocks.append(_indented(list(self.notes)))
        return "\n\n".join(blocks)
