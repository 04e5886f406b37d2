"""Running op tests in a worker process, so that a crash or a hang fails one test.

The worker is a second pytest with the same arguments, and not a fork, which a GPU context does not survive.
It is sent node ids and answers with outcomes, one line of JSON each.
"""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ulprit._plugin.outcome import OUTCOME, CaseRecord
from ulprit._results import plain
from ulprit._results.verdict import Verdict
from ulprit._runtime import processes

NAME = "ulprit-isolate"
SETTINGS_VARIABLE = "_ULPRIT_WORKER"
# Importing and collecting do not count against a test's limit, and may build extensions.
STARTUP_SECONDS = 600
# The worker ends itself at the limit, to show where it was. It gets this much longer to do so.
GRACE_SECONDS = 5
# A kernel's own children may hold the pipe open after the worker dies, so the process is polled too.
POLL_SECONDS = 0.1
LOG_TAIL = 8000
# The frames of a Python stack dump that come after the test's own: pytest's, and a list of extension modules.
_NOISE = re.compile(r'^(  File "(<|.*/(_pytest|pluggy)/)|Extension modules: ).*\n?', re.MULTILINE)

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import pytest; "
    "sys.exit(pytest.main(['-p', 'ulprit._plugin.worker', '-s', *sys.argv[2:]]))"
)


class _Worker:
    def __init__(self, config: pytest.Config, modules: list[str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="ulprit-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "log")
        self._logged = 0
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        settings = {"requests": requests, "replies": replies, "modules": modules, "folder": self._folder.name}
        paths = json.dumps([str(path) for path in sys.path])
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, paths, *map(str, config.invocation_params.args)],
                cwd=config.invocation_params.dir,
                env={**os.environ, SETTINGS_VARIABLE: json.dumps(settings)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(requests, replies),
                start_new_session=True,
            )
        os.close(requests)
        os.close(replies)

    def send(self, request: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._requests, json.dumps(request).encode() + b"\n")

    def receive(self, seconds: float) -> Any:
        """The next reply, or None if the worker died or took too long."""
        deadline, received = time.monotonic() + seconds, b""
        while time.monotonic() < deadline:
            alive = self.process.poll() is None
            ready = select.select([self._replies], [], [], POLL_SECONDS)[0]
            chunk = os.read(self._replies, 1 << 16) if ready else b""
            received += chunk
            if received.endswith(b"\n"):
                return json.loads(received)
            if not chunk and not alive:
                break
            if ready and not chunk:
                time.sleep(POLL_SECONDS)
        return None

    def output(self) -> str:
        """What it has printed since this was last asked."""
        with self._log.open("rb") as log:
            log.seek(self._logged)
            printed = log.read()
        self._logged += len(printed)
        return printed.decode(errors="replace")

    def ending(self) -> str:
        status = self.process.poll()
        return "did not answer" if status is None else processes.ending(status)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._requests)
        os.close(self._replies)
        self._folder.cleanup()


class Supervisor:
    """Keeps one worker for as long as its tests pass."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._worker: _Worker | None = None
        self.modules: dict[str, None] = {}
        """Every module with ops, since one may attach providers to another's op."""

    def run(self, item: pytest.Item) -> CaseRecord:
        outcome = None
        try:
            outcome = self._ask(item)
            return outcome
        finally:
            # A faulty kernel may have spoilt memory or the device, and must not fail the next test too.
            if outcome is None or outcome.case.failed:
                self.pytest_unconfigure()

    def _ask(self, item: pytest.Item) -> CaseRecord:
        case = item.stash[OUTCOME].case
        if self._worker is None:
            worker = self._worker = _Worker(self._config, list(self.modules))
            ready, printed = worker.receive(STARTUP_SECONDS), worker.output()
            if ready is None:
                message = f"The worker process {worker.ending()} before any test.\n\n{printed[-LOG_TAIL:]}"
                return CaseRecord(case=replace(case, error=True, message=message))
        worker, limit = self._worker, self._config.getoption("ulprit_timeout")
        start = time.monotonic()
        worker.send([str(item.path), item.name])
        reply, printed = worker.receive(limit + GRACE_SECONDS), worker.output()
        if isinstance(reply, str):
            return CaseRecord(case=replace(case, error=True, message=reply))
        if reply is not None:
            sys.stdout.write(printed)
            return plain.from_plain(CaseRecord, reply)
        if time.monotonic() - start >= limit:
            verdict, what = (
                Verdict.INCONCLUSIVE,
                f"the test did not end within {limit:g} s (--ulprit-timeout)",
            )
        elif not processes.ended_itself(worker.process.poll() or 0):
            verdict, what = Verdict.INCONCLUSIVE, f"the worker process {worker.ending()}, from outside"
        else:
            verdict, what = Verdict.BUG, f"the worker process crashed: it {worker.ending()}"
        message = f"{verdict}: {what}\n\n{_NOISE.sub('', printed)[-LOG_TAIL:]}".rstrip()
        return CaseRecord(case=replace(case, verdict=verdict, message=message))

    def pytest_unconfigure(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()
