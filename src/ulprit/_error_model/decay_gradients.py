"""How the gradient of a recurrence's log-decay errs in a kernel that does not keep every state.

Autograd takes that gradient from each step's state times the state's gradient. Chunked and fused scans get it
as a running sum, from the last step back, of terms that mostly cancel. So it errs in proportion to the
gradients of all later steps, also where its own value is small or zero.
"""

import math
from collections import Counter

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model.sums import FLOAT32_ROUNDOFF
from ulprit._tape.nodes import Node, Ref, Slot

# Terms that were stored in the working dtype are summed within a chunk only.
_CHUNK = 64
# Each term is the difference of two dot products of rounded values, and so is off by this many roundoffs.
_STORED, _IN_FLOAT32 = 1.0, 4.0


def _factors(node: Node) -> list[tuple[str, Ref, Ref]]:
    """Each factor of a product of two tensors: its name, itself, and the other."""
    a, b = node.arguments.get("self"), node.arguments.get("other")
    if node.rule.scales and isinstance(a, Ref) and isinstance(b, Ref):
        return [("self", a, b), ("other", b, a)]
    return []


class DecayGradients:
    """Sees a run's nodes in order. `decays` are the exponentials that a state is multiplied by."""

    def __init__(self, nodes: list[Node], decays: list[Node], roundoff: float) -> None:
        self._roundoff = roundoff
        sources = {node.outputs[0].slot: node for node in decays}
        for node in nodes:
            if node.kind in (Kind.MOVE, Kind.CAST) and node.inputs and node.inputs[0].slot in sources:
                sources[node.outputs[0].slot] = sources[node.inputs[0].slot]
        states = {own.slot for node in nodes for _, own, other in _factors(node) if other.slot in sources}
        self._gradients: dict[int, tuple[str, object, int]] = {}
        """By node: the argument that is a decay's gradient, the decay's line, and the steps that it holds."""
        steps = Counter[Slot]()
        for node in nodes:
            held = sum(steps[ref.slot] for ref in node.inputs)
            for name, own, other in _factors(node):
                if steps[own.slot] and (decay := sources.get(other.slot)):
                    self._gradients[node.index] = name, (decay.location, own.shape), steps[own.slot]
            if any(
                own.slot in states and own.shape == other.shape and other.slot not in sources
                for _, own, other in _factors(node)
            ):
                # A state times its gradient.
                steps[node.outputs[0].slot] = 1
            elif held and (node.kind in (Kind.MOVE, Kind.CAST, Kind.SUM) or node.rule.addition):
                steps[node.outputs[0].slot] = held
        self._later: dict[object, tuple[Tensor, int]] = {}
        """By line: the sum of the squared gradients so far, and the steps that they came from."""

    def sigma(self, node: Node, arguments: Arguments) -> Tensor | None:
        name, line, steps = self._gradients.get(node.index, ("", None, 0))
        if not steps or name not in arguments:
            return None
        squares: Tensor = arguments[name].abs().square().nan_to_num(0, 0)
        if steps > 1:
            axes = [axis for axis, size in enumerate(squares.shape) if size == steps] or None
            squares = squares.mean(axes, keepdim=True).expand(squares.shape) * steps
        before, count = self._later.get(line, (torch.zeros(()), 0))
        squares, count = self._later[line] = squares + before, count + steps
        stored = _STORED * self._roundoff * math.sqrt(min(_CHUNK / count, 1))
        return squares.sqrt() * math.hypot(stored, _IN_FLOAT32 * FLOAT32_ROUNDOFF)
