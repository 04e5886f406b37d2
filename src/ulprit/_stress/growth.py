"""How far a size may grow. Each step is predicted from the last ones, so no input is built to find out."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from ulprit._error_model.program import Program
from ulprit._stress.trial import Sizes

if sys.platform != "win32":
    import resource

# What the bookkeeping of one op costs in a trial, in elements.
OP_WORK = 10_000
_PRODUCTS_PER_ELEMENT = 32
# No size is taken more than this many times as far as it was measured; the longest lengths are 8.6 apart.
_STEP, _LONGEST_STEP = 4, 9
# A cost that was measured once may grow by this power: a matrix product's, if one size is all of its three.
_UNKNOWN_POWER = 3
# A kernel's cost below these is lost in the noise, and is affordable a step later even if it is a square.
_FEW_SECONDS, _FEW_BYTES = 0.02, 1 << 23


def _sliding(program: Program) -> float:
    """The work of convolutions beyond their results: with a filter as long as the input, it is a square."""
    filters = ((node, node.arguments.get("weight")) for node in program.nodes if node.rule.convolution)
    products = (math.prod(n.inputs[0].shape) * math.prod(w.shape[2:]) for n, w in filters if w is not None)
    return sum(products) / _PRODUCTS_PER_ELEMENT


class Cost(NamedTuple):
    """Of one trial. The first three are the reference's, and the same on every machine."""

    largest: float
    """The elements of the largest argument."""
    elements: float
    """All those that are given or computed."""
    ops: float
    seconds: float = 0.0
    """The kernel's, beyond its quickest call."""
    memory: float = 0.0
    """The bytes that the kernel touched for the first time."""

    @classmethod
    def of(cls, program: Program) -> "Cost":
        given = [math.prod(ref.shape) for ref in program.arguments.values()]
        return cls(max(given, default=0), program.work + sum(given) + _sliding(program), len(program.nodes))

    @property
    def work(self) -> float:
        return self.elements + OP_WORK * self.ops

    def fits(self, work: float) -> bool:
        """The kernel gets 3 s and 1 GiB, which any machine that runs PyTorch can spare."""
        return max(self.work, self.largest) <= work and self.seconds <= 3 and self.memory <= 1 << 30


class Meter:
    """The time and the fresh memory of the latest block."""

    def __init__(self) -> None:
        self.seconds = self.memory = 0.0
        self.quickest = math.inf

    @staticmethod
    def _touched() -> tuple[int, int]:
        """Huge pages hide from the first figure, and memory below an earlier peak from the second."""
        if sys.platform == "win32":
            return 0, 0
        usage = resource.getrusage(resource.RUSAGE_SELF)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return usage.ru_minflt * resource.getpagesize(), peak

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        start, before = time.process_time(), self._touched()
        try:
            yield
        finally:
            self.seconds = time.process_time() - start
            self.memory = max(now - then for now, then in zip(self._touched(), before, strict=True))
            self.quickest = min(self.quickest, self.seconds)


def _power(before: float, after: float, ratio: float, slack: float) -> int:
    """A term that is still small may be the square one, so the exponent is rounded up."""
    return max(0, math.ceil(math.log(max(after, 1e-9) / max(before, 1e-9), ratio) - slack))


def _predicted(rungs: dict[int, Cost], size: int) -> Cost:
    """From the costs at smaller sizes."""
    top = max(rungs)
    low = max((n for n in rungs if 3 * n <= 2 * top), default=0)
    if not low:
        return Cost(*(cost * (size / top) ** _UNKNOWN_POWER for cost in rungs[top]))
    counted = [_power(a, b, top / low, 0.02) for a, b in zip(rungs[low][:3], rungs[top][:3], strict=True)]
    measured = [
        1 if b <= noise else min(_UNKNOWN_POWER, max(1, _power(max(a, noise / 8), b, top / low, 0.4)))
        for a, b, noise in zip(rungs[low][3:], rungs[top][3:], (_FEW_SECONDS, _FEW_BYTES), strict=True)
    ]
    return Cost(*(c * (size / top) ** p for c, p in zip(rungs[top], counted + measured, strict=True)))


class Costs:
    """What the generator's own input has cost, by its sizes."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[str, int], ...], Cost] = {}

    def note(self, sizes: Sizes, cost: Cost) -> None:
        self._known.setdefault(tuple(sizes.items()), cost)

    def rungs(self, sizes: Sizes, name: str) -> dict[int, Cost]:
        """Those in which only this size is another."""
        return {
            dict(key)[name]: cost
            for key, cost in self._known.items()
            if all(other == name or sizes[other] == n for other, n in key)
        }

    def way_to(self, sizes: Sizes, name: str, goal: int, work: float) -> Iterator[int]:
        """The sizes to try, each before the next is asked for. `goal` ends them, if it can be afforded."""
        tried: set[int] = set()
        while rungs := self.rungs(sizes, name):
            top, start = max(rungs), sizes[name]
            sure = 3 * min(rungs) <= 2 * top
            if goal <= top * (_LONGEST_STEP if sure else _STEP):
                below = {n: cost for n, cost in rungs.items() if n <= goal}
                if goal <= start or (below and _predicted(below, goal).fits(work)):
                    yield goal
                    return
            # A multiple of the first size, which a generator that is choosy about sizes takes too.
            rung = top * (_STEP if sure else 2) // start * start
            hopeless = sure and not _predicted(rungs, goal).fits(work)
            if hopeless or rung >= goal or rung in tried or not _predicted(rungs, rung).fits(work):
                # Until the power is known it is taken to be high, and a smaller size shows it for less.
                rung = min(rungs) // 2
                if sure or rung in tried or not rung:
                    return
            tried.add(rung)
            yield rung
