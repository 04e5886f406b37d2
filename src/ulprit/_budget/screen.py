"""One large output against what is known of its budget: a floor everywhere, and all of it in parts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Allowance, Floats, Measure
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Assessment
from ulprit._budget.trends import Trends
from ulprit._tape.tiling import TileAxis, UnitLayout, Units
from ulprit._values.arrays import Array

# Each element's ratio is worked out for so many at a time, and only where some are outside.
_CHUNK = 1 << 16


class LargeOutput:
    def __init__(self, axes: Sequence[TileAxis], index: int, expected: Expected, truth: Floats) -> None:
        self.expected, self.truth = expected, truth
        self.layout = UnitLayout(axes, index, expected.flat_shape)
        self._axes, self._index = axes, index
        self._trends: tuple[Allowance, Trends] | None = None

    def part_of(self, got: Array, units: Units) -> Array:
        return got._replace(bits=UnitLayout(self._axes, self._index, got.bits.shape).take(got.bits, units))

    def trends(self, sample: Allowance, units: Units) -> Trends:
        known = self._trends
        if known is None or known[0].sigma is not sample.sigma:
            # The trends must not lead back here, or the truth stays until the next collection.
            layout = self.layout

            def take(values: Floats) -> Floats:
                return layout.take(values, units).reshape(-1)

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
    """`found` is the assessment of the sample `units`, and `whole` its allowance for 64-bit integers."""

    def __init__(
        self, output: LargeOutput, got: Array, found: Assessment, units: Units, whole: NDArray[Any] | None
    ) -> None:
        self._output, self._got, self.found, self._units = output, got, found, units
        self._trends, sample = output.trends(found.allowance, units), found.allowance
        other = None if sample.other is None else output.truth
        self.allowance = replace(
            sample, truth=output.truth, sigma=self._trends.nothing, other=other, whole=whole
        )
        self._measure: Measure | None = None
        self._own: set[str] = set()
        """The allowance's arrays that are copies of its own, and may be written to."""
        self._derived = 0

    @property
    def share(self) -> float:
        """Of the elements, that the sample holds."""
        return len(self.found.allowance.truth) / len(self._output.truth) if len(self._output.truth) else 1.0

    def _on_the_sample(self) -> Measure:
        known, layout = self.allowance, self._output.layout
        truth, sigma = (layout.take(array, self._units).reshape(-1) for array in (known.truth, known.sigma))
        return replace(self.found.allowance, truth=truth, sigma=sigma).measure(self.found.got)

    @property
    def measure(self) -> Measure:
        if self._measure is None:
            self._measure = self.allowance.measure(self._got)
        return self._measure

    def lay_floor(self) -> None:
        """Only where the last rounding alone does not account for the errors."""
        if self._on_the_sample().outside or self.measure.outside:
            floor = self._trends.floor
            if floor.strides != (0,):
                self.allowance, self._measure = replace(self.allowance, sigma=floor), None

    def is_typical(self) -> bool:
        """Whether the mean and the size of all the errors, in the sample's units, are within their limits."""
        sample, true, whole = self._on_the_sample(), self.found.measure, self.measure
        if self.allowance.discrete:
            return True
        scale = true.rms / sample.rms if sample.rms else 1.0
        limits = replace(self.allowance, calibrated=None).limits(whole.counted)
        return whole.rms * scale <= limits.rms and abs(whole.bias) * scale <= limits.bias

    def note_suspects(self, suspicion: Floats) -> None:
        """Raises each unit of the grid to its elements' worst ratio, where that is over 1."""
        if not self.measure.outside:
            return
        format, layout = self._got.format, self._output.layout
        bits, per_code = self._got.bits.reshape(-1), 1 + format.packed
        cut = [count if i in layout.dims else 1 for i, count in enumerate(suspicion.shape)]
        own = np.zeros(math.prod(cut))
        for start in range(0, len(bits), _CHUNK):
            part = self.allowance.part(slice(start * per_code, (start + _CHUNK) * per_code))
            chunk = Array(bits[start : start + _CHUNK], format)
            if part.measure(chunk).outside:
                ratios = part.ratios(chunk)
                at = np.flatnonzero(ratios > 1)
                units = np.ravel_multi_index(layout.units_of(at + start * per_code, len(cut)), cut)
                np.maximum.at(own, units, ratios[at])
        # Every part holds all of an axis that does not cut this output, so one unit of it will do.
        first = suspicion[tuple(slice(n) for n in cut)]
        np.maximum(first, own.reshape(cut), out=first)

    def enter(self, known: Allowance, units: Units) -> None:
        """Takes a part's own budget in place of the floor."""
        layout, changes = self._output.layout, {}
        for name in ("truth", "sigma", "other"):
            array, values = getattr(self.allowance, name), getattr(known, name)
            if array is None or values is None:
                continue
            if name not in self._own:
                # A part's truth is another only if it follows the kernel's decisions.
                if name == "truth" and np.allclose(
                    layout.take(array, units).ravel(), values, 2**-30, 2**-200, True
                ):
                    continue
                array = changes[name] = array.copy()
                self._own.add(name)
            layout.put(array, units, values)
        unbounded = (self.allowance.unbounded if self._derived else 0) + known.unbounded
        noisy = self.allowance.noisy or known.noisy
        self.allowance = replace(self.allowance, unbounded=unbounded, noisy=noisy, **changes)
        self._measure, self._derived = None, self._derived + len(known.truth)

    def assessment(self) -> Assessment:
        """The sample's verdict, with figures and places that are of the whole."""
        found, own = self.found, self.found.measure
        if found.level is None:
            self.allowance, self._own = replace(self.allowance, sigma=self._trends.estimate()), {"sigma"}
        if self._own or self.measure.outside or own.worst > 1:
            self.enter(found.allowance, self._units)
        measure = own._replace(worst_at=self._output.place(own.worst_at, self._units))
        if (own.outside and self.measure.outside) or (found.level is not None and not self.measure.outside):
            measure = self.measure._replace(counted=own.counted, rms=own.rms, bias=own.bias)
        return replace(
            found,
            expected=self._output.expected,
            got=self._got,
            allowance=self.allowance,
            measure=measure,
            sampled=self.share,
            oracle=None,
        )
