"""The shape of a difference: a common factor, a function of the value, or noise."""

import math
from typing import NamedTuple

import numpy as np

from ulprit import formats
from ulprit._diff import noise
from ulprit._diff.noise import Bound, Floats
from ulprit._diff.scanning import PairSample
from ulprit.formats import Format

_TF32 = formats.get("tf32")
# Fewer values than this do not tell noise from a pattern.
_ENOUGH = 16
# The correlation of neighbours is 0 for noise and 1 for a smooth function. A model's noise is shared along
# its rows and channels, and one product's is not.
_SMOOTH, _INDEPENDENT = 0.8, 0.4
# Three quarters of normal noise lie below 1.15 times its root mean square. A local fault leaves them at 0.
_EVEN = 0.1
# Two rounded operands leave 0.3 eps of the scale, which is a level of 0.15 eps. Truncation doubles that,
# terms of one sign lower it, and a few products in a row raise it.
_TF32_LEVELS = (0.03 * _TF32.eps, _TF32.eps)


class ErrorProfile(NamedTuple):
    level: float
    """The root mean square of the differences, each over its value's size plus the tensor's scale."""
    format: Format
    """The coarsest that the values may have been computed in."""
    is_noise: bool = False
    """This and the next are worked out only where the floor calls the tensor a bug."""
    has_outlier: bool = False
    """Whether its worst difference is far beyond the tail of the others."""


def median(values: Floats) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def gain(sample: PairSample) -> tuple[float, Floats, Floats]:
    """The factor that takes the first side nearest to the second, and the values that it was fitted to."""
    kept = noise.without_masks(sample.a) & np.isfinite(sample.b)
    a, b = sample.a[kept], sample.b[kept]
    if len(a) < 2:
        return 1.0, a, b
    # The median of the larger half: neither a few wrong values nor noise around zero moves it.
    large = np.abs(a) >= median(np.abs(a))
    return median(b[large] / a[large]), a, b


def clean_factor(sample: PairSample, near: Bound) -> float:
    """The factor that leaves nothing but rounding, or 1 if there is none."""
    factor, a, b = gain(sample)
    room = near.allowed(np.abs(b)) + float((sample.slack_a + sample.slack_b).max(initial=0))
    fits = len(a) > 2 and (np.abs(factor * a - b) <= room).all()
    return factor if fits and (np.abs(a - b) > room).any() else 1.0


def _relative(a: Floats, b: Floats, scale: float) -> Floats:
    return np.asarray((b - a) / (np.maximum(np.abs(a), np.abs(b)) + scale))


def _rms(values: Floats) -> float:
    return math.sqrt(np.mean(np.square(values))) if len(values) else 0.0


def _correlation(values: Floats) -> float:
    return float(values[1:] @ values[:-1]) / (float(values @ values) or 1.0)


def _counted(sample: PairSample) -> tuple[Floats, Floats]:
    kept = noise.without_masks(sample.a) & np.isfinite(sample.b)
    return sample.a[kept], sample.b[kept]


def level(sample: PairSample, scale: float) -> float:
    return _rms(_relative(*_counted(sample), scale))


def is_noise(sample: PairSample, scale: float) -> bool:
    """Whether the difference is spread over the tensor, and is no factor, offset or function of the value."""
    a, b = _counted(sample)
    errors = _relative(a, b, scale)
    if len(a) < _ENOUGH or np.quantile(np.abs(errors), 0.75) <= _EVEN * _rms(errors):
        return False
    return _correlation(errors[np.argsort(a)]) < _SMOOTH


def is_like_tf32(sample: PairSample, scale: float) -> bool:
    """A product of TF32 operands errs independently in each value, and as much in small ones as in large."""
    if not _TF32_LEVELS[0] < level(sample, scale) < _TF32_LEVELS[1]:
        return False
    # Truncated operands also shrink every result a little.
    factor, a, b = gain(sample)
    rest, small = b - factor * a, np.abs(a) < median(np.abs(a))
    errors = _relative(factor * a, b, scale)
    return (
        len(a) >= _ENOUGH
        and abs(factor - 1) < 2 * _TF32.eps
        and median(np.abs(errors)) > _EVEN * max(_rms(errors), _TF32_LEVELS[0])
        and 2 * _rms(rest[small]) > _rms(rest[~small])
        and max(_correlation(errors), _correlation(errors[np.argsort(a)])) < _INDEPENDENT
    )
