"""Replays of the reference with one fault put in."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis.failure import FailedOutput
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref
from ulprit._values.editing import float_arguments, format_of
from ulprit.formats import Format

FLOAT16, BFLOAT16, FLOAT32 = (formats.get(name) for name in ("float16", "bfloat16", "float32"))
Change = Callable[[Tensor], Tensor]
# On a tape of more nodes than this, the nodes of one line are not tried alone.
_MANY = 64
# Where any two of the functions that are asked about differ.
_PROBE = (0.3, 0.7, 1.9)


def suspects(failure: FailedOutput) -> list[Format]:
    """The 16-bit formats that the kernel may have used: those of its arguments and output, else both."""
    used = {format_of(a) for a in float_arguments(failure.call).values()} | {failure.allowance.format}
    return [f for f in (FLOAT16, BFLOAT16) if f in used] or [FLOAT16, BFLOAT16]


def by_line(nodes: Iterable[Node]) -> list[list[Node]]:
    """A loop in the reference repeats its lines; a kernel would repeat its fault with them."""
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        groups.setdefault((node.location, node.title, node.outputs[0].shape), []).append(node)
    return list(groups.values())


def together_and_apart(nodes: list[Node]) -> list[list[Node]]:
    """A slip is made everywhere, or on one line, or in one place."""
    groups = [nodes, *by_line(nodes), *([node] for node in nodes if len(nodes) <= _MANY)]
    return list({tuple(node.index for node in group): group for group in groups if group}.values())


def computing(failure: FailedOutput) -> list[Node]:
    """The nodes that compute floats."""
    real = (node for node in failure.program.nodes if node.outputs and node.outputs[0].real)
    return [node for node in real if node.kind not in (Kind.MOVE, Kind.EMPTY)]


def sites(failure: FailedOutput) -> list[list[Node]]:
    """The nodes that compute floats: by line and op, and each alone unless there are many."""
    nodes = computing(failure)
    groups = by_line(nodes)
    alone = [[node] for group in groups if len(group) > 1 for node in group]
    return [*groups, *(alone if len(nodes) <= _MANY else ())]


def computes(node: Node, *functions: Change) -> bool:
    """Whether the node is one of these functions of its only tensor, however that is spelled."""
    names = [name for name, value in node.arguments.items() if isinstance(value, Ref)]
    if node.kind is not Kind.LIBRARY or len(names) != 1 or len(node.outputs) != 1:
        return False
    probe = torch.tensor(_PROBE, dtype=torch.float64, device="cpu")
    try:
        result = node.call(node.arguments | {names[0]: probe})[0]
    except RuntimeError:
        return False
    return result.dtype == probe.dtype and any(result.allclose(f(probe)) for f in functions)


def is_given(failure: FailedOutput, node: Node, operand: object) -> bool:
    """Whether it is a float input of the reference, but for casts."""
    return isinstance(operand, Ref) and operand.real and failure.tape.origin(node, operand) is not None


def narrowing(format: Format, direction: int = 0) -> Change:
    return lambda x: rounding.quantize(x, format, direction=direction, limited=format.bits == 8)


def _floats(change: Change, value: object) -> object:
    real = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return change(value) if isinstance(value, Tensor) and real else value


def on_results(failure: FailedOutput, nodes: Collection[Node], change: Change) -> Floats | None:
    def compute(node: Node, arguments: Arguments) -> list[Tensor]:
        results = zip(node.outputs, failure.tape.call(node, arguments), strict=True)
        return [change(y) if ref.real else y for ref, y in results]

    return failure.replay(nodes, compute)


def on_operands(failure: FailedOutput, nodes: Collection[Node], change: Change) -> Floats | None:
    return failure.replay(
        nodes, lambda node, a: failure.tape.call(node, {k: _floats(change, v) for k, v in a.items()})
    )


def on_operand(failure: FailedOutput, nodes: Collection[Node], name: str, change: Change) -> Floats | None:
    return failure.replay(nodes, lambda node, a: failure.tape.call(node, a | {name: change(a[name])}))


def on_scalar(failure: FailedOutput, nodes: Collection[Node], name: str, value: float) -> Floats | None:
    return failure.replay(nodes, lambda node, a: failure.tape.call(node, a | {name: value}))


def instead(failure: FailedOutput, nodes: Collection[Node], function: Change) -> Floats | None:
    """With another function in the place of nodes that have one tensor."""

    def compute(node: Node, arguments: Arguments) -> list[Tensor]:
        return [function(next(value for value in arguments.values() if isinstance(value, Tensor)))]

    return failure.replay(nodes, compute)


def scalars(node: Node) -> dict[str, float]:
    names = ("self", "other", "min", "max", "exponent")
    return {
        k: float(v) for k, v in node.arguments.items() if k in names and isinstance(v, (int, float)) and v
    }
