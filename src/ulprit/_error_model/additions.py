"""Additions whose error follows their operands, not their result, because a kernel may regroup them."""

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model.sums import FLOAT32_ROUNDOFF, ONE_ROUNDING, RANDOM_WALK
from ulprit._tape.nodes import Node, Ref, Slot

# A fitted erf or tanh keeps its absolute error until it is about this near 1, and is then cut off.
_SATURATED = 1e-5


def _adds(node: Node) -> bool:
    return node.rule.addition and node.kind is Kind.ARITHMETIC


def _size(value: object) -> Tensor:
    return (
        torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.complex128).abs().double()
    )


class Additions:
    """Sees a run's nodes in order. Knows four patterns:

    - a + b + c may be added in any order, so it errs by a rounding of its largest operand;
    - a @ b + c may start its running sum at c, so each of its additions errs by a rounding of c;
    - x - mean(x) and x - max(x) may be folded into other arithmetic or kept as a running figure, so each
      element errs by about as much as the figure that is taken off;
    - 1 + erf(x) and 1 + tanh(x) may come from an approximation whose error is absolute, as in most GELUs.
    """

    def __init__(self, roundoff: float, nodes: list[Node] | None) -> None:
        self._roundoff = roundoff
        self._added = None if nodes is None else {r.slot for n in nodes if _adds(n) for r in n.inputs}
        self._data: set[Slot] = set()
        self._largest: dict[Ref, Tensor] = {}
        self._sigmoids: dict[Slot, float] = {}
        self._centres: dict[Slot, float] = {}
        self._terms: dict[Slot, int] = {}

    def sigma(self, node: Node, arguments: Arguments, result: Tensor) -> Tensor | None:
        # Constants such as positions are the same for every kernel, and are mostly exact.
        if not any(
            ref.slot in self._data or (ref.slot.initial is not None and ref.real) for ref in node.inputs
        ):
            return None
        out = node.outputs[0]
        self._data.update(ref.slot for ref in node.outputs)
        self._note_centre(node, arguments, result)
        terms = self._product_terms(node)
        if node.rule.absolute_error:
            self._sigmoids[out.slot] = node.rule.absolute_error
        if not (_adds(node) and out.real):
            return None
        inherited = [self._largest.pop(ref) for ref in node.inputs if ref in self._largest]
        added_to = self._added is None or out.slot in self._added
        sigma = None
        if inherited or added_to:
            largest = torch.maximum(_size(arguments["self"]), _size(arguments["other"]))
            for size in inherited:
                largest = torch.maximum(largest, size)
            if added_to:
                self._largest[out] = largest
            if inherited:
                sigma = largest * (ONE_ROUNDING * self._roundoff)
        if node.inputs[0].slot in self._sigmoids and node.arguments["other"] == 1:
            share = ((1 - arguments["self"].abs()) / _SATURATED).clamp(0, 1)
            sigma = share * self._sigmoids[node.inputs[0].slot]
        for name, count in terms.items():
            product, start = _size(arguments[name]), _size(arguments["other" if name == "self" else "self"])
            # Beside a mask's filling, no more than the whole product can be lost.
            own = start * (ONE_ROUNDING * self._roundoff * count**0.5)
            own = torch.minimum(own, product + product.nan_to_num(0, 0).mean()).nan_to_num(0, 0)
            sigma = own if sigma is None else torch.hypot(own, sigma)
        centre = node.arguments["other"]
        if node.rule.subtracts and isinstance(centre, Ref) and centre.slot in self._centres:
            own = _size(arguments["other"]) * self._centres[centre.slot]
            if own.numel() < result.numel():
                sigma = own if sigma is None else torch.hypot(own, sigma)
        return sigma

    def _product_terms(self, node: Node) -> dict[str, int]:
        """For each of two tensor operands that is a matrix product: its number of terms."""
        if not (self._terms or node.kind is Kind.MATMUL):
            return {}
        operands = {name: node.arguments.get(name) for name in ("self", "other") if len(node.inputs) == 2}
        found = {
            k: self._terms[v.slot]
            for k, v in operands.items()
            if isinstance(v, Ref) and v.slot in self._terms
        }
        self._terms.pop(node.outputs[0].slot, None)
        # A product that is rounded to a narrower format errs by far more already.
        if node.kind is Kind.MATMUL and node.outputs[0].format.unit_roundoff <= self._roundoff:
            self._terms[node.outputs[0].slot] = node.inputs[0].shape[-1]
        return found

    def _note_centre(self, node: Node, arguments: Arguments, result: Tensor) -> None:
        slot, first = node.outputs[0].slot, node.inputs[0]
        if node.kind is Kind.SUM:
            count = arguments["self"].numel() / max(result.numel(), 1)
            self._centres[slot] = RANDOM_WALK * self._roundoff * count**0.5
        elif node.rule.maximum:
            self._centres[slot] = FLOAT32_ROUNDOFF
        elif first.slot in self._centres and len(node.inputs) == 1 and (node.rule.cast or node.rule.scales):
            self._centres[slot] = self._centres[first.slot]
