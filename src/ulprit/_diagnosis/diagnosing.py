"""Runs the experiments on a failure in the order of their ranks, and puts what they show in its report."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import pkgutil
from collections.abc import Iterable

import numpy as np

from ulprit._budget.derivation import program_of
from ulprit._budget.judging import Judgement, place
from ulprit._budget.oracle import Oracle
from ulprit._diagnosis import causes, observations, options, parts, slips
from ulprit._diagnosis.candidates import Candidates, Hypothesis
from ulprit._diagnosis.effort import Effort, ExhaustedError
from ulprit._diagnosis.failure import FailedOutput, Kernel
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._errors import UnfollowableError
from ulprit._results.report import Diagnosis, Report
from ulprit._results.verdict import Cause
from ulprit._runtime import terminal

_UNREPEATABLE = (
    "The kernel gives other values on a second call: look for a race, atomics or unwritten memory."
)
# One fault may be plain in one output and blurred in another, as in the three gradients of attention.
_OUTPUTS = 3


@functools.cache
def experiments() -> list[Experiment]:
    """The `EXPERIMENTS` of every file in `slips` and `causes`, by rank."""
    found = [
        experiment
        for package in (slips, causes)
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for experiment in importlib.import_module(module.name).EXPERIMENTS
    ]
    return sorted(found, key=lambda experiment: experiment.rank)


def _run(experiment: Experiment, failure: FailedOutput, candidates: Candidates) -> Diagnosis | None:
    failure.effort.begin_experiment()
    with contextlib.suppress(ExhaustedError, UnfollowableError):
        for found in experiment.run(failure):
            if not isinstance(found, Hypothesis):
                return found
            candidates.enter(found)
    return None


def _search(failure: FailedOutput, candidates: Candidates, infers: bool) -> list[Diagnosis]:
    """Runs the experiments that predict, or those that infer."""
    chosen = (experiment for experiment in experiments() if experiment.rank.infers == infers)
    for rank, alike in itertools.groupby(chosen, lambda experiment: experiment.rank):
        # A part of the errors that is predicted says more than their size does.
        decided = (infers and candidates.winners) or (rank >= Rank.ORDER and candidates.partial)
        if candidates.settled or decided:
            break
        for experiment in alike if failure.kernel is not None or not rank.needs_kernel else ():
            if shown := _run(experiment, failure, candidates):
                return [shown]
    return candidates.winners


def _causes(failures: Iterable[FailedOutput]) -> tuple[FailedOutput, list[Diagnosis]]:
    tried = []
    for failure in failures:
        tried.append((failure, Candidates(failure)))
        if found := _search(*tried[-1], infers=False):
            return failure, found
        if failure.effort.used_up:
            break
    failure, candidates = next((pair for pair in tried if pair[1].partial), tried[0])
    failure.effort.renew()
    return failure, _search(failure, candidates, infers=True) or [*filter(None, [candidates.partial])]


def diagnosed(kernel: Kernel | None, oracle: Oracle, judgement: Judgement) -> Report:
    """The judgement's report, with causes if it is a bug that has none yet. Any other report costs nothing.

    Without a kernel, only replays of the reference are held against the output at hand.
    """
    report, wrong = judgement.report, judgement.wrong_numbers
    if not wrong or report.diagnoses or program_of(oracle) is None:
        return report
    with np.errstate(all="ignore"), terminal.progress("Looking for the cause", 1) as advance:
        effort, assessments = Effort(advance), judgement.assessments
        failures = (parts.failure_of(kernel, oracle, one, assessments, effort) for one in wrong[:_OUTPUTS])
        first = next(failures)
        notes = [] if first.repeatable else [_UNREPEATABLE]
        failure, found = _causes(itertools.chain([first], failures))
        contract = options.narrowest(failure, found[0].cause if found else None, oracle, assessments)
        if not found:
            notes += observations.of(failure, contract)
        elif contract is not None:
            found[0] = dataclasses.replace(found[0], contract=options.as_source(contract))
        notes += failure.surroundings.notes
    return with_causes(dataclasses.replace(report, notes=(*report.notes, *notes)), found)


def with_causes(report: Report, found: list[Diagnosis]) -> Report:
    """Keeps the best diagnosis of each cause, and puts the first in the headline."""
    best: dict[Cause, Diagnosis] = {}
    for diagnosis in found:
        best.setdefault(diagnosis.cause, diagnosis)
    if not best:
        return report
    summary = f"{found[0].cause.replace('-', ' ')} in {place(report)}"
    return dataclasses.replace(report, summary=summary, diagnoses=tuple(best.values()))
