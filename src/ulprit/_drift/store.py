"""The steps of a recording and as many of their tensors as fit a size limit."""

import heapq
import json
import zlib
from collections import Counter
from typing import Any

# What a file's header takes for one tensor, and for all else: the environment and the script's arguments.
_ENTRY, _HEADER = 128, 16 << 10
# The most that the steps may inflate to. Loading them takes twice as much.
INFLATE_LIMIT = 512 << 20
# At about 500 bytes for each, this many fill that limit. A training step of a large model has some 20,000.
MOST_OPS = 1_000_000
# Flushing this often bounds what the compressor holds back, and costs under 2% in size.
_FLUSH = 16 << 10


class StepStore:
    """Every step keeps its digests. Tensors go first from the source line and op that have asked for the most
    bytes, so a loop loses its later rounds and a line after the loop still gets its share."""

    def __init__(self, limit: int, header: int = 0) -> None:
        self.count = 0
        self.contents: dict[str, bytes] = {}
        self.ended_by: str | None = None
        """The limit that was reached, after which no step is taken."""
        self._limit = limit - _HEADER - header
        self._compressor, self._table = zlib.compressobj(1), bytearray()
        self._inflated = self._pending = self._held = 0
        self._asked: Counter[object] = Counter()
        self._users: Counter[str] = Counter()
        self._kept: list[tuple[int, int, list[str]]] = []

    def add(self, step: dict[str, Any], contents: dict[str, memoryview], site: object) -> int | None:
        line = json.dumps(step, separators=(",", ":")).encode() + b"\n"
        table = len(self._table) + self._pending + len(line)
        # The steps alone may take half of the size.
        if 2 * table > self._limit or self._inflated + len(line) > INFLATE_LIMIT:
            self.ended_by = self.ended_by or "size limit"
        elif self.count == MOST_OPS:
            self.ended_by = "limit on ops"
        if self.ended_by:
            return None
        self._table += self._compressor.compress(line)
        self._inflated += len(line)
        self._pending += len(line)
        if self._pending > _FLUSH:
            self._table += self._compressor.flush(zlib.Z_SYNC_FLUSH)
            self._pending = 0
        self._keep(contents, site, self._limit - table)
        self.count += 1
        return self.count - 1

    def _keep(self, contents: dict[str, memoryview], site: object, room: int) -> None:
        def needed() -> int:
            return sum(view.nbytes + _ENTRY for key, view in contents.items() if key not in self.contents)

        whole = sum(view.nbytes + _ENTRY for view in contents.values())
        self._asked[site] += needed()
        rank = max(self._asked[site], whole)
        while whole <= room < self._held + needed() and self._kept and -self._kept[0][0] > rank:
            self._drop()
        if self._held + needed() <= room:
            self._held += needed()
            self.contents |= {key: bytes(view) for key, view in contents.items() if key not in self.contents}
            self._users.update(contents.keys())
            heapq.heappush(self._kept, (-rank, -self.count, list(contents)))
        while self._held > room:
            self._drop()

    def _drop(self) -> None:
        for key in heapq.heappop(self._kept)[2]:
            self._users[key] -= 1
            if not self._users[key]:
                self._held -= len(self.contents.pop(key)) + _ENTRY
                del self._users[key]

    @property
    def dropped(self) -> int:
        """How many steps lost their claim on their tensors."""
        return self.count - len(self._kept)

    def finish(self) -> bytes:
        """The steps, as JSON lines in a zlib stream."""
        return bytes(self._table + self._compressor.flush())
