"""The verdict on one pair of tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ulprit import formats
from ulprit._diff import chains, channels, dtypes, noise, patterns, results, scanning
from ulprit._diff.alignment import Pair
from ulprit._diff.noise import Bound, Floor
from ulprit._diff.patterns import ErrorProfile
from ulprit._diff.results import TensorDiff, WorstValues
from ulprit._diff.scanning import DifferenceCounts, PairSample
from ulprit._results import text
from ulprit._results.verdict import Verdict
from ulprit.formats import Format

_FLOAT32 = formats.get("float32")
# Noise of bfloat16's size takes about one fp8 value in twenty to the next code, and one int8 in ten.
# Truncation moves every second one.
_FLIPPED = 0.3
# Fewer values than this say nothing about a rate or a common factor.
_MANY = 32
# Digits that let values differ by this much of the scale say little: where the intervals only touch,
# and where one holds the other.
_COARSE_APART, _COARSE = 0.01, 0.1
_LISTED_ZEROS = 4
# Each op of a chain may round a common factor by half an eps. Sixty in a row come to this many eps.
_CHAINED_FACTOR = 4
# The largest of a model's errors is up to this many times their root mean square, at its own line's scale.
_TAIL = 32
_CHAIN = "That is more than one op's rounding, but a long chain of ops can add up to it."
_LABELS = (
    "The values differ by one. That is rounding for quantised codes, but these take so few values that they "
    "may be labels. Give --atol 1 for codes and --atol 0 for labels."
)
_TF32 = (
    "TF32 would explain the difference: it is noise of that size. If one side multiplies in TF32 on purpose "
    "(torch.backends.cuda.matmul.allow_tf32, or cuDNN's default for convolutions), give --dtype tf32."
)


@dataclass(frozen=True, kw_only=True)
class UserChoices:
    tolerance: Bound | None = None
    """The user's, in place of the estimate."""
    dtypes: tuple[str | None, str | None] = (None, None)


class JudgedPair(NamedTuple):
    result: TensorDiff
    profile: ErrorProfile | None = None


def _hidden_by_loud_values(sample: PairSample, floor: Floor, scale: float) -> bool:
    """Whether most of what differs is excused only by the scale of far larger values, such as a fill's."""
    size = np.maximum(np.abs(sample.a), np.abs(sample.b))
    gap = np.abs(sample.a - sample.b) - sample.slack_a - sample.slack_b
    # What float32's noise explains is noise around zero, however loud the rest is.
    least = max(floor.near.least, noise.estimate(_FLOAT32, noise.Scale(scale, scale)).far.atol)
    hidden = np.count_nonzero(gap > np.maximum(floor.far.rtol * size, least))
    return bool(hidden >= _MANY / 4 and 2 * hidden > np.count_nonzero(gap > 0))


def _doubts(
    pair: Pair, sample: PairSample, tally: DifferenceCounts, format: Format, floor: Floor, scale: float
) -> list[str]:
    """Reasons not to call it rounding, although no single value is outside the floor."""
    doubts = []
    if (
        format.is_float
        and not noise.is_own_accumulator(format)
        and _hidden_by_loud_values(sample, floor, scale)
    ):
        doubts.append(
            "Many small values differ by much of their size, and only the large ones' scale excuses it. "
            "If those are a mask or a fill, give --rtol and --atol."
        )
    if noise.is_quantised(format):
        alike = pair.a.array.format == pair.b.array.format and not sample.slack_a.any() + sample.slack_b.any()
        if alike and tally.differing > max(_FLIPPED * pair.count, _MANY / 8):
            doubts.append(
                "Too many values moved by one step for flipped ties: the two sides may round differently."
            )
    elif format.is_float and not noise.is_own_accumulator(format):
        gain, a, _ = patterns.gain(sample)
        # Each side may have rounded one common factor, by half an eps. The rest is the fit's error.
        limit = format.eps * (1 + 4 / math.sqrt(len(a) or 1))
        blur = patterns.median(sample.slack_a + sample.slack_b) / patterns.median(np.abs(a)) if len(a) else 0
        if abs(gain - 1) > limit + blur and len(np.unique(a)) >= _MANY:
            doubts.append(
                f"The second side is the first side times {gain:.4g} throughout, which rounding does not do."
            )
    return doubts


def _too_few_digits(sample: PairSample, floor: Floor, scale: float) -> bool:
    size, gap = np.maximum(np.abs(sample.a), np.abs(sample.b)), np.abs(sample.a - sample.b)
    slack = sample.slack_a + sample.slack_b
    apart = gap > np.maximum(sample.slack_a, sample.slack_b)
    large = gap > np.where(apart, _COARSE_APART, _COARSE) * np.maximum(size, scale)
    return bool((large & (gap > floor.near.allowed(size)) & (slack > 0)).any())


