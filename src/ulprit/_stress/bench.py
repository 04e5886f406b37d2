"""Runs one trial, and decides whether it can be held against the kernel."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import Any

import torch

from ulprit._budget.derivation import derive
from ulprit._budget.judging import Judgement
from ulprit._budget.oracle import Oracle
from ulprit._budget.running import run_kernel
from ulprit._calling.invocation import call_kernel
from ulprit._check import Standard
from ulprit._error_model.program import Program
from ulprit._errors import DeclinedError, DeviceDiedError, UnfollowableError, UsageError
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._stress import fairness, glance
from ulprit._stress.generator import Generator
from ulprit._stress.growth import Cost, Costs, Meter
from ulprit._stress.trial import (
    ORDINARY,
    Function,
    InvalidError,
    Raising,
    RefusedError,
    SkipError,
    Trial,
)
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs

# Within this many allowances a failure is faint; beyond this many it is gross.
FAINT, GROSS = 2.0, 64.0
_MEANT = (AssertionError, ValueError, NotImplementedError, TypeError)
# PyTorch has a type only for a device's lack of memory.
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "RESOURCE_EXHAUSTED")


class OutOfTimeError(Exception):
    """The search has used up its `seconds`."""


class ScreenedError(SkipError):
    """Only gross failures are wanted, and a glance shows that this is none."""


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
        """The largest error over its allowance. A failure that is not one of numbers has no bound."""
        wrong = [one for one in self.judgement.assessments if one.verdict == Verdict.BUG]
        return max((one.measure.worst for one in wrong), default=math.inf)

    @property
    def failed(self) -> bool:
        return self.report.verdict == Verdict.BUG


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(
        words in str(error) for words in _NO_MEMORY
    )


def _refusal(error: Exception, trial: Trial) -> SkipError | None:
    if isinstance(error, DeclinedError):
        return SkipError(str(error))
    if trial.family is not ORDINARY and _lacks_memory(error):
        return InvalidError("the kernel runs out of memory")
    raising = trial.family.raising
    if raising is Raising.REFUSAL or (raising is Raising.REFUSAL_IF_MEANT and isinstance(error, _MEANT)):
        line = str(error).partition("\n")[0]
        return RefusedError(f"the kernel raises {type(error).__name__}" + f": {line}" * bool(line))
    return None


class Bench:
    def __init__(self, kernel: Function, standard: Standard, generator: Generator, own: Program) -> None:
        """`own` is the reference on the generator's own input."""
        self.kernel, self.standard, self.generator, self.own = kernel, standard, generator, own
        self.latest: Trial | None = None
        self.meter, self.costs = Meter(), Costs()
        self.deadline = math.inf
        self.gross_only = False
        self._plain: tuple[tuple[int, ...], Oracle] | None = None
        self._held: list[Any] = []
        self._holding = False

    def _standard(self, trial: Trial) -> Standard:
        wrapper = trial.wrapper
        if wrapper is None or not wrapper.reference_too:
            return self.standard
        reference = wrapper.function(self.standard.reference, *wrapper.extra_for(trial.sizes))
        return replace(self.standard, reference=reference)

    def kernel_for(self, trial: Trial) -> Function:
        """The kernel as a trial runs it."""
        kernel, wrapper = self.kernel, trial.wrapper
        if wrapper is not None and wrapper.reference_too:
            kernel = wrapper.function(kernel, *wrapper.extra_for(trial.sizes))
        kernel = self.standard.judged_form(kernel)
        if wrapper is not None and not wrapper.reference_too:
            kernel = wrapper.function(kernel, *wrapper.extra_for(trial.sizes))

        @wraps(kernel, assigned=(), updated=())
        def measured(*args: Any) -> Any:
            if self._holding:
                self._held.append(args)
            with self.meter.measuring():
                return kernel(*args)

        return measured

    @contextlib.contextmanager
    def fresh_addresses(self, wanted: bool = True) -> Iterator[None]:
        """Keeps each call's arguments alive, so that the next ones cannot lie where they did."""
        outer, self._holding = self._holding, wanted
        if not wanted:
            self._held.clear()
        try:
            yield
        finally:
            self._holding = outer

    def program(self, trial: Trial, call: Call | None = None, seed: int | None = None) -> Program:
        """Raises `SkipError` if the reference refuses the input."""
        if seed is None and not (trial.changes or trial.draw) and trial.sizes == self.generator.defaults:
            return self.own
        call = self.generator.make(trial) if call is None else call
        try:
            return self._standard(trial).program(call, seed)
        except Exception as error:
            invalid = trial.family.tentative or trial.family.raising is Raising.REFUSAL
            kind = InvalidError if invalid or _lacks_memory(error) else SkipError
            raise kind(f"the reference refuses it: {error!r}") from error

    def program_on(self, call: Call) -> Program:
        """For a family that wants to know what the reference does with these arguments."""
        try:
            program = self.own if call is self.generator.ordinary else self.standard.program(call)
        except Exception as error:
            raise InvalidError(f"the reference refuses it: {error!r}") from error
        if program.obstacle is not None:
            raise InvalidError(f"the reference {program.obstacle}")
        return program

    def _valid_program(self, trial: Trial, call: Call) -> Program:
        program = self.program(trial, call)
        unfit = InvalidError if trial.family.tentative else SkipError
        if trial.family is not ORDINARY:
            if program.obstacle is not None:
                raise unfit(f"the reference {program.obstacle}")
            if not trial.holds_nan and any(map(fairness.has_nan, program.truth)):
                raise unfit(fairness.UNDEFINED)
        if program.truth and not any(truth.numel() for truth in program.truth):
            raise unfit("the answer has no elements")
        return program

    def _oracle(self, trial: Trial, call: Call) -> Oracle:
        return derive(self._valid_program(trial, call), self.standard.conventions)

    def _note_cost(self, trial: Trial, program: Program) -> None:
        if not trial.changes:
            # The first call may compile the kernel, and counts as its quickest.
            seconds = self.meter.seconds - self.meter.quickest
            memory = self.meter.memory * (trial.family is not ORDINARY)
            self.costs.note(trial.sizes, Cost.of(program)._replace(seconds=seconds, memory=memory))

    def _screen(self, trial: Trial, program: Program) -> None:
        """Saves the budget, which costs most where the kernel fails by little."""
        call = program.inputs.for_kernel()
        try:
            output = call_kernel(self.kernel_for(trial), call)
            near = glance.is_near(program, output, call)
        except DeviceDiedError:
            raise
        except Exception:
            return
        if near:
            self._note_cost(trial, program)
            raise ScreenedError

    def _plain_oracle(self, trial: Trial) -> Oracle:
        key = (trial.draw, *trial.sizes.values())
        if self._plain is None or self._plain[0] != key:
            plain = replace(trial.plain, family=ORDINARY)
            self._plain = key, self._oracle(plain, self.generator.make(plain))
        return self._plain[1]

    def _call(self, trial: Trial, oracle: Oracle, inputs: Inputs | None = None) -> Judgement:
        self.latest = trial
        try:
            return run_kernel(self.kernel_for(trial), oracle, True, inputs)
        except (UsageError, DeviceDiedError, SkipError):
            raise
        except Exception as error:
            if refusal := _refusal(error, trial):
                raise refusal from error
            arrays = arrays_of(self.generator.make(trial))
            shapes = ", ".join(f"{name} is {tuple(array.shape)}" for name, array in arrays.items())
            summary = f"the kernel raises {error!r}"
            return Judgement(Report(verdict=Verdict.BUG, summary=summary, notes=(f"Shapes: {shapes}.",)))

    def _outcome(self, trial: Trial) -> Outcome:
        call, inputs = self.generator.make(trial), None
        if trial.same_answer and not self.gross_only:
            oracle, inputs = self._plain_oracle(trial), Inputs(*call)
            judgement = self._call(trial, oracle, inputs)
        else:
            program = self._valid_program(trial, call)
            if self.gross_only:
                self._screen(trial, program)
            oracle = derive(program, self.standard.conventions)
            judgement = self._call(trial, oracle)
            self._note_cost(trial, program)
            if trial.family is ORDINARY and not trial.changes:
                self._plain = (trial.draw, *trial.sizes.values()), oracle
        for _ in range(1, trial.calls):
            if judgement.report.ok:
                judgement = self._call(trial, oracle, inputs)
        outcome = Outcome(trial, call, oracle, judgement)
        if outcome.failed and inputs is not None and trial.edits:
            outcome.oracle = self._oracle(trial, call)
            if not self._holds(outcome, outcome.oracle):
                raise InvalidError("the reference's own answer changes with it")
        return outcome

    @staticmethod
    def _holds(outcome: Outcome, oracle: Oracle) -> bool:
        """Whether the very output that failed is a failure to another oracle too."""
        found = outcome.judgement.assessments
        if not outcome.judgement.wrong_numbers or len(found) != len(oracle.numeric):
            return True
        try:
            return any(one.verdict == Verdict.BUG for one in oracle.assess([one.got for one in found]))
        except UnfollowableError:
            return False

    def _require_fair(self, outcome: Outcome) -> None:
        trial = outcome.trial
        if outcome.judgement.assessments and (trial.changes or trial.sizes != self.generator.defaults):
            tentative = trial.family.tentative
            found = fairness.objections(self.program(trial, outcome.call), tentative)
            if found:
                # What the generator's own input does too is the user's intent.
                usual = fairness.objections(self.own, tentative)
                if new := [why for why in found if why not in usual]:
                    raise (InvalidError if tentative else SkipError)(new[0])
        if trial.family.excuse and (why := trial.family.excuse(self, outcome)):
            raise InvalidError(why)

    @staticmethod
    def setting(trial: Trial) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if trial.setting is None else trial.setting.applied()

    def _require_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTimeError

    def again(self, outcome: Outcome) -> Outcome:
        """One more call on the same input, under the same budget. A refusal changes nothing."""
        self._require_time()
        inputs = Inputs(*outcome.call) if outcome.trial.same_answer else None
        with self.setting(outcome.trial), contextlib.suppress(SkipError):
            judgement = self._call(outcome.trial, outcome.oracle, inputs)
            return Outcome(outcome.trial, outcome.call, outcome.oracle, judgement)
        return outcome

    def run(self, trial: Trial, judge_fairness: bool = True) -> Outcome:
        """The outcome is a pass or a failure; anything else raises `SkipError`."""
        self._require_time()
        with self.setting(trial):
            outcome = self._outcome(trial)
            if outcome.report.verdict == Verdict.INCONCLUSIVE:
                reasons = [output.reasons[0] for output in outcome.report.outputs if output.reasons]
                raise SkipError(reasons[0] if reasons else outcome.report.summary)
            if outcome.failed and judge_fairness:
                self._require_fair(outcome)
        return outcome

    def is_certain(self, failure: Outcome) -> bool:
        """A search judges so many inputs that a mild failure must be one under an independent budget too."""
        if failure.severity >= GROSS:
            return True
        with self.setting(failure.trial):
            program = self.program(failure.trial, failure.call, self.standard.seed + 1)
            return self._holds(failure, derive(program, self.standard.conventions))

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
            return not self.run(trial, judge_fairness=False).failed
        except SkipError:
            return False
