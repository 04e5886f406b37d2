"""One output's measures, put into words and figures."""

import itertools
import math
from dataclasses import replace

import numpy as np

from ulprit import _native
from ulprit._budget import doubts
from ulprit._budget.allowance import Allowance, Floats, Measure, as_bits
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Assessment
from ulprit._budget.resemblance import Flaw
from ulprit._results.report import Element, Output
from ulprit._results.verdict import Level, Verdict
from ulprit._values.arrays import Array

_TILES = (32, 64)
_ULP_EDGES = (0.5, 1, 2, 4, 16, 256)


def _worst(expected: Expected, allowance: Allowance, got: Array, at: int) -> Element:
    if allowance.format.packed:
        value = got.values().reshape(-1)[at : at + 1]
    else:
        value = Array(got.bits.reshape(-1)[at : at + 1], got.format).values()
    own = allowance.part(slice(at, at + 1))
    allowed = own.detail(as_bits(own.truth))[1]
    index = tuple(map(int, np.unravel_index(at, expected.flat_shape)))
    return Element(index=index, got=float(value[0]), exact=float(own.truth[0]), allowed=float(allowed[0]))


def heat_map(ratios: Floats, shape: tuple[int, ...]) -> tuple[tuple[float, ...], ...]:
    rows = ratios.reshape(-1, (shape or (1,))[-1])
    tops, lefts = (np.arange(0, n, -(-n // most)) for n, most in zip(rows.shape, _TILES, strict=True))
    tiles = np.maximum.reduceat(np.maximum.reduceat(rows, lefts, 1), tops, 0)
    return tuple(tuple(float(f"{ratio:.3g}") for ratio in row) for row in tiles)


def _ulp_histogram(allowance: Allowance, got: Array) -> tuple[tuple[str, int], ...]:
    got, format = as_bits(got.values()) if got.format.packed else got, allowance.format
    grid = (format.eps, format.smallest_subnormal) if format.is_float else (0.0, 1.0)
    *over, others = _native.core.count_beyond(
        got.bits.reshape(-1), _native.codec(got.format), allowance.truth, *grid, _ULP_EDGES
    )
    counts = [a - b for a, b in itertools.pairwise([len(allowance.truth) - others, *over, 0])]
    labels = [f"{low:g} to {high:g}" for low, high in itertools.pairwise((0, *_ULP_EDGES))]
    labels += [f"over {_ULP_EDGES[-1]}", "not finite"]
    return tuple(zip(labels, [*counts, others], strict=True))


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


def _objection(found: Assessment) -> list[str]:
    # Beside a doubt, or where the values are not even finite, it would say nothing new.
    if found.objection is None or found.doubt or found.objection.flaw is Flaw.NOT_FINITE:
        return []
    return [f"Nor do the errors pass as rounding to {found.working_dtype}: {found.objection.text}."]


def headline(verdict: Verdict, level: Level | None) -> str:
    """What goes before the names of the outputs."""
    if verdict == Verdict.ROUNDING:
        return (
            "within the budget of working precision in" if level == Level.WORKING else "within the budget in"
        )
    return "outside the budget in" if verdict == Verdict.BUG else "cannot judge"


def describe(found: Assessment, pictures: bool) -> Output:
    expected, allowance, got, measure = found.expected, found.allowance, found.got, found.measure
    doubt = (found.doubt.text,) if found.doubt else ()
    output = Output(
        name=expected.name,
        dtype=expected.dtype or "",
        shape=expected.shape,
        verdict=found.verdict,
        reasons=doubt,
    )
    if found.doubt == doubts.FLOAT64:
        return output
    failed, resolution = found.level is None, found.resolution
    whole = allowance.unclipped(got) if failed else measure
    return replace(
        output,
        level=found.level if found.doubt is None else None,
        reasons=(*doubt, *_reasons(allowance, measure), *_objection(found)) if failed else doubt,
        outside=measure.outside,
        worst=_worst(expected, allowance, got, measure.worst_at) if measure.worst_at >= 0 else None,
        rms=whole.rms,
        bias=whole.bias,
        resolution=resolution if resolution is not None and math.isfinite(resolution) else None,
        reference_verdict=found.own_run.verdict,
        reference_outside=found.own_run.outside,
        heat_map=heat_map(allowance.ratios(got), expected.flat_shape) if pictures and failed else (),
        ulp_histogram=_ulp_histogram(allowance, got) if pictures and failed else (),
    )
