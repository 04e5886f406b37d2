"""Records a script under other interpreters, and finds the first whose numbers change."""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ulprit._contract import Contract
from ulprit._drift import comparison, runs
from ulprit._drift.results import Drift, Tried
from ulprit._errors import UsageError
from ulprit._results.verdict import Verdict

# Loads this ulprit by its path: its parent folder on sys.path would bring this environment's packages along.
_BOOTSTRAP = """
import importlib.util, os, sys
if sys.path[0] == "":
    del sys.path[0]
if sys.version_info < (3, 10):
    sys.exit("ulprit: recording needs Python 3.10 or later, not " + sys.version.split()[0])
if importlib.util.find_spec("torch") is None:
    sys.exit("ulprit: " + sys.executable + " has no PyTorch")
spec = importlib.util.spec_from_file_location("ulprit", os.path.join(sys.argv[1], "__init__.py"))
sys.modules["ulprit"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["ulprit"])
from ulprit._drift.recorder import record_for_parent
from ulprit._errors import UsageError
try:
    record_for_parent(*sys.argv[2:])
except UsageError as error:
    sys.exit("ulprit: " + str(error))
"""
_STDERR = 2


class Setup(NamedTuple):
    python: str
    variables: dict[str, str]

    def __str__(self) -> str:
        return " ".join([*(f"{name}={value}" for name, value in self.variables.items()), self.python])


def find(python: str) -> str:
    """The interpreter itself, given its path, its name or its environment's folder."""
    inside = [os.path.join(python, name) for name in ("bin/python", "Scripts/python", "python")]
    for candidate in inside if os.path.isdir(python) else [python]:
        if shutil.which(candidate):
            return candidate
    raise UsageError(f"There is no Python interpreter at {python}.")


def record(setup: Setup, script: str, args: Sequence[str], limit: int, path: Path) -> runs.Run:
    print(f"ulprit: recording with {setup}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="ulprit-") as folder:
        spool, package = Path(folder, "spool"), Path(__file__).parents[1]
        command = [setup.python, "-c", _BOOTSTRAP, str(package), str(spool), str(limit), script, *args]
        # What the script prints must not mix with the report.
        status = subprocess.run(command, env=os.environ | setup.variables, stdout=_STDERR).returncode
        if not spool.exists():
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise UsageError(f"{setup} {how} before it had recorded {script}.")
        with spool.open("rb") as file:
            runs.save(path, *pickle.load(file))
    return runs.load(path)


def _changes_like(last: Drift) -> Callable[[Drift], bool]:
    """Rounding along the way must not end the search for a bug."""
    if last.verdict == Verdict.ROUNDING:
        return lambda result: not result.identical
    return lambda result: result.verdict in (last.verdict, Verdict.BUG)


def search(
    setups: Sequence[Setup], run: Callable[[int], runs.Run], contract: Contract | None = None
) -> Drift:
    """Compares the first with the last, or with the first in between that has changed as the last has."""
    first, results, versions = run(0), dict[int, Drift](), dict[int, str]()

    def result(index: int) -> Drift:
        other = run(index)
        versions[index] = other.environment.get("torch", "")
        results[index] = comparison.compare(first, other, (str(setups[0]), str(setups[index])), contract)
        return results[index]

    good, bad = 0, len(setups) - 1
    changed = _changes_like(result(bad))
    if len(setups) == 2:
        return results[bad]
    while changed(results[bad]) and bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if changed(result(middle)) else (middle, bad)
    tried = [
        Tried(python=setups[i].python, torch=versions[i], changed=changed(results[i]))
        for i in sorted(results)
    ]
    found = setups[bad].python if changed(results[bad]) else None
    return dataclasses.replace(results[bad], first_changed=found, tried=tuple(tried))
