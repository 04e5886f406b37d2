"""Gathering outcomes from test reports, for the closing table and the report file."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ulprit._errors import UsageError
from ulprit._plugin.outcome import OUTCOME, CaseRecord, mode_of
from ulprit._registry.op import NATIVE
from ulprit._results import plain
from ulprit._results.suite import NOTHING_RAN, Case, Override, Suite
from ulprit._results.text import printable
from ulprit._runtime import files

NAME = "ulprit-summary"
_COLOURS = {"rounding": "green", "bug": "red", "error": "red", "inconclusive": "yellow", "skipped": "light"}


def install(config: pytest.Config) -> None:
    config.pluginmanager.register(Gatherer(config), NAME)


def settle(outcome: CaseRecord, report: pytest.TestReport) -> CaseRecord:
    """Adds what only pytest knows: a skip by a mark, an exception, a failed fixture, a dead process."""
    case = outcome.case
    xfailed = report.skipped and hasattr(report, "wasxfail")
    if case.failed or report.passed:
        return outcome
    # A strict xfail that passes is pytest's failure, and not the kernel's.
    if (report.failed or xfailed) and not (report.when == "call" and case.verdict):
        case = replace(case, verdict=None, error=True, message=report.longreprtext)
    elif report.skipped and not case.message and isinstance(report.longrepr, tuple):
        case = replace(case, message=report.longrepr[2].removeprefix("Skipped: "))
    return replace(outcome, case=case)


class Gatherer:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.outcomes: dict[str, CaseRecord] = {}
        self._uncollected = False
        self._suite: Suite | None = None
        self._written = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        # The setup report names the case, so that it is known even if the process then dies.
        if OUTCOME in item.stash and report.when != "teardown":
            report.ulprit_op = plain.to_plain(item.stash[OUTCOME])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "ulprit_op"):
            self.outcomes[report.nodeid] = plain.from_plain(CaseRecord, report.ulprit_op)
        if report.nodeid in self.outcomes:
            self.outcomes[report.nodeid] = settle(self.outcomes[report.nodeid], report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._uncollected |= report.failed

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        config = self._config
        if hasattr(config, "workerinput") or config.getoption("collectonly") or config.getoption("setuponly"):
            return
        outcomes = sorted(self.outcomes.values(), key=lambda o: (o.case.test.partition("::")[0], o.order))
        stopped = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        self._suite = suite = Suite(
            mode=mode_of(config),
            cases=tuple(outcome.case for outcome in outcomes),
            overrides=_overrides(outcomes),
            complete=not (stopped or session.shouldfail or self._uncollected),
        )
        if name := config.getoption("ulprit_report"):
            path = config.invocation_params.dir / Path(name).expanduser()
            try:
                _write(suite, path)
                self._written = f"Report: {path}"
            except (OSError, UsageError) as error:
                self._written = f"The report could not be written to {path}: {error}"
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        suite = self._suite
        if suite is None or not (suite.cases or self._written):
            return
        terminalreporter.section(f"ulprit: {suite.mode}")
        for row in _table(suite):
            for text, status in row:
                terminalreporter.write(text, **({_COLOURS[status]: True} if status else {}))
            terminalreporter.write("\n")
        for line in [*_remarks(suite), *filter(None, [self._written])]:
            terminalreporter.write_line(printable(line))


def _overrides(outcomes: Sequence[CaseRecord]) -> tuple[Override, ...]:
    """An override is too tight if any test says so, and too loose if none needs it."""
    needed = {(outcome.case.op, dtype) for outcome in outcomes for dtype in outcome.needed}
    chosen: dict[tuple[str, str], Override] = {}
    for override in (override for outcome in outcomes for override in outcome.overrides):
        key = override.op, override.dtype
        if override.finding == "tight" and (key not in chosen or chosen[key].finding == "loose"):
            chosen[key] = override
        elif key not in needed:
            chosen.setdefault(key, override)
    return tuple(chosen.values())


def _write(suite: Suite, path: Path) -> None:
    if path.suffix.lower() == ".json":
        files.write(path, plain.to_json(suite.to_dict()) + "\n")
    else:
        from ulprit import _html

        _html.write_suite(suite, path)


def _table(suite: Suite) -> Iterator[list[tuple[str, str]]]:
    """Rows of (padded text, status)."""

    def cell(case: Case | None) -> tuple[str, str]:
        return ("-", "") if case is None else (suite.label(case), case.status)

    dtypes = suite.dtypes
    rows = [[(title, "") for title in ("op", "provider", *dtypes)]] if suite.cases else []
    for names, cases in suite.matrix().items():
        rows.append([(printable(name), "") for name in names] + [cell(cases.get(dtype)) for dtype in dtypes])
    widths = [max(len(text) for text, _ in column) + 2 for column in zip(*rows, strict=True)]
    for row in rows:
        yield [
            (text.ljust(width), status) for (text, status), width in zip(row, [*widths[:-1], 0], strict=True)
        ]


def _remarks(suite: Suite) -> Iterator[str]:
    if not suite.cases:
        yield f"{NOTHING_RAN.capitalize()}: no op was tested."
    for op in dict.fromkeys(case.op for case in suite.cases):
        cases = [case for case in suite.cases if case.op == op]
        judged = {case.provider for case in cases if case.verdict is not None}
        if not judged:
            yield f"{op}: {NOTHING_RAN}."
        elif judged == {NATIVE} and any(case.provider != NATIVE for case in cases):
            yield f"{op}: {NOTHING_RAN} but native."
    yield from (override.message for override in suite.overrides)
