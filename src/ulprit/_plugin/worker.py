"""The pytest plugin of the process that `isolate` starts: it runs the tests that it is asked for."""

import faulthandler
import importlib
import json
import os
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from ulprit._plugin import isolate, summary
from ulprit._results import plain

_SETTINGS = json.loads(os.environ.pop(isolate.SETTINGS_VARIABLE))
# What the first pytest does for both, and what would keep the worker from running a test or make it wait.
_OPTIONS = {
    "ulprit_isolate": False,
    "ulprit_report": None,
    "numprocesses": 0,
    "looponfail": False,
    "verbose": -1,
    "runxfail": True,
    "lf": False,
    "stepwise": False,
    "usepdb": False,
    "trace": False,
    "log_file": os.devnull,
    "basetemp": os.path.join(_SETTINGS["folder"], "tmp"),
}


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    vars(config.option).update(_OPTIONS)
    config.args[:] = _SETTINGS["modules"]
    return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus() -> tuple[str, str, str]:
    """No progress letters: all that the worker prints is shown as the test's own output."""
    return "", "", ""


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> NoReturn:
    config = session.config
    gatherer: Any = config.pluginmanager.get_plugin(summary.NAME)
    tests = {(str(item.path), item.name): item for item in session.items}
    # Loading PyTorch must not count against the first test's time.
    importlib.import_module("ulprit._plugin.judge")
    faulthandler.enable()
    for descriptor in (_SETTINGS["requests"], _SETTINGS["replies"]):
        os.set_inheritable(descriptor, False)
    with open(_SETTINGS["requests"]) as requests, open(_SETTINGS["replies"], "w") as replies:
        print(json.dumps("ready"), file=replies, flush=True)
        for request in requests:
            path, name = json.loads(request)
            item = tests.get((path, name))
            reply = f"The worker process did not collect {name}. Is {path} the same in every process?"
            if item is not None:
                faulthandler.dump_traceback_later(config.getoption("ulprit_timeout"), exit=True)
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
                faulthandler.cancel_dump_traceback_later()
                reply = plain.to_plain(gatherer.outcomes[item.nodeid])
            print(json.dumps(reply), file=replies, flush=True)
    # Ending the session would let other plugins overwrite the first pytest's files.
    os._exit(0)
