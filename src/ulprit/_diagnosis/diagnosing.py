"""Runs the experiments on a failure in the order of their ranks, and puts what they show in its report."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import pkgutil

import numpy as np

from ulprit._budget.derivation import program_of
from ulprit._budget.judging import Judgement, place
from ulprit._budget.oracle import Oracle
from ulprit._diagnosis import causes, slips
from ulprit._diagnosis.candidates import Candidates, Hypothesis
from ulprit._diagnosis.effort import Effort, ExhaustedError, work_of
from ulprit._diagnosis.failure import FailedOutput, Kernel
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._errors import UnfollowableError
from ulprit._results.report import Diagnosis, Report
from ulprit._results.verdict import Cause
from ulprit._runtime import terminal

_UNREPEATABLE = (
    "The kernel gives other values on a second call: look for a race, atomics or unwritten memory."
)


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
    with contextlib.suppress(ExhaustedError):
        for found in experiment.run(failure):
            if not isinstance(found, Hypothesis):
                return found
            candidates.enter(found)
    return None


def _causes(failure: FailedOutput) -> list[Diagnosis]:
    candidates = Candidates(failure)
    for rank, alike in itertools.groupby(experiments(), lambda experiment: experiment.rank):
        if candidates.settled or (rank.needs_kernel and (candidates.winners or failure.kernel is None)):
            break
        if rank == Rank.STRIDES:
            failure.effort.renew()
        # A part of the errors that is predicted says more than their size does.
        if rank >= Rank.LEAK and candidates.partial:
            break
        for experiment in alike:
            if shown := _run(experiment, failure, candidates):
                return [shown]
    return candidates.winners or [*filter(None, [candidates.partial])]


def diagnosed(kernel: Kernel | None, oracle: Oracle, judgement: Judgement) -> Report:
    """The judgement's report, with causes if it is a bug that has none yet. Any other report costs nothing.

    Without a kernel, only replays of the reference are held against the output at hand.
    """
    report, program = judgement.report, program_of(oracle)
    if not judgement.wrong_numbers or report.diagnoses or program is None:
        return report
    with np.errstate(all="ignore"), terminal.progress("Looking for the cause", 1) as advance:
        effort = Effort(sum(map(work_of, program.nodes)), advance)
        failure = FailedOutput(kernel, oracle, judgement.wrong_numbers[0], judgement.assessments, effort)
        notes = [] if failure.repeatable else [_UNREPEATABLE]
        try:
            found = _causes(failure)
        except UnfollowableError:
            found = []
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
