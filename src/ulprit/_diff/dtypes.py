"""Which format's rounding a pair of tensors is allowed."""

import numpy as np

from ulprit import formats
from ulprit._diff import noise
from ulprit._diff.alignment import Pair
from ulprit._diff.noise import Floats
from ulprit._diff.scanning import PairSample
from ulprit._values import arrays
from ulprit.formats import Format

_FLOAT32, _FLOAT64 = formats.get("float32"), formats.get("float64")
# Nine digits tell all float32 values apart, so only a number with more can show that it is not one.
_BEYOND_FLOAT32 = 4e-10


def _format(dtype: str) -> Format:
    format = arrays.describe(dtype)[0]
    return formats.get("float4_e2m1fn") if format.packed else format


def _format_of_text(values: Floats, slack: Floats, other: Format | None) -> tuple[Format, str | None]:
    if other is not None and not other.is_float and (values == np.rint(values)).all():
        return other, None
    if evident := noise.narrowest(values, slack):
        return evident, f"The text names no dtype; its values are all {evident} numbers."
    if (~noise.on_grid(_FLOAT32, values, slack) & (slack < _BEYOND_FLOAT32 * np.abs(values))).any():
        return _FLOAT64, None
    if other is not None and other.is_float and other != _FLOAT64:
        return other, None
    return _FLOAT32, "The text names no dtype, so float32 was assumed; --dtype states another."


def working_format(
    pair: Pair, sample: PairSample, dtypes: tuple[str | None, str | None]
) -> tuple[Format, list[str]]:
    """The coarsest format that either side is known to have passed through."""
    sides = [(pair.a, sample.a, sample.slack_a), (pair.b, sample.b, sample.slack_b)]
    stated = [_format(dtype) for dtype in dtypes if dtype]
    known = [_format(side.dtype) for side, _, _ in sides if side.dtype]
    found: list[tuple[Format, str | None]] = [(format, None) for format in known]
    for (side, values, slack), dtype in zip(sides, dtypes, strict=True):
        if side.dtype is None and dtype is None and side.array.format.is_float:
            found.append(_format_of_text(values, slack, next(iter(known + stated), None)))
    # A float --dtype says how the floats were computed. It does not loosen the integers beside them.
    if len(known) < 2 or any(format.is_float for format in known):
        all_whole = not any(side.array.format.is_float for side, _, _ in sides)
        found += [(format, None) for format in stated if not (all_whole and known and format.is_float)]
    floats = [item for item in found if item[0].is_float]
    if floats:
        format, note = min(floats, key=lambda item: item[0].precision)
        return format, [note] if note else []
    return max((format for format, _ in found), key=lambda f: f.bits, default=formats.get("int64")), []
