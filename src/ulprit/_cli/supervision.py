"""Runs a command in a child process, so that there is a report even if a kernel ends that process.

The child is started afresh, since neither a GPU's context nor OpenMP survives a fork.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ulprit._cli import dispatch
from ulprit._errors import UsageError
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._runtime import processes

_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from ulprit._cli import supervision; supervision.serve()"
_PR_SET_PDEATHSIG = 1
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass
class Journal:
    """How far a command has come."""

    path: Path | None = None
    """Where each change is written, for the parent."""
    reports: dict[str, Report] = field(default_factory=dict)
    dtype: str = ""
    arguments: str | None = None
    """Those of the kernel's latest call, in words."""
    in_kernel: bool = False
    status: int | None = None
    """The exit status, once all is printed."""

    def note(self, **changes: object) -> None:
        vars(self).update(changes)
        if self.path is not None:
            # The process may die at any moment, so the file is replaced whole.
            draft = self.path.with_suffix(".new")
            draft.write_bytes(pickle.dumps(self))
            draft.replace(self.path)

    def note_end(self, how: str, by_itself: bool = True, place: str | None = None) -> None:
        """Gives the current dtype its report. `how` completes "The process"."""
        places = [f"Python was at {place}."] * (place is not None)
        if self.arguments is None:
            advice = 'If that is a script\'s own work, put it under if __name__ == "__main__".'
            sentences = [f"Before the kernel was called, the process {how}.", *places, *[advice] * by_itself]
            raise UsageError(" ".join(sentences))
        notes = [f"The kernel's latest arguments: {self.arguments}.", *places]
        verdict, summary = Verdict.INCONCLUSIVE, f"the process {how}"
        if not by_itself:
            notes.append("That signal came from outside. The system sends signal 9 when memory runs out.")
        elif self.in_kernel:
            verdict, summary = Verdict.BUG, f"the kernel ends the process, which {how}"
        else:
            notes.append(
                "The kernel was not running. Either an earlier call of it spoilt memory, "
                "or the reference or the input generator is at fault."
            )
        self.reports.setdefault(self.dtype, Report(verdict=verdict, summary=summary, notes=tuple(notes)))


Work = Callable[[argparse.Namespace, Journal], int]


def serve() -> None:
    """The child's main function."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    folder = Path(sys.argv[1])
    work, options, sys.argv = pickle.loads((folder / "request").read_bytes())
    journal = Journal(folder / "journal")
    faulthandler.enable(os.open(folder / "stack", os.O_WRONLY), all_threads=False)
    journal.note(status=dispatch.guarded(lambda: work(options, journal)))


def _place(stack: str) -> str | None:
    """The innermost frame that is neither a library's nor ulprit's own."""
    others = (str(Path(__file__).parents[1]), sys.base_prefix + os.sep + "lib", "<")
    frames = (f for f in _FRAME.findall(stack) if not f[0].startswith(others) and "site-packages" not in f[0])
    return next((f"{file}:{line}, in {name}" for file, line, name in frames), None)


def supervised(work: Work, options: argparse.Namespace) -> Journal:
    """What the child left behind. If it has no `status`, the child died, and the last report says how."""
    with tempfile.TemporaryDirectory(prefix="ulprit-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        (folder / "request").write_bytes(pickle.dumps((work, options, sys.argv)))
        (folder / "stack").touch()
        Journal(folder / "journal").note()
        # As an exception, this signal stops the child and removes the folder.
        with contextlib.suppress(ValueError):
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        command = [sys.executable, "-c", _BOOT, name, *map(str, sys.path)]
        status = subprocess.run(command, close_fds=False).returncode
        journal: Journal = pickle.loads((folder / "journal").read_bytes())
        place = _place((folder / "stack").read_text(errors="replace"))
    if journal.status is None:
        journal.note_end(processes.ending(status), processes.ended_itself(status), place)
    return journal
