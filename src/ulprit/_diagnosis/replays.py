"""Replays of a tape that compute only what a fault reaches, and the tape's exact values to look at."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis.effort import NODE_WORK, Effort, work_of
from ulprit._error_model.choices import is_quantizer
from ulprit._error_model.program import Program, as_written
from ulprit._tape.nodes import Node, Ref, Slot, widen

Compute = Callable[[Node, Arguments], list[Tensor]]
# Values of more bytes than the first are kept until they add up to the second; the rest are computed again.
_SMALL, _KEPT = 1 << 20, 1 << 29


def takes_steps(node: Node) -> bool:
    """Whether it turns floats into whole numbers or codes."""
    if node.kind not in (Kind.JUMP, Kind.CAST, Kind.BITS) or not (node.inputs and node.inputs[0].real):
        return False
    if node.kind is Kind.CAST and node.outputs[0].real:
        return is_quantizer(node)
    return node.outputs[0].dtype != torch.bool


def _before_steps(nodes: list[Node]) -> set[int]:
    found, needed = set(), set[Slot]()
    for node in reversed(nodes):
        if takes_steps(node) or any(ref.slot in needed for ref in node.outputs):
            found.add(node.index)
            needed.update(ref.slot for ref in node.inputs)
    return found


class Replays:
    """Ops are exact, except on the way to a quantiser, whose steps depend on how its argument was rounded."""

    def __init__(self, program: Program, effort: Effort) -> None:
        self.program, self.nodes, self._effort = program, program.nodes, effort
        self._held: dict[int, int] = {}
        self._room = _KEPT
        self._rounded = _before_steps(self.nodes)

    def call(self, node: Node, arguments: Arguments) -> list[Tensor]:
        rounds = node.index in self._rounded and not node.last
        return as_written(node, arguments) if rounds else node.call(arguments)

    def _keeps(self, value: Tensor) -> bool:
        storage = value.untyped_storage()
        if storage.nbytes() > _SMALL and storage.data_ptr() not in self._held:
            if storage.nbytes() > self._room:
                return False
            self._room -= self._held.setdefault(storage.data_ptr(), storage.nbytes())
        return True

    @cached_property
    def _inputs(self) -> dict[Slot, Tensor]:
        slots = dict.fromkeys(ref.slot for node in self.nodes for ref in node.inputs if not ref.slot.mutable)
        widened = ((slot, widen(slot.initial)) for slot in slots if slot.initial is not None)
        return {} if self.program.live else {slot: value for slot, value in widened if self._keeps(value)}

    @cached_property
    def _exact(self) -> tuple[dict[int, list[Tensor]], dict[tuple[int, str], Tensor], list[Tensor]]:
        results: dict[int, list[Tensor]] = {}
        operands: dict[tuple[int, str], Tensor] = {}

        def keep(node: Node, arguments: Arguments) -> list[Tensor]:
            made = self.call(node, arguments)
            changes = any(ref.slot.mutable for ref in (*node.inputs, *node.outputs))
            if all(map(self._keeps, made)):
                results[node.index] = [value.clone() if changes else value for value in made]
            for name, value in arguments.items():
                if isinstance(value, Tensor) and self._keeps(value):
                    operands[node.index, name] = value.clone() if changes else value
            return made

        return results, operands, self.program.replay(keep, self._inputs)

    @property
    def outputs(self) -> list[Tensor]:
        return self._exact[2]

    def result(self, node: Node) -> Tensor | None:
        """The node's first result in the exact run; None if it has none, or that was too large to keep."""
        return next(iter(self._exact[0].get(node.index, ())), None)

    def operand(self, node: Node, name: str) -> Tensor | None:
        return self._exact[1].get((node.index, name))

    def operands(self, node: Node) -> Iterator[tuple[str, Ref, Tensor]]:
        for name, ref in node.arguments.items():
            if isinstance(ref, Ref) and (value := self.operand(node, name)) is not None:
                yield name, ref, value

    @cached_property
    def _links(self) -> tuple[dict[tuple[int, Slot], Node], dict[int, list[Node]]]:
        writers: dict[Slot, Node] = {}
        sources: dict[tuple[int, Slot], Node] = {}
        readers: dict[int, list[Node]] = {}
        for node in self.nodes:
            for slot in dict.fromkeys(ref.slot for ref in node.inputs if ref.slot in writers):
                sources[node.index, slot] = writers[slot]
                readers.setdefault(writers[slot].index, []).append(node)
            writers |= {ref.slot: node for ref in node.outputs}
        return sources, readers

    def source(self, node: Node, ref: Ref) -> Node | None:
        """The node that last wrote one of this node's inputs."""
        return self._links[0].get((node.index, ref.slot))

    def origin(self, node: Node, ref: Ref) -> Slot | None:
        """The input that this operand is, or is a cast or a copy of."""
        while ref.slot.initial is None:
            source = self.source(node, ref)
            if source is None or not (source.kind is Kind.CAST or source.rule.duplicates):
                return None
            node, ref = source, source.inputs[0]
        return ref.slot

    def readers(self, node: Node) -> list[Node]:
        return self._links[1].get(node.index, [])

    def run(
        self, nodes: Collection[Node], compute: Compute, changed: dict[Slot, Tensor] | None = None
    ) -> list[Tensor]:
        """The results when `compute` stands in for `nodes`, and some inputs' slots are `changed`."""
        chosen, reached = {node.index for node in nodes}, set(changed or ())
        # A reference that runs along may take another path, where the nodes' numbers mean something else.
        known = {} if self.program.live else self._exact[0]
        spent = 0

        def policy(node: Node, arguments: Arguments) -> list[Tensor]:
            nonlocal spent
            if node.index in chosen or any(ref.slot in reached for ref in node.inputs):
                reached.update(ref.slot for ref in node.outputs)
            elif node.index in known:
                spent += NODE_WORK // 2
                return known[node.index]
            spent += work_of(node)
            return compute(node, arguments) if node.index in chosen else self.call(node, arguments)

        self._effort.require()
        results = self.program.replay(policy, self._inputs | (changed or {}))
        self._effort.spend(spent)
        return results
