"""The allowance of work of one diagnosis. Work, not time, is counted, so that a diagnosis can be repeated."""

import math
from collections.abc import Callable

from ulprit._aten.ops import Kind
from ulprit._error_model.program import Program
from ulprit._tape.nodes import Node

# The unit is one float64 element of a pointwise op, about 2 ns. One node's bookkeeping costs this many.
NODE_WORK = 20_000
# A matrix product makes about this many multiply-adds in the time of one unit.
_PRODUCT_SPEED = 20
# A few seconds for the replays, and as much again for the runs of the kernel.
_WHOLE = 1 << 30
# A reference too large for that, and that cannot be cut, gets this many whole replays.
_LEAST_REPLAYS = 64
# No experiment takes more than this share, so that a long tape starves none.
_SHARE = 1 / 4


class ExhaustedError(Exception):
    """The experiment at hand has used up its share."""


def work_of(node: Node) -> int:
    size = sum(math.prod(ref.shape) for ref in node.outputs)
    terms = node.inputs[0].shape[-1] if node.kind is Kind.MATMUL else 0
    read = sum(math.prod(ref.shape) for ref in node.inputs) if node.rule.reduces or terms else 0
    return NODE_WORK + size + read + size * terms // _PRODUCT_SPEED


def work_of_replay(program: Program) -> int:
    return sum(map(work_of, program.nodes))


class Effort:
    def __init__(self, advance: Callable[[float], None] = lambda _: None) -> None:
        """`advance` is told each share that is spent."""
        self._whole, self._advance = _WHOLE, advance
        self._left = self._share = float(_WHOLE)

    def allow_for(self, replay: int) -> None:
        """`replay` is the work of one whole replay."""
        more = max(_LEAST_REPLAYS * replay - self._whole, 0)
        self._whole, self._left = self._whole + more, self._left + more
        self.begin_experiment()

    @property
    def used_up(self) -> bool:
        return self._left <= 0

    def renew(self) -> None:
        self._left = self._whole

    def begin_experiment(self) -> None:
        self._share = min(self._left, _SHARE * self._whole)

    def require(self) -> None:
        """To be called before each step, the last of which may overdraw."""
        if self._share <= 0:
            raise ExhaustedError

    def spend(self, work: float) -> None:
        self._left -= work
        self._share -= work
        self._advance(work / self._whole / 2)
