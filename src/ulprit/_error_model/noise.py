"""One noisy run: each op gets the errors that the survey found it may make."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each
from ulprit._contract import NEAR_BOTTOM
from ulprit._error_model import selection
from ulprit._error_model.choices import Key, is_quantizer, key, with_choice
from ulprit._error_model.sums import ONE_ROUNDING
from ulprit._error_model.survey import FLOAT32, TF32, Facts, Survey, decides, decides_path, tiny
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref, Slot
from ulprit.formats import Format

# A library function's own error is uniform over this many ULPs (a standard error of 1), and all its
# results share a further error with a standard error of this many.
_LIBRARY_WIDTH, _LIBRARY_SHARED = 3.5, 0.6
# exp(x) is mostly 2^(x log2 e): one rounding of the argument, and one of the constant.
_ARGUMENT_WIDTH = 2.0
# A whole exponent, degree or flag is exact: a hair off, a negative base has no power.
_WHOLE = ("exponent", "n", "is_target")
# Stochastic rounding has twice the variance of rounding to nearest.
_STOCHASTIC_WIDTH = math.sqrt(2)
# Hardware cuts an operand to TF32 and does not round it: half an ULP, one way.
_TF32_SHARED = 0.5
# A decision sees its arguments' errors this many times over. A flip that an honest kernel makes once in
# a million then happens in one run in six, so 48 runs meet it.
_STRETCH = 5.0
# Far above float64's rounding, and far below float32's.
_SAME = 2.0**-44
# Where it is not settled: how often a cast to 8 bits or fewer is made, and not kept wider.
_QUANTIZED = 0.75
_COMPARED = ("self", "other")


def _stretch(value: Tensor, exact: Tensor, factor: float) -> Tensor:
    moved = torch.lerp(exact, value, factor)
    if value.is_complex():
        return torch.where(moved.isfinite(), moved, value)
    # A whole step is an earlier decision that flipped, not a small error. Nor is an infinite one.
    return torch.where((value - exact).frac_().abs_() > 0, moved, value)


def _shake(node: Node, name: str, value: Tensor, rng: random.Random) -> Tensor:
    """The op's own error, as one of its argument. With one seed, what is equal in two arguments stays so."""
    width = _LIBRARY_WIDTH if node.estimated else _ARGUMENT_WIDTH
    moved = rounding.perturb(value, FLOAT32, rng, width=width, always=True)
    if name in _WHOLE and not value.is_complex():
        return torch.where(value == value.round(), value, moved)
    return moved


