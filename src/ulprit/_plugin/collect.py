"""Ops in a test module become tests: one for each provider and dtype."""

import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import pytest

from ulprit._errors import UsageError
from ulprit._plugin import isolate
from ulprit._plugin.flags import Flags
from ulprit._plugin.outcome import OUTCOME, CaseRecord, mode_of
from ulprit._registry import settings
from ulprit._results.suite import Case

_JUDGE = pytest.StashKey[Any]()


def install(config: pytest.Config) -> None:
    if config.getoption("ulprit_isolate"):
        config.pluginmanager.register(isolate.Supervisor(config), isolate.NAME)


def _judge(config: pytest.Config) -> Any:
    """Made by the first test that runs, since it loads PyTorch."""
    from ulprit._plugin.judge import CaseJudge

    return config.stash.setdefault(_JUDGE, CaseJudge(mode_of(config), Flags.of(config)))


def _escape(name: str) -> str:
    """Keeps a name from being read as the punctuation of a node id."""
    return re.sub(r"[\[\]:%\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", name)


def _from_user_code(traceback: TracebackType | None) -> TracebackType | None:
    """Leaves out ulprit's frames, unless the error is its own."""
    rest = traceback
    while rest is not None and rest.tb_frame.f_globals.get("__name__", "").startswith("ulprit."):
        rest = rest.tb_next
    return rest or traceback


def _command(item: pytest.Item) -> str:
    """Runs this test again on the same inputs, from the folder in which pytest was started."""
    config = item.config
    test = f"{os.path.relpath(item.path, config.invocation_params.dir)}::{item.name}"
    return shlex.join(["pytest", test, *Flags.of(config).words()])


def _conclude(item: pytest.Item, outcome: CaseRecord) -> None:
    case = replace(outcome.case, test=item.nodeid, reproducer=_command(item) if outcome.case.failed else None)
    item.stash[OUTCOME] = replace(outcome, case=case, order=item.stash[OUTCOME].order)
    if case.failed:
        pytest.fail(case.message, pytrace=False)
    if case.verdict is None:
        pytest.skip(case.message)


class _Located(pytest.Item):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class IsolatedTest(_Located):
    """Stands for a test that the worker runs, with its fixtures."""

    def runtest(self) -> None:
        supervisor: Any = self.config.pluginmanager.get_plugin(isolate.NAME)
        _conclude(self, supervisor.run(self))


class OpTest(_Located, pytest.Function):
    pass


class BrokenOp(_Located):
    """An op that cannot say what its tests are."""

    def runtest(self) -> None:
        _conclude(self, self.stash[OUTCOME])


def _test(module: pytest.Module, op: Any, case: Case) -> pytest.Item:
    config = module.config
    name = f"{_escape(case.op)}[{_escape(case.provider)}-{case.dtype}]"

    def run(request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        named = request.node.stash[OUTCOME].case
        try:
            outcome = _judge(config)(op, named)
        except UsageError as error:
            outcome = CaseRecord(case=replace(named, error=True, message=str(error)))
        except Exception as error:
            raise error.with_traceback(_from_user_code(error.__traceback__))  # noqa: B904
        if outcome.device_died:
            request.session.shouldstop = (
                f"{name} left the device unusable; --ulprit-isolate goes on after that"
            )
        _conclude(request.node, outcome)

    item: pytest.Item
    if config.getoption("ulprit_isolate"):
        item = IsolatedTest.from_parent(module, name=name)
    else:
        item = OpTest.from_parent(module, name=name, callobj=run)
    if not op.impls[case.provider].supported:
        item.add_marker(pytest.mark.skip(reason=f"{case.provider} is not supported on this machine"))
    return item


def items(module: pytest.Module, ops: Iterable[tuple[str, Any]]) -> list[pytest.Item]:
    """The tests of (variable, op) pairs. Those of one op and dtype are adjacent, to share a budget."""
    found: list[tuple[pytest.Item, Case]] = []
    for variable, op in ops:
        name = str(getattr(op, "name", variable))
        try:
            dtypes = settings.dtype_names(getattr(op, "dtypes", None))
        except UsageError as error:
            case = Case(op=name, provider="", dtype="", error=True, message=str(error))
            found.append((BrokenOp.from_parent(module, name=_escape(name)), case))
            continue
        cases = [Case(op=name, provider=provider, dtype=dtype) for dtype in dtypes for provider in op.impls]
        found += [(_test(module, op, case), case) for case in cases]
    for order, (item, case) in enumerate(found):
        item.add_marker("ulprit")
        item.stash[OUTCOME] = CaseRecord(case=replace(case, test=item.nodeid), order=order)
    supervisor: Any = module.config.pluginmanager.get_plugin(isolate.NAME)
    if supervisor is not None:
        supervisor.modules[str(module.path)] = None
    return [item for item, _ in found]
