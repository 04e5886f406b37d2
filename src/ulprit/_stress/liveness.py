"""Which elements of the float arguments the results depend on, whatever the floats' values are.

The tape is walked backwards. Where an op does not show which elements it needs, it needs all.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each, substitute
from ulprit._error_model.program import Program
from ulprit._tape import backend
from ulprit._tape.nodes import Node, Ref, Slot

# At arguments of 1, these have a gradient wherever they read.
_MULTILINEAR = (Kind.MOVE, Kind.SUM, Kind.MATMUL, Kind.LINEAR)


def _places(ref: Ref) -> Tensor:
    return torch.arange(ref.slot.size).as_strided(ref.shape, ref.stride, ref.offset)


def _by_gradient(node: Node, arguments: Arguments, needed: Tensor) -> list[Tensor]:
    ones: list[Tensor] = []

    def stand_in(value: object) -> object:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        ones.append(torch.ones(value.shape, dtype=torch.float64, requires_grad=True))
        return ones[-1]

    with torch.enable_grad():
        result = node.call({name: substitute(stand_in, value) for name, value in arguments.items()})[0]
        gradients = torch.autograd.grad(result, ones, needed.double(), materialize_grads=True)
    return [gradient != 0 for gradient in gradients]


def _needs(node: Node, arguments: Arguments, needed: Tensor, steady: bool) -> list[Tensor]:
    """For each float input. `steady` says that the op's indices and masks do not depend on floats."""
    floats = [ref for ref in node.inputs if ref.real]
    try:
        if node.kind is Kind.EMPTY or node.rule.shape_only:
            return [torch.zeros(ref.shape, dtype=torch.bool) for ref in floats]
        if node.kind in _MULTILINEAR and steady:
            return _by_gradient(node, arguments, needed)
        if node.kind is Kind.CAST or torch.Tag.pointwise in getattr(node.op, "tags", ()):
            return [needed.int().sum_to_size(ref.shape) > 0 for ref in floats]
        if node.rule.maximum and arguments.get("keepdim"):
            return [needed.expand(ref.shape) for ref in floats]
    except RuntimeError:
        pass
    return [torch.ones(ref.shape, dtype=torch.bool) for ref in floats]


def _replayed(program: Program) -> list[tuple[Node, Arguments, bool]]:
    """Each op with its integer arguments, the shapes of the others, and whether the former are steady."""
    steps = []
    moving = {ref.slot for ref in program.arguments.values() if ref.real}

    def kept(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.new_zeros(()).expand(value.shape) if value.is_floating_point() else value.clone()

    def note(node: Node, arguments: Arguments) -> list[Tensor]:
        if any(ref.slot in moving for ref in node.inputs):
            moving.update(ref.slot for ref in node.outputs)
        steady = not any(ref.slot in moving and not ref.real for ref in node.inputs)
        steps.append((node, {name: substitute(kept, value) for name, value in arguments.items()}, steady))
        return node.call(arguments)

    program.replay(note)
    return steps


def live_elements(program: Program) -> dict[str, NDArray[np.bool_]]:
    """For each real float argument. An element that only stays where it is counts as dead."""
    refs = [ref for node in program.nodes for ref in (*node.inputs, *node.outputs)]
    if program.live or any(ref.dtype.is_complex for ref in refs):
        return {}
    steps, needed = _replayed(program), dict[Slot, Tensor]()
    given = {ref.slot for ref in program.arguments.values()}

    def of(slot: Slot) -> Tensor:
        return needed.setdefault(slot, torch.zeros(slot.size, dtype=torch.bool))

    with backend.replaying():
        for ref in each(Ref, [result.source for result in program.results if result.path is not None]):
            of(ref.slot)[_places(ref)] = True
        for node, arguments, steady in reversed(steps):
            target = node.outputs[0] if len(node.outputs) == 1 and node.outputs[0].real else None
            if target is None:
                found = [torch.ones(ref.shape, dtype=torch.bool) for ref in node.inputs if ref.real]
            else:
                places = _places(target)
                wanted = of(target.slot)[places]
                found = _needs(node, arguments, wanted, steady)
                if target.slot in given:
                    found = _with_stores(node, arguments, steady, found)
                of(target.slot)[places] = False
            for ref, mask in zip((ref for ref in node.inputs if ref.real), found, strict=False):
                of(ref.slot)[_places(ref)[mask]] = True
        return {
            name: of(ref.slot)[_places(ref)].numpy() for name, ref in program.arguments.items() if ref.real
        }


def _with_stores(node: Node, arguments: Arguments, steady: bool, found: list[Tensor]) -> list[Tensor]:
    """What is stored in an argument is a result too. What a move only leaves in its place there is none."""
    target = node.outputs[0]
    stored = _needs(node, arguments, torch.ones(target.shape, dtype=torch.bool), steady)
    floats = [ref for ref in node.inputs if ref.real]
    return [
        mask if ref == target and node.kind is Kind.MOVE else mask | more
        for ref, mask, more in zip(floats, found, stored, strict=True)
    ]
