"""Grouped-query attention (GQA) that gives a query head the wrong key and value head."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref

_FIX = "map heads as the reference does: repeat_kv gives head h // group, and a tiling h % heads."


class _Repeat(NamedTuple):
    """A result in which each of `heads` slices stands `group` times."""

    outer: int
    """The product of the axes before theirs."""
    heads: int
    group: int
    tiled: bool
    """Whether they run 0 1 0 1, and not 0 0 1 1."""

    def distinct(self, result: Tensor) -> Tensor:
        if self.tiled:
            return result.reshape(self.outer, self.group, self.heads, -1).transpose(1, 2)
        return result.reshape(self.outer, self.heads, self.group, -1)

    def the_other_way(self, result: Tensor) -> Tensor:
        slices = self.distinct(result)
        return (slices if self.tiled else slices.transpose(1, 2)).reshape(result.shape)


def _possible(source: Ref, shape: tuple[int, ...]) -> Iterator[_Repeat]:
    if source.shape == shape:
        # A copy of an expanded view.
        for axis in range(len(shape) - 1):
            a, b = shape[axis : axis + 2]
            outer, steps = math.prod(shape[:axis]), source.stride[axis : axis + 2]
            if steps.count(0) == 1:
                yield _Repeat(outer, b, a, True) if steps[1] else _Repeat(outer, a, b, False)
    elif len(source.shape) == len(shape):
        for axis, (few, many) in enumerate(zip(source.shape, shape, strict=True)):
            if few and not many % few:
                yield from (
                    _Repeat(math.prod(shape[:axis]), few, many // few, tiled) for tiled in (False, True)
                )


def _repeat(failure: FailedOutput, node: Node) -> _Repeat | None:
    result = failure.tape.result(node)
    if node.kind is not Kind.MOVE or not node.inputs or result is None or not result.numel():
        return None
    for repeat in _possible(node.inputs[0], node.outputs[0].shape):
        slices = repeat.distinct(result)
        if min(repeat.heads, repeat.group) > 1 and (slices == slices[:, :, :1]).all():
            return repeat
    return None


def _mapped(repeats: dict[int, _Repeat], node: Node, arguments: Arguments) -> list[Tensor]:
    return [repeats[node.index].the_other_way(node.call(arguments)[0])]


def head_map(failure: FailedOutput) -> Iterator[Hypothesis]:
    repeats = {node.index: found for node in failure.program.nodes if (found := _repeat(failure, node))}
    for heads, group, tiled in dict.fromkeys(repeat[1:] for repeat in repeats.values()):
        nodes = [
            n
            for n in failure.program.nodes
            if n.index in repeats and repeats[n.index][1:] == (heads, group, tiled)
        ]
        maps = f"h % {heads}", f"h // {group}"
        theirs, ours = maps[::-1] if tiled else maps
        for site in injection.together_and_apart(nodes):
            result = failure.replay(site, functools.partial(_mapped, repeats))
            # Heads have a sequence and a width behind them; scales and tables are repeated too.
            shape, outer = site[0].outputs[0].shape, repeats[site[0].index].outer
            if len(shape) > 3 and math.prod(shape) > outer * heads * group:
                said = f"the GQA head map gives query head h the key head {theirs}, not {ours}: mapping so"
                yield Hypothesis(Cause.WRONG_LAYOUT, said, _FIX, result, site[0].location)
            else:
                said = f"giving element h of a repeated tensor the value {theirs}, not {ours},"
                fix = "repeat as the reference does: element by element, or the whole at once."
                yield Hypothesis(Cause.WRONG_LAYOUT, said, fix, result, site[0].location)


EXPERIMENTS = [Experiment(Rank.SLIP, head_map)]
