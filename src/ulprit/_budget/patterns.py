"""How a wrong formula would move a reference's outputs: the patterns that rounding errors must not follow."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Allowance, Floats
from ulprit._budget.resemblance import BINS, sampled
from ulprit._budget.spread import flat
from ulprit._error_model.program import Program
from ulprit._error_model.simulation import Simulation
from ulprit._errors import UnfollowableError
from ulprit._tape import backend
from ulprit._tape.nodes import Node, Ref
from ulprit.formats import Format

Change = Callable[[Node, Arguments], list[Tensor]]
# Small enough for a linear response, and 2^32 times float64's rounding.
_NUDGE = 2.0**-20
# A response this many times the nudge, relative to the output, is a decision that flipped.
_FLIP = 2.0**12
# Each pattern costs a replay.
_MOST = 8
# With fewer values for each bin, its halves would hold the same few errors.
_VALUES_PER_BIN = 2
_MOST_ARGUMENTS = 3
# Every bounded function has levelled off by here, and an exponential has vanished.
_FLAT_BEYOND = 6.0


def _scaled_argument(name: str, node: Node, arguments: Arguments) -> list[Tensor]:
    return node.call(arguments | {name: arguments[name] * (1 + _NUDGE)})


def _scaled_result(node: Node, arguments: Arguments) -> list[Tensor]:
    return [result * (1 + _NUDGE) for result in node.call(arguments)]


def _slips(node: Node) -> Iterator[tuple[str, Change]]:
    if not (node.outputs and all(ref.real for ref in node.outputs)):
        return
    source = node.arguments.get("self")
    if node.kind is Kind.LIBRARY and not node.rule.scales and isinstance(source, Ref):
        yield f"a factor on the argument of {node.title}", partial(_scaled_argument, "self")
    elif node.rule.product:
        yield f"a factor on the result of {node.title}", _scaled_result
    elif node.rule.addition and isinstance(other := node.arguments["other"], float) and other:
        yield f"a change of the constant {other:.6g}", partial(_scaled_argument, "other")


class Patterns:
    """All arrays are of the outputs' sampled elements, and each list has one item for each output."""

    def __init__(self, program: Program, allowances: list[Allowance]) -> None:
        self._program, self._allowances = program, allowances
        self._truths = [a.truth[sampled(len(a.truth))] for a in allowances]

    def _response(self, changes: dict[int, Change]) -> list[Floats] | None:
        def policy(node: Node, arguments: Arguments) -> list[Tensor]:
            return changes.get(node.index, Node.call)(node, arguments)

        try:
            results = self._program.replay(policy)
        except UnfollowableError:
            return None
        moved = (
            flat(r, a.format)[sampled(len(a.truth))] for r, a in zip(results, self._allowances, strict=True)
        )
        return [np.nan_to_num(m - t, posinf=0, neginf=0) for m, t in zip(moved, self._truths, strict=True)]

    def of_slips(self) -> Iterator[tuple[str, list[Floats]]]:
        """A line that a loop repeats slips at every turn."""
        sites: dict[object, tuple[str, dict[int, Change]]] = {}
        for node in self._program.nodes:
            for name, change in _slips(node):
                key = name, node.location, node.outputs[0].shape
                sites.setdefault(key, (name, {}))[1][node.index] = change
        for name, changes in list(sites.values())[:: -(-len(sites) // _MOST) or 1]:
            if (response := self._response(changes)) is not None:
                sizes = [np.abs(np.nan_to_num(truth, posinf=0, neginf=0)) for truth in self._truths]
                limits = [_FLIP * _NUDGE * (size + size.sum() / max(len(size), 1)) for size in sizes]
                yield (
                    name,
                    [np.where(np.abs(r) <= top, r, 0) for r, top in zip(response, limits, strict=True)],
                )

    def of_tensor_cores(self, simulation: Simulation) -> list[Floats]:
        """How the outputs move if every product shrinks by the share of its error that all elements have."""

        def shrunk(node: Node, arguments: Arguments) -> list[Tensor]:
            results, spreads = node.call(arguments), simulation.survey.facts[node.index].spreads
            return [
                r - r.sgn() * backend.to_host(s.sigma * s.shared).nan_to_num(0, 0)
                for r, s in zip(results, spreads, strict=True)
            ]

        facts = simulation.survey.facts.values()
        products: dict[int, Change] = {
            f.node.index: shrunk for f in facts if f.node.rule.product and f.spreads
        }
        response = self._response(products) if products else None
        return response or [np.zeros_like(truth) for truth in self._truths]

    def bins(self, working: Format) -> list[NDArray[np.uint8]]:
        """The elements of each output, sorted by the arguments of the elementwise functions of its shape."""
        shapes = [tuple(truth.shape) for truth in self._program.truth]
        functions = [
            n for n in self._program.nodes if n.kind is Kind.LIBRARY and (n.rule.bounded or n.rule.sensitive)
        ]
        # In float32, a smooth error of a few roundings is what any polynomial has.
        functions *= working.bits < 32
        functions = [n for n in functions if n.inputs and n.inputs[0].shape in shapes][-_MOST_ARGUMENTS:]
        found: list[list[NDArray[np.uint8]]] = [[] for _ in shapes]

        def sort(node: Node, arguments: Arguments) -> list[Tensor]:
            x = next(value for value in arguments.values() if isinstance(value, Tensor))
            results = node.call(arguments)
            if _has_few_steps(results[0], working):
                return results
            for rows, shape, allowance in zip(found, shapes, self._allowances, strict=True):
                if shape == x.shape and x.numel() == len(allowance.truth) and not x.is_complex():
                    rows += _binned(flat(x, allowance.format)[sampled(x.numel())], node.rule.bounded, working)
            return results

        if functions:
            self._response({node.index: sort for node in functions})
        return [
            np.array(rows, np.uint8).reshape(len(rows), len(t))
            for rows, t in zip(found, self._truths, strict=True)
        ]


def _has_few_steps(result: Tensor, working: Format) -> bool:
    """Rounding such results is itself a smooth error within each bin, as with a sigmoid near zero."""
    if result.is_complex() or not result.numel():
        return False
    low, high = map(float, result.nan_to_num().aminmax())
    return high - low < BINS * float(working.ulp(max(abs(low), abs(high))))


def _binned(x: Floats, bounded: bool, working: Format) -> list[NDArray[np.uint8]]:
    x = np.nan_to_num(x, posinf=0, neginf=0)
    x = x.clip(-_FLAT_BEYOND, _FLAT_BEYOND) if bounded else x
    values, ranks = np.unique(x, return_inverse=True)
    # Arguments that are stored as one value have one error.
    if len(np.unique(working.round(values))) < BINS * _VALUES_PER_BIN:
        return []
    bins = np.digitize(x, np.linspace(x.min(), x.max(), BINS + 1)[1:-1])
    return [(2 * bins + ranks % 2).astype(np.uint8)]
