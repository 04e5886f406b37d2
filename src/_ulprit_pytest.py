"""The pytest entry point. It is outside the package, so a run that does not use ulprit never imports that."""

import importlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ulprit").addoption
    add("--ulprit-update", action="store_true", help="Write the goldens of the ulprit_golden fixture.")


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

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, object, object]:
        if any("ulprit_golden" in getattr(item, "fixturenames", ()) for item in items):
            self.part("golden")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # xdist's controller collects nothing, so a report is its first sign. A hook that is registered
        # during a call misses that call, and is given the report by hand.
        if hasattr(report, "ulprit_golden") and "golden" not in self._parts:
            manager = self._config.pluginmanager
            known = manager.get_plugins()
            self.part("golden")
            manager.subset_hook_caller("pytest_runtest_logreport", known)(report=report)


_LOADER = pytest.StashKey[_Loader]()


def pytest_configure(config: pytest.Config) -> None:
    loader = config.stash[_LOADER] = _Loader(config)
    config.pluginmanager.register(loader, "ulprit-loader")
    if config.getoption("ulprit_update"):
        loader.part("golden")


@pytest.fixture
def ulprit_golden(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Judges an output against a stored golden; --ulprit-update writes it."""
    yield from request.config.stash[_LOADER].part("golden").fixture(request)
