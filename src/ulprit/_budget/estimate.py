"""From noisy runs to allowances, in stages: a few runs settle a clear case, and the rest get more."""

import dataclasses
import math
import random
import statistics
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit import _native
from ulprit._budget.allowance import BIAS, DEVIATIONS, RMS, Allowance, Floats, Limits, Measure, as_bits
from ulprit._contract import Contract
from ulprit._error_model.program import Program
from ulprit._tape import rounding
from ulprit._values import arrays
from ulprit.formats import Format

# Runs by the end of each stage. Work, not time, decides the first, so that a verdict can be repeated.
_FEW, _FEW_IF_LARGE, _MORE, _ALL = 8, 4, 16, 48
_LARGE, _MANY_OPS, _POOLED = 1 << 20, 128, 1 << 14
_SAMPLE = 2039
# Runs that flip codes no more often than a kernel does give the size of honest errors. Above this share of
# the standard error, that is within the scatter of so few.
_PLAIN, _NO_SMALLER = 4, 0.8


def flat(value: Tensor, format: Format) -> Floats:
    """A shadow result in the layout of an `Allowance`."""
    value = value.resolve_conj().resolve_neg()
    if format.packed:
        return format.decode(value.numpy()).reshape(-1)
    value = torch.view_as_real(value) if value.is_complex() else value
    return np.ascontiguousarray(value.numpy(), np.float64).reshape(-1)


class RunningSpread:
    """The running figures of one output. Its size does not depend on the number of runs."""

    def __init__(self, truth: Tensor, own: Tensor, contract: Contract) -> None:
        self.format, self._contract = arrays.describe(own.dtype)[0], contract
        self.truth = flat(truth, self.format)
        self._squares = np.zeros(len(self.truth))
        self._sampled = slice(None, None, len(self.truth) // _SAMPLE | 1)
        self._samples: list[Floats] = []
        discrete = self.format.packed or not self.format.is_float
        self._other = self.truth.copy() if discrete else None
        self._many = np.zeros(len(self.truth) if discrete else 0, bool)
        self._whole = (
            arrays.as_array(truth).bits.reshape(-1).copy() if discrete and self.format.bits == 64 else None
        )
        if not discrete and np.isnan(self.truth.sum()):
            # NaN in float64 but not in the reference's own run: unwritten memory, or 0 / 0 by a hair.
            self._squares[np.isnan(self.truth) & ~np.isnan(arrays.as_array(own).values().reshape(-1))] = (
                math.inf
            )

    def add(self, run: Floats) -> None:
        _native.core.accumulate(run, self.truth, self._squares)
        if len(self._samples) < _FEW:
            self._samples.append(run[self._sampled].copy())
        if self._other is not None:
            new = (run != self.truth) & (run != self._other)
            self._many |= new & (self._other != self.truth)
            self._other[new] = run[new]

    def allowance(self, runs: int, pool: bool) -> Allowance:
        sigma = np.empty_like(self.truth)
        noisy, unbounded = _native.core.standard_errors(self._squares, self.truth, sigma, max(runs, 1), pool)
        other = None
        if self._other is not None:
            # With one flip, just its two values are accepted. With more, some combination may not
            # have come up.
            sigma[~self._many], other = 0, self._other.copy()
        whole = Allowance(
            self.format, self._contract, self.truth, sigma, noisy > 0, unbounded, other, self._whole
        )
        sample = whole.part(self._sampled)
        means = [sample.measure(as_bits(run)).bias ** 2 for run in self._samples]
        return dataclasses.replace(whole, shared=math.sqrt(statistics.fmean(means or [0])))


def rounded_at_random(allowance: Allowance, run: Floats, rng: random.Random) -> Floats:
    if allowance.discrete:
        return run
    width = math.sqrt(1 + allowance.contract.stochastic_rounding)
    return rounding.perturb(torch.from_numpy(run), allowance.format, rng, width=width).numpy()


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


def spreads_of(program: Program) -> list[RunningSpread]:
    owns = [result.value for result in program.results if result.source is not None]
    return [
        RunningSpread(truth, own, program.contract) for truth, own in zip(program.truth, owns, strict=True)
    ]


def _is_large(program: Program) -> bool:
    """Whether runs are dear, and have enough elements to make up for their number."""
    enough = all(truth.numel() >= _POOLED for truth in program.truth)
    return program.work > _LARGE or (enough and (program.is_part or len(program.nodes) > _MANY_OPS))


def stages(program: Program) -> Iterator[list[Allowance]]:
    """One allowance for each numeric result, three times over. The last has calibrated limits."""
    simulation = program.as_written
    spreads = spreads_of(program)

    def run(number: int) -> list[Floats]:
        values = program.truth if simulation.exact else simulation.noisy(number)
        runs = [flat(value, spread.format) for value, spread in zip(values, spreads, strict=True)]
        for spread, values_of_run in zip(spreads, runs, strict=True):
            spread.add(values_of_run)
        return runs

    def plain_run(number: int) -> list[Floats]:
        values = simulation.noisy(number, stretched=False)
        return [flat(value, spread.format) for value, spread in zip(values, spreads, strict=True)]

    # Each element needs the rare flips, and the statistics need them as rare as they are.
    plain = [plain_run(_ALL + number) for number in range(_PLAIN * simulation.multiplies_codes)]

    def estimates(runs: int) -> list[Allowance]:
        return [
            _with_typical(spread.allowance(runs, pool=runs < _MORE), [row[i] for row in plain])
            for i, spread in enumerate(spreads)
        ]

    done = 0
    for goal in (_FEW_IF_LARGE if _is_large(program) else _FEW, _MORE):
        for number in range(done, 0 if simulation.exact else goal):
            run(number)
        done, allowances = goal, estimates(goal)
        yield allowances
    rng, honest = random.Random(0), []
    for number in range(done, _ALL):
        stretched = run(number)
        as_rare = plain_run(number) if any(a.typical < 1 for a in allowances) else stretched
        honest.append(
            [
                a.measure(as_bits(rounded_at_random(a, rare if a.typical < 1 else values, rng)))
                for a, values, rare in zip(allowances, stretched, as_rare, strict=True)
            ]
        )
    yield [_calibrate(a, [row[i] for row in honest]) for i, a in enumerate(estimates(_ALL))]
