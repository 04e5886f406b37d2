"""The families that change the values of float arguments."""

from collections.abc import Iterator

import numpy as np

from ulprit._stress.changes import (
    CONSTANT,
    OFFSET,
    Change,
    Way,
    changed,
    edge,
    largest,
    rows_of,
    size_of,
    varied,
)
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Stage, Trial
from ulprit._values import editing
from ulprit._values.editing import Floats
from ulprit.formats import Format

# Past these a square leaves float32's range.
_HUGE, _MINUTE = 2.0**70, 2.0**-70
# 32 such values overflow float16, and yet they are over 16 times below its top, where nothing is excused.
_HIGH = 2600.0


def _with_outliers(x: Floats, amount: float, rng: np.random.Generator) -> Floats:
    rows = rows_of(x)
    rows[np.arange(len(rows)), rng.integers(rows.shape[1], size=len(rows))] = amount * size_of(x)
    return rows


def _with_zero_rows(x: Floats, _: float, rng: np.random.Generator) -> Floats:
    rows = rows_of(x)
    rows[1::3] = 0
    return rows if len(rows) > 1 else x * (rng.random(x.shape) < 0.5)


def _in_steps(x: Floats, steps: float, _: np.random.Generator) -> Floats:
    step = size_of(x) / steps
    return np.round(x / step) * step


_SCALE = Way("times {:.4g}", lambda x, a, _: x * a, largest)
_AROUND = Way("moved to about {:.4g}", lambda x, a, _: a * (1 + x / size_of(x) / 16))
_SPREAD = Way("spread over 2^+-{:.3g}", lambda x, a, rng: x * 2 ** rng.uniform(-a, a, x.shape))
_SUBNORMAL = Way("of size {:.3g}", lambda x, a, _: x * (a / size_of(x)), largest)
_SIGN = Way("all of sign {:+.0f}", lambda x, a, _: np.abs(x) * a)
_SORTED = Way("sorted in direction {:+.0f}", lambda x, a, _: np.sort(np.atleast_1d(x) * a) * a)
_OUTLIER = Way("with an outlier of {:.4g} times its size in each row", _with_outliers, largest)
_ZERO_ROWS = Way("with rows of zeros", _with_zero_rows)
_SPARSE = Way("with a share of {:.2g} zero", lambda x, a, rng: x * (rng.random(x.shape) > a))
_TIES = Way("in steps of 1/{:.0f} of its size", _in_steps)


def _formats(scope: Scope) -> list[Format]:
    """That of the first float argument, if there is one."""
    return [editing.format_of(scope.arrays[name]) for name in varied(scope)[:1]]


def _is_wide(scope: Scope) -> bool:
    return any(format.max > _HUGE for format in _formats(scope))


def _signs(scope: Scope) -> Iterator[Trial]:
    yield from changed(scope, _SIGN, (1, -1), together=[1])
    yield from changed(scope, _SORTED, (1, -1))


def _scales(scope: Scope) -> Iterator[Trial]:
    yield from changed(scope, _SCALE, (4, 2**-4), together=[4])
    yield from changed(scope, _SCALE, (32, 2**-8), together=(32, 2**-8), stage=Stage.HARSH)
    yield from changed(scope, _SPREAD, [6], stage=Stage.HARSH)
    yield from changed(scope, _SCALE, (256, 2**-12, 2**13), (256, 2**-12), (256, 2**-12), Stage.EXTREME)
    if _is_wide(scope):
        yield from changed(scope, _SCALE, (2**-20, 2**20, _HUGE, _MINUTE), [_MINUTE], stage=Stage.EXTREME)


def _offsets(scope: Scope) -> Iterator[Trial]:
    yield from changed(scope, OFFSET, (8, -8), together=[8])
    yield from changed(scope, OFFSET, (100, -100), together=[100], others=(16, -16), stage=Stage.HARSH)
    yield from changed(scope, OFFSET, (1000, -1000, *[2**14] * _is_wide(scope)), stage=Stage.EXTREME)
    first, rest = varied(scope)[:1], varied(scope)[1:]
    if rest:
        # The answer stays far from overflow, so that a sum of the first argument alone shows if it does not.
        large = Change(_AROUND, _HIGH, first)
        yield scope.trial(large, Change(_SCALE, 2**-6, rest), stage=Stage.EXTREME)


def _zeros(scope: Scope) -> Iterator[Trial]:
    yield from changed(scope, _SPARSE, [0.5])
    yield from changed(scope, _ZERO_ROWS, [0], together=[0], others=[0])


def _outliers(scope: Scope) -> Iterator[Trial]:
    yield from changed(scope, _OUTLIER, (100, -1000))
    yield from changed(scope, _OUTLIER, [30000], stage=Stage.EXTREME)


def _subnormals(scope: Scope) -> Iterator[Trial]:
    return changed(scope, _SUBNORMAL, [format.smallest_normal / 4 for format in _formats(scope)])


FAMILIES = [
    Family("signs", Stage.MILD, _signs),
    Family("scales", Stage.MILD, _scales, cliff=edge),
    Family("offsets", Stage.MILD, _offsets, cliff=edge),
    Family("ties", Stage.MILD, lambda scope: changed(scope, _TIES, [2], together=[2])),
    Family("zeros", Stage.MILD, _zeros),
    Family("outliers", Stage.HARSH, _outliers, cliff=edge),
    Family("constants", Stage.HARSH, lambda scope: changed(scope, CONSTANT, (1, -0.7), together=[1])),
    Family("subnormals", Stage.EXTREME, _subnormals, cliff=edge),
]
