"""From noisy runs to allowances, in stages: a few runs settle a clear case, and the rest get more."""

import dataclasses
import functools
import math
import random
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._budget.allowance import BIAS, DEVIATIONS, RMS, Allowance, Floats, Limits, Measure, as_bits
from ulprit._budget.resident import Given, Resident
from ulprit._budget.spread import Spreads
from ulprit._error_model.program import Program
from ulprit._tape import rounding

# Runs by the end of each stage. Work, not time, decides the first, so that a verdict can be repeated.
_FEW, _FEW_IF_LARGE, _MORE, _ALL = 8, 4, 16, 48
_LARGE, _MANY_OPS, _POOLED = 1 << 20, 128, 1 << 14
# Runs that flip codes no more often than a kernel does give the size of honest errors. Above this share of
# the standard error, that is within the scatter of so few.
_PLAIN, _NO_SMALLER = 4, 0.8


def _rounded(allowance: Allowance, run: Tensor, rng: random.Random) -> Tensor:
    width = math.sqrt(1 + allowance.contract.stochastic_rounding)
    return run if allowance.discrete else rounding.perturb(run, allowance.format, rng, width=width)


def rounded_at_random(allowance: Allowance, run: Floats, rng: random.Random) -> Floats:
    return _rounded(allowance, torch.from_numpy(run), rng).numpy()


def _calibrate(allowance: Allowance, honest: list[Measure]) -> Allowance:
    """Set the limits from runs that are honest by construction. Errors that a row or all equal values share
    make those runs' means scatter widely, so a constant tensor counts as the one sample that it is."""
    best = allowance.measure(as_bits(allowance.nearest(allowance.truth)))
    floor = allowance.limits(best.counted)
    sizes = [measure.rms for measure in honest]
    rms = RMS * max(allowance.typical, statistics.fmean(sizes), best.rms) + DEVIATIONS * statistics.pstdev(
        sizes
    )
    bias = (
        BIAS * allowance.typical
        + abs(best.bias)
        + DEVIATIONS * math.sqrt(statistics.fmean(m.bias**2 for m in honest))
    )
    return dataclasses.replace(allowance, calibrated=Limits(max(rms, floor.rms), max(bias, floor.bias)))


def _with_typical(allowance: Allowance, plain: list[Floats]) -> Allowance:
    if allowance.discrete or not plain:
        return allowance
    rng = random.Random(0)
    honest = [allowance.measure(as_bits(rounded_at_random(allowance, run, rng))) for run in plain]
    size = statistics.fmean(measure.rms for measure in honest)
    shared = math.sqrt(statistics.fmean(measure.bias**2 for measure in honest))
    return (
        dataclasses.replace(allowance, typical=size, shared=shared) if 0 < size < _NO_SMALLER else allowance
    )


def _is_large(program: Program) -> bool:
    """Whether runs are dear, and have enough elements to make up for their number."""
    enough = all(truth.numel() >= _POOLED for truth in program.truth)
    return program.work > _LARGE or (enough and (program.is_part or len(program.nodes) > _MANY_OPS))


def stages(program: Program) -> Iterator[list[Allowance]]:
    """One allowance for each numeric result, three times over. The last has calibrated limits."""
    simulation, spreads = program.as_written, Spreads(program)
    # Each element needs the rare flips, and the statistics need them as rare as they are.
    plain = [
        spreads.flat(simulation.noisy(_ALL + number, stretched=False))
        for number in range(_PLAIN * simulation.multiplies_codes)
    ]

    def estimates(runs: int) -> list[Allowance]:
        return [
            _with_typical(spread.allowance(runs, pool=runs < _MORE), [row[i].numpy() for row in plain])
            for i, spread in enumerate(spreads.each)
        ]

    done = 0
    for goal in (_FEW_IF_LARGE if _is_large(program) else _FEW, _MORE):
        spreads.add(simulation, range(done, 0 if simulation.exact else goal), lambda *_: None)
        done, allowances = goal, estimates(goal)
        yield allowances
    rng, resident = random.Random(0), functools.cache(Resident.of)

    def measures(number: int, stretched: list[Tensor]) -> list[Measure]:
        as_rare = stretched
        if any(a.typical < 1 for a in allowances):
            as_rare = spreads.flat(next(simulation.runs(range(number, number + 1), stretched=False)))
        rows = zip(allowances, stretched, as_rare, strict=True)
        runs = [(a, _rounded(a, rare if a.typical < 1 else values, rng)) for a, values, rare in rows]
        return [resident(a, run.device).measure(Given(run)) for a, run in runs]

    honest = spreads.add(simulation, range(done, _ALL), measures)
    resident.cache_clear()
    yield [_calibrate(a, [row[i] for row in honest]) for i, a in enumerate(estimates(_ALL))]
