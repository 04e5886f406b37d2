"""Runs a script and stores its ops."""

import json
import linecache
import os
import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ulprit._aten import sites, trace
from ulprit._aten.sites import SourceLine
from ulprit._drift.store import StepStore
from ulprit._runtime import environment, scripts

_COMPILED = "code under torch.compile ran eagerly, so its compiled kernels were not seen"
_SOURCE_WIDTH = 160


class RecordedScript(NamedTuple):
    metadata: dict[str, Any]
    steps: bytes
    contents: dict[str, bytes]


class _StepWriter:
    def __init__(self, script: str, store: StepStore) -> None:
        self.blind_spots: dict[str, None] = {}
        self.settings: dict[str, dict[str, None]] = {}
        self._script, self._store = os.path.abspath(script), store
        self._sites: dict[object, dict[str, str]] = {}

    def blind(self, reason: str) -> None:
        self.blind_spots[reason] = None

    def step(self, step: dict[str, Any], contents: dict[str, memoryview]) -> int | None:
        if sites.is_under_compile():
            self.blind(_COMPILED)
        site = step["op"], *self._lines()
        if site not in self._sites:
            self._sites[site] = _describe(*site[1:])
            for name, value in environment.settings().items():
                self.settings.setdefault(name, {})[value] = None
        return self._store.add(step | self._sites[site], contents, site)

    def _lines(self) -> tuple[SourceLine | None, SourceLine | None]:
        """The innermost line outside PyTorch, and the innermost line of the script."""
        inner = None
        for line in sites.program_lines():
            inner = inner or line
            if line.file == self._script:
                return inner, line
        return inner, None


def _describe(inner: SourceLine | None, outer: SourceLine | None) -> dict[str, str]:
    if inner is None:
        return {}
    linecache.checkcache(inner.file)
    found = {
        "location": str(inner),
        "code": linecache.getline(*inner).strip()[:_SOURCE_WIDTH],
    }
    if outer is not None and outer != inner:
        found["called_from"] = str(outer)
    return found


def _host_generators() -> dict[str, str]:
    states: dict[str, object] = {"random": random.getstate()}
    if sys.modules.get("numpy"):
        _, key, position, *_ = sys.modules["numpy"].random.get_state()
        states["numpy.random"] = key.tolist(), position
    return {name: trace.digest(repr(state).encode()) for name, state in states.items()}


def record(script: str, args: Sequence[str], limit: int) -> RecordedScript:
    """Runs the script in this process. If it raises, its traceback is printed and its steps are kept."""
    metadata: dict[str, Any] = {"script": os.path.basename(script), "args": list(args), "limit": limit}
    # The header holds JSON inside JSON, which doubles each escape.
    store = StepStore(limit, len(json.dumps(json.dumps(metadata))))
    writer, process, unused = _StepWriter(script, store), os.getpid(), _host_generators()
    outcome = scripts.run(script, args, trace.Tracer(writer).tracing())
    outcome.print_error()
    if os.getpid() != process:
        sys.exit(outcome.status)
    if store.ended_by:
        writer.blind(f"the {store.ended_by} ended the recording after {store.count:,} ops")
    metadata |= {
        "status": outcome.status,
        "steps": store.count,
        "dropped": store.dropped,
        "blind_spots": list(writer.blind_spots),
        "environment": environment.installation(environment.FRAMEWORKS + environment.LIBRARIES)
        | {name: ", ".join(v) for name, v in writer.settings.items()},
        "generators": {
            name: state for name, state in _host_generators().items() if state != unused.get(name)
        },
    }
    return RecordedScript(metadata, store.finish(), store.contents)


def record_for_parent(spool: str, limit: str, script: str, *args: str) -> None:
    """In another interpreter: hands the recording to the process that started this one."""
    taken = record(script, args, int(limit))
    with open(f"{spool}.partial", "wb") as file:
        pickle.dump(tuple(taken), file, protocol=5)
    os.replace(f"{spool}.partial", spool)
