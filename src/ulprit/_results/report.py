"""The report of `check`, `stress`, `check_model`, `Budget.judge` and `check_sampler`."""

import os
from dataclasses import dataclass, field

from ulprit._results import report_text
from ulprit._results.base import VerdictResult
from ulprit._results.model import ModelFacts
from ulprit._results.verdict import Cause, Level, Verdict


@dataclass(frozen=True, kw_only=True)
class Element:
    """One output element. `allowed` is the furthest that an honest kernel may be from `exact`."""

    index: tuple[int, ...]
    got: float
    exact: float
    allowed: float


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """A cause, with the experiment that points to it."""

    cause: Cause
    evidence: str
    fix: str
    location: str | None = None
    """The line of the reference where it happens, as "file.py:12"."""
    contract: str | None = None
    """The contract that would permit it, as source text."""
    _argument: str | None = field(default=None, repr=False)
    """The label of the argument that it lies in."""


@dataclass(frozen=True, kw_only=True)
class Output:
    """The judgement of one output, or of one argument that is changed in place."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    """Why the verdict is not "rounding", a sentence each."""
    outside: int = 0
    """How many elements are outside the budget."""
    worst: Element | None = None
    rms: float | None = None
    """The root mean square of the errors, in standard errors of an honest kernel."""
    bias: float | None = None
    """The mean error in the same units; negative is toward zero."""
    resolution: float | None = None
    """The smallest relative error of the whole output that this check would have seen."""
    reference_verdict: Verdict | None = None
    """How the reference's own run in its real dtypes fares under the same budget."""
    reference_outside: int | None = None
    heat_map: tuple[tuple[float, ...], ...] = ()
    """For a failure: the largest error / allowed in each tile of the output, seen as (rows, last axis)."""
    ulp_histogram: tuple[tuple[str, int], ...] = ()
    """For a failure: (label, count) of the errors in ULPs of the output's format."""
    level: Level | None = None
    """For a pass: the level of rounding that it needed. The figures above are against that level's budget."""
    _parameter: str | None = None
    """What the reference calls the argument that `name` gives by position."""


@dataclass(frozen=True, kw_only=True)
class Search:
    """What `stress` tried and found."""

    seed: int
    judged: int
    covered: tuple[str, ...]
    skipped: tuple[tuple[str, str], ...] = ()
    """(input, why) for each input that could not be judged."""
    failing_input: str | None = None
    cliff: str | None = None
    reproducer: str | None = None
    """Source text that shows the failure again."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(VerdictResult):
    """A verdict and its grounds. `str(report)` is the message for people."""

    verdict: Verdict
    summary: str
    """The headline, which follows the verdict."""
    outputs: tuple[Output, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    notes: tuple[str, ...] = ()
    """Further facts, a sentence each."""
    search: Search | None = None
    draws: int | None = None
    """For a sampler: how many draws were tested."""
    rarest_fault: float | None = None
    """For a sampler: the lowest rate of impossible draws that would have been seen."""
    level: Level | None = None
    """For a pass against a budget: the loosest level of rounding that any output needed."""
    layers: tuple[str, ...] = ()
    """For a model: the paths of the modules at fault, in the order of execution."""
    _model: ModelFacts | None = None

    _DERIVED = ("ok", "causes")

    @property
    def causes(self) -> tuple[Cause, ...]:
        """Likeliest first; empty where the evidence names none."""
        return tuple(dict.fromkeys(diagnosis.cause for diagnosis in self.diagnoses))

    def __str__(self) -> str:
        return report_text.render(self)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained page."""
        from ulprit import _html

        _html.write_report(self, path)

    def _repr_html_(self) -> str:
        from ulprit import _html

        return _html.report_fragment(self)


class CheckError(AssertionError):
    """The verdict is "bug" or "inconclusive". `report` holds the grounds."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[type["CheckError"], tuple[Report]]:
        return type(self), (self.report,)


def deliver(report: Report, raise_exception: bool) -> Report:
    __tracebackhide__ = True
    if raise_exception and not report.ok:
        raise CheckError(report)
    return report
