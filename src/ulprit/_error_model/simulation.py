"""A tape under one error model: its exact run, and as many noisy runs as are asked for."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._error_model.noise import Noise
from ulprit._error_model.survey import Survey, decides_path, is_quantizer
from ulprit._tape import backend
from ulprit._tape.machine import Machine, Policy, ShapeChangedError
from ulprit._tape.nodes import Node, Ref, Slot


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
    ) -> None:
        """`rerun` runs the reference itself beside a policy, and gives its tape and its results."""
        self.nodes, self._source, self._rerun = nodes, source, rerun
        self._new_survey, self._seed = new_survey, seed
        self.live = False
        """Whether the reference must run again for each shadow run, as its path depends on its values."""
        self._known: dict[Slot, Tensor] = {}
        self._varying: list[Node] = []
        try:
            self.survey = new_survey(nodes)
            self.truth = self._run_exactly()
        except ShapeChangedError:
            self.live, self._known, self.survey = True, {}, new_survey(None)
            self.nodes, self.truth = rerun(self.survey)

    def _run_exactly(self) -> list[Tensor]:
        survey, machine = self.survey, Machine(self.survey)

        def keep(refs: list[Ref]) -> None:
            steady = [ref.slot for ref in refs if ref.slot not in survey.dirty and not ref.slot.mutable]
            self._known |= {slot: machine.memory[slot] for slot in steady}

        def keep_what_runs_share(node: Node) -> None:
            facts = survey.facts[node.index]
            if facts.noisy and decides_path(node):
                raise ShapeChangedError
            if facts.noisy or any(ref.slot.mutable for ref in node.outputs):
                self._varying.append(node)
                if survey.needs_arguments(node):
                    keep(node.inputs)

        with backend.replaying():
            machine.run(self.nodes, self._source.refs, keep_what_runs_share)
            truth = self._source.read(machine)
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
            f.noisy and f.anchors and not f.node.rule.maximum for f in self.survey.facts.values()
        )

    @property
    def steps(self) -> bool:
        """Whether a small error can change a result by a whole step."""
        return any(
            f.noisy
            and (
                (f.anchors and f.node.kind is not Kind.KINK)
                or f.ties
                or (is_quantizer(f.node) and not f.node.last)
            )
            for f in self.survey.facts.values()
        )

    def noisy(self, run: int, stretched: bool = True) -> list[Tensor]:
        """The results of one noisy run, before their last rounding. The same `run` gives the same results.

        Unless `stretched`, decisions flip only as often as an honest kernel's do.
        """
        seed, refs = f"{self._seed} {run}", self._source.refs
        if self.live:
            return self._rerun(Noise(self.survey, seed, set(), self._new_survey(None), stretched))[1]
        noise = Noise(self.survey, seed, {ref.slot for ref in refs}, stretched=stretched)
        machine = Machine(noise, self._known, self.survey.needs_arguments)
        with backend.replaying():
            machine.run(self._varying, refs)
            for node, ref, value in noise.unrounded:
                del machine.memory[ref.slot]
                machine.store(node, ref, value)
            return self._source.read(machine)