def _explanations(sample: PairSample, tally: DifferenceCounts, floor: Floor) -> list[str]:
    notes = []
    if tally.special:
        notes.append(
            f"NaN or infinity is not matched by the other side in {text.plural(tally.special, 'place')}."
        )
    for name, values, other in (("first", sample.a, sample.b), ("second", sample.b, sample.a)):
        if len(values) > 1 and not values.any() and other.any():
            return [
                *notes,
                f"The {name} side is all zeros{' where sampled' * (len(values) >= scanning.SAMPLE)}.",
            ]
    if (factor := patterns.clean_factor(sample, floor.near)) != 1:
        notes.append(f"The second side is the first side times {factor:.7g}.")
    return notes


def _noise_around_zero(
    pair: Pair, sample: PairSample, floor: Floor
) -> tuple[list[tuple[int, ...]], list[str]]:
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


def _worst(pair: Pair, tally: DifferenceCounts, near: Bound) -> WorstValues | None:
    if tally.worst < 0:
        return None
    one = scanning.at(pair, np.array([tally.worst]))
    size = np.nan_to_num(np.concatenate([one.a, one.b]), posinf=0, neginf=0)
    allowed = near.allowed(float(np.abs(size).max())) + one.slack_a[0] + one.slack_b[0]
    a, b = (scanning.value(side.array, tally.worst) for side in (pair.a, pair.b))
    return WorstValues(index=pair.index(tally.worst), a=a, b=b, allowed=float(allowed))


def against_floor(
    pair: Pair,
    sample: PairSample,
    format: Format,
    floor: Floor,
    *,
    own_scale: float | None,
    advance: Callable[[float], None] = lambda _: None,
) -> TensorDiff:
    """`own_scale` is given where the floor was estimated from this tensor."""
    tally, loudness, about_channels = scanning.tally(pair, floor, advance), 1.0, None
    if tally.outside and own_scale and format.is_float:
        tally, loudness, about_channels = channels.rejudge(pair, tally, floor, own_scale)
    verdict = Verdict.BUG if tally.far else Verdict.INCONCLUSIVE if tally.outside else Verdict.ROUNDING
    notes = _explanations(sample, tally, floor) if tally.outside else []
    notes += [about_channels] if about_channels else []
    zeros: list[tuple[int, ...]] = []
    doubts = []
    if verdict == Verdict.INCONCLUSIVE:
        doubts.append(_CHAIN if format.is_float else _LABELS)
    if own_scale is not None and not tally.outside:
        doubts += _doubts(pair, sample, tally, format, floor, own_scale) if tally.differing else []
        if _too_few_digits(sample, floor, own_scale):
            doubts.append("Too few digits are printed to tell. Print more, or save the tensors.")
    if own_scale is not None and tally.differing and format.is_float:
        zeros, about_zeros = _noise_around_zero(pair, sample, floor)
        notes += about_zeros
    if pair.unseen != 0:
        rest = "The rest are" if pair.unseen is None else f"The other {pair.unseen:,} are"
        agree = "were compared" if tally.outside else "agree"
        doubts.append(f"The {text.plural(pair.count, 'printed value')} {agree}. {rest} unseen, not equal.")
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
        worst=_worst(pair, tally, floor.near._replace(atol=loudness * floor.near.atol)),
        noise_around_zero=tuple(zeros),
        notes=(*notes, *doubts),
    )


def _estimated(
    pair: Pair, sample: PairSample, format: Format, advance: Callable[[float], None]
) -> TensorDiff:
    scale = noise.scale(sample.a, sample.b)
    floor = (
        noise.estimate(format, scale)
        if format.is_float
        else noise.for_whole_numbers(format, sample.a, sample.b)
    )
    result = against_floor(pair, sample, format, floor, own_scale=scale.bulk, advance=advance)
    in_doubt = (
        result.outside
        and result.verdict != Verdict.BUG
        and not noise.is_quantised(format)
        and not noise.is_own_accumulator(format)
    )
    if in_doubt and abs(patterns.clean_factor(sample, floor.near) - 1) > _CHAINED_FACTOR * format.eps:
        return replace(result, verdict=Verdict.BUG, notes=tuple(n for n in result.notes if n != _CHAIN))
    return result


def _in_possible_format(pair: Pair, sample: PairSample, format: Format, first: TensorDiff) -> TensorDiff:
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


