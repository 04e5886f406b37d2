"""Which values a stable algorithm may keep in the working dtype. The tape's shape alone decides it.

Such an algorithm gives the exact answer to inputs that are off by a rounding, and may store what goes into a
product, what comes out of a bounded function, and a few partial sums. It does not store a running value at
every step, a phase, or a value that is about to cancel against a constant.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._tape.nodes import Node, Ref, Slot
from ulprit._values import arrays
from ulprit.formats import Format

_FLOAT32, _FP8 = formats.get("float32"), formats.get("float8_e4m3fn")
# TF32 has float16's precision and float32's range.
_WIDE_RANGE = {"float16": formats.get("tf32")}
# A ring over 8 ranks rounds 7 times in a row. After this many steps of arithmetic, a value is a running one.
_RUNNING = 8
# A product's operand may be transformed first, to values that turn subnormal this many binades sooner.
_SMALLER = 2
# A rearranged float32 formula rounds another sum, another product, and a constant. The constant's error is
# the same in every element, and at its worst counts as three.
_REARRANGED = 5
# Weights share a zero point in groups of at most this many; more are a whole channel of integer arithmetic.
_LARGEST_GROUP = 256
_COPYING = (Kind.MOVE, Kind.CAST, Kind.BITS, Kind.EMPTY)
_DECIDING = (Kind.KINK, Kind.JUMP, Kind.SELECT, Kind.ESCAPE)
_SUMS = (Kind.SUM, Kind.MATMUL, Kind.LINEAR, Kind.FFT)


@dataclass
class Storing:
    """What one node may store."""

    name: str
    operands: dict[str, Format] = field(default_factory=dict)
    result: Format | None = None
    partial_sums: bool = False
    fp8: bool = False
    """It is a product of fp8 values."""
    decay: bool = False
    """It is an exponential that a recurrence multiplies its state by."""
    further_roundings: int = 0
    """It ends a formula that a kernel may rearrange, rounding so many more values of the result's size."""
    offset: str | None = None
    """The operand that is a zero point. What multiplies it may err alike in all groups."""


@dataclass(frozen=True)
class _Origin:
    """What a slot's values came from."""

    data: bool = False
    """Any float input."""
    narrow: bool = False
    """An input that is no wider than the working dtype."""
    given: Format | None = None
    """The format of the input that they are mere copies of."""
    stored: bool = False
    """Their rounding to the working dtype is accounted for."""
    steps: int = 0
    """The arithmetic ops in a row that made them."""
    fp8: bool = False
    """They are fp8 values, scaled at most."""
    exponential: Node | None = None
    """The exponential that they are the results of, scaled at most."""
    gate: Node | None = None
    """The bounded function that they are the results of."""
    gated: bool = False
    """They are such results, scaled at most: an activation."""
    maximum: bool = False
    codes: bool = False
    """They are integers, scaled at most."""


def _phases(nodes: list[Node]) -> set[int]:
    """The nodes that compute the argument of a sine from positions and frequencies."""
    slots, found = set[Slot](), set[int]()
    for node in reversed(nodes):
        mixes = node.kind in _SUMS and (node.kind is not Kind.MATMUL or node.inputs[0].shape[-1] > 1)
        if node.rule.periodic or (not mixes and any(ref.slot in slots for ref in node.outputs)):
            found.add(node.index)
            slots.update(ref.slot for ref in node.inputs)
    return found


def _feeding(nodes: list[Node], uses: Callable[[Node], bool], passes: Callable[[Node], bool]) -> set[Slot]:
    """The slots whose values reach a node that `uses` them, through nodes that only pass them on."""
    slots = set[Slot]()
    for node in reversed(nodes):
        if uses(node) or (passes(node) and any(ref.slot in slots for ref in node.outputs)):
            slots.update(ref.slot for ref in node.inputs)
    return slots


def _computed_on(nodes: list[Node]) -> set[Slot]:
    """The slots whose values, or copies of them, go into further arithmetic."""
    return _feeding(nodes, lambda node: node.kind not in _COPYING, lambda node: node.kind in _COPYING)


def _operands_of_products(nodes: list[Node]) -> set[Slot]:
    """The slots whose values go into a product, scaled at most."""
    return _feeding(nodes, lambda node: node.rule.product, lambda n: n.kind in _COPYING or n.rule.scales)


def _multiplies(node: Node) -> bool:
    squares = node.kind is Kind.ARITHMETIC and node.arguments.get("exponent") == 2
    return node.rule.product or squares or (node.rule.scales and len(node.inputs) == 2)


