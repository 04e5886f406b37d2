"""The contract as a noise model: a survey of the exact run finds where each op may err, and by how much."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each
from ulprit._contract import NEAR_BOTTOM, Contract
from ulprit._error_model import selection, sums, tensor_cores
from ulprit._error_model.additions import Additions
from ulprit._error_model.choices import Choices, is_quantizer
from ulprit._error_model.storing import Storing
from ulprit._error_model.sums import Spread
from ulprit._error_model.tensor_cores import TensorCore
from ulprit._error_model.working import WorkingPrecision
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref, Slot
from ulprit.formats import Format

FLOAT32, TF32 = formats.get("float32"), formats.get("tf32")
_SCALARS = ("self", "other", "min", "max", "min_val", "max_val", "threshold", "exponent")
_COPYING = (Kind.MOVE, Kind.CAST, Kind.BITS, Kind.EMPTY, Kind.ESCAPE)
_DECIDING = (Kind.KINK, Kind.JUMP, Kind.SELECT, Kind.BITS)
_HALVES = (torch.float16, torch.bfloat16)
_POWERS_OF_TWO = formats.get("float8_e8m0fnu")
# A complex product rounds three times, at the size of the whole number and not of each part.
_COMPLEX_ROUNDOFFS = {Kind.ARITHMETIC: 0.6, Kind.LIBRARY: 3.0}


def tiny(format: Format, contract: Contract) -> float:
    """A value below this may be lost whole."""
    return max(NEAR_BOTTOM, format.smallest_normal * contract.flush_subnormals)


def decides(node: Node) -> bool:
    """Whether a small change of input can change the result by a step, or move it off a flat stretch."""
    return node.kind in _DECIDING or (
        node.kind is Kind.CAST and node.inputs[0].real and not node.outputs[0].real
    )


def decides_path(node: Node) -> bool:
    """Whether the ops that follow, or their shapes, may depend on this node's values."""
    masked = node.rule.takes_masks and any(ref.dtype == torch.bool for ref in node.inputs[1:])
    return node.kind is Kind.ESCAPE or node.rule.shaped_by_data or masked


@dataclass
class Facts:
    """What the exact run tells about one node."""

    node: Node
    operands: dict[str, Format] = field(default_factory=dict)
    """The arguments, scalars too, that may be rounded first, and to what."""
    storing: Storing | None = None
    """What it may keep in the working dtype, at the second level."""
    library: bool = False
    spreads: list[Spread] = field(default_factory=list)
    ties: bool = False
    everywhere: bool = False
    """Whether results that fit err too: if others do not fit, these are exact only by luck."""
    anchors: dict[str, Tensor] = field(default_factory=dict)
    """The exact arguments of a node that decides something."""
    results: list[Tensor] | None = None
    """The exact results: of a kink, or of a node whose arguments are the same in every run."""
    held: Tensor | None = None
    """What a decision comes to, if that is the same in every run."""
    stretched: bool = False
    """Whether its arguments are bits, whose errors an earlier decision has magnified already."""
    fixed: bool = False
    noisy: bool = False


def _swamped(nodes: list[Node]) -> set[Slot]:
    """The float32 slots that are only narrowed to 16 bits, a rounding thousands of times their own."""
    narrowed, used = set[Slot](), set[Slot]()
    for node in nodes:
        narrows = node.kind is Kind.CAST and not node.last and node.outputs[0].dtype in _HALVES
        (narrowed if narrows else used).update(ref.slot for ref in node.inputs)
    return {slot for slot in narrowed - used if slot.dtype == torch.float32 and not slot.mutable}


