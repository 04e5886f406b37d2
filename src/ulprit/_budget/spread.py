"""The running sums of noisy runs, which are added up where the runs are made."""

import copy
import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ulprit import _native
from ulprit._budget.allowance import Allowance, Floats, as_bits
from ulprit._contract import Contract
from ulprit._error_model.program import Program
from ulprit._error_model.simulation import Simulation
from ulprit._tape import backend, device_loops
from ulprit._values import arrays
from ulprit.formats import Format

_Note = TypeVar("_Note")
# So many elements of so many runs tell how far the mean error strays.
_SAMPLE, _SAMPLED_RUNS = 2039, 8


def flat_tensor(value: Tensor, format: Format) -> Tensor:
    """A shadow result in the layout of an `Allowance`. Only real floats stay on a device."""
    if value.dtype is torch.float64 and not value.is_neg():
        return value.contiguous().view(-1)
    value = backend.to_host(value).resolve_conj().resolve_neg()
    if format.packed:
        return torch.from_numpy(format.decode(value.numpy()).reshape(-1))
    value = torch.view_as_real(value) if value.is_complex() else value
    return torch.from_numpy(np.ascontiguousarray(value.numpy(), np.float64).reshape(-1))


def flat(value: Tensor, format: Format) -> Floats:
    return backend.to_host(flat_tensor(value, format)).numpy()


class RunningSpread:
    """The running figures of one output. Its size does not depend on the number of runs."""

    def __init__(self, truth: Tensor, own: Tensor, contract: Contract) -> None:
        self.format, self._contract = arrays.describe(own.dtype)[0], contract
        self.truth = flat(truth, self.format)
        self._squares = np.zeros(len(self.truth))
        self._sampled = slice(None, None, len(self.truth) // _SAMPLE | 1)
        self._samples: list[Floats] = []
        self._on_device: tuple[Tensor, Tensor] | None = None
        """The truth, and the squares of the runs that are not yet kept."""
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

    def add(self, run: Tensor) -> None:
        """Takes a flat run. One on a device counts only after `collect`."""
        if len(self._samples) < _SAMPLED_RUNS:
            self._samples.append(backend.to_host(run[self._sampled]).numpy().copy())
        if not run.is_cpu:
            if self._on_device is None:
                self._on_device = torch.from_numpy(self.truth).to(run.device), torch.zeros_like(run)
            device_loops.accumulate(run, *self._on_device)
            return
        values = run.numpy()
        _native.core.accumulate(values, self.truth, self._squares)
        if self._other is not None:
            new = (values != self.truth) & (values != self._other)
            self._many |= new & (self._other != self.truth)
            self._other[new] = values[new]

    def collect(self) -> None:
        if self._on_device is not None:
            squares, self._on_device = self._on_device[1], None
            self._squares += backend.to_host(squares).numpy()

    def copy(self) -> "RunningSpread":
        twin = copy.copy(self)
        twin._squares, twin._samples, twin._many = self._squares.copy(), [*self._samples], self._many.copy()
        twin._other = None if self._other is None else self._other.copy()
        return twin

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


class Spreads:
    """One for each numeric result of a program."""

    def __init__(self, program: Program) -> None:
        owns = [result.value for result in program.results if result.source is not None]
        pairs = zip(program.truth, owns, strict=True)
        self.each = [RunningSpread(truth, own, program.contract) for truth, own in pairs]

    def flat(self, values: list[Tensor]) -> list[Tensor]:
        return [flat_tensor(value, spread.format) for value, spread in zip(values, self.each, strict=True)]

    def add(
        self, simulation: Simulation, numbers: range, note: Callable[[int, list[Tensor]], _Note]
    ) -> list[_Note]:
        """Adds these runs, and gives the `note` on each. That sees flat results, wherever they are."""

        def work(device: torch.device) -> list[_Note]:
            # If a device fails, the host starts again from the same sums.
            spreads, notes = self.each if device == backend.HOST else [one.copy() for one in self.each], []
            for number, values in zip(numbers, simulation.runs(numbers), strict=True):
                runs = self.flat(values)
                for spread, run in zip(spreads, runs, strict=True):
                    spread.add(run)
                notes.append(note(number, runs))
            for spread in spreads:
                spread.collect()
            self.each = spreads
            return notes

        return simulation.attempt(work)
