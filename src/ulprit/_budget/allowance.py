"""How far each element of one output may be from the truth, and how an output measures up to that."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import _native
from ulprit._contract import NEAR_BOTTOM, Contract
from ulprit._values import arrays
from ulprit._values.arrays import Array
from ulprit.formats import Format

Floats = NDArray[np.float64]

# With 48 runs a standard error has Student's t tails, which pass 8 twice in 1e10.
SIGMAS = 8.0
# One more rounding at the output's own precision gives a root mean square of 1.47, and two give 1.83.
RMS = 1.6
# Truncation gives a mean of -1.73 by itself, and -0.75 behind five honest roundings.
BIAS = 0.25
# The limits lie this many of an honest kernel's standard deviations out: with 32 samples, once in 1e6.
DEVIATIONS = 6.0
# Half an ULP for the last rounding, and one for a kernel that rounds once more at that precision.
_ULPS, _STRICT_ULPS = 1.5, 0.5
# Keeps one flipped decision from ruling the mean and the root mean square.
CLIP = 2 * SIGMAS
# Beyond any finite error of a narrow format, and with a square that float64 can add up.
_FAR = 1e120
# A narrow result is computed in float32 first, and so is rounded twice.
_DOUBLE_ROUNDING = 2.0**-23


# Enough elements to tell a large output's size in standard errors.
_SAMPLE = 1 << 16


class Measure(NamedTuple):
    outside: int
    counted: int
    rms: float
    bias: float
    worst: float
    """The largest error over its allowance."""
    worst_at: int

    @classmethod
    def of(cls, outside: int, counted: int, total: float, squares: float, worst: float, at: int) -> "Measure":
        count = max(counted, 1)
        return cls(outside, counted, math.sqrt(squares / count), total / count, worst, at)


class Limits(NamedTuple):
    rms: float
    bias: float


def as_bits(values: Floats) -> Array:
    return arrays.as_array(values)


@dataclass(frozen=True, eq=False)
class Allowance:
    """All arrays are flat. A complex element takes two places, and a packed byte two."""

    format: Format
    contract: Contract
    truth: Floats
    sigma: Floats
    """The standard error before the last rounding; infinite where nothing bounds the element."""
    noisy: bool
    unbounded: int = 0
    other: Floats | None = None
    """For integers and packed codes: the one other value that a flipped decision gives, else the truth."""
    whole: NDArray[Any] | None = None
    """For 64-bit integers: the truth's bits, which float64 may not hold."""
    calibrated: Limits | None = None
    shared: float = 0.0
    """Before calibration: about how far the mean error of an honest kernel strays, in standard errors."""
    typical: float = 1.0
    """The size of honest errors, in standard errors. It is less where `sigma` counts flips many times."""

    @property
    def discrete(self) -> bool:
        return self.format.packed or not self.format.is_float

    def rule(self, clip: float) -> tuple[float, ...]:
        format, contract = self.format, self.contract
        if self.discrete:
            return (
                0.0,
                format.smallest_subnormal,
                sys.float_info.max,
                0.0,
                SIGMAS,
                _STRICT_ULPS,
                0.0,
                1 / 12,
                clip,
                False,
            )
        # An 8-bit format gets just the codes that the interval reaches.
        ulps = _ULPS if self.noisy and format.bits > 8 else _STRICT_ULPS
        return (
            format.eps,
            format.smallest_subnormal,
            format.max,
            max(
                NEAR_BOTTOM * (self.noisy or format.bits > 8),
                format.smallest_normal * contract.flush_subnormals,
            ),
            SIGMAS,
            ulps + 0.5 * contract.stochastic_rounding,
            _DOUBLE_ROUNDING * (format.bits < 32),
            (1 + contract.stochastic_rounding) / 12,
            clip,
            format.bits <= 8,
        )

    def _flat(self, got: Array) -> Array:
        if self.other is None:
            return Array(got.bits.reshape(-1), got.format)
        values = got.values().reshape(-1)
        if self.whole is not None and got.format == self.format:
            unseen = (values == self.truth) & (got.bits.reshape(-1) != self.whole) & (self.sigma == 0)
            values[unseen] = np.nextafter(values[unseen], math.inf)
        return as_bits(np.where(values == self.other, self.truth, values))

    def _judge(
        self, got: Array, clip: float, ratios: Floats | None = None, allowed: Floats | None = None
    ) -> Measure:
        bits, format, _ = self._flat(got)
        codec, rule = _native.codec(format), self.rule(clip)
        return Measure.of(*_native.core.judge(bits, codec, self.truth, self.sigma, rule, ratios, allowed))

    def measure(self, got: Array) -> Measure:
        return self._judge(got, CLIP)

    def unclipped(self, got: Array) -> Measure:
        """For people: the figures grow with the error, however large."""
        return self._judge(got, _FAR)

    def ratios(self, got: Array) -> Floats:
        """Each element's error over its allowance."""
        ratios = np.empty_like(self.truth)
        self._judge(got, CLIP, ratios)
        return ratios

    def detail(self, got: Array) -> tuple[Floats, Floats]:
        """Each element's error over its allowance, and the allowance."""
        ratios, allowed = np.empty_like(self.truth), np.empty_like(self.truth)
        self._judge(got, CLIP, ratios, allowed)
        return ratios, allowed

    def part(self, index: slice | NDArray[Any]) -> "Allowance":
        other, whole = (
            None if a is None else np.ascontiguousarray(a[index]) for a in (self.other, self.whole)
        )
        truth, sigma = np.ascontiguousarray(self.truth[index]), np.ascontiguousarray(self.sigma[index])
        return Allowance(self.format, self.contract, truth, sigma, self.noisy, 0, other, whole)

    def no_finer_than(self, format: Format) -> "Allowance":
        """For an output in another dtype than the reference's: the coarser of the two is rounded to last."""
        coarser = (
            format.is_float
            and not (self.discrete or format.packed)
            and format.precision < self.format.precision
        )
        return replace(self, format=format) if coarser else self

    def widened(self, factor: float) -> "Allowance":
        return replace(self, sigma=self.sigma * factor)

    def limits(self, counted: int) -> Limits:
        """Before calibration, those for independent errors, which are no wider than the true ones."""
        chance = 1 / math.sqrt(max(counted, 1))
        return self.calibrated or Limits(
            self.typical * (RMS + 2 * chance), self.typical * (BIAS + 3 * chance)
        )

    def admits(self, measure: Measure) -> bool:
        limits = self.limits(measure.counted)
        return not measure.outside and measure.rms <= limits.rms and abs(measure.bias) <= limits.bias

    def constant(self, value: float) -> Measure:
        return self._judge(as_bits(np.broadcast_to(np.float64(value), self.truth.shape)), math.inf)

    @cached_property
    def zeros(self) -> Measure:
        """How an output of zeros fares, which also gives the truth's size in standard errors."""
        step = len(self.truth) // _SAMPLE | 1
        if step > 1 and (sample := self.part(slice(None, None, step)).constant(0.0)).outside:
            return sample
        return self.constant(0.0)

    @property
    def resolution(self) -> float | None:
        """The smallest relative error of the whole output that one of the three tests would see."""
        zeros, limits = self.zeros, self.limits(self.zeros.counted)
        if self.discrete or not zeros.counted or not zeros.bias:
            return None
        by_element = 1 / zeros.worst if 0 < zeros.worst < math.inf else math.inf
        if self.calibrated is None:
            # A failure would be measured again, against limits that are wider by about this much.
            limits = Limits(*(limit + DEVIATIONS * self.shared for limit in limits))
        return min(limits.bias / abs(zeros.bias), limits.rms / zeros.rms, by_element)

    def nearest(self, values: Floats) -> Floats:
        """The values after an honest last rounding."""
        format, out = self.format, np.empty_like(values)
        if self.discrete:
            return values
        beyond = math.inf if format.has_infinity else format.max
        _native.core.quantize(values, out, format.eps, format.smallest_subnormal, 0.0, format.max, beyond, 0)
        return out
