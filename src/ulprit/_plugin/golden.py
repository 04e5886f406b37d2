"""The `ulprit_golden` fixture, and the closing list of goldens that were written or are unused.

Each golden is a file of its own, so workers never share one. They tell the controller what they used
through an attribute of their reports.
"""

import hashlib
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.report import Report, deliver

FOLDER = "ulprit_goldens"
_SUFFIX = ".safetensors"
_USES = pytest.StashKey[list[dict[str, Any]]]()
# With a hash, a golden's own name and the suffix, this stays within the 255 bytes of a file's name.
_LONGEST = 80


def _file_safe(name: str, *, plain: str) -> str:
    """A hash keeps names apart that differ only in what was dropped, or in their case."""
    if len(name) <= _LONGEST and re.fullmatch(plain, name, re.ASCII):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', name).strip('-.')[:_LONGEST]}-{digest}"


def _owner(nodeid: str) -> str:
    """The start of the file names of one test's goldens."""
    # xdist's loadgroup appends "@group".
    name = re.sub(r"@[^\]]*$", "", nodeid.partition("::")[2])
    return _file_safe(name.replace("::", "."), plain=r"(\w+\.)*[a-z0-9_]+")


def _folder(module: Path) -> Path:
    return module.parent / FOLDER / module.stem


class _Fixture:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._uses = item.stash[_USES] = []
        self._unnamed = 0

    def _path(self, name: str | None) -> Path:
        if name is None:
            self._unnamed += 1
            tail = f"+{self._unnamed}" if self._unnamed > 1 else ""
        elif isinstance(name, str) and name:
            tail = f"+{_file_safe(name, plain='[a-z_][a-z0-9_]*')}"
        else:
            raise UsageError(f"A golden's name is a string that is not empty, not {name!r}.")
        path = _folder(self._item.path) / f"{_owner(self._item.nodeid)}{tail}{_SUFFIX}"
        if any(use["file"] == path.name for use in self._uses):
            raise UsageError(f"This test already has a golden named {name!r}. Give each its own name.")
        return path

    def __call__(
        self,
        value: Any,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        reference: Any = None,
        name: str | None = None,
        contract: Contract | None = None,
        seed: int = 0,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> Report:
        """Judge a function on its stored inputs, or a bare array, against this test's golden."""
        __tracebackhide__ = True
        from ulprit._goldens import subjects

        subject = subjects.of(
            value, args, kwargs, reference=reference, contract=contract, seed=seed, rtol=rtol, atol=atol
        )
        path = self._path(name)
        use: dict[str, Any] = {"file": path.name}
        self._uses.append(use)
        if self._item.config.getoption("ulprit_update"):
            use["written"] = subject.store(path)
        elif not path.exists():
            pytest.fail(
                f"There is no golden at {path}. Run pytest --ulprit-update to write it.", pytrace=False
            )
        report, use["other_inputs"] = subject.judge(path)
        return deliver(report, raise_exception=True)


def fixture(request: pytest.FixtureRequest) -> Iterator[_Fixture]:
    yield _Fixture(request.node)


@dataclass
class _Module:
    path: Path
    passed: dict[str, bool] = field(default_factory=dict)
    """By owner. A test that did not pass may not have come to its goldens."""
    uses: dict[str, dict[str, Any]] = field(default_factory=dict)


class _GoldenUses:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._modules: dict[str, _Module] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if _USES in item.stash:
            report.ulprit_golden = {"module": str(item.path), "uses": list(item.stash[_USES])}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        file = report.nodeid.partition("::")[0]
        module = self._modules.setdefault(file, _Module(self._config.rootpath / file))
        owner = _owner(report.nodeid)
        if report.when == "call" or not report.passed:
            module.passed[owner] = module.passed.get(owner, True) and report.passed
        if data := getattr(report, "ulprit_golden", None):
            # An id does not give the path of a module outside the root, nor a worker on another machine ours.
            module.path = module.path if module.path.is_file() else Path(data["module"])
            module.uses.update({use["file"]: use for use in data["uses"]})

    def _ran_every_test(self, reporter: pytest.TerminalReporter, status: int) -> bool:
        option = self._config.getoption
        chosen = any(option(name, None) for name in ("keyword", "markexpr", "deselect", "lf", "stepwise"))
        stopped = status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or (
            status and option("maxfail")
        )
        named = any("::" in argument for argument in self._config.args)
        return not (chosen or stopped or named or reporter.stats.get("deselected"))

    def _unused(self, every_test: bool) -> list[Path]:
        unused = set()
        for module in self._modules.values():
            for path in _folder(module.path).glob(f"*{_SUFFIX}"):
                if path.name not in module.uses and module.passed.get(
                    path.stem.partition("+")[0], every_test
                ):
                    unused.add(path)
        for parent in {module.path.parent for module in self._modules.values()}:
            orphans = parent.glob(f"{FOLDER}/*/*{_SUFFIX}")
            unused.update(path for path in orphans if not (parent / f"{path.parent.name}.py").exists())
        return sorted(unused)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
        uses = sorted(
            (_folder(m.path) / file, use) for m in self._modules.values() for file, use in m.uses.items()
        )
        groups = {
            "written": [path for path, use in uses if use.get("written")],
            "judged on its stored inputs, which differ from the test's": [
                path for path, use in uses if use.get("other_inputs")
            ],
            "unused": self._unused(self._ran_every_test(terminalreporter, exitstatus)),
        }
        if any(groups.values()):
            terminalreporter.section("ulprit goldens")
        here = self._config.invocation_params.dir
        for label, paths in groups.items():
            for path in paths:
                terminalreporter.line(
                    f"{label}: {path.relative_to(here) if path.is_relative_to(here) else path}"
                )


def install(config: pytest.Config) -> None:
    config.pluginmanager.register(_GoldenUses(config), "ulprit-goldens")
