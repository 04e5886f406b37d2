"""One large output against what is known of its budget: a floor everywhere, and all of it in parts."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._budget.allowance import Allowance, Floats, Measure
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Assessment
from ulprit._budget.resident import Given, Resident
from ulprit._budget.spread import flat_tensor
from ulprit._budget.trends import Trends
from ulprit._tape import backend
from ulprit._tape.tiling import TileAxis, UnitLayout, Units
from ulprit._values import arrays
from ulprit._values.arrays import Array


def _taken(layout: UnitLayout, units: Units, values: Tensor) -> Floats:
    """A part of a flat tensor, on the host."""
    if values.is_cpu:
        return layout.take(values.numpy(), units).reshape(-1)
    return backend.to_host(layout.take_tensor(values, units)).contiguous().numpy().reshape(-1)


class LargeOutput:
    def __init__(self, axes: Sequence[TileAxis], index: int, expected: Expected, exact: Tensor) -> None:
        self.expected, self.format = expected, arrays.describe(expected.dtype)[0]
        self.truth, self.layout = (
            flat_tensor(exact, self.format),
            UnitLayout(axes, index, expected.flat_shape),
        )
        self._axes, self._index, self._exact = axes, index, exact
        self._trends: tuple[Allowance, Trends] | None = None

    @property
    def whole(self) -> NDArray[Any]:
        """The truth's bits."""
        return arrays.as_array(self._exact).bits.reshape(-1)

    def part_of(self, got: Given, units: Units) -> Array:
        return got.part(functools.partial(UnitLayout, self._axes, self._index), units)

    def trends(self, sample: Allowance, units: Units) -> Trends:
        known = self._trends
        if known is None or known[0].sigma is not sample.sigma:
            # The trends must not lead back here, or the truth stays until the next collection.
            take = functools.partial(_taken, self.layout, units)
            known = self._trends = sample, Trends(self.truth, self.expected.flat_shape, sample, take)
        return known[1]

    def place(self, at: int, units: Units) -> int:
        """Of a part's element, in the whole."""
        return self.layout.place(at, units) if at >= 0 else at

    def unit_of(self, at: int, units: Units) -> list[int]:
        """The unit of a part that holds this element of it."""
        found = self.layout.units_of(self.place(at, units), len(units))
        return [int(found[i] if i in self.layout.dims else own[0]) for i, own in enumerate(units)]


class Screen:
    """`found` is the assessment of the sample `units`."""

    def __init__(self, output: LargeOutput, got: Given, found: Assessment, units: Units) -> None:
        self._output, self._got, self.found, self._units = output, got, found, units
        self._trends, sample = output.trends(found.allowance, units), found.allowance
        other, whole = (
            None if sample.other is None else output.truth,
            None if sample.whole is None else output.whole,
        )
        self._known = Resident(sample, output.truth, self._trends.nothing, other, whole)
        self._measures: dict[str, Measure] = {}
        """Against what is known now."""
        self._own: set[str] = set()
        """The arrays that are copies of its own, and may be written to."""
        self._derived = 0

    def _learn(self, **changes: Any) -> None:
        self._known, self._measures = replace(self._known, **changes), {}

    @property
    def share(self) -> float:
        """Of the elements, that the sample holds."""
        return len(self.found.allowance.truth) / len(self._output.truth) if len(self._output.truth) else 1.0

    def _on_the_sample(self) -> Measure:
        if "sample" not in self._measures:
            known, layout = self._known, self._output.layout
            truth, sigma = (_taken(layout, self._units, array) for array in (known.truth, known.sigma))
            self._measures["sample"] = replace(known.like, truth=truth, sigma=sigma).measure(self.found.got)
        return self._measures["sample"]

    @property
    def measure(self) -> Measure:
        if "whole" not in self._measures:
            self._measures["whole"] = self._known.measure(self._got)
        return self._measures["whole"]

    def lay_floor(self) -> None:
        """Only where the last rounding alone does not account for the errors."""
        if (self._on_the_sample().outside or self.measure.outside) and self._trends.floor.stride() != (0,):
            self._learn(sigma=self._trends.floor)

    def is_typical(self) -> bool:
        """Whether the mean and the size of all the errors, in the sample's units, are within their limits."""
        sample, true, whole = self._on_the_sample(), self.found.measure, self.measure
        if self._known.like.discrete:
            return True
        scale = true.rms / sample.rms if sample.rms else 1.0
        limits = replace(self._known.like, calibrated=None).limits(whole.counted)
        return whole.rms * scale <= limits.rms and abs(whole.bias) * scale <= limits.bias

    def note_suspects(self, suspicion: Floats) -> None:
        """Raises each unit of the grid to its elements' worst ratio, where that is over 1."""
        if not self.measure.outside:
            return
        layout = self._output.layout
        cut = [count if i in layout.dims else 1 for i, count in enumerate(suspicion.shape)]
        own = np.zeros(math.prod(cut))
        for at, ratios in self._known.suspects(self._got):
            np.maximum.at(own, np.ravel_multi_index(layout.units_of(at, len(cut)), cut), ratios)
        # Every part holds all of an axis that does not cut this output, so one unit of it will do.
        first = suspicion[tuple(slice(n) for n in cut)]
        np.maximum(first, own.reshape(cut), out=first)

    def enter(self, known: Allowance, units: Units) -> None:
        """Takes a part's own budget in place of the floor."""
        layout, changes = self._output.layout, {}
        for name in ("truth", "sigma", "other"):
            array, values = getattr(self._known, name), getattr(known, name)
            if array is None or values is None:
                continue
            if name not in self._own:
                # A part's truth is another only if it follows the kernel's decisions.
                if name == "truth" and np.allclose(
                    _taken(layout, units, array), values, 2**-30, 2**-200, True
                ):
                    continue
                array = changes[name] = array.clone(memory_format=torch.contiguous_format)
                self._own.add(name)
            layout.put(array, units, torch.from_numpy(values))
        like = self._known.like
        unbounded = (like.unbounded if self._derived else 0) + known.unbounded
        self._learn(like=replace(like, unbounded=unbounded, noisy=like.noisy or known.noisy), **changes)
        self._derived += len(known.truth)

    def assessment(self) -> Assessment:
        """The sample's verdict and `got`, with figures and places that are of the whole."""
        found, own = self.found, self.found.measure
        if found.level is None:
            self._learn(sigma=self._trends.estimate())
            self._own = {"sigma"}
        if self._own or self.measure.outside or own.worst > 1:
            self.enter(found.allowance, self._units)
        measure = own._replace(worst_at=self._output.place(own.worst_at, self._units))
        if (own.outside and self.measure.outside) or (found.level is not None and not self.measure.outside):
            measure = self.measure._replace(counted=own.counted, rms=own.rms, bias=own.bias)
        return replace(
            found,
            expected=self._output.expected,
            allowance=self._known.allowance,
            measure=measure,
            sampled=self.share,
            oracle=None,
        )
