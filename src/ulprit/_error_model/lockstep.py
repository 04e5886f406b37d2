"""Several noisy runs of a tape of many small ops, in step. Each gives the same bits as it does alone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ulprit._error_model.noise import Noise
from ulprit._tape.machine import Machine, with_last_uses
from ulprit._tape.nodes import Node, Ref, Slot

# Ops are small up to this many elements, on average. To call one takes longer than to compute it.
_SMALL = 1 << 12
# The most runs that are made together, and the most elements that they compute.
_RUNS, _WORK = 16, 1 << 24


def runs_at_once(nodes: list[Node]) -> int:
    work = sum(math.prod(ref.shape) for node in nodes for ref in node.outputs)
    return min(max(_WORK // work, 1), _RUNS) if 0 < work <= _SMALL * len(nodes) else 1


def _can_stack(node: Node) -> bool:
    out = node.outputs[0]
    fills = out.offset == 0 and out.is_row_major and 0 < math.prod(out.shape) == out.slot.size
    refs = (*node.inputs, out)
    plain = all(ref.real and not (ref.slot.mutable or ref.neg or ref.dtype.is_complex) for ref in refs)
    return fills and plain and node.rule.loop is not None


class Lockstep:
    """Plain arithmetic is done once, on a stack with one row for each run. Any other op is each run's own."""

    def __init__(self, noises: Sequence[Noise], machines: Sequence[Machine], varying: set[Slot]) -> None:
        self._noises, self._machines, self._varying = noises, machines, varying
        self._stacks: dict[Slot, Tensor] = {}

    def _operand(self, ref: Ref, rank: int) -> Tensor:
        if ref.slot not in self._varying:
            return self._machines[0].read(ref)
        if ref.slot not in self._stacks:
            self._stacks[ref.slot] = torch.stack([machine.held(ref.slot, True) for machine in self._machines])
        ones = (1,) * (rank - len(ref.shape))
        shape, strides = (len(self._machines), *ones, *ref.shape), (ref.slot.size, *ones, *ref.stride)
        return self._stacks[ref.slot].as_strided(shape, strides, ref.offset)

    def _step_together(self, node: Node) -> None:
        out = node.outputs[0]
        operands = {name: self._operand(node.arguments[name], len(out.shape)) for name in node.tensors}
        stack = self._stacks[out.slot] = node.call(node.arguments | operands)[0].contiguous()
        Noise.round_each(self._noises, node, stack)

    def _hand_out(self, refs: Sequence[Ref]) -> None:
        for slot in {ref.slot for ref in refs}:
            if slot in self._stacks and slot not in self._machines[0].memory:
                for machine, row in zip(self._machines, self._stacks[slot].view(-1, slot.size), strict=True):
                    machine.memory[slot] = row

    def run(self, nodes: list[Node], results: Sequence[Ref]) -> None:
        first = self._noises[0]
        for node, ended in with_last_uses(nodes, results):
            if first.only_rounds(node) and _can_stack(node):
                self._step_together(node)
            else:
                self._hand_out(node.inputs)
                for machine in self._machines:
                    machine.step(node)
            for slot in ended:
                if self._stacks.pop(slot, None) is None or slot in self._machines[0].memory:
                    for machine in self._machines:
                        machine.free(slot)
        self._hand_out(results)
