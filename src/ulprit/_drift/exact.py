"""The exact value of an expression on recorded inputs, and what the oracle says of results near it."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from ulprit import _diagnosis, formats
from ulprit._budget import findings, judging, spread
from ulprit._budget.allowance import SIGMAS, Floats
from ulprit._budget.derivation import derive
from ulprit._budget.doubts import Doubt
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._budget.stages import GROSS
from ulprit._check import Standard
from ulprit._contract import Contract
from ulprit._diff import noise
from ulprit._drift import estimates
from ulprit._drift.differences import Diagnose
from ulprit._drift.expressions import Expression, to_tensor
from ulprit._drift.runs import Run, Value
from ulprit._drift.sizes import distance, flat
from ulprit._error_model.program import Program
from ulprit._errors import UnfollowableError
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Level, Verdict
from ulprit._values import arrays
from ulprit._values.arrays import Array

# The oracle holds a few float64 copies of what it reads and computes, and each is 2 GiB at this size.
MOST_ELEMENTS = 1 << 28
_FLOAT64 = formats.get("float64")
# The error model adds in float32, and float64's errors are smaller by the ratio of their roundoffs.
_TO_FLOAT64 = _FLOAT64.eps / formats.get("float32").eps
# Nothing is known of float64's rounding inside a formula, so nothing is a bug within a third of the 29 bits
# that part it from float32. A value that passes through float32 is still far beyond this.
_FLOAT64_DOUBT = 2.0**10 * _FLOAT64.eps

Operands = list[tuple[Run, Value]]
"""A recorded tensor for each leaf of an expression. It may be the other run's."""


class TooLargeError(Exception):
    """An expression is past `MOST_ELEMENTS`."""


class Ruling(NamedTuple):
    verdict: Verdict
    level: Level | None = None
    """None for a pass that rests on an estimate."""
    doubt: Doubt | None = None


def run_here(expression: Expression) -> list[Array] | None:
    """What this PyTorch gives, or None if it cannot run the expression."""
    tensors = expression.tensors()
    try:
        with warnings.catch_warnings(action="ignore"):
            return [arrays.as_array(result) for result in expression(*tensors)]
    except Exception:
        # The op may be another version's or another device's, and then any error can come.
        return None


def is_reproduced(expression: Expression, here: list[Array] | None) -> bool:
    return here is not None and all(
        x.format == y.format and np.array_equal(x.bits, y.bits)
        for x, y in zip(here, expression.recorded(), strict=True)
    )


def own_operands(expression: Expression) -> Operands:
    return [(expression.run, value) for value in expression.leaves.values()]


class ExactValue:
    """The exact value costs one run in float64. Its budget costs a dozen, and is derived on demand."""

    def __init__(self, expression: Expression, operands: Operands, program: Program) -> None:
        self._expression, self._operands, self._program = expression, operands, program
        self.truths = [
            spread.flat(truth, arrays.describe(value.dtype)[0])
            for truth, value in zip(program.truth, expression.results, strict=True)
        ]
        made = [value for step in expression.ordered for value in step.outputs] + expression.results
        self.double = all(value.dtype in ("float64", "complex128") for value in made if value.is_float)
        """Whether all of its arithmetic is in float64."""

    @classmethod
    def of(cls, expression: Expression, operands: Operands, contract: Contract) -> "ExactValue | None":
        """None if the expression cannot be followed here."""
        values = [value for _, value in operands] + [v for step in expression.ordered for v in step.outputs]
        if sum(math.prod(value.shape) for value in values if value.digest) > MOST_ELEMENTS:
            raise TooLargeError
        expression = expression.frozen()
        call: Any = tuple(to_tensor(*operand) for operand in operands), {}
        try:
            with warnings.catch_warnings(action="ignore"):
                program = Standard.of(expression, call, contract=contract).program(call)
        except Exception:
            return None
        shapes = [tuple(result.value.shape) for result in program.results]
        if program.obstacle is not None or shapes != [value.shape for value in expression.results]:
            return None
        return cls(expression, operands, program)

    @functools.cached_property
    def _oracle(self) -> Oracle:
        with warnings.catch_warnings(action="ignore"):
            return derive(self._program)

    @property
    def has_budget(self) -> bool:
        return self._oracle.basis.obstacle is None

    def sigma(self, index: int) -> Floats:
        return self._oracle.basis.as_written.latest[index].sigma * (_TO_FLOAT64 if self.double else 1.0)

    def excess(self, index: int, got: Array) -> Floats:
        """Each element's error over its allowance."""
        return self._oracle.basis.as_written.latest[index].ratios(_in_order(got))

    def _assess(self, index: int, got: Array) -> list[Assessment]:
        gots = [_in_order(got) if i == index else self._oracle.truth(i) for i in range(len(self.truths))]
        with warnings.catch_warnings(action="ignore"):
            return self._oracle.assess(gots)

    def rule(self, index: int, got: Array) -> Ruling:
        if self._oracle.basis.as_written.first[index].format == _FLOAT64:
            return Ruling(self._estimate_float64(index, flat(got)))
        try:
            found = self._assess(index, got)[index]
        except UnfollowableError:
            return Ruling(Verdict.INCONCLUSIVE)
        # A doubt about a pass is about the inputs as a test. The result is within its budget all the same.
        return (
            Ruling(Verdict.ROUNDING, found.level) if found.level else Ruling(found.verdict, None, found.doubt)
        )

    def _estimate_float64(self, index: int, got: Floats) -> Verdict:
        """The oracle gives float64 no budget. It passes as in `diff`, and only a gross error is a bug."""
        truth = self.truths[index]
        if estimates.against_floor(_FLOAT64, truth, got) == Verdict.ROUNDING:
            return Verdict.ROUNDING
        size = np.nan_to_num(np.abs(truth), posinf=0) + noise.scale(truth).bulk
        # The truth is a float64 result itself, and so is as far off as the value that it judges.
        doubtful = GROSS * (_FLOAT64_DOUBT * size + 2 * SIGMAS * self.sigma(index))
        within = (np.abs(distance(truth, got)) <= doubtful) | np.isinf(doubtful)
        return Verdict.INCONCLUSIVE if within.all() else Verdict.BUG

    def diagnosis_of(self, index: int, got: Array) -> Diagnose:
        """It derives the oracle again when it is called, since to keep each would take gigabytes."""
        given = self._expression, self._operands, self._program.contract
        return lambda: again.diagnose(index, got) if (again := ExactValue.of(*given)) else None

    def diagnose(self, index: int, got: Array) -> Diagnosis | None:
        found, expression = self._assess(index, got), self._expression
        if found[index].verdict != Verdict.BUG:
            return None
        # The kernel is at hand only if this PyTorch gives the same bits.
        here = run_here(expression) if self._operands == own_operands(expression) else None
        kernel = expression if here and np.array_equal(here[index].bits, got.bits) else None
        report = judging.conclude([findings.describe(one, pictures=False) for one in found])
        judgement = judging.Judgement(report, found, [found[index]])
        with warnings.catch_warnings(action="ignore"):
            report = _diagnosis.diagnosed(kernel, self._oracle, judgement)
        return report.diagnoses[0] if report.diagnoses else None


def _in_order(got: Array) -> Array:
    return got._replace(bits=np.asarray(got.bits, order="C"))
