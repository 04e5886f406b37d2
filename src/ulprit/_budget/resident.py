"""An allowance and an output as tensors, so that they are compared where the replay was made."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._budget.allowance import CLIP, Allowance, Floats, Measure
from ulprit._errors import UnsupportedTypeError
from ulprit._tape import backend, device_loops
from ulprit._tape.nodes import as_integers
from ulprit._tape.tiling import UnitLayout, Units
from ulprit._values import arrays
from ulprit._values.arrays import Array

# Each element's ratio is worked out for so many at a time, and on the host only where some are outside.
_ON_THE_HOST, _ON_A_DEVICE = 1 << 16, 1 << 22


def to_numpy(values: Tensor) -> Floats:
    """Of a flat tensor. One value that is repeated stays one."""
    if values.stride() == (0,) and len(values):
        return np.broadcast_to(np.float64(values[0].item()), values.shape)
    return backend.to_host(values).numpy()


class Given:
    """An output, which is copied between the host and a device only where it is needed."""

    def __init__(self, value: Array | Tensor) -> None:
        self._value, self._copies = value, dict[torch.device, Tensor]()

    @cached_property
    def array(self) -> Array:
        array = arrays.as_array(self._value)
        return array._replace(bits=np.asarray(array.bits, order="C"))

    def on(self, device: torch.device) -> Tensor:
        """Flat, for real floats."""
        if device not in self._copies:
            try:
                tensor = self._value if isinstance(self._value, Tensor) else arrays.to_torch(self._value)
            except UnsupportedTypeError:
                tensor = torch.from_numpy(self.array.values())
            self._copies[device] = tensor.resolve_neg().to(device).reshape(-1)
        return self._copies[device]

    def part(self, layout: Callable[[Sequence[int]], UnitLayout], units: Units) -> Array:
        """`layout` gives that of a shape."""
        if isinstance(self._value, Tensor) and not (self._value.is_cpu or self._value.is_complex()):
            return Given(layout(self._value.shape).take_tensor(self._value, units)).array
        return self.array._replace(bits=layout(self.array.bits.shape).take(self.array.bits, units))

    def equals(self, other: "Given", device: torch.device) -> bool:
        if device == backend.HOST:
            return arrays.same_bits(self.array, other.array)
        mine, theirs = self.on(device), other.on(device)
        return mine.dtype == theirs.dtype and torch.equal(as_integers(mine), as_integers(theirs))


@dataclass(frozen=True, eq=False)
class Resident:
    """`like` with other arrays, which are flat. They are on a device only for real floats."""

    like: Allowance
    truth: Tensor
    sigma: Tensor
    other: Tensor | None = None
    whole: NDArray[Any] | None = None

    @classmethod
    def of(cls, allowance: Allowance, device: torch.device) -> "Resident":
        truth, sigma = (torch.from_numpy(array).to(device) for array in (allowance.truth, allowance.sigma))
        other = None if allowance.other is None else torch.from_numpy(allowance.other)
        return cls(allowance, truth, sigma, other, allowance.whole)

    @cached_property
    def allowance(self) -> Allowance:
        """From a device, its arrays come only when they are read."""
        if not self.truth.is_cpu:
            return _Remote.of(self)
        other = None if self.other is None else self.other.numpy()
        truth, sigma = self.truth.numpy(), self.sigma.numpy()
        return replace(self.like, truth=truth, sigma=sigma, other=other, whole=self.whole)

    def _chunks(self, got: Given) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        values = got.on(self.truth.device)
        for start in range(0, len(values), _ON_A_DEVICE):
            part = slice(start, start + _ON_A_DEVICE)
            yield start, values[part].double(), self.truth[part], self.sigma[part]

    def measure(self, got: Given) -> Measure:
        if self.truth.is_cpu:
            return self.allowance.measure(got.array)
        rule, size = self.like.rule(CLIP), len(self.truth)
        tallies = [device_loops.judge(*chunk, rule, size) for chunk in self._chunks(got)]
        sums = (sum(tally[i] for tally in tallies) for i in range(4))
        return Measure.of(*sums, *max((tally[4:] for tally in tallies), key=lambda t: t[0], default=(-1, -1)))

    def suspects(self, got: Given) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        """The places of the elements that are outside, and their errors over their allowances."""
        if not self.truth.is_cpu:
            for start, values, truth, sigma in self._chunks(got):
                ratios = device_loops.ratios(values, truth, sigma, self.like.rule(CLIP))[0]
                at = (ratios > 1).nonzero()[:, 0]
                yield backend.to_host(at).numpy() + start, to_numpy(ratios[at])
            return
        bits, format = got.array.bits.reshape(-1), got.array.format
        per_code = 1 + format.packed
        for start in range(0, len(bits), _ON_THE_HOST):
            part = self.allowance.part(slice(start * per_code, (start + _ON_THE_HOST) * per_code))
            chunk = Array(bits[start : start + _ON_THE_HOST], format)
            if part.measure(chunk).outside:
                found = part.ratios(chunk)
                places = np.flatnonzero(found > 1)
                yield places + start * per_code, found[places]


class _Remote(Allowance):
    _resident: Resident

    @classmethod
    def of(cls, resident: Resident) -> "_Remote":
        remote = cls.__new__(cls)
        known = {f.name: getattr(resident.like, f.name) for f in fields(cls)}
        del known["truth"], known["sigma"]
        vars(remote).update(known, _resident=resident)
        return remote

    @cached_property
    def truth(self) -> Floats:
        return to_numpy(self._resident.truth)

    @cached_property
    def sigma(self) -> Floats:
        return to_numpy(self._resident.sigma)

    def part(self, index: slice | NDArray[Any]) -> Allowance:
        if "truth" in vars(self) or not isinstance(index, slice):
            return super().part(index)
        tensors = self._resident.truth, self._resident.sigma
        truth, sigma = (backend.to_host(tensor[index].contiguous()).numpy() for tensor in tensors)
        return Allowance(self.format, self.contract, truth, sigma, self.noisy)
