"""The verdict on one pair of tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ulprit import formats
from ulprit._diff import noise, results, scanning
from ulprit._diff.alignment import Pair
from ulprit._diff.noise import Bound, Floats, Floor
from ulprit._diff.results import TensorDiff, Worst
from ulprit._diff.scanning import Sample, Tally
from ulprit._results import text
from ulprit._results.verdict import Verdict
from ulprit._values import arrays
from ulprit.formats import Format

_FLOAT32, _FLOAT64 = formats.get("float32"), formats.get("float64")
# Nine digits tell all float32 values apart, so only a number with more can show that it is not one.
_BEYOND_FLOAT32 = 4e-10
# Noise of bfloat16's size takes about one fp8 value in twenty to the next code, and one int8 in ten.
# Truncation moves every second one.
_FLIPPED = 0.3
# Fewer values than this say nothing about a rate or a common factor.
_MANY = 32
# Digits that let values differ by this much of the scale say little: where the intervals only touch,
# and where one holds the other.
_COARSE_APART, _COARSE = 0.01, 0.1
_LISTED_ZEROS = 4


@dataclass(frozen=True, kw_only=True)
class Options:
    tolerance: Bound | None = None
    """The user's, in place of the estimate."""
    dtypes: tuple[str | None, str | None] = (None, None)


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


def working_format(pair: Pair, sample: Sample, options: Options) -> tuple[Format, list[str]]:
    """The coarsest format that either side is known to have passed through."""
    sides = [(pair.a, sample.a, sample.slack_a), (pair.b, sample.b, sample.slack_b)]
    stated = [_format(dtype) for dtype in options.dtypes if dtype]
    known = [_format(side.dtype) for side, _, _ in sides if side.dtype]
    found: list[tuple[Format, str | None]] = [(format, None) for format in known]
    for (side, values, slack), dtype in zip(sides, options.dtypes, strict=True):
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


def _median(values: Floats) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def _gain(sample: Sample) -> tuple[float, Floats, Floats]:
    """The factor that takes the first side nearest to the second, and the values that it was fitted to."""
    kept = noise.without_masks(sample.a) & np.isfinite(sample.b)
    a, b = sample.a[kept], sample.b[kept]
    if len(a) < 2:
        return 1.0, a, b
    # The median of the larger half: neither a few wrong values nor noise around zero moves it.
    large = np.abs(a) >= _median(np.abs(a))
    return _median(b[large] / a[large]), a, b


def _doubts(pair: Pair, sample: Sample, tally: Tally, format: Format, floor: Floor) -> list[str]:
    """Reasons not to call it rounding, although no single value is outside the floor."""
    doubts = []
    if noise.is_quantised(format):
        alike = pair.a.array.format == pair.b.array.format and not sample.slack_a.any() + sample.slack_b.any()
        if alike and tally.differing > max(_FLIPPED * pair.count, _MANY / 4):
            doubts.append(
                "Too many values moved by one step for flipped ties: the two sides may round differently."
            )
    elif format.is_float and format.precision < _FLOAT32.precision:
        gain, a, _ = _gain(sample)
        # Each side may have rounded one common factor, by half an eps. The rest is the fit's error.
        limit = format.eps * (1 + 4 / math.sqrt(len(a) or 1))
        blur = _median(sample.slack_a + sample.slack_b) / _median(np.abs(a)) if len(a) else 0
        if abs(gain - 1) > limit + blur and len(np.unique(a)) >= _MANY:
            doubts.append(
                f"The second side is the first side times {gain:.4g} throughout, which rounding does not do."
            )
    return doubts


def _too_few_digits(sample: Sample, floor: Floor, scale: float) -> bool:
    size, gap = np.maximum(np.abs(sample.a), np.abs(sample.b)), np.abs(sample.a - sample.b)
    slack = sample.slack_a + sample.slack_b
    apart = gap > np.maximum(sample.slack_a, sample.slack_b)
    large = gap > np.where(apart, _COARSE_APART, _COARSE) * np.maximum(size, scale)
    return bool((large & (gap > floor.near.allowed(size)) & (slack > 0)).any())


