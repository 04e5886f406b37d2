"""How much more memory this process can take."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

# Less than this is not worth the system calls that would ask.
_TRIFLE = 1 << 26
_GROUP = Path("/sys/fs/cgroup")


def _figure(path: Path, label: str = "") -> int:
    """The number that follows `label` at the start of a line."""
    lines = (line for line in path.read_text().splitlines() if line.startswith(label))
    return int(next(lines, "").removeprefix(label).split()[0])


def _limits() -> Iterator[int]:
    """Only Linux says. Where there is no limit, a word stands in place of the number."""
    unknown = contextlib.suppress(OSError, ValueError, IndexError)
    with unknown:
        yield 1024 * sum(_figure(Path("/proc/meminfo"), label) for label in ("MemAvailable:", "SwapFree:"))
    with unknown:
        yield _figure(_GROUP / "memory.max") - _figure(_GROUP / "memory.stat", "anon ")
    for limit, used in (("Max address space", "VmSize:"), ("Max data size", "VmData:")):
        with unknown:
            yield _figure(Path("/proc/self/limits"), limit) - 1024 * _figure(Path("/proc/self/status"), used)


def free_bytes() -> float:
    return max(min(_limits(), default=math.inf), 0)


def shortage(needed: float) -> str | None:
    """None if so many more bytes can be had. Else words that complete "It needs"."""
    if needed < _TRIFLE or needed <= (free := free_bytes()):
        return None
    return f"about {needed / 2**30:.3g} GiB of memory, and {free / 2**30:.3g} GiB are free"
