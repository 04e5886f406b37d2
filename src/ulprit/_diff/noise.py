"""The noise floor of a tensor for which there is no reference: an estimate from its dtype and its scale."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit.formats import Format

Floats = NDArray[np.float64]

# A 16-bit result comes from wider sums, so its error is a few roundings of half an eps each: of its own
# size, and, after a cancellation, of the tensor's. Two runs have twice that.
_NARROW_EPS = 2
# float32 and float64 are their own accumulators. A sum of 4,096 terms in any order errs by about
# 0.3 u sqrt(n) = 10 eps of the scale; blocked sums do ten times better, which pays for the largest of many.
_WIDE_EPS = 32
# A chain of a few dozen ops adds up to this factor (the root of their number). Within it, nothing is known.
_DOUBT = 4
# The masks in use are -100, -1000, -1e4 (-9,984 in bfloat16), -1e9, -1e30 and a format's limits. A small one
# must be a round number or fill many places, since a signal is more often of that size.
_SMALLEST_MASK, _LARGE_MASK, _SURELY_MASK = 50, 9e3, 9e8
_FILLED = 8
# A mask is there to swamp the values beside it, and adding them to it moves it little.
_MASK_GAP, _SMALL_MASK_GAP = 32, 8
_MASK_SPREAD = 1.02
# Outliers are cut to this quantile, so that a few huge activations do not excuse errors in all the rest.
_BULK = 0.99
# Each value that lies on a grid 8 times coarser than its digits does so by chance one time in four.
_COARSER = 8
_WITNESSES = 4
_BFLOAT16, _FLOAT32 = formats.get("bfloat16"), formats.get("float32")


class Bound(NamedTuple):
    """Allows max(atol + rtol * size, least), where size is the larger magnitude of the two."""

    rtol: float
    atol: float
    least: float = 0.0

    def allowed(self, size: Floats | float) -> Floats:
        return np.asarray(np.maximum(self.atol + self.rtol * size, self.least))


class Floor(NamedTuple):
    """Within `near` a difference is rounding, and beyond `far` it is a bug."""

    near: Bound
    far: Bound


class Scale(NamedTuple):
    """Root mean squares of the values that are not zeros or masks: without outliers, and with them."""

    bulk: float
    full: float


def _looks_like_mask(values: Floats) -> bool:
    """A large value may also be the signal, as the peak of a spectrum is, and then all the rest is noise."""
    size = float(np.abs(values).max())
    if size >= _SURELY_MASK or 65000 < size < 65536:
        return True
    one_digit = math.isclose(size, float(f"{size:.0e}"), rel_tol=0.005)
    return bool((values < 0).all()) and (len(values) >= (2 if size >= _LARGE_MASK else _FILLED) or one_digit)


def without_masks(values: Floats) -> NDArray[np.bool_]:
    """Which values count toward the scale."""
    size = np.abs(values)
    kept: NDArray[np.bool_] = np.isfinite(size) & (size > 0)
    # Masks come in a few kinds at most: causal, padding, and the sum of the two.
    for _ in range(4):
        top = float(size.max(where=kept, initial=0))
        if top < _SMALLEST_MASK:
            break
        below = size.max(where=kept & (size < top / 2 / _MASK_SPREAD), initial=0)
        cluster = kept & (size >= top / _MASK_SPREAD)
        others = size[kept & ~cluster & (size > below)]
        doubled = bool((others <= top / 2 * _MASK_SPREAD).all())
        gap = _MASK_GAP if top >= _LARGE_MASK else _SMALL_MASK_GAP
        if not (doubled and below <= top / gap and _looks_like_mask(values[cluster])):
            break
        kept &= size <= below
    return np.asarray(kept)


def _rms(size: Floats) -> float:
    top = float(size.max())
    return top * math.sqrt(np.mean(np.square(size / top)))


def scale(*sides: Floats) -> Scale:
    """The smaller side's, so that garbage on one side cannot excuse itself."""
    found = []
    for values in sides:
        size = np.abs(values[without_masks(values)])
        if len(size):
            rank = math.ceil(_BULK * (len(size) - 1))
            found.append(Scale(_rms(np.minimum(size, np.partition(size, rank)[rank])), _rms(size)))
    return min(found, default=Scale(0.0, 0.0))


def is_quantised(format: Format) -> bool:
    """A format that values are stored in and not computed in."""
    return format.bits <= 8 and format.name != "bool"


def is_own_accumulator(format: Format) -> bool:
    return format.precision >= _FLOAT32.precision


def for_whole_numbers(format: Format, *sides: Floats) -> Floor:
    """Quantised codes may flip to the next one. Masks and labels, which 8 bits also hold, may not."""
    exact, step = Bound(0.0, 0.0), Bound(0.0, 1.0)
    if not is_quantised(format) or len(levels := min(map(np.unique, sides), key=len)) <= 2:
        return Floor(exact, exact)
    # Codes are scaled to fill the format, or at least spread to both sides of zero.
    spread = np.ptp(levels) >= 2 ** (format.bits - 1) - 1 or (levels < 0).sum() >= _WITNESSES
    return Floor(step if spread and len(levels) >= format.bits else exact, step)


def estimate(format: Format, scale: Scale) -> Floor:
    if not format.is_float:
        step = Bound(0.0, float(is_quantised(format)))
        return Floor(step, step)
    # A quantised value is a wider one, with that one's noise, which may then round to the next code.
    source = _BFLOAT16 if is_quantised(format) else format
    step_size = format.eps / (1 + format.eps) if is_quantised(format) else 0.0
    relative = source.eps * (_WIDE_EPS if is_own_accumulator(source) else _NARROW_EPS)
    # float32's subnormals, which bfloat16 shares, are often flushed to zero.
    flushed = format.exponent_bits >= _FLOAT32.exponent_bits
    least = format.smallest_normal if flushed else format.smallest_subnormal
    absolute = relative * format.signed
    return Floor(
        Bound(step_size + relative, absolute * scale.bulk, least),
        Bound(step_size + _DOUBT * relative, absolute * max(_DOUBT * scale.bulk, scale.full), least),
    )


def on_grid(format: Format, values: Floats, slack: Floats | float) -> NDArray[np.bool_]:
    """Which values could be this format's."""
    with np.errstate(invalid="ignore"):
        return np.asarray(~np.isfinite(values) | (np.abs(format.round(values) - values) <= slack))


def narrowest(values: Floats, slack: Floats, below: int = 53) -> Format | None:
    """The format that the values were evidently rounded to, as when bfloat16 is saved as float32.

    Only formats of fewer significant bits than `below` are tried.
    """
    for format in (_BFLOAT16, formats.get("float16"), _FLOAT32):
        if format.precision >= below:
            break
        # Most values fit no narrow format, and the first few show it.
        if on_grid(format, values[:16], slack[:16]).all() and on_grid(format, values, slack).all():
            # Whole numbers and other fixed grids fit any format, but use its last bit in one binade only.
            finite = np.isfinite(values)
            gap, nearest = format.ulp(values[finite]), format.round(values[finite])
            telling = (gap > _COARSER * slack[finite]) & (nearest / gap % 2 == 1)
            if len(np.unique(nearest[telling])) >= _WITNESSES and len(np.unique(gap[telling])) > 1:
                return format
    return None