def _explanations(sample: Sample, tally: Tally, floor: Floor) -> list[str]:
    notes = []
    if tally.special:
        notes.append(
            f"NaN or infinity is not matched by the other side in {results.count(tally.special, 'place')}."
        )
    for name, values, other in (("first", sample.a, sample.b), ("second", sample.b, sample.a)):
        if len(values) > 1 and not values.any() and other.any():
            return [
                *notes,
                f"The {name} side is all zeros{' where sampled' * (len(values) >= scanning.SAMPLE)}.",
            ]
    gain, a, b = _gain(sample)
    slack = float((sample.slack_a + sample.slack_b).max(initial=0))
    fits = (np.abs(gain * a - b) <= floor.near.allowed(np.abs(b)) + slack).all()
    if len(a) > 2 and fits and (np.abs(a - b) > floor.near.allowed(np.abs(b)) + slack).any():
        notes.append(f"The second side is the first side times {gain:.7g}.")
    return notes


def _noise_around_zero(pair: Pair, sample: Sample, floor: Floor) -> tuple[list[tuple[int, ...]], list[str]]:
    """Values that are all but zero and differ by most of their size, so that no rtol would pass them."""
    size, gap = np.maximum(np.abs(sample.a), np.abs(sample.b)), np.abs(sample.a - sample.b)
    found = np.flatnonzero(
        (size <= floor.near.atol) & (gap > sample.slack_a + sample.slack_b) & (2 * gap >= size)
    )
    if len(sample.places) < pair.count * pair.components:
        return [], []
    indices = [pair.index(int(place)) for place in sample.places[found]]
    notes = [
        f"Entry {index[0] if len(index) == 1 else text.index_text(index)} is noise around zero: "
        f"{results.against(sample.a[i], sample.b[i])}."
        for index, i in zip(indices[:_LISTED_ZEROS], found, strict=False)
    ]
    if len(found) > _LISTED_ZEROS:
        notes.append(f"So are {len(found) - _LISTED_ZEROS:,} more.")
    return indices, notes


def _worst(pair: Pair, tally: Tally, floor: Floor) -> Worst | None:
    if tally.worst < 0:
        return None
    one = scanning.at(pair, np.array([tally.worst]))
    size = np.nan_to_num(np.concatenate([one.a, one.b]), posinf=0, neginf=0)
    allowed = floor.near.allowed(float(np.abs(size).max())) + one.slack_a[0] + one.slack_b[0]
    a, b = (scanning.value(side.array, tally.worst) for side in (pair.a, pair.b))
    return Worst(index=pair.index(tally.worst), a=a, b=b, allowed=float(allowed))


def against_floor(
    pair: Pair,
    sample: Sample,
    format: Format,
    floor: Floor,
    *,
    own_scale: float | None,
    advance: Callable[[float], None] = lambda _: None,
) -> TensorDiff:
    """`own_scale` is given where the floor was estimated from this tensor."""
    tally = scanning.tally(pair, floor, advance)
    verdict = Verdict.BUG if tally.far else Verdict.INCONCLUSIVE if tally.outside else Verdict.ROUNDING
    notes = _explanations(sample, tally, floor) if tally.outside else []
    zeros: list[tuple[int, ...]] = []
    doubts = []
    if verdict == Verdict.INCONCLUSIVE:
        doubts.append("That is more than one op's rounding, but a long chain of ops can add up to it.")
    if own_scale is not None and not tally.outside:
        doubts += _doubts(pair, sample, tally, format, floor) if tally.differing else []
        if _too_few_digits(sample, floor, own_scale):
            doubts.append("Too few digits are printed to tell. Print more, or save the tensors.")
    if own_scale is not None and tally.differing and format.is_float:
        zeros, about_zeros = _noise_around_zero(pair, sample, floor)
        notes += about_zeros
    if pair.unseen != 0:
        rest = "The rest are" if pair.unseen is None else f"The other {pair.unseen:,} are"
        agree = "were compared" if tally.outside else "agree"
        doubts.append(f"The {results.count(pair.count, 'printed value')} {agree}. {rest} unseen, not equal.")
    return TensorDiff(
        name="",
        verdict=Verdict.INCONCLUSIVE if doubts and verdict != Verdict.BUG else verdict,
        dtype=f"complex{2 * format.bits}" if pair.components == 2 else format.name,
        shape=pair.shape,
        compared=pair.count * pair.components,
        unseen=pair.unseen,
        differing=tally.differing,
        outside=tally.outside,
        max_abs=tally.max_abs,
        rtol=floor.near.rtol,
        atol=floor.near.atol,
        worst=_worst(pair, tally, floor),
        noise_around_zero=tuple(zeros),
        notes=(*notes, *doubts),
    )