def _in_narrower_format(
    pair: Pair, sample: PairSample, format: Format, first: TensorDiff
) -> tuple[TensorDiff, Format]:
    """A file's dtype may be wider than the one that its values were computed in. Gives that one too."""
    sides = [(sample.a, sample.slack_a), (sample.b, sample.slack_b)]
    evident = [f for side in sides if (f := noise.narrowest(*side, below=format.precision))]
    if not evident:
        return _in_possible_format(pair, sample, format, first), format
    narrow = min(evident, key=lambda f: f.precision)
    share = min(noise.on_grid(narrow, *side)[side[0] != 0].mean() if side[0].any() else 1 for side in sides)
    # A few values off the grid are not a wider computation: they are what changed. Nor does rounding one
    # side leave the other an exact multiple of it.
    near = noise.estimate(format, noise.scale(sample.a, sample.b)).near
    if 0.5 < share < 1 or (share < 1 and abs(patterns.clean_factor(sample, near) - 1) > narrow.eps):
        return first, format
    second = _estimated(pair, sample, narrow, lambda _: None)
    if second.worst is not None and first.worst is not None and share == 1:
        if not noise.on_grid(narrow, np.array([first.worst.a, first.worst.b]), _slack_bound(sample)).all():
            return first, format
        note = f"The values of both sides are all {narrow} numbers."
        return replace(second, notes=(*second.notes, note)), narrow
    if second.verdict == Verdict.BUG:
        return replace(first, notes=first.notes or second.notes), narrow
    note = (
        f"One side's values are all {narrow} numbers, and that rounding would explain the difference. "
        f"If it is intended, give --dtype {narrow}."
    )
    return replace(first, verdict=Verdict.INCONCLUSIVE, notes=(*first.notes, note)), narrow


def _slack_bound(sample: PairSample) -> float:
    return float(max(sample.slack_a.max(), sample.slack_b.max()))


def _worst_is_in_the_tail(pair: Pair, worst: WorstValues, level: float, scale: float) -> bool:
    """Or else one value is wrong, behind the noise of the others."""
    loudness = 1.0
    if pair.indices is None and pair.components == 1:
        place = np.ravel_multi_index(worst.index, [n or 1 for n in pair.shape])
        loudness = float(channels.loudness(pair, np.array([place], np.int64), scale)[1][0])
    gap = abs(worst.a - worst.b)
    return math.isfinite(gap) and gap <= _TAIL * level * (max(abs(worst.a), abs(worst.b)) + loudness * scale)


def _profiled(pair: Pair, sample: PairSample, format: Format, result: TensorDiff) -> JudgedPair:
    scale = noise.scale(sample.a, sample.b).bulk
    profile = ErrorProfile(patterns.level(sample, scale), format)
    if result.verdict != Verdict.BUG or result.worst is None:
        return JudgedPair(result, profile)
    may_be_tf32 = format == _FLOAT32 and patterns.is_like_tf32(sample, scale)
    is_noise = chains.may_explain(profile.level, format) and patterns.is_noise(sample, scale)
    if not (may_be_tf32 or is_noise):
        return JudgedPair(result)
    has_outlier = not _worst_is_in_the_tail(pair, result.worst, profile.level, scale)
    notes = (*result.notes, _TF32) if may_be_tf32 and not has_outlier else result.notes
    return JudgedPair(
        replace(result, notes=notes), profile._replace(is_noise=is_noise, has_outlier=has_outlier)
    )


def judge(pair: Pair, choices: UserChoices, advance: Callable[[float], None]) -> JudgedPair:
    sample = scanning.sample(pair)
    format, notes = dtypes.working_format(pair, sample, choices.dtypes)
    if choices.tolerance is not None:
        floor = Floor(choices.tolerance, choices.tolerance)
        result = against_floor(pair, sample, format, floor, own_scale=None, advance=advance)
        return JudgedPair(replace(result, notes=(*result.notes, *pair.notes)))
    result = _estimated(pair, sample, format, advance)
    may_be_sparse = result.outside and (format.is_float or noise.is_quantised(format))
    if may_be_sparse and (better := scanning.telling_sample(pair, sample)) is not sample:
        sample, result = better, _estimated(pair, better, format, lambda _: None)
    if result.outside and format.is_float and not any(choices.dtypes):
        result, format = _in_narrower_format(pair, sample, format, result)
    result = replace(result, notes=(*result.notes, *(notes if result.differing else ()), *pair.notes))
    return (
        _profiled(pair, sample, format, result)
        if result.differing and format.is_float
        else JudgedPair(result)
    )
