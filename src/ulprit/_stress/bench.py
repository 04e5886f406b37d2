"""Runs one trial, and decides whether it can be held against the kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ulprit._aten.schemas import Arguments
from ulprit._budget.derivation import derive
from ulprit._budget.judging import Judgement
from ulprit._budget.oracle import Oracle
from ulprit._budget.running import run_kernel
from ulprit._check import Standard
from ulprit._diagnosis.effort import NODE_WORK
from ulprit._error_model.program import Program
from ulprit._errors import DeclinedError, UsageError
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._stress.trial import Generator, SkipError, Trial
from ulprit._tape.nodes import Node, UnfollowableError
from ulprit._values.calls import Call, arrays_of

# Within 256 times of float32's largest value, honest kernels overflow by merely reordering a product.
NEAR_TOP = 2.0**120
# Within this many allowances a failure is faint; beyond this many it is gross.
FAINT, GROSS = 2.0, 64.0


@dataclass
class Outcome:
    trial: Trial
    call: Call
    oracle: Oracle
    judgement: Judgement

    @property
    def report(self) -> Report:
        return self.judgement.report

    @cached_property
    def severity(self) -> float:
        """The largest error over its allowance."""
        return max((one.measure.worst for one in self.judgement.assessments), default=math.inf)

    @property
    def failed(self) -> bool:
        return self.report.verdict == Verdict.BUG


def work_of(program: Program) -> int:
    return (
        program.work
        + NODE_WORK // 2 * len(program.nodes)
        + sum(math.prod(r.shape) for r in program.arguments.values())
    )


class Bench:
    def __init__(self, kernel: Callable[..., Any], standard: Standard, generator: Generator) -> None:
        self.kernel, self.standard, self.generator = standard.judged_form(kernel), standard, generator
        self.seed = standard.seed
        self.last_work = 0
        """The cost of the latest trial's reference, in elements."""

    def program(self, call: Call, seed: int | None = None) -> Program:
        program = self.standard.program(call, seed)
        self.last_work = work_of(program)
        return program

    def run(self, trial: Trial, seed: int | None = None, pictures: bool = False) -> Outcome:
        """The outcome is a pass or a failure; anything else raises `SkipError`."""
        call = self.generator.make(trial)
        try:
            program = self.program(call, seed)
        except Exception as error:
            raise SkipError(f"the reference refuses it: {error!r}") from error
        if trial.family != "ordinary" and any(_undefined(truth) for truth in program.truth):
            raise SkipError("the reference is undefined on it")
        if program.truth and not any(truth.numel() for truth in program.truth):
            raise SkipError("the answer has no elements")
        oracle = derive(program, self.standard.conventions)
        try:
            judgement = run_kernel(self.kernel, oracle, pictures)
        except DeclinedError as error:
            raise SkipError(str(error)) from error
        except UsageError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} is {tuple(array.shape)}" for name, array in arrays_of(call).items())
            report = Report(
                verdict=Verdict.BUG, summary=f"the kernel raises {error!r}", notes=(f"Shapes: {shapes}.",)
            )
            judgement = Judgement(report)
        outcome = Outcome(trial, call, oracle, judgement)
        if outcome.report.verdict == Verdict.INCONCLUSIVE:
            reasons = [output.reasons[0] for output in outcome.report.outputs if output.reasons]
            raise SkipError(reasons[0] if reasons else outcome.report.summary)
        if (
            outcome.failed
            and judgement.assessments
            and trial.family != "ordinary"
            and (why := _unfair(oracle, program))
        ):
            raise SkipError(why)
        return outcome

    def fails(self, trial: Trial, like: Outcome | None = None) -> Outcome | None:
        """With `like`, only a failure of its kind counts: a faint one beside a gross one is another fault."""
        try:
            outcome = self.run(trial)
        except SkipError:
            return None
        if like is not None and bool(like.judgement.assessments) != bool(outcome.judgement.assessments):
            return None
        faded = like is not None and like.severity > GROSS and outcome.severity <= 1
        return outcome if outcome.failed and not faded else None

    def passes(self, trial: Trial) -> bool:
        try:
            return not self.run(trial).failed
        except SkipError:
            return False


def _undefined(truth: Tensor) -> bool:
    return bool(np.isnan(truth.resolve_conj().resolve_neg().numpy()).any())


def _unfair(oracle: Oracle, program: Program) -> str | None:
    """Why a made-up input is no fair test. This is asked only of failures, so that passes cost less."""
    found: list[str] = []

    def inspect(node: Node, arguments: Arguments) -> list[Tensor]:
        results = node.call(arguments)
        floats = [
            v
            for v in (*arguments.values(), *results)
            if isinstance(v, Tensor) and v.is_floating_point() and v.numel()
        ]
        if node.rule.cast and floats and not node.outputs[0].real and node.outputs[0].format.bits > 1:
            format = node.outputs[0].format
            if not ((floats[0] > format.min - 1.0) & (floats[0] < format.max + 1.0)).all():
                found.append(
                    "the reference is undefined on it: it casts a value that the integer cannot hold"
                )
        masks = node.rule.fills
        if not masks and any(
            r.is_floating_point() and r.numel() and r.nan_to_num(0, 0, 0).max() > NEAR_TOP for r in results
        ):
            found.append("the reference comes to the end of float32's range on it")
        return results

    try:
        program.replay(inspect)
    except UnfollowableError as error:
        return f"the reference {error}"
    if not found and oracle.reference_is_unstable:
        return "the reference is unstable on it: its own run is outside the budget"
    return next(iter(found), None)
