"""What the tape says that the reference does with an argument."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each
from ulprit._error_model.program import Program
from ulprit._tape.nodes import Node, Ref, Slot

# What ATen's schemas call the places that an op reads or writes, the values that it writes there, and an
# index that it passes over.
_PLACES, _WRITTEN, _PASSED_OVER = ("index", "indices"), {"src", "source", "values"}, ("padding_idx",)


@dataclass
class Uses:
    read: bool = False
    escapes: bool = False
    """Its values go to Python, where the tape cannot follow them."""
    gathers: bool = False
    accumulates: bool = False
    overwrites: bool = False
    """It names places that are written, so a repeat would leave the result to the order of the writes."""
    compared: bool = False
    computed_on: bool = False
    """Its own values go into something else than a comparison."""
    multiplied: bool = False
    """Its own values are an operand of a matrix product or a convolution."""
    constants: set[int] = field(default_factory=set)
    """The values on each side of a constant that it is compared with."""

    @property
    def indexes(self) -> bool:
        return self.gathers or self.accumulates or self.overwrites


def indices_of(arguments: Arguments) -> list[Any]:
    return [arguments[name] for name in _PLACES if name in arguments]


def _sides(node: Node) -> set[int]:
    """Asks the comparison itself where its answer changes."""
    constant: Any = node.arguments.get("other")
    if type(constant) not in (int, float) or len(node.inputs) != 1 or not abs(constant) < 2**62:
        return set()
    near = [round(constant) + step for step in (-1, 0, 1)]
    below, at, above = node.call(node.arguments | {"self": torch.tensor(near)})[0].tolist()
    return {near[1]} if below == above else set(near[:2] if below != at else near[1:])


def _note_index(uses: Uses, node: Node) -> None:
    uses.constants |= {node.arguments[name] for name in _PASSED_OVER if node.arguments.get(name, -1) >= 0}
    if node.kind is Kind.LINEAR:
        uses.accumulates = True
    elif _WRITTEN & set(node.arguments):
        uses.overwrites = True
    else:
        uses.gathers = True


def uses_of(program: Program, name: str) -> Uses:
    start = program.arguments[name].slot
    # The slots that hold its very values, and those that hold whole numbers computed from them.
    same: set[Slot] = {start}
    derived: set[Slot] = {start}
    uses = Uses(read=any(isinstance(r.source, Ref) and r.source.slot is start for r in program.results))
    for node in program.nodes:
        if not any(ref.slot in derived for ref in node.inputs):
            continue
        uses.read = True
        places = [ref for ref in each(Ref, indices_of(node.arguments)) if ref.dtype != torch.bool]
        data = {ref.slot for ref in node.inputs if ref not in places}
        if node.kind is Kind.ESCAPE:
            uses.escapes = True
        elif any(ref.slot in derived for ref in places):
            _note_index(uses, node)
        if not data & derived or not node.outputs:
            continue
        if node.outputs[0].dtype == torch.bool:
            uses.compared = True
            uses.constants |= _sides(node) if data & same else set()
            continue
        derived |= {ref.slot for ref in node.outputs if not ref.real}
        if data & same and node.rule.kind in (Kind.MOVE, Kind.CAST):
            same |= {ref.slot for ref in node.outputs}
            derived |= same
        elif data & same:
            uses.computed_on = True
            uses.multiplied |= node.rule.product
    return uses
