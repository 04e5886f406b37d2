"""The exact results of norms, activations and softmaxes, in one pass of the native core over their inputs."""

import contextlib
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit import _native
from ulprit._aten.terms import Term
from ulprit._tape import backend
from ulprit._tape.cutting import Tape
from ulprit._tape.nodes import Ref
from ulprit._tape.row_terms import Load, RowTerms, Walk
from ulprit._tape.tiling import weights
from ulprit._values import arrays

# In the order of `Op` and `Ending` in native/tape/rows.cpp.
OPS = "load add subtract multiply divide maximum minimum abs sqrt exp sigmoid tanh".split()  # noqa: SIM905
ENDINGS = ("sum", "largest", "store")
# Of nodes, and of terms. With more, the blocks of all the registers no longer stay in the cache.
_MOST = 96
# In instructions on one element: to start an instruction, to load an element that has no neighbour, and what
# PyTorch takes for an element of a tile's op.
_START, _SCATTERED, _IN_A_TILE = 32, 16, 8


class _Pass(NamedTuple):
    length: int
    ending: int
    to: int
    source: int
    instructions: tuple[tuple[int, int, int, int], ...]


class _RowLoop:
    """A value that is the same along a row gets a pass of its own. Any other is computed where it is used."""

    def __init__(self, term: Term, walk: Walk) -> None:
        self._shape, self._passes, self._sources = walk.shape, list[_Pass](), list[Load]()
        self._varies: dict[Term, bool] = {}
        self._survey(term)
        self._constants = [one for one in self._varies if one.op == "constant"]
        self._uniform = {one: number for number, one in enumerate(self._constants)}
        """The registers that hold one value in all their elements."""
        self._fresh = itertools.count(len(self._constants))
        self.work = 0
        self._add_pass(term, walk.shape[-1], "store", term)

    def _survey(self, term: Term) -> bool:
        if term not in self._varies:
            operands = list(map(self._survey, term.operands))
            own = term.op == "load" and term.detail.walk.strides[-1] != 0
            self._varies[term] = own or (any(operands) and term.op not in ENDINGS)
        return self._varies[term]

    def _add_pass(self, body: Term, length: int, ending: str, target: Term) -> None:
        registers, instructions = dict[Term, int](), []

        def register(term: Term) -> int:
            if term in self._uniform or term in registers:
                pass
            elif term.op in ENDINGS:
                self._add_pass(term.operands[0], term.detail, term.op, term)
            elif length > 1 and not self._varies[term]:
                # The largest of one value is that value.
                self._add_pass(term, 1, "largest", term)
            else:
                fields = list(map(register, term.operands)) or [self._source(term.detail, length)]
                registers[term] = next(self._fresh)
                instructions.append((OPS.index(term.op), registers[term], fields[0], fields[-1]))
            return (self._uniform | registers)[term]

        source = register(body)
        to = self._uniform[target] = next(self._fresh)
        self._passes.append(_Pass(length, ENDINGS.index(ending), to, source, tuple(instructions)))
        self.work += math.prod(self._shape[:-1]) * (len(instructions) + 1) * (length + _START)

    def _source(self, load: Load, length: int) -> int:
        if load.walk.strides[-1] > 2:
            self.work += math.prod(self._shape[:-1]) * length * _SCATTERED
        self._sources.append(load)
        return len(self._sources) - 1

    def run(self, shape: tuple[int, ...]) -> Tensor:
        sources = []
        for slot, walk in self._sources:
            assert slot.initial is not None
            stored = backend.fetch(slot.initial)
            array = arrays.as_array(stored.as_strided(*walk[:2], stored.storage_offset() + walk.offset))
            sources.append((array.bits, _native.codec(array.format)))
        result, constants = backend.empty(shape, torch.float64), tuple(one.detail for one in self._constants)
        rows = result.numpy().reshape(-1, self._shape[-1])
        _native.core.run_rows(tuple(sources), constants, tuple(self._passes), rows)
        return result


def _loop(tape: Tape, result: Ref) -> _RowLoop | None:
    for walk in RowTerms(tape.nodes, _MOST).walks(result) if result.real and all(result.shape) else ():
        with contextlib.suppress(NotImplementedError):
            return _RowLoop(RowTerms(tape.nodes, _MOST).read(result, walk, len(tape.nodes)), walk)
    return None


def results_of(tape: Tape) -> list[Tensor] | None:
    """None if the tape has other ops, or if its tiles would be quicker."""
    loops = [_loop(tape, result) for result in tape.results] if len(tape.nodes) <= _MOST else [None]
    found = [loop for loop in loops if loop is not None]
    if len(found) < len(loops) or sum(loop.work for loop in found) > _IN_A_TILE * sum(weights(tape).values()):
        return None
    return [loop.run(result.shape) for loop, result in zip(found, tape.results, strict=True)]
