"""The second level of the error model: what a stable algorithm in the working dtype adds."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model import tensor_cores
from ulprit._error_model.decay_gradients import DecayGradients
from ulprit._error_model.storing import Storing
from ulprit._error_model.sums import FLOAT32_ROUNDOFF, ONE_ROUNDING, Spread, Terms, near_the_bottom, widened
from ulprit._tape.machine import Machine
from ulprit._tape.nodes import Node, Ref, Slot
from ulprit.formats import Format

# With the roundings of its terms and its result, this is as much as a ring over 8 ranks errs by: 0.9 u
# ||terms||.
_PARTIAL_SUMS = 0.63
# No kernel splits a matrix product of so few terms, so only its result may be stored.
_ONE_TILE = 128
# Winograd's transforms amplify rounding: 2 x 2 tiles, which kernels use in 16 bits, by this much, and the 4 x
# 4 tiles of float32 kernels by that much.
_SMALL_TILES, _LARGE_TILES = 1.7, 16.0
# Winograd's and the FFT's tiles spread the rounding of a large value over this many places on each side.
_REACH = 2
# Two FFTs and their inverse spread this many of float32's roundoffs over every place of a convolution.
_BY_FFT = 3.0
# Three TF32 products stand for one in float32 to within so many roundoffs, of which some shrink every term.
# Three of bfloat16 are 20 times as far off, and fail.
_SPLIT, _SPLIT_SHARED = 3.0, 1.0
# A chunked scan takes a decay from two cumulated logarithms, which over 64 steps average 32 times one of
# them.
_CHUNK = 32
# A backward pass gets softmax's weights from a saved logarithm: one rounding of that, and one of the score.
_SAVED_LOGARITHM = 2.0
# A kernel that flushes float32's subnormals loses a product below half of this.
_FLUSHED = 2.0**-125


def _neighbourhood(norm: Tensor) -> Tensor:
    """The root mean square around each place of a convolution's result."""
    squares = norm.square()
    for axis in range(2, norm.ndim):
        rows = squares.movedim(axis, -1)
        pooled = F.avg_pool1d(
            rows.reshape(-1, 1, rows.shape[-1]), 2 * _REACH + 1, 1, _REACH, count_include_pad=False
        )
        squares = pooled.reshape(rows.shape).movedim(-1, axis)
    return torch.maximum(squares.sqrt(), norm)


def _slides_a_filter(node: Node, arguments: Arguments) -> bool:
    forward = node.rule.convolution and "groups" in arguments and not node.rule.across_batch
    return forward and math.prod(arguments["weight"].shape[2:]) > 1


def _norm_anywhere(node: Node, arguments: Arguments) -> Tensor:
    """The norm of a convolution's terms, were each channel's energy spread evenly over its places."""
    x, places = arguments["input"], list(range(2, arguments["input"].ndim))
    even = x.abs().square().nan_to_num(0, 0).mean(places, keepdim=True).expand(x.shape)
    squares = {"input": even, "weight": arguments["weight"].abs().square(), "bias": None}
    return node.call(arguments | squares)[0].amax(places, keepdim=True).sqrt()


