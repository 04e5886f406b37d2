"""A product of 8-bit codes whose sums are kept in 16 bits."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node

_FIX = "add the products in 32 bits, or keep the codes to 7 bits where the instruction adds pairs in 16."
_HALF = 1 << 15
# A code times its scale, rounded to float32, is this near a whole number of steps.
_OFF_GRID = 1e-3
# The pairs of one product are all held at once.
_MOST_TERMS = 1 << 24
Sum = Callable[[Tensor, Tensor], Tensor]


def _as_codes(x: Tensor, axis: int) -> tuple[Tensor, Tensor] | None:
    """Whole numbers of 8 bits, and their scale: none, or one for each line along the axis."""
    size = x.abs().amax(axis, keepdim=True)
    gaps = x.sort(axis).values.diff(dim=axis)
    finest = gaps.where(gaps > size / 512, math.inf).amin(axis, keepdim=True)
    for step in (torch.ones_like(size), size / (size / finest).round()):
        codes = (x / step).nan_to_num(0)
        if codes.abs().max() < 256 and (codes - codes.round()).abs().max() < _OFF_GRID and codes.any():
            return codes.round(), step.nan_to_num(0)
    return None


def _in_pairs(offset: int, a: Tensor, b: Tensor) -> Tensor:
    """The instruction takes unsigned codes on the left, so signed ones get an offset first."""
    terms = (a + offset).unsqueeze(-1) * b.unsqueeze(-3)
    pairs = torch.nn.functional.pad(terms, (0, 0, 0, a.shape[-1] % 2)).unflatten(-2, (-1, 2)).sum(-2)
    total: Tensor = pairs.clamp(-_HALF, _HALF - 1).sum(-2)
    return total - offset * b.sum(-2, keepdim=True)


_SUMS: dict[str, Sum] = {
    "letting the sum of the codes' products wrap in int16": lambda a, b: (
        (a @ b + _HALF) % (2 * _HALF) - _HALF
    ),
    "letting the sum of the codes' products saturate in int16": lambda a, b: (a @ b).clamp(-_HALF, _HALF - 1),
    "adding the codes' products in pairs that saturate in int16 (vpmaddubsw)": functools.partial(
        _in_pairs, 0
    ),
    "adding the products of unsigned and signed codes in pairs that saturate in int16 (vpmaddubsw)": (
        functools.partial(_in_pairs, 128)
    ),
}


def _product(add_up: Sum, node: Node, arguments: Arguments) -> list[Tensor]:
    left, right = _as_codes(arguments["self"].double(), -1), _as_codes(arguments["mat2"].double(), -2)
    exact = node.call(arguments)[0]
    if left is None or right is None:
        return [exact]
    lost = add_up(left[0], right[0]) - left[0] @ right[0]
    return [exact + (lost * left[1] * right[1]).to(exact.dtype)]


def _multiplies_codes(failure: FailedOutput, node: Node) -> bool:
    a, b = (failure.tape.operand(node, name) for name in ("self", "mat2"))
    if node.kind is not Kind.MATMUL or a is None or b is None or a.is_complex() or a.shape[-1] < 2:
        return False
    return 0 < a.numel() * b.shape[-1] <= _MOST_TERMS and bool(
        _as_codes(a.double(), -1) and _as_codes(b.double(), -2)
    )


def in_int16(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = [node for node in failure.program.nodes if _multiplies_codes(failure, node)]
    for site, (said, add_up) in itertools.product(injection.together_and_apart(nodes), _SUMS.items()):
        result = failure.replay(site, functools.partial(_product, add_up))
        yield Hypothesis(Cause.OVERFLOW, said, _FIX, result, site[0].location)


EXPERIMENTS = [Experiment(Rank.SLIP, in_int16)]
