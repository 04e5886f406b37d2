"""A tape under one error model: its exact run, and as many noisy runs as are asked for."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model import lockstep
from ulprit._error_model.choices import Key, is_quantizer
from ulprit._error_model.lockstep import Lockstep
from ulprit._error_model.noise import Noise
from ulprit._error_model.survey import Survey, decides_path
from ulprit._tape import backend
from ulprit._tape.machine import Machine, Policy, ShapeChangedError, fetched
from ulprit._tape.nodes import Node, Ref, Slot

_Done = TypeVar("_Done")
Unrounded = list[tuple[Node, Ref, Tensor]]


class Replayable(Protocol):
    """A recorded reference."""

    @property
    def refs(self) -> list[Ref]: ...

    def read(self, machine: Machine) -> list[Tensor]: ...


class Simulation:
    def __init__(
        self,
        nodes: list[Node],
        source: Replayable,
        rerun: Callable[[Policy], tuple[list[Node], list[Tensor]]],
        new_survey: Callable[[list[Node] | None], Survey],
        seed: str,
        live: bool = False,
        device: torch.device = backend.HOST,
    ) -> None:
        """`rerun` runs the reference itself beside a policy, and gives its tape and its results.

        The exact and the noisy runs are made on `device` if they can be. `truth` is on the host.
        """
        self.nodes, self._source, self._rerun = nodes, source, rerun
        self._new_survey, self._seed = new_survey, seed
        self.live = live
        """Whether the reference must run again for each shadow run, as its path depends on its values."""
        if not live:
            try:
                self.truth = backend.attempt(device, self._start)
            except ShapeChangedError:
                self.live = True
        if self.live:
            self._forget(backend.HOST, None)
            self.nodes, self.truth = rerun(self.survey)

    def _forget(self, device: torch.device, nodes: list[Node] | None) -> None:
        self.device, self.survey = device, self._new_survey(nodes)
        self._known: dict[Slot, Tensor] = {}
        self._stored: dict[Slot, Tensor] = {}
        self._varying: list[Node] = []

    def _start(self, device: torch.device) -> list[Tensor]:
        self._forget(device, self.nodes)
        with backend.replaying(device):
            self._stored = fetched(self.nodes)
            return self._run_exactly()

    def _gives_codes(self, node: Node) -> bool:
        """Whether it makes codes that are both an output, whose rounding is judged, and computed on."""
        choices = self.survey.choices
        if self.live or not choices.settles(node) or choices.holds(node):
            return False
        out = node.outputs[0].slot
        return out in self.survey.dirty and not out.mutable and any(r.slot is out for r in self._source.refs)

    def _results(self, machine: Machine, unrounded: Unrounded) -> list[Tensor]:
        for node, ref, value in unrounded:
            del machine.memory[ref.slot]
            machine.store(node, ref, value)
        return self._source.read(machine)

    def replay(self, policy: Policy, changed: dict[Slot, Tensor] | None = None) -> list[Tensor]:
        """The results under another policy, with the same choices."""
        choices, unrounded = self.survey.choices, Unrounded()

        def choosing(node: Node, arguments: Arguments) -> list[Tensor]:
            results = policy(node, arguments)
            if self._gives_codes(node):
                unrounded.append((node, node.outputs[0], results[0]))
            return choices.apply(node, arguments, results)

        if self.live and not changed:
            return self._rerun(choosing)[1]
        machine = Machine(choosing, changed)
        with backend.replaying():
            machine.run(self.nodes, self._source.refs)
            return self._results(machine, unrounded)

    def _run_exactly(self) -> list[Tensor]:
        survey, unrounded = self.survey, Unrounded()

        def surveying(node: Node, arguments: Arguments) -> list[Tensor]:
            results = survey(node, arguments)
            if self._gives_codes(node):
                unrounded.append((node, node.outputs[0], node.call(arguments)[0]))
            return results

        machine = Machine(surveying, stored=self._stored)

        def keep(refs: list[Ref]) -> None:
            steady = [ref.slot for ref in refs if ref.slot not in survey.dirty and not ref.slot.mutable]
            self._known |= {slot: machine.memory[slot] for slot in steady if slot in machine.memory}

        def keep_what_runs_share(node: Node) -> None:
            facts = survey.facts[node.index]
            if facts.noisy and decides_path(node):
                raise ShapeChangedError
            if facts.noisy or any(ref.slot.mutable for ref in node.outputs):
                self._varying.append(node)
                if survey.needs_arguments(node):
                    keep(node.inputs)

        machine.run(self.nodes, self._source.refs, keep_what_runs_share)
        truth = list(map(backend.to_host, self._results(machine, unrounded)))
        keep(self._source.refs)
        return truth

    @property
    def exact(self) -> bool:
        """Whether no op but the last can err."""
        return not (self.live or self.survey.dirty)

    @property
    def jumps(self) -> bool:
        """Whether a small error can change a result by a whole step, or move it off a flat stretch."""
        return self.steps or any(
            f.noisy and f.anchors and f.held is None and not f.node.rule.maximum
            for f in self.survey.facts.values()
        )

    @property
    def steps(self) -> bool:
        """Whether a small error can change a result by a whole step."""
        return any(
            f.noisy
            and f.held is None
            and not self.survey.choices.leaves_out(f.node)
            and (
                (f.anchors and f.node.kind is not Kind.KINK)
                or f.ties
                or (is_quantizer(f.node) and not f.node.last)
            )
            for f in self.survey.facts.values()
        )

    @property
    def multiplies_codes(self) -> bool:
        """Whether a matrix product comes after codes that may flip, and so adds up many flips."""
        choices, flips = self.survey.choices, False
        for facts in self.survey.facts.values():
            node = facts.node
            if flips and node.rule.product:
                return True
            if facts.anchors and facts.held is None and not choices.leaves_out(node):
                flips |= choices.settles(node) or (node.kind is Kind.JUMP and bool(node.rule.staircase))
        return False

    def attempt(self, work: Callable[[torch.device], _Done]) -> _Done:
        """For work on `runs`. It is told where they are made, and starts again if that has to be the host."""

        def on(device: torch.device) -> _Done:
            if device != self.device:
                self._start(device)
            return work(device)

        return backend.attempt(self.device, on)

    def _together(
        self, numbers: Sequence[int], stretched: bool, deviations: dict[Key, Tensor] | None = None
    ) -> list[list[Tensor]]:
        seeds, refs = [f"{self._seed} {number}" for number in numbers], self._source.refs
        if self.live:
            noises = [
                Noise(self.survey, s, set(), self._new_survey(None), stretched, deviations) for s in seeds
            ]
            return [self._rerun(noise)[1] for noise in noises]
        results = {ref.slot for ref in refs}
        noises = [Noise(self.survey, seed, results, None, stretched, deviations) for seed in seeds]
        machines = [
            Machine(noise, self._known, self.survey.needs_arguments, self._stored) for noise in noises
        ]
        with backend.replaying(self.device):
            if len(machines) == 1:
                machines[0].run(self._varying, refs)
            else:
                varying = {ref.slot for node in self._varying for ref in node.outputs}
                Lockstep(noises, machines, varying).run(self._varying, refs)
            return [self._results(m, noise.unrounded) for m, noise in zip(machines, noises, strict=True)]

    def runs(self, numbers: range, stretched: bool = True) -> Iterator[list[Tensor]]:
        """The results of noisy runs before their last rounding, where they are made. See `attempt`.

        The same number gives the same results. Unless `stretched`, decisions flip only as often as an honest
        kernel's do.
        """
        if self.exact:
            yield from itertools.repeat(self.truth, len(numbers))
            return
        count = 1 if self.live or self.device != backend.HOST else lockstep.runs_at_once(self._varying)
        for start in range(0, len(numbers), count):
            yield from self._together(numbers[start : start + count], stretched)

    def noisy(
        self, run: int, stretched: bool = True, deviations: dict[Key, Tensor] | None = None
    ) -> list[Tensor]:
        """One run, on the host. `deviations` is filled with how far off each held decision's values are."""
        return self.attempt(
            lambda _: list(map(backend.to_host, self._together([run], stretched, deviations)[0]))
        )