class _Planner:
    def __init__(self, nodes: list[Node], working: Format, stated: bool) -> None:
        self._working, self._stated = working, stated
        # Only inputs, activations and the operands of matrix products are held to the working dtype's range.
        self._precision = _WIDE_RANGE.get(working.name, working)
        self._transformed = replace(working, _bias=working._bias - _SMALLER)
        self._bottom = replace(_FLOAT32, _bias=working._bias + working.precision - _FLOAT32.precision)
        """Rounds only what the working dtype holds as a subnormal."""
        self._origins: dict[Slot, _Origin] = {}
        self._phases, self._computed_on = _phases(nodes), _computed_on(nodes)
        self._multiplied = _operands_of_products(nodes)
        self._summed = {node.inputs[0].slot for node in nodes if node.kind is Kind.SUM}
        self._decays: set[tuple[str | None, str]] = set()
        """The lines and ops that give what a recurrence multiplies its state by."""
        self.plan = {node.index: self._visit(node) for node in nodes}
        for node in nodes:
            if (node.location, node.name) in self._decays and node.kind is Kind.LIBRARY:
                # Rounding it would err anew at every step for as long as the state remembers.
                storing = self.plan[node.index]
                storing.decay, storing.result = node.rule.exponential, None

    def _origin(self, ref: Ref) -> _Origin:
        if ref.slot in self._origins or ref.slot.initial is None:
            return self._origins.get(ref.slot, _Origin())
        format = arrays.describe(ref.slot.dtype)[0]
        if not ref.real:
            return _Origin(narrow=1 < format.bits <= 8, codes=format.bits > 1)
        narrow = self._stated or format.bits <= max(16, self._working.bits)
        return _Origin(data=True, narrow=narrow, given=format, fp8=format.bits <= 8)

    def _is_all(self, node: Node, origins: list[_Origin]) -> bool:
        """One correctly rounded op from inputs to an output leaves nothing to store."""
        final = node.kind is Kind.ARITHMETIC and node.outputs[0].slot not in self._computed_on
        return final and all(origin.given and origin.narrow for origin in origins)

    def _operand(self, node: Node, ref: Ref, origins: list[_Origin]) -> Format | None:
        origin, working = self._origin(ref), self._working
        if self._stated and ref.slot.initial is not None and ref.format.precision > working.precision:
            return working
        if node.kind in _COPYING or node.kind in _DECIDING or node.index in self._phases:
            return None
        if origin.given and origin.narrow and origin.given.bits >= 16:
            # The shift of a softmax is exact, and the difference is what gets stored.
            shifts = node.rule.subtracts and origins[-1].maximum
            return (
                None
                if shifts or self._is_all(node, origins)
                else self._transformed
                if node.rule.product
                else working
            )
        if node.rule.product and origin.exponential and any(other.fp8 for other in origins):
            return _FP8
        if not _multiplies(node) or ref.format.precision <= working.precision:
            return None
        if origin.stored:
            return self._bottom if origin.gated and self._precision is not working else None
        if node.rule.product:
            return self._transformed
        carries = (
            any(other.steps > _RUNNING for other in origins) and node.outputs[0].slot not in self._summed
        )
        if carries or origin.steps > _RUNNING or all(n == 1 for n in ref.shape):
            return None
        return working if origin.gated else self._precision

    def _result(self, node: Node, origins: list[_Origin], steps: int) -> Format | None:
        out = node.outputs[0]
        if not out.real or node.kind in (Kind.EMPTY, Kind.BITS):
            return None
        if node.last:
            return self._working if self._stated and out.format.precision > self._working.precision else None
        adds = node.rule.addition and len(origins) == 2 and all(o.data for o in origins) and steps <= _RUNNING
        stores = node.rule.bounded or (
            adds and any(o.narrow for o in origins) and node.index not in self._phases
        )
        if stores and not self._is_all(node, origins) and out.format.precision > self._working.precision:
            return self._precision
        return _FLOAT32 if out.format.bits == 64 and node.kind not in _COPYING else None

    def _further_roundings(self, node: Node, origins: list[_Origin]) -> int:
        """x / n + 1 may be (x + n) * (1 / n). A 16-bit kernel keeps the constant in float32."""
        if not (node.last and node.kind is Kind.ARITHMETIC) or all(origin.given for origin in origins):
            return 0
        if self._working.bits == 32:
            return _REARRANGED
        return int(node.rule.addition and len(origins) == 1 and origins[0].narrow)

    def _offset(self, node: Node) -> dict[str, Format]:
        """x @ (y + offset) may be x @ y + sum(x) * offset: two sums that grow if x has one sign.

        They err as if the offset had fewer bits: one, and half a bit more each time that their length
        doubles. A 16-bit kernel may also store a group's zero point, times its scale.
        """
        out = node.outputs[0]
        if not (node.rule.addition and out.real and out.slot in self._multiplied and all(out.shape)):
            return {}
        for own, other in (("self", "other"), ("other", "self")):
            values, offset = node.arguments.get(own), node.arguments.get(other)
            varies = isinstance(offset, Ref)
            shares = math.prod(out.shape) // (math.prod(offset.shape) if isinstance(offset, Ref) else 1)
            if not (isinstance(values, Ref) and offset and shares > 1):
                continue
            codes = self._origin(values).codes
            if self._working.bits < 32:
                return {other: self._precision} if codes and varies and shares <= _LARGEST_GROUP else {}
            if codes or varies:
                lost = 1 + math.ceil(math.log2(min(shares, max(out.shape[-2:]))) / 2)
                return {other: replace(_FLOAT32, name=f"float32 less {lost} bits", bits=32 - lost)}
        return {}

    def _visit(self, node: Node) -> Storing:
        storing, origins = Storing(node.name), [self._origin(ref) for ref in node.inputs]
        if not node.outputs:
            return storing
        for name, given in node.arguments.items():
            floating = isinstance(given, Ref) and given.real and name != "exponent"
            if floating and (format := self._operand(node, given, origins)):
                storing.operands[name] = format
        reals = [origin for origin, ref in zip(origins, node.inputs, strict=True) if ref.real] or [_Origin()]
        steps = max(origin.steps for origin in reals)
        made = _Origin(data=any(o.data for o in origins), narrow=any(o.narrow for o in origins))
        if node.kind in _COPYING:
            made = self._copied(node, made, reals)
        elif node.kind is Kind.ARITHMETIC:
            made = replace(made, steps=steps + 1)
        if node.rule.scales:
            exponential = next((o.exponential for o in reals if o.exponential), None)
            made = replace(made, fp8=any(o.fp8 for o in reals), exponential=exponential)
            made = replace(made, gated=any(o.gate for o in reals))
            if steps > _RUNNING and node.outputs[0].slot not in self._summed:
                factors = [o.exponential or o.gate for o in reals if o.steps <= _RUNNING]
                self._decays.update((factor.location, factor.name) for factor in factors if factor)
                made = replace(made, exponential=None)
        elif node.rule.bounded and not node.rule.periodic:
            made = replace(made, gate=node, gated=True)
        elif node.rule.exponential and made.data:
            made = replace(made, exponential=node)
        if node.kind in _COPYING or node.rule.scales or not node.outputs[0].real:
            made = replace(made, codes=any(origin.codes for origin in origins))
        for name, format in self._offset(node).items():
            given = node.arguments[name]
            # An error that all whole zero points share would hide that they are off by one.
            if self._working.bits == 32 or self._origin(given).data:
                storing.offset = name
            storing.operands[name] = format
        storing.result = self._result(node, origins, made.steps)
        storing.further_roundings = self._further_roundings(node, origins)
        storing.partial_sums = node.rule.product or (node.kind in (*_SUMS, Kind.SCAN) and made.narrow)
        storing.partial_sums &= node.index not in self._phases
        storing.fp8 = (
            node.rule.product and all(o.fp8 or o.exponential for o in reals[:2]) and any(o.fp8 for o in reals)
        )
        stored = made.stored or storing.partial_sums or storing.result is self._precision
        made = replace(made, stored=stored, maximum=made.maximum or node.rule.maximum)
        self._origins |= {ref.slot: made for ref in node.outputs}
        return storing

    def _copied(self, node: Node, made: _Origin, reals: list[_Origin]) -> _Origin:
        """A copy is what all of its sources are. A constant that fills gaps between them does not count."""
        sources, out = [origin for origin in reals if origin.data] or reals, node.outputs[0]
        narrowed = out.real and out.format.precision <= self._working.precision
        given = {origin.given for origin in sources}
        return replace(
            made,
            given=given.pop() if len(given) == 1 else None,
            stored=narrowed or all(origin.stored for origin in sources),
            steps=max(origin.steps for origin in sources),
            fp8=(out.real and out.format.bits <= 8) or all(origin.fp8 for origin in sources),
            exponential=next((origin.exponential for origin in sources if origin.exponential), None),
            gate=next((origin.gate for origin in sources if origin.gate), None),
            gated=all(origin.gated for origin in sources),
            maximum=all(origin.maximum for origin in sources),
        )


def plan(nodes: list[Node], working: Format, stated: bool) -> dict[int, Storing]:
    """By each node's index. If the working dtype is `stated`, wider inputs and outputs are held in it too."""
    return _Planner(nodes, working, stated).plan
