"""Another variant of GELU or another activation, and exp for exp2."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause

_ROOT, _CUBIC, _QUICK = math.sqrt(2 / math.pi), 0.044715, 1.702
_TANH, _ERF, _SIGMOID, _SILU = "tanh GELU", "erf GELU", "quick GELU, x * sigmoid(1.702 x)", "SiLU"
# Each activation is x times its gate.
_GATES: dict[str, injection.Change] = {
    _TANH: lambda x: (1 + (_ROOT * (x + _CUBIC * x**3)).tanh()) / 2,
    _ERF: lambda x: (1 + (x * math.sqrt(0.5)).erf()) / 2,
    _SIGMOID: lambda x: (_QUICK * x).sigmoid(),
    _SILU: torch.sigmoid,
    "ReLU": lambda x: (x > 0).double(),
}
# A gate's function lies within this many ops of the activation's argument, and of its result.
_NEAR = 10
_SAMPLE = 64


def _before_tanh(u: Tensor) -> Tensor:
    """The real root of the cubic inside tanh GELU."""
    width = 2 / math.sqrt(3 * _CUBIC)
    return width * ((3 * u / (_ROOT * width)).asinh() / 3).sinh()


class _Spelling(NamedTuple):
    activation: str
    function: injection.Change
    argument: injection.Change
    """The activation's argument, from the function's."""
    result: injection.Change
    """The function's result, from the gate."""


_SPELLINGS = (
    _Spelling(_TANH, torch.tanh, _before_tanh, lambda gate: 2 * gate - 1),
    _Spelling(_TANH, torch.sigmoid, lambda u: _before_tanh(u / 2), lambda gate: gate),
    _Spelling(_ERF, torch.erf, lambda u: u * math.sqrt(2), lambda gate: 2 * gate - 1),
    _Spelling(_ERF, torch.erfc, lambda u: -u * math.sqrt(2), lambda gate: 2 * gate),
    _Spelling(_SIGMOID, torch.sigmoid, lambda u: u / _QUICK, lambda gate: gate),
    _Spelling(_SILU, torch.sigmoid, lambda u: u, lambda gate: gate),
)


def _some(x: Tensor) -> Tensor:
    return x[(0,) * (x.ndim - 1)].reshape(-1)[:_SAMPLE]


def _gates(failure: FailedOutput, at: int, spelling: _Spelling) -> bool:
    """Whether the node is that function, and a product nearby has the activation's argument as a factor."""
    nodes = failure.program.nodes
    inner = failure.tape.operand(nodes[at], "self")
    if (
        inner is None
        or not inner.numel()
        or inner.is_complex()
        or not injection.computes(nodes[at], spelling.function)
    ):
        return False
    x = spelling.argument(_some(inner))
    products = (node for node in nodes[max(at - _NEAR, 0) : at + _NEAR] if node.rule.scales)
    factors = (value for node in products for _, _, value in failure.tape.operands(node))
    # Sources write the constants to as few as four digits.
    return any(
        f.shape == inner.shape and f.dtype == x.dtype and _some(f).allclose(x, 1e-3, equal_nan=True)
        for f in factors
    )


def _regated(spelling: _Spelling, gate: injection.Change, inner: Tensor) -> Tensor:
    return spelling.result(gate(spelling.argument(inner)))


def activations(failure: FailedOutput) -> Iterator[Hypothesis]:
    for spelling in _SPELLINGS:
        nodes = [
            n
            for at, n in enumerate(failure.program.nodes)
            if n.kind is Kind.LIBRARY and _gates(failure, at, spelling)
        ]
        for site in injection.together_and_apart(nodes):
            for other, gate in _GATES.items():
                if other != spelling.activation:
                    said = f"the activation is {other}, not {spelling.activation}: using that"
                    fix = f"use {spelling.activation}, as the reference does."
                    result = injection.instead(failure, site, functools.partial(_regated, spelling, gate))
                    yield Hypothesis(Cause.WRONG_FORMULA, said, fix, result, site[0].location)


def exponentials(failure: FailedOutput) -> Iterator[Hypothesis]:
    fix = "exp(x) is exp2(x * log2(e)): apply that factor exactly once."
    for stated, other in itertools.permutations((torch.exp, torch.exp2)):
        nodes = [node for node in injection.computing(failure) if injection.computes(node, stated)]
        for site in injection.together_and_apart(nodes):
            said = f"the exponential is {other.__name__}, not {stated.__name__}: using that"
            yield Hypothesis(
                Cause.WRONG_FORMULA, said, fix, injection.instead(failure, site, other), site[0].location
            )


EXPERIMENTS = [Experiment(Rank.SLIP, activations), Experiment(Rank.SLIP, exponentials)]