class WorkingPrecision:
    """Sees a run's nodes in order."""

    def __init__(self, format: Format, nodes: list[Node], plan: dict[int, Storing]) -> None:
        self.format, self._plan = format, plan
        decays = [node for node in nodes if plan[node.index].decay]
        self._decay_gradients = DecayGradients(nodes if decays else [], decays, format.unit_roundoff)
        self._norms = Machine(Node.call)
        """The 2-norm of the terms behind each element of a matrix product, carried through factors."""
        self._shifts: dict[Slot, Tensor] = {}

    def storing(self, node: Node) -> Storing:
        """A run that takes another path than the planned one stores nothing from there on."""
        found = self._plan.get(node.index)
        return found if found is not None and found.name == node.name else Storing(node.name)

    def tensor_core(self, node: Node, tf32: bool) -> tensor_cores.TensorCore | None:
        if self.storing(node).fp8:
            return tensor_cores.PROMOTED_FP8
        if self.format.bits <= 16:
            return tensor_cores.HALF
        return tensor_cores.TF32 if tf32 else None

    def spreads(
        self, node: Node, arguments: Arguments, results: list[Tensor], own: list[Spread]
    ) -> list[Spread]:
        """`own` are those of the first level."""
        storing, result = self.storing(node), results[0]
        regrouped, shift = self._regrouped(node, arguments, own), self._shift(node, arguments)
        if storing.decay:
            logarithm = arguments["self"].nan_to_num(0, 0, 0).abs().mean()
            return [Spread(result.abs() * (logarithm * _CHUNK * ONE_ROUNDING * FLOAT32_ROUNDOFF))]
        if (sigma := self._decay_gradients.sigma(node, arguments)) is not None:
            return [Spread(sigma.expand(result.shape))]
        if storing.further_roundings and node.outputs[0].real:
            share = math.sqrt(storing.further_roundings) * ONE_ROUNDING * self.format.unit_roundoff
            sigma = result.abs().nan_to_num(0, 0) * share
            return [widened(own[0], sigma) if own else Spread(sigma)]
        if not (storing.partial_sums and own and all(spread.terms for spread in own)):
            return own
        spreads = [widened(spread, self._partial_sums(node, spread.terms)) for spread in own if spread.terms]
        if node.rule.product and self.format.bits == 32:
            roundoff = self.format.unit_roundoff
            spreads = [
                widened(spread, spread.terms.norm * (_SPLIT * roundoff), r.abs() * (_SPLIT_SHARED * roundoff))
                for spread, r in zip(spreads, results, strict=True)
                if spread.terms
            ]
        if node.rule.product:
            spreads = [near_the_bottom(spread, _FLUSHED) for spread in spreads]
        if _slides_a_filter(node, arguments):
            # Where the terms have one sign, the results outweigh their norm.
            typical = result.abs().square().nan_to_num(0, 0).mean(list(range(2, result.ndim)), keepdim=True)
            size = torch.maximum(_norm_anywhere(node, arguments), typical.sqrt())
            spreads[0] = widened(spreads[0], size * (_BY_FFT * FLOAT32_ROUNDOFF))
        if regrouped is not None:
            spreads[0] = widened(spreads[0], regrouped * (ONE_ROUNDING * self.format.unit_roundoff))
        if shift is not None and shift.numel() == result.numel():
            relative = (shift.reshape(result.shape) * (_SAVED_LOGARITHM * FLOAT32_ROUNDOFF)).nan_to_num(0, 0)
            spreads[0] = widened(spreads[0], result.abs() * relative)
        return spreads

    def _partial_sums(self, node: Node, terms: Terms) -> Tensor:
        norm, share = terms.norm, _PARTIAL_SUMS
        if node.rule.convolution and norm.numel():
            norm = _neighbourhood(norm) * (_LARGE_TILES if self.format.bits == 32 else _SMALL_TILES)
        elif node.kind is Kind.MATMUL and node.inputs[0].shape[-1] <= _ONE_TILE:
            share = ONE_ROUNDING
        return torch.hypot(terms.size, norm) * (share * self.format.unit_roundoff) * (terms.number > 1)

    def _regrouped(self, node: Node, arguments: Arguments, own: list[Spread]) -> Tensor | None:
        """For a weighted sum of products' results: the size of its terms if the two sums are swapped.

        Softmax's backward pass needs sum(P * (dO @ V)), and kernels take it as sum(dO * O) from a stored O.
        """
        norms, out = self._norms, node.outputs[0]
        if node.kind is Kind.MATMUL and own and own[0].terms and not out.dtype.is_complex:
            norms.store(node, out, own[0].terms.norm)
            return None
        carried: dict[str, Any] = {
            name: norms.read(ref)
            for name, ref in node.arguments.items()
            if isinstance(ref, Ref) and ref.slot in norms.memory
        }
        linear = node.rule.scales and not (node.rule.divides and "other" in carried)
        if len(carried) != 1 or not out.real or out.slot.mutable:
            return None
        if node.kind is Kind.SUM:
            return node.call(arguments | carried)[0].abs().nan_to_num(0, 0)
        if linear or node.kind is Kind.CAST:
            norms.store(node, out, node.call(arguments | carried)[0])
        return None

    def _shift(self, node: Node, arguments: Arguments) -> Tensor | None:
        """For the sum of exp(x - max): the size of that maximum."""
        slots = [ref.slot for ref in node.inputs if ref.slot in self._shifts]
        if node.rule.maximum and node.outputs[0].real:
            self._shifts[node.outputs[0].slot] = node.call(arguments)[0].abs()
        elif slots and (node.rule.subtracts or node.rule.exponential):
            self._shifts[node.outputs[0].slot] = self._shifts[slots[-1]]
        return self._shifts[slots[0]] if slots and node.kind is Kind.SUM else None
