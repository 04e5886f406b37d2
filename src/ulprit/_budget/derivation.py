"""The oracle's basis, derived from a recorded reference as it is needed."""

from collections.abc import Iterator
from functools import cached_property

from ulprit._budget import blindness, estimate, joint, returned_scales, working_estimate
from ulprit._budget.allowance import Allowance, as_bits
from ulprit._budget.basis import Bluntness, Decided, Mask, OwnRun
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import Doubt
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Oracle
from ulprit._budget.resemblance import WorkingBudget
from ulprit._budget.sampled import SampledOracle
from ulprit._budget.spread import flat
from ulprit._budget.stages import AllowanceStages, Measured, Stages
from ulprit._error_model.choices import Choices
from ulprit._error_model.program import Program, as_written
from ulprit._errors import UnfollowableError
from ulprit._results.verdict import Level, Verdict
from ulprit._values import arrays
from ulprit._values.arrays import Array


class DerivedBasis:
    def __init__(self, program: Program) -> None:
        self.program, self.contract, self.obstacle = program, program.contract, program.obstacle
        self.expected = [Expected.of(result.name, result.path, result.value) for result in program.results]

    def prepare(self) -> None:
        """Done at once, so that judging is one pass over the output."""
        _ = self.own_runs, self.blind_spots

    def readings(self, gots: list[Array]) -> Iterator[Decided]:
        return iter(())

    def has_narrowed_scale(self, index: int, first: Measured, got: Array, exact: list[int]) -> bool:
        working = working_estimate.working_format(self.program)
        return working is not None and returned_scales.narrowed_in_use(
            self.program, working, index, first.allowance, got, exact
        )

    def foreseen(self) -> Iterator[Decided]:
        return iter(())

    @property
    def _owns(self) -> list[Array]:
        return [arrays.as_array(r.value) for r in self.program.results if r.source is not None]

    @cached_property
    def as_written(self) -> AllowanceStages:
        return AllowanceStages(estimate.stages(self.program), self.program.as_written.jumps)

    @cached_property
    def working(self) -> Stages[WorkingBudget] | None:
        format = working_estimate.working_format(self.program)
        return (
            Stages(working_estimate.stages(self.program, format, self.as_written.first)) if format else None
        )

    @cached_property
    def bluntness(self) -> Bluntness:
        return working_estimate.bluntness(self.program, working_estimate.working_format(self.program))

    @cached_property
    def own_runs(self) -> list[OwnRun]:
        return [
            OwnRun(Verdict.ROUNDING if found.admitted else Verdict.BUG, found.measure.outside)
            for found in self.as_written.settle(self._owns)
        ]

    @cached_property
    def blind_spots(self) -> list[Doubt | None]:
        allowances = self.as_written.first
        return blindness.blind_spots(
            allowances, lambda: blindness.zero_on_any_input(self.program, allowances)
        )

    @property
    def estimated_ops(self) -> list[str]:
        return self.program.opaque

    def unstable_elements(self, index: int, allowance: Allowance) -> Mask | None:
        if self.own_runs[index].verdict == Verdict.ROUNDING:
            return None
        honest = as_bits(flat(self.program.replay(as_written)[index], allowance.format))
        return None if allowance.admits(allowance.measure(honest)) else allowance.ratios(honest) > 1

    def require_visible_work(self) -> None:
        if (hidden := self.program.hidden_work()) is not None:
            raise UnfollowableError(hidden)


class _GivenBasis(DerivedBasis):
    """Some decisions are taken as made. The reference's own run has made its own."""

    def __init__(self, program: Program, expected: list[Expected], own_runs: list[OwnRun] | None) -> None:
        super().__init__(program)
        self.expected = expected
        if own_runs is not None:
            self.own_runs = own_runs


class _DecidingBasis(DerivedBasis):
    """Of a reference that makes decisions. Its own budget mixes their outcomes, and is the last resort."""

    def __init__(self, program: Program, decisions: joint.Decisions) -> None:
        super().__init__(program)
        self._decisions, self._given = decisions, list[DerivedBasis]()
        """The basis of the choices of the reference's own run, and those of the two latest others."""

    def prepare(self) -> None:
        choices, _ = next(self._decisions.fitting(self._owns, any_casts=False))
        own = _GivenBasis(self._decisions.program(choices), self.expected, None)
        # A model that cannot account for the reference's own run has no right to a sharp verdict.
        if all(run.verdict == Verdict.ROUNDING for run in own.own_runs):
            self.own_runs, self._given = own.own_runs, [own]
        else:
            super().prepare()

    def _basis(self, choices: Choices) -> DerivedBasis:
        basis = next((b for b in self._given if joint.same(b.program.choices, choices)), None)
        if basis is None:
            basis = _GivenBasis(self._decisions.program(choices), self.expected, self.own_runs)
            self._given = [self._given[0], *self._given[1:][-1:], basis]
        return basis

    def readings(self, gots: list[Array]) -> Iterator[Decided]:
        if not self._given:
            return
        tried: list[DerivedBasis] = []
        working = working_estimate.working_format(self.program)
        for format in dict.fromkeys([None, working]):
            for choices, unsettled in self._decisions.fitting(gots, format):
                basis = self._basis(choices)
                if basis not in tried or any(mask.any() for mask in unsettled):
                    tried.append(basis)
                    yield Decided(basis, Level.WORKING if format else Level.AS_WRITTEN, unsettled)

    def foreseen(self) -> Iterator[Decided]:
        if not self._given:
            return
        found = list(self._decisions.foreseen(self._owns, working_estimate.working_format(self.program)))
        tried: list[Choices] = []
        for choices, contested in [(self._given[0].program.choices, found[0][1]), *found]:
            if not any(joint.same(choices, other) for other in tried):
                tried.append(choices)
                yield Decided(self._basis(choices), Level.AS_WRITTEN, contested, searched=False)


def derive(program: Program, conventions: Conventions | None = None) -> Oracle:
    basis, conventions = DerivedBasis(program), conventions or Conventions()
    if program.obstacle is None and program.tiling is not None:
        return SampledOracle(basis, conventions, program, derive)
    if program.obstacle is None:
        try:
            if (decisions := joint.Decisions(program)).exist:
                basis = _DecidingBasis(program, decisions)
            basis.prepare()
        except UnfollowableError as error:
            basis.obstacle = str(error)
    return Oracle(basis, conventions)


def program_of(oracle: Oracle) -> Program | None:
    """None for an oracle that was read from a file."""
    return oracle.basis.program if isinstance(oracle.basis, DerivedBasis) else None