def _estimated(pair: Pair, sample: Sample, format: Format, advance: Callable[[float], None]) -> TensorDiff:
    scale = noise.scale(sample.a, sample.b)
    return against_floor(
        pair, sample, format, noise.estimate(format, scale), own_scale=scale.bulk, advance=advance
    )


def _in_possible_format(pair: Pair, sample: Sample, format: Format, first: TensorDiff) -> TensorDiff:
    """Text with no dtype and few digits may show a 16-bit format without proving it."""
    if pair.a.dtype or pair.b.dtype or not (sample.slack_a.any() and sample.slack_b.any()):
        return first
    values, slack = np.append(sample.a, sample.b), np.append(sample.slack_a, sample.slack_b)
    for narrow in map(formats.get, ("float16", "bfloat16")):
        possible = narrow.precision < format.precision and noise.on_grid(narrow, values, slack).all()
        if possible and not _estimated(pair, sample, narrow, lambda _: None).outside:
            note = f"The values could be {narrow} numbers, and this would then be rounding."
            return replace(first, verdict=Verdict.INCONCLUSIVE, notes=(*first.notes, note))
    return first


def _in_narrower_format(pair: Pair, sample: Sample, format: Format, first: TensorDiff) -> TensorDiff:
    """A file's dtype may be wider than the one that its values were computed in."""
    sides = [(sample.a, sample.slack_a), (sample.b, sample.slack_b)]
    evident = [f for side in sides if (f := noise.narrowest(*side, below=format.precision))]
    if not evident:
        return _in_possible_format(pair, sample, format, first)
    narrow = min(evident, key=lambda f: f.precision)
    share = min(noise.on_grid(narrow, *side)[side[0] != 0].mean() if side[0].any() else 1 for side in sides)
    # A few values off the grid are not a wider computation: they are what changed.
    if 0.5 < share < 1:
        return first
    second = _estimated(pair, sample, narrow, lambda _: None)
    if second.worst is not None and first.worst is not None and share == 1:
        if not noise.on_grid(narrow, np.array([first.worst.a, first.worst.b]), _slack_bound(sample)).all():
            return first
        return replace(second, notes=(*second.notes, f"The values of both sides are all {narrow} numbers."))
    if second.verdict == Verdict.BUG:
        return first
    note = (
        f"One side's values are all {narrow} numbers, and that rounding would explain the difference. "
        f"If it is intended, give --dtype {narrow}."
    )
    return replace(first, verdict=Verdict.INCONCLUSIVE, notes=(*first.notes, note))


def _slack_bound(sample: Sample) -> float:
    return float(max(sample.slack_a.max(), sample.slack_b.max()))


def judge(pair: Pair, options: Options, advance: Callable[[float], None]) -> TensorDiff:
    sample = scanning.sample(pair)
    format, notes = working_format(pair, sample, options)
    if options.tolerance is not None:
        floor = Floor(options.tolerance, options.tolerance)
        result = against_floor(pair, sample, format, floor, own_scale=None, advance=advance)
        return replace(result, notes=(*result.notes, *pair.notes))
    result = _estimated(pair, sample, format, advance)
    if result.outside and format.is_float:
        if (better := scanning.telling_sample(pair, sample)) is not sample:
            sample, result = better, _estimated(pair, better, format, lambda _: None)
        if result.outside and not any(options.dtypes):
            result = _in_narrower_format(pair, sample, format, result)
    return replace(result, notes=(*result.notes, *(notes if result.differing else ()), *pair.notes))
