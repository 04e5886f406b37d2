"""The results of a pytest run over registered ops."""

from dataclasses import dataclass
from typing import Any, Literal

from ulprit._results.base import PlainResult
from ulprit._results.report import Report
from ulprit._results.verdict import Level, Verdict, worst

Mode = Literal["check", "stress", "tolerances"]
NOTHING_RAN = "nothing ran"


@dataclass(frozen=True, kw_only=True)
class Case:
    """One test: a provider of an op in one dtype."""

    op: str
    provider: str
    dtype: str
    verdict: Verdict | None = None
    """None where nothing was judged: the case was skipped, or `error` is set."""
    error: bool = False
    """The test could not be run: the op is declared wrongly, or one of its functions raised."""
    message: str = ""
    """Why the case failed or was skipped."""
    inputs: tuple[str, ...] = ()
    """The sizes that were judged. On a failure, the last is the one in `report`."""
    report: Report | None = None
    reproducer: str | None = None
    test: str = ""
    """pytest's node id."""

    @property
    def status(self) -> str:
        return "error" if self.error else self.verdict or "skipped"

    @property
    def failed(self) -> bool:
        return self.error or self.verdict not in (None, Verdict.ROUNDING)


@dataclass(frozen=True, kw_only=True)
class Override:
    """An overridden tolerance that does not suit its op."""

    op: str
    dtype: str
    atol: float
    rtol: float
    finding: Literal["loose", "tight"]
    message: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Suite(PlainResult):
    mode: Mode
    cases: tuple[Case, ...]
    overrides: tuple[Override, ...] = ()
    complete: bool = True
    """False where the run was cut short, or a test module could not be collected."""

    _DERIVED = ("verdict", "untested")

    def _headline(self) -> str:
        return f"{self.verdict}: {self.summary}"

    @property
    def untested(self) -> tuple[str, ...]:
        """The ops of which no case was judged."""
        judged = {case.op for case in self.cases if case.verdict is not None}
        return tuple(dict.fromkeys(case.op for case in self.cases if case.op not in judged))

    @property
    def verdict(self) -> Verdict:
        doubt = bool(self.untested) or not self.complete or any(case.error for case in self.cases)
        judged = [case.verdict for case in self.cases if case.verdict is not None]
        return worst(judged + [Verdict.INCONCLUSIVE] * doubt)

    @property
    def summary(self) -> str:
        statuses = [case.status for case in self.cases]
        order = ("bug", "inconclusive", "error", "rounding", "skipped")
        counts = ", ".join(f"{statuses.count(s)} {self._word(s)}" for s in order if s in statuses)
        untested = f"; {NOTHING_RAN} for {', '.join(self.untested)}" if self.untested else ""
        counts = counts and f"{len(statuses)} test{'s' * (len(statuses) > 1)}: {counts}"
        return (counts or NOTHING_RAN) + untested + ("" if self.complete else "; the run is incomplete")

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(case.dtype for case in self.cases if case.dtype))

    def _word(self, status: str) -> str:
        """A fixed tolerance says nothing about rounding."""
        fixed = {"rounding": "close", "bug": "not close"} if self.mode == "tolerances" else {}
        return fixed.get(status, status)

    def label(self, case: Case) -> str:
        """The status, with the likeliest cause of a failure, or a pass's level if that is the second."""
        report = case.report
        details = (
            () if report is None else [Level.WORKING] if report.level == Level.WORKING else report.causes
        )
        return self._word(case.status) + (f": {details[0]}" if details else "")

    def matrix(self) -> dict[tuple[str, str], dict[str, Case]]:
        """(op, provider) -> dtype -> case. Where two modules test the same op, a failure shows."""
        rows: dict[tuple[str, str], dict[str, Case]] = {}
        for case in self.cases:
            row = rows.setdefault((case.op, case.provider), {})
            shown = row.setdefault(case.dtype, case)
            row[case.dtype] = max(shown, case, key=lambda c: (c.failed, c.verdict is not None))
        return rows

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        for case, row in zip(self.cases, data["cases"], strict=True):
            row["report"] = None if case.report is None else case.report.to_dict()
        return data
