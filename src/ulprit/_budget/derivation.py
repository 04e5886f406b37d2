"""The oracle's basis, derived from a recorded reference as it is needed."""

from functools import cached_property

from ulprit._budget import blindness, estimate, working_estimate
from ulprit._budget.allowance import Allowance, as_bits
from ulprit._budget.basis import Bluntness, Mask, OwnRun
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import Doubt
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Oracle
from ulprit._budget.resemblance import WorkingBudget
from ulprit._budget.stages import AllowanceStages, Stages
from ulprit._error_model.program import Program, as_written
from ulprit._errors import UnfollowableError
from ulprit._results.verdict import Verdict
from ulprit._values import arrays


class DerivedBasis:
    def __init__(self, program: Program) -> None:
        self.program, self.contract, self.obstacle = program, program.contract, program.obstacle
        self.expected = [Expected.of(result.name, result.path, result.value) for result in program.results]
        if self.obstacle is None:
            try:
                # Done now, so that judging is one pass over the output.
                _ = self.own_runs, self.blind_spots
            except UnfollowableError as error:
                self.obstacle = str(error)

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
        owns = [arrays.as_array(r.value) for r in self.program.results if r.source is not None]
        return [
            OwnRun(Verdict.ROUNDING if found.admitted else Verdict.BUG, found.measure.outside)
            for found in self.as_written.settle(owns)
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
        honest = as_bits(estimate.flat(self.program.replay(as_written)[index], allowance.format))
        return None if allowance.admits(allowance.measure(honest)) else allowance.detail(honest)[0] > 1

    @cached_property
    def _hidden_work(self) -> str | None:
        return self.program.hidden_work()

    def require_visible_work(self) -> None:
        if self._hidden_work is not None:
            raise UnfollowableError(self._hidden_work)


def derive(program: Program, conventions: Conventions | None = None) -> Oracle:
    return Oracle(DerivedBasis(program), conventions or Conventions())


def program_of(oracle: Oracle) -> Program | None:
    """None for an oracle that was read from a file."""
    return oracle.basis.program if isinstance(oracle.basis, DerivedBasis) else None