class Noise:
    """The policy of a noisy run. With `live`, the tape is being written anew and may take another path."""

    def __init__(
        self,
        survey: Survey,
        seed: str,
        results: set[Slot],
        live: Survey | None = None,
        stretched: bool = True,
        deviations: dict[Key, Tensor] | None = None,
    ) -> None:
        self._stretch, self._deviations = _STRETCH if stretched else 1.0, deviations
        self._survey, self._live, self._results = survey, live, results
        self._rng = random.Random(seed)
        self._on_path = True
        self.unrounded: list[tuple[Node, Ref, Tensor]] = []
        """Results that were rounded for later ops, as they were before."""

    def __call__(self, node: Node, arguments: Arguments) -> list[Tensor]:
        facts = (
            self._survey.facts[node.index] if self._live is None else self._study(self._live, node, arguments)
        )
        if facts.held is not None:
            if self._deviations is not None and "self" in facts.anchors:
                self._deviations[key(node)] = self._deviation(node, facts, arguments)
            return with_choice(node, arguments, facts.held)
        if not facts.noisy:
            return self._survey.choices.apply(node, arguments, node.call(arguments))
        results = facts.results if facts.fixed and facts.results else self._compute(node, facts, arguments)
        if not node.outputs:
            return results
        # A cast may hand back its argument, and the survey's results serve every run.
        fresh = not facts.fixed and node.kind is not Kind.CAST
        pairs = enumerate(zip(node.outputs, results, strict=True))
        erring = [
            self._err(node, facts, i, result, fresh) if ref.real else result for i, (ref, result) in pairs
        ]
        if facts.storing and facts.storing.result:
            erring[0] = rounding.perturb(erring[0], facts.storing.result, self._rng, tiny=NEAR_BOTTOM)
        return erring

    def _deviation(self, node: Node, facts: Facts, arguments: Arguments) -> Tensor:
        rounded = {name: self._operand(node, arguments[name], to) for name, to in facts.operands.items()}
        total = torch.zeros(arguments["self"].shape, dtype=torch.float64)
        for name in _COMPARED:
            if name in facts.anchors or name in rounded:
                pair = rounded.get(name, arguments[name]), facts.anchors.get(name, arguments[name])
                value, exact = (torch.as_tensor(x, dtype=torch.float64) for x in pair)
                total += (value - exact).abs().where(value != exact, 0)
        return total

    def _stored(self, value: Tensor | float, format: Format, alike: bool) -> Tensor:
        """An input is on the grid, but stands for whatever a kernel makes of it first."""
        if not (isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())):
            value = torch.as_tensor(value, dtype=torch.float64)
        if format.bits > 8:
            offset = self._rng.gauss(0, ONE_ROUNDING) if alike else 0.0
            return rounding.perturb(value, format, self._rng, tiny=NEAR_BOTTOM, always=True, offset=offset)
        # Softmax's weights are narrowed before they are normalised, when the largest of a row is 1.
        top = value.abs().amax(-1, keepdim=True).clamp_min(NEAR_BOTTOM) if value.numel() else 1.0
        return rounding.perturb(value / top, format, self._rng) * top

    def _study(self, live: Survey, node: Node, arguments: Arguments) -> Facts:
        facts, exact = live.study(node, arguments, node.call(arguments)), self._survey.facts.get(node.index)
        if exact is None or [(r.shape, r.dtype) for r in exact.node.inputs] != [
            (r.shape, r.dtype) for r in node.inputs
        ]:
            self._on_path = False
        elif decides_path(node):
            pairs = zip(each(Tensor, list(facts.anchors.values())), exact.anchors.values(), strict=False)
            self._on_path &= all(a.is_floating_point() or torch.equal(a, b) for a, b in pairs)
        if self._on_path and exact is not None and exact.node.name == node.name:
            facts.anchors, facts.results, node.last = exact.anchors, exact.results, exact.node.last
            facts.held = exact.held
        else:
            facts.anchors, facts.results, facts.held = {}, None, None
        return facts

    def _compute(self, node: Node, facts: Facts, arguments: Arguments) -> list[Tensor]:
        if facts.operands:
            arguments = arguments | {
                name: self._operand(node, arguments[name], format) for name, format in facts.operands.items()
            }
        if facts.storing:
            stored, offset = facts.storing.operands.items(), facts.storing.offset
            arguments = arguments | {
                name: self._stored(arguments[name], to, name == offset)
                for name, to in stored
                if name not in facts.operands
            }
        if node.estimated or (facts.library and node.rule.sensitive):
            seed = self._rng.getrandbits(63)
            arguments = arguments | {
                name: _shake(node, name, arguments[name], random.Random(seed))
                for name, given in node.arguments.items()
                if isinstance(given, Ref) and given.real and (name == "self" or name not in node.written)
            }
        # `x == x.amax()` must hold for some element in every run.
        if node.kind is not Kind.SELECT and (node.rule.found_again or not facts.anchors):
            return node.call(arguments)
        deciding = arguments | {
            name: _stretch(arguments[name], exact, self._stretch)
            for name, exact in facts.anchors.items()
            if name in arguments
            and decides(node)
            and (exact.is_floating_point() or exact.is_complex())
            and (node.kind is Kind.KINK or not facts.stretched)
        }
        if node.kind is Kind.SELECT:
            return selection.select(node, arguments, deciding, self._rng.getrandbits(63))
        if node.kind is Kind.KINK and facts.anchors and facts.results:
            # Shrinking the response again gives a flat side its share. A slope stays as it is, to the bit.
            pairs = zip(node.call(deciding), facts.results, strict=True)
            shrunk = [_stretch(y, exact, 1 / self._stretch) for y, exact in pairs]
            return [
                torch.where((y - plain).abs() <= _SAME * y.abs(), plain, y)
                for y, plain in zip(shrunk, node.call(arguments), strict=True)
            ]
        return node.call(arguments if node.kind is Kind.KINK else deciding)

    def _operand(self, node: Node, value: Any, format: Format) -> Any:
        if not isinstance(value, Tensor):
            # A threshold matters just where it is rounded onto a value, so it must reach both neighbours.
            width = 3.0 if node.kind is Kind.JUMP else 1.0
            return rounding.perturb(
                torch.tensor(value, dtype=torch.float64), format, self._rng, width=width
            ).item()
        offset = self._rng.gauss(0, _TF32_SHARED) if format is TF32 else 0.0
        return rounding.perturb(
            value, format, self._rng, tiny=tiny(format, self._survey.contract), offset=offset
        )

    def _err(self, node: Node, facts: Facts, index: int, result: Tensor, fresh: bool) -> Tensor:
        ref, contract, rng = node.outputs[index], self._survey.contract, self._rng
        if facts.spreads:
            sigma, shared, _ = facts.spreads[index]
            result, fresh = rounding.scatter(result, sigma, rng, shared, fresh), True
        if facts.library:
            shared, low = rng.gauss(0, _LIBRARY_SHARED), tiny(FLOAT32, contract)
            result = rounding.perturb(
                result,
                FLOAT32,
                rng,
                tiny=low,
                width=_LIBRARY_WIDTH,
                offset=shared,
                always=True,
                in_place=fresh,
            )
            fresh = True
            if ref.format is FLOAT32:
                return result
        if self._stays_wide(node, ref):
            return result
        if ref.slot in self._results and not ref.slot.mutable:
            self.unrounded.append((node, ref, result))
            fresh = False
        if is_quantizer(node):
            choices = self._survey.choices
            if choices.leaves_out(node) if choices.settles(node) else rng.random() >= _QUANTIZED:
                return result
            deciding = (
                _stretch(result, facts.anchors["self"].double(), self._stretch) if facts.anchors else result
            )
            return rounding.quantize(deciding, ref.format)
        low, width, always = self._grid(facts, ref)
        return rounding.perturb(result, ref.format, rng, tiny=low, width=width, always=always, in_place=fresh)

    def _stays_wide(self, node: Node, ref: Ref) -> bool:
        return (
            node.last
            or not node.rounds
            or (node.kind is Kind.ARITHMETIC and ref.slot in self._survey.swamped)
        )

    def _grid(self, facts: Facts, ref: Ref) -> tuple[float, float, bool]:
        contract = self._survey.contract
        width = _STOCHASTIC_WIDTH if contract.stochastic_rounding else 1.0
        return tiny(ref.format, contract), width, facts.everywhere

    def only_rounds(self, node: Node) -> bool:
        """Whether it is arithmetic on values that vary, whose only error is its result's rounding."""
        facts = self._survey.facts[node.index]
        if node.kind is not Kind.ARITHMETIC or not facts.noisy or facts.fixed or facts.held is not None:
            return False
        out, others = node.outputs[0], facts.operands or facts.storing or facts.spreads or facts.anchors
        inherits = any(ref.slot in self._survey.dirty for ref in node.inputs)
        return inherits and not (
            others or self._stays_wide(node, out) or out.slot in self._results or is_quantizer(node)
        )

    @staticmethod
    def round_each(runs: Sequence["Noise"], node: Node, results: Tensor) -> None:
        """For such a node, with one row of `results` for each run."""
        first, out = runs[0], node.outputs[0]
        grid = first._grid(first._survey.facts[node.index], out)
        rounding.perturb_rows(results, out.format, [run._rng for run in runs], *grid)
