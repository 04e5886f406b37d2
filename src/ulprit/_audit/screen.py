"""Spares the oracle the parts of an op that are sure to pass. It gives no verdict of its own."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ulprit import formats
from ulprit._audit import floors, scans
from ulprit._audit.step import Execution, format_of
from ulprit._budget.allowance import Allowance
from ulprit._contract import Contract
from ulprit._values import arrays


@dataclass
class Screened:
    """The comparison of a whole op with one float64 run."""

    tallies: dict[int, scans.Tally] = field(default_factory=dict)
    """For each output, summed over the parts."""
    unsettled: list[Execution] = field(default_factory=list)
    """The parts that only the oracle can judge."""

    @property
    def overflows(self) -> bool:
        return any(tally.beyond for tally in self.tallies.values())


def judged_outputs(step: Execution) -> list[int]:
    floats, first = step.floats, format_of(step.outputs[step.floats[0]])
    return [n for n in floats if not step.rule.rough_statistics or format_of(step.outputs[n]) == first]


def _with_rounded_scalars(part: Execution) -> Execution:
    """The contract lets an op round its scalars, and PyTorch's kernels hold them in float32."""

    def rounded(value: Any) -> Any:
        normal = isinstance(value, float) and scans.FLOAT32.smallest_normal < abs(value) < scans.FLOAT32.max
        return float(scans.FLOAT32.round(value)) if normal else value

    if not (part.pointwise and any(isinstance(value, float) for value in part.operands)):
        return part
    return dataclasses.replace(part, arguments={name: rounded(v) for name, v in part.arguments.items()})


def _is_within(got: Tensor, exact: Tensor, sigma: Tensor, contract: Contract) -> bool:
    """The oracle's own tests, with standard errors that are no larger than its own."""
    least = sigma.double().nan_to_num(0, 0, 0).contiguous().numpy().reshape(-1)
    truth = exact.contiguous().numpy().reshape(-1)
    allowance = Allowance(format_of(got), contract, truth, least, noisy=bool(least.any()))
    return allowance.admits(allowance.measure(arrays.as_array(got.contiguous())))


def _is_settled(part: Execution, exact: list[Tensor], numbers: list[int], contract: Contract) -> bool:
    # The floors are those of a float32 accumulator.
    if formats.get(contract.accumulator).precision > scans.FLOAT32.precision:
        return False
    return any(
        all(_is_within(part.outputs[n], exact[n], sigmas[n], contract) for n in numbers)
        for sigmas in floors.standard_errors(part, exact)
    )


def screen(step: Execution, contract: Contract | None) -> Screened:
    """A part passes if it is correctly rounded, or within a lower bound of the budget.

    Without a contract, only the tallies are wanted. Raises if the op has no float64 form.
    """
    found, numbers = Screened(), judged_outputs(step)
    for part in step.parts(scans.PART):
        exact, misrounded = _with_rounded_scalars(part).exact(), []
        for number in numbers:
            if exact[number].shape != part.outputs[number].shape:
                raise NotImplementedError("its float64 form gives another shape")
            tally = scans.tally(part.outputs[number], scans.values(exact[number]))
            misrounded += [number] * bool(tally.misrounded)
            if earlier := found.tallies.get(number):
                tally = scans.Tally._make(a + b for a, b in zip(earlier, tally, strict=True))
            found.tallies[number] = tally
        if misrounded and contract is not None and not _is_settled(part, exact, misrounded, contract):
            found.unsettled.append(part)
    return found
