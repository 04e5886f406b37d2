"""One output's measures, put into words and figures."""

import itertools
import math

import numpy as np

from ulprit._budget.allowance import Allowance, Floats, Measure, as_bits
from ulprit._budget.expected import Expected
from ulprit._results.report import Element, Output
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import Array

_TILES = (32, 64)
_ULP_EDGES = (0.5, 1, 2, 4, 16, 256)


def _worst(expected: Expected, allowance: Allowance, got: Array, at: int) -> Element:
    if allowance.format.packed:
        value = got.values().reshape(-1)[at : at + 1]
    else:
        value = Array(got.bits.reshape(-1)[at : at + 1], got.format).values()
    allowed = allowance.part(slice(at, at + 1)).detail(as_bits(allowance.truth[at : at + 1]))[1]
    index = tuple(map(int, np.unravel_index(at, expected.flat_shape)))
    return Element(
        index=index, got=float(value[0]), exact=float(allowance.truth[at]), allowed=float(allowed[0])
    )


def _heat_map(ratios: Floats, shape: tuple[int, ...]) -> tuple[tuple[float, ...], ...]:
    tiles = ratios.reshape(-1, (shape or (1,))[-1])
    for axis, most in enumerate(_TILES):
        length = tiles.shape[axis]
        tiles = np.maximum.reduceat(tiles, np.arange(0, length, -(-length // most)), axis)
    return tuple(tuple(float(f"{ratio:.3g}") for ratio in row) for row in tiles)


def _ulp_histogram(allowance: Allowance, got: Array) -> tuple[tuple[str, int], ...]:
    values, truth = got.values().reshape(-1), allowance.truth
    with np.errstate(all="ignore"):
        same = (values == truth) | (np.isnan(values) & np.isnan(truth))
        ulps = np.where(same, 0, np.abs(values - truth) / allowance.format.ulp(truth))
    finite = np.isfinite(ulps)
    counts = np.bincount(np.searchsorted(_ULP_EDGES, ulps[finite]), minlength=len(_ULP_EDGES) + 1)
    labels = [f"{low:g} to {high:g}" for low, high in itertools.pairwise((0, *_ULP_EDGES))]
    labels += [f"over {_ULP_EDGES[-1]}", "not finite"]
    return tuple(zip(labels, [*map(int, counts), int((~finite).sum())], strict=True))


def _reasons(allowance: Allowance, measure: Measure) -> tuple[str, ...]:
    limits, size = allowance.limits(measure.counted), len(allowance.truth)
    if measure.outside:
        return (f"{measure.outside:,} of {size:,} elements are outside the rounding budget.",)
    reasons = ["Each element is within its own budget, but together they are not."]
    if measure.rms > limits.rms:
        reasons.append(
            f"The errors are {measure.rms:.2g} times as large as rounding makes "
            f"them; the limit is {limits.rms:.2g}."
        )
    if abs(measure.bias) > limits.bias:
        way = "toward" if measure.bias < 0 else "away from"
        reasons.append(
            f"The errors lean {way} zero by {abs(measure.bias):.2g} standard "
            f"errors; the limit is {limits.bias:.2g}."
        )
    return tuple(reasons)


def describe(
    expected: Expected, allowance: Allowance, got: Array, measure: Measure, pictures: bool
) -> Output:
    passed = allowance.admits(measure)
    drawn = pictures and not passed
    resolution = allowance.resolution
    return Output(
        name=expected.name,
        dtype=expected.dtype or "",
        shape=expected.shape,
        verdict=Verdict.ROUNDING if passed else Verdict.BUG,
        reasons=() if passed else _reasons(allowance, measure),
        outside=measure.outside,
        worst=_worst(expected, allowance, got, measure.worst_at) if measure.worst_at >= 0 else None,
        rms=measure.rms,
        bias=measure.bias,
        resolution=resolution if resolution is not None and math.isfinite(resolution) else None,
        heat_map=_heat_map(allowance.detail(got)[0], expected.flat_shape) if drawn else (),
        ulp_histogram=_ulp_histogram(allowance, got) if drawn else (),
    )
