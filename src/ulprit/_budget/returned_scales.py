"""Codes must fit the scale that is returned with them, even where a kernel may narrow its scale."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Allowance
from ulprit._budget.spread import flat
from ulprit._error_model.choices import distinct_elements
from ulprit._error_model.program import Program
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref
from ulprit._values.arrays import Array
from ulprit.formats import Format

# Independent roundings flip a code with a chance of a half at most, and far less as a rule. So they do not
# flip all but this share of the codes that a narrowed scale flips, and no others, if those are this many.
_LEFT, _FEWEST = 1 / 8, 8
# Each candidate costs two replays.
_MOST = 6


def _makers(nodes: list[Node], ref: Ref) -> list[Node]:
    """The ops that make a tensor from others of its size, back to the reduction that they start from."""
    slots, size, found = {ref.slot}, distinct_elements(ref), []
    for node in reversed(nodes):
        if node.outputs and node.outputs[0].slot in slots and node.outputs[0].real:
            found.append(node)
            slots.update(source.slot for source in node.inputs if distinct_elements(source) == size)
    return found


def _candidates(nodes: list[Node], returned: list[Ref]) -> Iterator[Node]:
    """The ops behind each factor that is broadcast, if one of the `returned` tensors stems from them too."""
    factors = [
        ref
        for node in nodes
        if node.rule.scales
        for ref in node.inputs
        if any(
            distinct_elements(r) == distinct_elements(ref) < distinct_elements(node.outputs[0])
            for r in returned
        )
    ]
    behind_outputs = {node for ref in returned for node in _makers(nodes, ref)} if factors else set()
    for ref in factors[-_MOST:]:
        makers = _makers(nodes, ref)
        if not behind_outputs.isdisjoint(makers):
            yield from (node for node in makers if node.kind not in (Kind.MOVE, Kind.CAST))


def _narrowing(target: Node, format: Format, power: int, node: Node, arguments: Arguments) -> list[Tensor]:
    results = node.call(arguments)
    if node.index == target.index and node.name == target.name:
        results[0] = rounding.quantize(results[0] ** power, format) ** power
    return results


def narrowed_in_use(
    program: Program, working: Format, index: int, allowance: Allowance, got: Array, exact: list[int]
) -> bool:
    """Whether output `index` has the codes of a scale, or its inverse, that is rounded to `working`.

    `exact` are the outputs that the kernel gives within the first level's budget, so without that rounding.
    """
    sources = [result.source for result in program.results if result.source is not None]
    returned = [
        ref
        for ref in (sources[i] for i in exact)
        if isinstance(ref, Ref) and ref.real and ref.format.precision > working.precision
    ]
    codes = got.values().reshape(-1)
    differing = np.count_nonzero(allowance.nearest(allowance.truth) != codes)
    if differing < _FEWEST:
        return False
    for node in list(dict.fromkeys(_candidates(program.recorded, returned)))[:_MOST]:
        for power in (1, -1):
            results = program.replay(partial(_narrowing, node, working, power))
            if (
                np.count_nonzero(allowance.nearest(flat(results[index], allowance.format)) != codes)
                <= _LEFT * differing
            ):
                return True
    return False
