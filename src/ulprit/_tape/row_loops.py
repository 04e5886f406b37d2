"""The exact results of norms, activations and softmaxes, each in one pass of the native core."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit import _native
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.terms import Term
from ulprit._tape import backend
from ulprit._tape.cutting import Tape
from ulprit._tape.machine import Machine
from ulprit._tape.nodes import Node, Ref, stored_view
from ulprit._tape.row_terms import RowTerms, RowWalk
from ulprit._tape.tiling import needed, weights
from ulprit._values import arrays

# In the order of `Op` and `Ending` in native/tape/rows.cpp.
OPS = "load recall add subtract multiply divide maximum minimum abs sqrt exp sigmoid tanh keep drop".split()  # noqa: SIM905
ENDINGS = ("sum", "largest", "store")
# Of nodes, and of terms. With more, the blocks of all the registers no longer stay in the cache.
_MOST = 96
# In instructions on one element: to start an instruction, to load an element that has no neighbour, and what
# PyTorch takes for an element of a tile's op.
_START, _SCATTERED, _IN_A_TILE = 32, 16, 8

Instruction = tuple[int, int, int, int]
"""An op, and the registers of its result and its operands."""


class _Pass(NamedTuple):
    length: int
    ending: int
    to: int
    source: int
    instructions: tuple[Instruction, ...]


class _RowLoop:
    """A value that is the same along a row gets a pass of its own. Any other is computed where it is used."""

    def __init__(self, term: Term, walk: RowWalk) -> None:
        self._shape, self._passes = walk.shape, list[_Pass]()
        self.sources: list[Ref] = []
        self._varies: dict[Term, bool] = {}
        """For each term, after its operands: whether it changes along a row."""
        self._survey(term)
        self._constants = [one for one in self._varies if one.op == "constant"]
        self._uniform = {one: number for number, one in enumerate(self._constants)}
        """The registers that hold one value in all their elements."""
        self._reduced: dict[Term, int] = {}
        """The pass that has reduced each of these, and can keep its values."""
        self._fresh = itertools.count(len(self._constants))
        self.work = 0
        for one in self._varies:
            if one.op in ENDINGS:
                self._add_pass(one.operands[0], one.detail, one.op, one)
        self._add_pass(term, walk.shape[-1], "store", term)

    def _survey(self, term: Term) -> bool:
        if term not in self._varies:
            operands = list(map(self._survey, term.operands))
            own = term.op == "load" and term.detail.stride[-1] != 0
            self._varies[term] = own or (any(operands) and term.op not in ENDINGS)
        return self._varies[term]

    def _register(self, term: Term, length: int, done: dict[Term, Instruction]) -> int:
        """Where a pass finds a term. `done` has its instructions so far."""
        if term in done:
            return done[term][1]
        if term in self._uniform:
            return self._uniform[term]
        if length > 1 and not self._varies[term]:
            # The largest of one value is that value.
            return self._add_pass(term, 1, "largest", term)
        if term in self._reduced and term.op != "load":
            done[term] = OPS.index("recall"), next(self._fresh), self._reduced[term], 0
            return done[term][1]
        fields = [self._register(one, length, done) for one in term.operands] or [
            self._source(term.detail, length)
        ]
        done[term] = OPS.index(term.op), next(self._fresh), fields[0], fields[-1]
        return done[term][1]

    def _add_pass(self, body: Term, length: int, ending: str, target: Term) -> int:
        done: dict[Term, Instruction] = {}
        source, to = self._register(body, length, done), next(self._fresh)
        self._passes.append(_Pass(length, ENDINGS.index(ending), to, source, tuple(done.values())))
        self.work += math.prod(self._shape[:-1]) * (len(done) + 1) * (length + _START)
        self._uniform[target] = to
        if self._varies[body]:
            self._reduced[body] = len(self._passes) - 1
        return to

    def _source(self, load: Ref, length: int) -> int:
        if load.stride[-1] > 2:
            self.work += math.prod(self._shape[:-1]) * length * _SCATTERED
        if load not in self.sources:
            self.sources.append(load)
        return self.sources.index(load)

    def run(self, values: Iterable[Tensor], shape: tuple[int, ...]) -> Tensor:
        """`values` are those of `sources`, in any dtypes."""
        sources = tuple((array.bits, _native.codec(array.format)) for array in map(arrays.as_array, values))
        result, constants = backend.empty(shape, torch.float64), tuple(one.detail for one in self._constants)
        rows = result.numpy().reshape(-1, self._shape[-1])
        _native.core.run_rows(sources, constants, tuple(self._passes), rows)
        return result


def _loop(nodes: list[Node], result: Ref, between: bool = False) -> _RowLoop | None:
    for walk in RowTerms(nodes, _MOST).walks(result) if result.real and all(result.shape) else ():
        with contextlib.suppress(NotImplementedError):
            term = RowTerms(nodes, _MOST, between).read(result, walk, len(nodes))
            if not (between and term.op == "load"):
                return _RowLoop(term, walk)
    return None


def _work(tape: Tape) -> float:
    return _IN_A_TILE * sum(weights(tape).values())


def results_of(tape: Tape) -> list[Tensor] | None:
    """None if the tape has other ops, or if its tiles would be quicker."""
    loops = [_loop(tape.nodes, result) for result in tape.results] if len(tape.nodes) <= _MOST else [None]
    found = [loop for loop in loops if loop is not None]
    if len(found) < len(loops) or sum(loop.work for loop in found) > _work(tape):
        return None
    machine = Machine(Node.call)
    return [
        loop.run((stored_view(machine.held(ref.slot), ref) for ref in loop.sources), result.shape)
        for loop, result in zip(found, tape.results, strict=True)
    ]


class Chained:
    """A tape and its exact policy, with one node for each stretch of such ops between the others."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self._loops = tape, dict[Node, _RowLoop]()
        for node in reversed(tape.nodes) if len(tape.nodes) <= _MOST else ():
            if node in self.tape.nodes and len(node.outputs) == 1:
                self._try(node)

    def _try(self, node: Node) -> None:
        out, nodes = node.outputs[0], self.tape.nodes
        at = nodes.index(node)
        loop = _loop(nodes[: at + 1], out, True) if out.is_row_major and not out.slot.mutable else None
        if loop is None:
            return
        chain = Node(None, "chain", Kind.OPAQUE, {"sources": loop.sources}, [out])
        shorter = needed([*nodes[:at], chain, *nodes[at + 1 :]], self.tape.results)
        if loop.work < _work(self.tape) - _work(shorter):
            self.tape, self._loops[chain] = shorter, loop

    def __call__(self, node: Node, arguments: Arguments) -> list[Tensor]:
        loop = self._loops.get(node)
        return (
            node.call(arguments) if loop is None else [loop.run(arguments["sources"], node.outputs[0].shape)]
        )
