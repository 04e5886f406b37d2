"""The pytest entry point. It is outside the package, so a run that does not use ulprit never imports that."""

import importlib
import inspect
import math
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ulprit").addoption
    add("--ulprit-stress", action="store_true", help="Search for an input on which each provider fails.")
    add(
        "--ulprit-tolerances",
        action="store_true",
        help="Compare providers with native under fixed tolerances.",
    )
    add(
        "--ulprit-also",
        action="append",
        metavar="FAMILY",
        help="Search a family that is off by default, too.",
    )
    add("--ulprit-seconds", type=float, metavar="SECONDS", help="The time limit of each search.")
    add(
        "--ulprit-strict", action="store_true", help="Count only the errors of native as written as rounding."
    )
    add(
        "--ulprit-resolution",
        type=float,
        metavar="R",
        help="A pass that could miss this relative error is inconclusive.",
    )
    add("--ulprit-no-diagnose", action="store_true", help="Report bugs sooner, without their causes.")
    add("--ulprit-seed", type=int, default=0, metavar="N", help="The seed of every op's inputs (default: 0).")
    add("--ulprit-device", metavar="DEVICE", help="The default device of input generators, such as cuda.")
    add("--ulprit-isolate", action="store_true", help="Run op tests in a worker process, with a time limit.")
    add(
        "--ulprit-timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="The time limit of one isolated test (default: 300).",
    )
    add("--ulprit-report", metavar="FILE", help="Write the results of op tests to a .json or .html file.")
    add("--ulprit-update", action="store_true", help="Write the goldens of the ulprit_golden fixture.")


def _has(value: object, *names: str) -> bool:
    """Runs no code of the value's, so that mocks and lazy modules are neither woken nor mistaken for ops."""
    return not issubclass(type(value), type) and all(
        inspect.getattr_static(value, name, _has) is not _has for name in names
    )


def _ops(namespace: dict[str, Any]) -> list[tuple[str, object]]:
    """(variable, op) for each op that a module defines or imports, ours or shaped like vLLM's."""
    found = []
    for variable, value in list(namespace.items()):
        # vLLM gives a provider its op's name, which then no longer stands for the op.
        op = value.op if _has(value, "impl_fn", "op") else value
        if _has(op, "impls", "generate_inputs", "get_tolerance"):
            found.append((variable, op))
    registered = getattr(sys.modules.get("ulprit._registry"), "OPS", {})
    found += [(name, op) for name, op in registered.items() if op._origin.namespace is namespace]
    distinct: dict[int, tuple[str, object]] = {}
    for variable, op in found:
        distinct.setdefault(id(op), (variable, op))
    return list(distinct.values())


class _Loader:
    """Installs a part of the plugin at the first sign that the run uses it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._parts: dict[str, Any] = {}

    def part(self, name: str) -> Any:
        if name not in self._parts:
            module = self._parts[name] = importlib.import_module(f"ulprit._plugin.{name}")
            module.install(self._config)
        return self._parts[name]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        # A module's doctests have a collector of their own, which is also a Module.
        if report.passed and type(collector).collect is pytest.Module.collect:
            assert isinstance(collector, pytest.Module)
            namespace = vars(collector.obj)
            if namespace.get("__test__", True) and (ops := _ops(namespace)):
                self.part("summary")
                report.result += self.part("collect").items(collector, ops)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        if any("ulprit_golden" in getattr(item, "fixturenames", ()) for item in items):
            self.part("golden")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # xdist's controller collects nothing, so a report is its first sign. A hook that is registered
        # during a call misses that call, and is given the report by hand.
        for sign, name in (("ulprit_golden", "golden"), ("ulprit_op", "summary")):
            if hasattr(report, sign) and name not in self._parts:
                manager = self._config.pluginmanager
                known = manager.get_plugins()
                self.part(name)
                manager.subset_hook_caller("pytest_runtest_logreport", known)(report=report)


_LOADER = pytest.StashKey[_Loader]()


def _validate(config: pytest.Config) -> None:
    if config.getoption("ulprit_stress") and config.getoption("ulprit_tolerances"):
        raise pytest.UsageError("--ulprit-stress uses derived budgets, so it excludes --ulprit-tolerances.")
    for flag in ("--ulprit-also", "--ulprit-seconds"):
        if config.getoption(flag) is not None and not config.getoption("ulprit_stress"):
            raise pytest.UsageError(f"{flag} needs --ulprit-stress.")
    resolution = config.getoption("ulprit_resolution")
    if config.getoption("ulprit_tolerances") and (
        config.getoption("ulprit_strict") or resolution is not None
    ):
        raise pytest.UsageError("--ulprit-tolerances excludes --ulprit-strict and --ulprit-resolution.")
    if resolution is not None and not 0 <= resolution < math.inf:
        raise pytest.UsageError("--ulprit-resolution must be a relative error from 0 up, such as 0.01.")
    for flag in ("--ulprit-timeout", "--ulprit-seconds"):
        if config.getoption(flag) is not None and not 0 < config.getoption(flag) < math.inf:
            raise pytest.UsageError(f"{flag} must be a number of seconds above zero.")
    if not 0 <= config.getoption("ulprit_seed") < 2**32:
        raise pytest.UsageError("--ulprit-seed must be from 0 to 2**32 - 1.")
    report = config.getoption("ulprit_report")
    if report is not None and not report.lower().endswith((".json", ".html", ".htm")):
        raise pytest.UsageError(
            f"--ulprit-report takes a file name that ends in .json or .html, not {report!r}."
        )


def pytest_configure(config: pytest.Config) -> None:
    _validate(config)
    config.addinivalue_line("markers", "ulprit: a test of one provider of an op, made by ulprit.")
    loader = config.stash[_LOADER] = _Loader(config)
    config.pluginmanager.register(loader, "ulprit-loader")
    if config.getoption("ulprit_update"):
        loader.part("golden")
    if config.getoption("ulprit_report"):
        loader.part("summary")


@pytest.fixture
def ulprit_golden(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Judges an output against a stored golden; --ulprit-update writes it."""
    yield from request.config.stash[_LOADER].part("golden").fixture(request)
