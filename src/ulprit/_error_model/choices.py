"""What a run takes as decided.

A kernel may settle a tie either way, but all that follows must fit what it chose. So a decision that many
results depend on, a selection or a block's scale, can be held: it is then the same in every run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model import selection
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref, Slot

Key = tuple[object, str | None]
_ELEMENTWISE = (Kind.MOVE, Kind.CAST, Kind.BITS, Kind.ARITHMETIC, Kind.LIBRARY, Kind.KINK, Kind.JUMP)


def key(node: Node) -> Key:
    """With its line, since a run that takes another path has other nodes at the same index."""
    return node.index, node.location


def site(node: Node) -> Key:
    """Stands for all the casts to one dtype that a line makes."""
    return node.outputs[0].dtype, node.location


def is_quantizer(node: Node) -> bool:
    """A cast to 8 bits or fewer is a step that the result depends on, more than it is noise."""
    return node.kind is Kind.CAST and node.rounds and node.outputs[0].format.bits <= 8


class Made(NamedTuple):
    """A decision that goes another way than exact arithmetic takes it."""

    natural: Tensor
    chosen: Tensor


@dataclass(frozen=True, eq=False)
class Choices:
    """By default nothing is taken as decided, and the noisy runs mix all outcomes."""

    sharp: bool = False
    """Whether each quantising cast is either made in every run, the exact one too, or in none."""
    wide: frozenset[Key] = frozenset()
    """The quantising casts that are left out."""
    outermost: frozenset[Key] = frozenset()
    """The sites of the casts that make outputs, for a tape that is still being written."""
    held: frozenset[Key] = frozenset()
    """The decisions that every noisy run makes as the exact run does."""
    made: Mapping[Key, Made] = field(default_factory=dict)

    def settles(self, node: Node) -> bool:
        """Whether it is a quantising cast that is made or left out for certain."""
        return self.sharp and is_quantizer(node) and not node.last and site(node) not in self.outermost

    def leaves_out(self, node: Node) -> bool:
        return self.settles(node) and (key(node) in self.wide or site(node) in self.wide)

    def holds(self, node: Node) -> bool:
        return bool(self.held) and key(node) in self.held and bool(node.outputs) and not self.leaves_out(node)

    def apply(self, node: Node, arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
        """A choice applies only where the results are the natural ones: other values decide anew."""
        if self.settles(node) and not self.leaves_out(node):
            results = [rounding.quantize(results[0], node.outputs[0].format)]
        made = self.made.get(key(node)) if self.made else None
        if made is None or not results or made.natural.shape != results[-1].shape:
            return results
        same = results[-1] == made.natural
        if node.kind is Kind.SELECT and len(results) > 1 and same.ndim == arguments["self"].ndim:
            same = same.all(arguments["dim"], keepdim=True)
        return with_choice(node, arguments, made.chosen.where(same, results[-1]))


def with_choice(node: Node, arguments: Arguments, chosen: Tensor) -> list[Tensor]:
    return selection.results_for(node, arguments, chosen) if node.kind is Kind.SELECT else [chosen]


def _is_step(node: Node) -> bool:
    """Whether it turns each element of `self` into one of few values."""
    source = node.arguments.get("self")
    if not isinstance(source, Ref) or source.shape != node.outputs[0].shape:
        return False
    if node.kind is Kind.CAST:
        return is_quantizer(node) or (source.real and not node.outputs[0].real)
    return node.rule.staircase is not None and node.rule.staircase(node.arguments)


def distinct_elements(ref: Ref) -> int:
    """How many elements it has, without those that `expand` repeats."""
    return math.prod(n for n, step in zip(ref.shape, ref.stride, strict=True) if step)


def scales(nodes: list[Node]) -> list[Node]:
    """The steps whose results, each after arithmetic of its own, go into several elements of a product."""
    # For each slot, the most elements that its values are multiplied with.
    reach: dict[Slot, int] = {}
    found = []
    for node in reversed(nodes):
        if node.kind not in _ELEMENTWISE or len(node.outputs) != 1:
            continue
        size = math.prod(node.outputs[0].shape)
        most = max(reach.get(node.outputs[0].slot, 0), size * node.rule.scales)
        if most > size > 0 and _is_step(node):
            found.append(node)
        for ref in node.inputs:
            if node.kind is Kind.BITS or distinct_elements(ref) <= size:
                reach[ref.slot] = max(reach.get(ref.slot, 0), most)
    return found[::-1]


def selections(nodes: list[Node], results: list[Ref]) -> list[Node]:
    """The selections of which more is used than their values by rank, which no tie changes."""
    used = {ref.slot for node in nodes for ref in node.inputs} | {ref.slot for ref in results}
    return [
        node
        for node in nodes
        if node.kind is Kind.SELECT
        and node.rule.ranking is not None
        and math.prod(node.inputs[0].shape) > 1
        and 0 not in node.outputs[-1].shape
        and (node.outputs[-1].slot in used or not node.rule.ranking(node.arguments).ordered)
    ]


def inner_quantizers(nodes: list[Node], results: list[Ref]) -> list[Node]:
    """The quantising casts that a kernel may leave out, since no output holds their codes."""
    stored = {ref.slot for ref in results}
    for node in reversed(nodes):
        moves = node.kind is Kind.MOVE and any(ref.slot in stored for ref in node.outputs)
        if moves or node.kind is Kind.BITS:
            stored.update(ref.slot for ref in node.inputs)
    return [n for n in nodes if is_quantizer(n) and not n.last and n.outputs[0].slot not in stored]