class Survey:
    """The policy of the exact run. `nodes` is the whole tape, or None if it is being written."""

    def __init__(
        self,
        contract: Contract,
        input_formats: set[Format],
        nodes: list[Node] | None,
        choices: Choices,
        working: WorkingPrecision | None = None,
    ) -> None:
        """With `working`, it is of the second level."""
        self.contract, self.choices, self._working = contract, choices, working
        self.facts: dict[int, Facts] = {}
        self.dirty: set[Slot] = set()
        """The slots that differ from run to run."""
        self._live = nodes is None
        self._from_bits: set[Slot] = set()
        self.swamped = _swamped(nodes or [])
        self._additions = Additions(formats.get(contract.accumulator).unit_roundoff, nodes)
        halves = [format for format in input_formats if format.bits == 16]
        self._product_format = min(halves, key=lambda format: format.precision, default=None)
        made = {ref.format for node in nodes or () for ref in node.outputs if ref.real}
        self._fp8 = any(format.bits <= 8 for format in input_formats | made)

    def __call__(self, node: Node, arguments: Arguments) -> list[Tensor]:
        results = self.choices.apply(node, arguments, node.call(arguments))
        self.facts[node.index] = self.study(node, arguments, results)
        return results

    def needs_arguments(self, node: Node) -> bool:
        facts = self.facts[node.index]
        return not (facts.fixed and facts.results)

    def study(self, node: Node, arguments: Arguments, results: list[Tensor]) -> Facts:
        facts = Facts(node)
        inherits = self._live or any(ref.slot in self.dirty for ref in node.inputs)
        held = self.choices.holds(node)
        if node.outputs and node.kind not in _COPYING:
            facts.operands = dict(self._operands(node, arguments))
            facts.library = node.kind is Kind.LIBRARY and not _exact_power(node, arguments, results[0])
            free = node.kind is Kind.SELECT and not held
            facts.ties = free and (inherits or selection.has_ties(node, arguments))
        if node.kind is Kind.ARITHMETIC and node.outputs[0].format is FLOAT32:
            facts.everywhere = self._inexact(node, results)
        if node.outputs:
            facts.spreads = self._spreads(node, arguments, results)
        shaken = node.estimated or (facts.library and node.rule.sensitive)
        storing = facts.storing = self._working.storing(node) if self._working else None
        facts.fixed = not (
            inherits or facts.operands or shaken or facts.ties or (storing and storing.operands)
        )
        errs = facts.library or bool(facts.spreads) or bool(storing and storing.result)
        facts.noisy = not facts.fixed or errs or self._inexact(node, results)
        if held:
            facts.held = results[-1].clone()
            self.dirty.update(ref.slot for ref in node.outputs[:-1] if facts.noisy)
        elif facts.noisy:
            # Ties move a selection's indices, but not its values.
            only_indices = facts.ties and not inherits and arguments.get("sorted", True)
            self.dirty.update(ref.slot for ref in node.outputs[-1 if only_indices else 0 :])
        stays = not any(ref.slot.mutable for ref in node.inputs) and not self._live
        facts.stretched = self._follow_bits(node)
        if (held and facts.noisy) or (
            inherits and (decides(node) or is_quantizer(node) or decides_path(node))
        ):
            given = {k: v for k, v in arguments.items() if isinstance(v, Tensor)}
            given |= {
                f"{k}{i}": t
                for k, v in arguments.items()
                if isinstance(v, list)
                for i, t in enumerate(each(Tensor, v))
            }
            facts.anchors = {name: value if stays else value.clone() for name, value in given.items()}
        facts.fixed = facts.fixed and stays
        if facts.noisy and (facts.fixed or node.kind is Kind.KINK):
            facts.results = results if stays else [result.clone() for result in results]
        return facts

    def _follow_bits(self, node: Node) -> bool:
        varying = {ref.slot for ref in node.inputs if self._live or ref.slot in self.dirty}
        stretched = bool(varying) and varying <= self._from_bits
        if node.kind is Kind.BITS or (stretched and (node.kind in _COPYING or node.last)):
            self._from_bits.update(ref.slot for ref in node.outputs)
        return stretched

    def _inexact(self, node: Node, results: list[Tensor]) -> bool:
        return (
            node.rounds
            and not node.last
            and not self.choices.settles(node)
            and not all(
                rounding.representable(result, ref.format, tiny(ref.format, self.contract))
                for ref, result in zip(node.outputs, results, strict=True)
                if ref.real
            )
        )

    def _spreads(self, node: Node, arguments: Arguments, results: list[Tensor]) -> list[Spread]:
        spreads = self._as_written(node, arguments, results)
        if node.rule.product and (core := self._tensor_core(node)):
            spreads = [
                sums.on_tensor_cores(core, spread, r) for spread, r in zip(spreads, results, strict=False)
            ]
        if self._working is not None:
            spreads = self._working.spreads(node, arguments, results, spreads)
        return [spread._replace(terms=None) for spread in spreads]

    def _tensor_core(self, node: Node) -> TensorCore | None:
        if self.contract.tensor_cores:
            return tensor_cores.FP8 if self._fp8 else tensor_cores.TF32
        return self._working.tensor_core(node, self.contract.tf32) if self._working else None

    def _as_written(self, node: Node, arguments: Arguments, results: list[Tensor]) -> list[Spread]:
        sigma = self._additions.sigma(node, arguments, results[0])
        if sigma is not None:
            return [Spread(sigma)]
        if results[0].is_complex() and node.kind in _COMPLEX_ROUNDOFFS and not node.rule.addition:
            return [Spread(results[0].abs() * (_COMPLEX_ROUNDOFFS[node.kind] * FLOAT32.unit_roundoff))]
        return sums.spreads(node, arguments, results, formats.get(self.contract.accumulator))

    def _operands(self, node: Node, arguments: Arguments) -> list[tuple[str, Format]]:
        working = next((ref.format for ref in (*node.outputs, *node.inputs) if ref.real), None)
        if working is None:
            return []
        found = []
        for name, given in node.arguments.items():
            value = arguments[name]
            if isinstance(given, Ref) and (value.is_floating_point() or value.is_complex()):
                format = self._operand_format(node, given, working)
                if format is not None and (
                    given.slot in self.dirty
                    or self._live
                    or not rounding.representable(value, format, tiny(format, self.contract))
                ):
                    found.append((name, format))
            elif name in _SCALARS and isinstance(given, (int, float)) and math.isfinite(given):
                # PyTorch keeps a factor or divisor in float32, whatever the tensor's dtype.
                format = FLOAT32 if node.rule.scales and working.bits < 32 else working
                if format.bits == 64 and self._working is not None:
                    format = FLOAT32
                if format.bits < 64 and format.round(given) != given:
                    found.append((name, format))
        return found

    def _operand_format(self, node: Node, ref: Ref, working: Format) -> Format | None:
        if node.rule.product:
            narrow = self._product_format if ref.slot.initial is None else None
            narrow = narrow or (TF32 if self.contract.tf32 else None)
            if narrow is not None and ref.format.precision > narrow.precision:
                return narrow
        if ref.format.precision > working.precision and node.outputs[0].real:
            return working
        flushed = self.contract.flush_subnormals and ref.real and ref.slot not in self.dirty
        return ref.format if flushed and ref.format.bits < 64 else None


def _exact_power(node: Node, arguments: Arguments, result: Tensor) -> bool:
    """Every kernel gets 2^k and x / 2^k exactly."""
    if node.rule.divides:
        divisor = arguments["other"]
        return isinstance(divisor, (int, float)) and abs(math.frexp(divisor)[0]) == 0.5
    is_power = node.rule.power_of_two is not None and node.rule.power_of_two(arguments)
    return is_power and rounding.representable(result, _POWERS_OF_TWO, 0.0)
