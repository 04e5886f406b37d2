"""The check itself: which draws are made, and what the report says."""

import itertools
import math
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._results.report import Diagnosis, Report, deliver
from ulprit._results.verdict import Verdict
from ulprit._runtime.seeding import seeded
from ulprit._samplers import families
from ulprit._samplers.trial import RepeatedDraws, Sampler, Sampling

FALSE_ALARM_RATE = 1e-6
# The counts are tested when these parts of the draws are in, so that a gross fault is reported at once.
_LOOKS = (1 / 64, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
# A fault counts as one that would have been seen if it shows in this share of checks.
_POWER = 0.99


def check_sampler(
    sample: Sampler,
    distribution: Any,
    *,
    harder: bool = True,
    draws: int | None = None,
    seed: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Test whether `sample(distribution, n)` returns n draws of the distribution, rounded to their format.

    Every draw is tested against the support, and the frequencies at a false-alarm rate of 1e-6 per check.

    Args:
        sample: Returns a PyTorch, NumPy or JAX array. It is called often, and must draw afresh each time.
        distribution: An Exponential, Uniform, Normal, Gumbel, Bernoulli or Categorical of
            `torch.distributions`, or a frozen SciPy distribution.
        harder: Also pass `sample` other parameters of the family, which make rare faults common.
        draws: How many draws to test at the given parameters, and the most at each harder set.
        seed: Seeds the global generators of PyTorch, NumPy and Python, which are restored afterwards.
        raise_exception: Raise `CheckError` unless the verdict is "rounding".
    """
    __tracebackhide__ = True
    if not callable(sample):
        raise UsageError(f"sample must be a function of (distribution, n), not {type(sample).__name__}.")
    if not (isinstance(seed, (int, np.integer)) and 0 <= seed < 2**32):
        raise UsageError(f"seed must be an integer from 0 to 2^32 - 1, not {seed!r}.")
    if draws is not None and not (isinstance(draws, (int, np.integer)) and draws >= families.FEWEST_DRAWS):
        raise UsageError(f"draws must be an integer of at least {families.FEWEST_DRAWS}, not {draws!r}.")
    given, *others = itertools.islice(families.cases(distribution), None if harder else 1)
    cases = [given._replace(draws=int(draws or given.draws))]
    cases += [c._replace(draws=min(c.draws, int(draws or c.draws))) for c in others if c.name != given.name]
    with seeded(int(seed)):
        report = _run(sample, [Sampling(case, FALSE_ALARM_RATE / len(cases) / len(_LOOKS)) for case in cases])
    return deliver(report, raise_exception)


def _run(sample: Sampler, trials: list[Sampling]) -> Report:
    given, ignored = trials[0], None
    for part, trial in itertools.product(_LOOKS, trials):
        if ignored and trial is not given:
            continue
        try:
            diagnosis = trial.advance(sample, math.ceil(part * trial.case.draws))
        except RepeatedDraws:
            return _inconclusive(
                "the sampler returns the same draws on every call",
                "Create its generator, or split its key, so that each call goes on from the last.",
                trials,
            )
        except Exception as error:
            if trial is not given:
                error.add_note(
                    f"check_sampler had chosen {trial.case.name}; harder=False keeps to the given one."
                )
            raise
        if diagnosis is None:
            continue
        if trial is given or trial.accepts(trial.latest) or not given.accepts(trial.latest):
            return _failure(diagnosis, trial, trials)
        ignored = trial
    if ignored:
        return _inconclusive(
            "the sampler seems to ignore its parameters",
            f"Asked for {ignored.case.name}, it gave draws that fit {given.case.name}. Read the parameters "
            "from the function's first argument, or pass harder=False if they are fixed.",
            trials,
        )
    if given.is_blind():
        return _inconclusive(
            f"{given.format} is too coarse for {given.case.name}",
            "Rounding could explain even a constant. Check parameters nearer to zero, or a wider format.",
            trials,
        )
    return _success(trials)


def _drawn(trials: list[Sampling]) -> int:
    return sum(trial.drawn for trial in trials)


def _inconclusive(summary: str, note: str, trials: list[Sampling]) -> Report:
    return Report(verdict=Verdict.INCONCLUSIVE, summary=summary, notes=(note,), draws=_drawn(trials))


def _failure(diagnosis: Diagnosis, trial: Sampling, trials: list[Sampling]) -> Report:
    given, notes = trials[0], []
    if trial is not given:
        notes.append(
            f"These parameters were chosen to make rare faults common. At {given.case.name} the fault had "
            f"not shown in {given.drawn:,} draws; harder=False tests those parameters alone."
        )
    return Report(
        verdict=Verdict.BUG,
        summary=f"{diagnosis.cause.replace('-', ' ')} in {trial.format} draws of {trial.case.name}",
        diagnoses=(diagnosis,),
        notes=tuple(notes),
        draws=_drawn(trials),
    )


def _success(trials: list[Sampling]) -> Report:
    given = trials[0]
    rarest = [-math.log(1 - _POWER) / trial.drawn for trial in trials]
    notes = [
        f"All draws are possible, and their frequencies pass at a false-alarm rate of {FALSE_ALARM_RATE:g}.",
        f"The rarest fault that this check could have seen ({_POWER:.0%} of the time) "
        f"spoils {rarest[0]:.2g} of draws.",
        *(
            f"Also passed: {trial.drawn:,} draws of {trial.case.name}, down to {rate:.2g}."
            for trial, rate in zip(trials[1:], rarest[1:], strict=True)
        ),
    ]
    return Report(
        verdict=Verdict.ROUNDING,
        summary=f"{given.drawn:,} {given.format} draws fit {given.case.name}",
        notes=tuple(notes),
        draws=_drawn(trials),
        rarest_fault=rarest[0],
    )
