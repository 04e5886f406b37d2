"""Replays of the reference with one fault put in."""

from collections.abc import Callable

from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis.case import Case
from ulprit._tape.nodes import Node
from ulprit._values.editing import float_arguments, format_of
from ulprit.formats import Format

FLOAT16, BFLOAT16, FLOAT32 = (formats.get(name) for name in ("float16", "bfloat16", "float32"))
Change = Callable[[Tensor], Tensor]
# A loop in the reference repeats its lines; a kernel would repeat its fault with them.
Site = tuple[str | None, str, tuple[int, ...]]
_MANY = 64


def suspects(case: Case) -> list[Format]:
    """The 16-bit formats that the kernel may have used: those of its arguments and output, else both."""
    used = {format_of(a) for a in float_arguments(case.call).values()} | {case.allowance.format}
    return [f for f in (FLOAT16, BFLOAT16) if f in used] or [FLOAT16, BFLOAT16]


def sites(case: Case) -> list[list[Node]]:
    """The nodes that compute floats: by line and op, and each alone unless there are many."""
    nodes = [
        n
        for n in case.program.nodes
        if n.outputs and n.outputs[0].real and n.kind not in (Kind.MOVE, Kind.EMPTY)
    ]
    groups: dict[Site, list[Node]] = {}
    for node in nodes:
        groups.setdefault((node.location, node.title, node.outputs[0].shape), []).append(node)
    alone = [[node] for group in groups.values() if len(group) > 1 for node in group]
    return [*groups.values(), *(alone if len(nodes) <= _MANY else ())]


def replace(
    case: Case, nodes: list[Node], compute: Callable[[Node, Arguments], list[Tensor]]
) -> Floats | None:
    chosen = {node.index for node in nodes}
    return case.replay(lambda node, a: compute(node, a) if node.index in chosen else node.call(a))


def _floats(change: Change, value: object) -> object:
    return (
        change(value)
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        else value
    )


def on_results(case: Case, nodes: list[Node], change: Change) -> Floats | None:
    def compute(node: Node, arguments: Arguments) -> list[Tensor]:
        return [
            change(y) if ref.real else y for ref, y in zip(node.outputs, node.call(arguments), strict=True)
        ]

    return replace(case, nodes, compute)


def on_operands(case: Case, nodes: list[Node], change: Change) -> Floats | None:
    return replace(
        case, nodes, lambda node, a: node.call({name: _floats(change, value) for name, value in a.items()})
    )


def on_scalar(case: Case, nodes: list[Node], name: str, value: float) -> Floats | None:
    return replace(case, nodes, lambda node, a: node.call(a | {name: value}))


def scalars(node: Node) -> dict[str, float]:
    names = ("self", "other", "min", "max", "exponent")
    return {
        k: float(v) for k, v in node.arguments.items() if k in names and isinstance(v, (int, float)) and v
    }
