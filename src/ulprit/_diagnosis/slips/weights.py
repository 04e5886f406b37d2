"""A weight that is used transposed."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results import text
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref, Slot
from ulprit._values import arrays

_FIX = "transpose that weight: nn.Linear stores (out, in), and most other layers (in, out)."


def _name(failure: FailedOutput, slot: Slot, shape: tuple[int, ...], number: int) -> str:
    """Of a weight that is no argument."""
    reference = inspect.unwrap(failure.program.reference)
    owner = getattr(reference, "__self__", reference)
    for name, parameter in owner.named_parameters() if isinstance(owner, torch.nn.Module) else ():
        alike = slot.initial is not None and (parameter.dtype, parameter.numel()) == (slot.dtype, slot.size)
        if alike and arrays.same_bits(parameter.reshape(-1), slot.initial):
            return str(name)
    return f"the {text.shape_text(shape)} operand of matrix product {number}"


def _misread(x: Tensor) -> Tensor:
    """The same memory with the two strides the other way round; for a square, the transpose."""
    if x.stride(-1) > x.stride(-2):
        return x.mT.reshape(x.shape)
    return x.reshape(x.mT.shape).mT


def _transposed(x: Tensor) -> Tensor:
    """The transpose written into the same memory, as a converter leaves it that transposes once too often."""
    return _misread(x.mT.contiguous().mT if x.stride(-1) <= x.stride(-2) else x.contiguous())


def transposes(failure: FailedOutput) -> Iterator[Hypothesis]:
    products = [node for node in failure.program.nodes if node.kind is Kind.MATMUL]
    uses: dict[tuple[Slot, str], list[Node]] = {}
    for node in products:
        for name, ref in reversed(node.arguments.items()):
            if isinstance(ref, Ref) and min(ref.shape[-2:]) > 1 and (slot := failure.tape.origin(node, ref)):
                uses.setdefault((slot, name), []).append(node)
    # A weight is the second operand as a rule.
    for (slot, name), nodes in sorted(uses.items(), key=lambda use: use[0][1] == "self"):
        shape = nodes[0].arguments[name].shape
        label = next((label for label, ref in failure.program.arguments.items() if ref.slot is slot), None)
        weight = failure.named(label) if label else _name(failure, slot, shape, products.index(nodes[0]) + 1)
        for change in (_misread, _transposed)[: 1 + (shape[-1] != shape[-2])]:
            said = f"{weight} is transposed: reading it with its rows as columns"
            result = injection.on_operand(failure, nodes, name, change)
            yield Hypothesis(Cause.WRONG_LAYOUT, said, _FIX, result, nodes[0].location, argument=label)


EXPERIMENTS = [Experiment(Rank.SLIP, transposes)]
