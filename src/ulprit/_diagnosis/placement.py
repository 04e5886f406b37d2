"""wrong-layout and wrong-region: right arithmetic on the wrong elements."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.case import Case, Mask
from ulprit._diagnosis.hypotheses import Hypothesis
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._values import arrays as _arrays
from ulprit._values import editing
from ulprit._values.calls import arrays_of

_LAYOUT_FIX = (
    "index with the arguments' strides and the stated order, or make the arguments contiguous first."
)
_REGION_FIX = "check the loop bounds, the tail, the tile borders and the mask."
# The ends, and the borders of the usual vectors and tiles.
_PLACES = (-1, 0, 31, 32, 63, 64, 7, 8, 15, 16, 127, 128, 255, 256)
_MOST_PROBES = 48
# A change of this many allowances cannot be rounding, nor be absorbed by it.
_CLEAR = 8.0
# A region is at most this share of the output, and keeps this share of its bad elements on other values.
_REGION, _KEPT = 0.7, 0.9

# Elements are taken for misplaced if this share of them is off by half of a typical value.
_MISPLACED = 0.3
_ROW = 4

Shuffle = Callable[[Any], Any]
_SHUFFLES: dict[str, Shuffle] = {
    "with its last two axes swapped": lambda x: x.swapaxes(-1, -2).reshape(x.shape),
    "in column-major order": lambda x: x.reshape(x.shape[:-2] + x.shape[:-3:-1]).swapaxes(-1, -2),
    "with each pair of neighbours swapped": lambda x: x.reshape(-1, 2)[:, ::-1].reshape(x.shape),
    "with its halves interleaved": lambda x: (
        x.reshape(-1, 2, x.shape[-1] // 2).swapaxes(1, 2).reshape(x.shape)
    ),
    "with its even and odd columns parted": lambda x: (
        x.reshape(-1, x.shape[-1] // 2, 2).swapaxes(1, 2).reshape(x.shape)
    ),
    "with its halves swapped": lambda x: x.reshape(-1, 2, x.shape[-1] // 2)[:, ::-1].reshape(x.shape),
    "with its last axis reversed": lambda x: x[..., ::-1],
    "with its last two axes reversed": lambda x: x[..., ::-1, ::-1],
    "with its nibbles swapped": lambda x: x << 4 | x >> 4,
}


def _layout(evidence: str) -> Diagnosis:
    return Diagnosis(cause=Cause.WRONG_LAYOUT, evidence=evidence, fix=_LAYOUT_FIX)


def _shuffled(values: Any) -> Iterator[tuple[str, Shuffle]]:
    """The shuffles that apply to an array and change it."""
    for how, shuffle in _SHUFFLES.items():
        if "nibbles" not in how or values.itemsize == 1:
            try:
                if not np.array_equal(shuffle(values), values):
                    yield how, shuffle
            except (ValueError, IndexError):
                continue


def strides(case: Case) -> Diagnosis | None:
    odd = {name: editing.plain_copy(a) for name, a in arrays_of(case.call).items() if not editing.is_plain(a)}
    other = case.rerun(editing.replaced(case.call, odd)) if odd and case.bad.any() else None
    if other is not None and other.passes:
        return _layout(f"the kernel passes on a contiguous copy of {' and '.join(odd)}.")
    return None


def shuffles(case: Case) -> Iterator[Hypothesis]:
    """Misplaced elements are far off, so these are tried only where a fair share is."""
    if 8 * (case.ratios > 2).sum() < len(case.got):
        return
    format, truth = case.allowance.format, case.truth.reshape(case.shape)
    codes = format._encode(truth) if not format.is_float and format.bits == 8 else truth
    for how, shuffle in _shuffled(codes):
        moved = shuffle(codes) if codes is truth else format.decode(shuffle(codes))
        evidence = f"the kernel gives the right {case.expected.name} {how}."
        yield Hypothesis(_layout(evidence), moved.reshape(-1), spread=_spread_of(case, moved))
    for name, array in arrays_of(case.call).items():
        for how, shuffle in _shuffled(_arrays.as_array(array).bits):
            copy = editing.plain_copy(array)
            bits = _arrays.as_array(copy).bits
            if not bits.flags.writeable or not getattr(copy, "is_cpu", True):
                break
            bits[...] = shuffle(bits).copy()
            if (outputs := case.outputs_on(editing.replaced(case.call, {name: copy}))) is not None:
                evidence = f"giving the reference {name} {how} reproduces the kernel's output."
                yield Hypothesis(_layout(evidence), outputs[1], spread=_spread_of(case, outputs[1]))
    order = np.argsort(case.truth)
    ranked = np.empty_like(case.truth)
    ranked[np.argsort(case.got)] = case.truth[order]
    if len(np.unique(case.truth)) >= 16 and np.array_equal(np.isfinite(ranked), np.isfinite(case.got)):
        same = np.mean(case.allowance.nearest(ranked) == case.got) > _KEPT
        far = np.median(np.abs(case.got - case.truth)[case.bad]) > 0.1 * np.median(np.abs(case.truth))
        evidence = f"{case.expected.name} holds the right values, in another order."
        yield Hypothesis(_layout(evidence), ranked if same and far else None, 0.2, _spread_of(case, ranked))


def _spread_of(case: Case, prediction: Floats) -> Floats:
    """An element that holds another's value may have that one's error: allow the largest of its size."""
    sigma = case.allowance.sigma
    typical = np.median(sigma) + np.abs(prediction.reshape(-1)) * np.nanmedian(sigma / np.abs(case.truth))
    return np.nan_to_num(np.maximum(typical / sigma, 1), nan=1, posinf=1)


def _pushed(axis: int, place: int, sign: int, x: Floats) -> Floats:
    finite = np.abs(x[np.isfinite(x)])
    size = 4 * (finite.max(initial=0) or 1.0)
    pushed = x.copy()
    part = np.moveaxis(pushed, axis, 0)[place : place + 1 or None]
    part[...] = sign * size * np.random.default_rng(0).uniform(0.5, 1, part.shape)
    return pushed


def _probes(case: Case) -> list[tuple[str, int, int]]:
    arrays = editing.float_arguments(case.call)
    probes = [
        (name, axis, place % length)
        for place in _PLACES
        for name, array in arrays.items()
        for axis, length in enumerate(array.shape)
        if place < length and length > 1
    ]
    return list(dict.fromkeys(probes))[: min(_MOST_PROBES, case.replays // 4 + 6)]


class _Response(NamedTuple):
    """What pushing one slice of an input did to the bad elements."""

    matters: Mask
    ignored: Mask
    leaked: Mask

    def share(self) -> float:
        return float(self.ignored.sum() / max(self.matters.sum(), 1))


def _response(case: Case, name: str, axis: int, place: int) -> _Response:
    unmoved = case.bad & np.isfinite(case.got)
    matters, leaked = np.zeros_like(unmoved), np.zeros_like(unmoved)
    for sign in (1, -1):
        outputs = case.outputs_on(case.edit(functools.partial(_pushed, axis, place, sign), [name]))
        if outputs is None:
            break
        got, truth = outputs
        unmoved &= got == case.got
        matters |= case.bad & (np.abs(truth - case.truth) > _CLEAR * case.allowed)
        leaked |= case.bad & (truth == case.truth) & (np.abs(got - case.got) > _CLEAR * case.allowed)
        if not unmoved.any():
            break
    return _Response(matters, matters & unmoved, leaked)


def _in_whole_rows(case: Case, response: _Response) -> bool:
    """A few elements stay put by chance, but not a whole row of them."""
    length = (case.shape or (1,))[-1]
    ignored, matters = (mask.reshape(-1, length).sum(1) for mask in (response.ignored, response.matters))
    return bool(((ignored >= _ROW) & (ignored == matters)).any())


def dependencies(case: Case) -> tuple[Diagnosis | None, Diagnosis | None]:
    """Push one slice of an input. Gives the findings that it is ignored, and that it leaks."""
    leak, error = None, np.abs(case.got - case.truth)
    misplaced = (
        case.bad.mean() > _MISPLACED and np.nanmedian(error[case.bad]) > np.nanmedian(np.abs(case.truth)) / 2
    )
    for name, axis, place in _probes(case):
        where, response = f"index {place} on axis {axis} of {name}", _response(case, name, axis, place)
        ignored = response.share() >= _KEPT or _in_whole_rows(case, response)
        if ignored and misplaced and response.leaked.any():
            return _layout(f"changing {where} moves other elements than those that depend on it."), None
        if leak is None and response.leaked.any():
            evidence = f"changing {where} moves {response.leaked.sum():,} elements that do not depend on it."
            leak = Diagnosis(cause=Cause.WRONG_REGION, evidence=evidence, fix=_REGION_FIX)
        if not ignored:
            continue
        length = arrays_of(case.call)[name].shape[axis]
        controls = {0, length // 3, length // 2} - {place}
        if length > _ROW and all(_response(case, name, axis, other).share() >= _KEPT for other in controls):
            evidence = (
                f"the answer depends on all of axis {axis} of {name} in a way "
                "that the kernel's output does not."
            )
            return Diagnosis(
                cause=Cause.WRONG_FORMULA, evidence=evidence, fix="add the term that is missing."
            ), None
        evidence = (
            f"the kernel ignores {where}: changing it should move {response.ignored.sum():,} of the bad "
            "elements, and moves none of them."
        )
        return Diagnosis(cause=Cause.WRONG_REGION, evidence=evidence, fix=_REGION_FIX), leak
    return None, leak


def _extent(mask: Mask) -> Mask:
    """The smallest product of index sets that holds the mask."""
    extent = np.ones_like(mask)
    for axis in range(mask.ndim):
        extent &= mask.any(tuple(a for a in range(mask.ndim) if a != axis), keepdims=True)
    return extent


def fixed_region(case: Case) -> Diagnosis | None:
    """Whether the bad elements stay where they are when the values move."""
    if not 0 < case.bad.mean() <= _REGION:
        return None
    rng, bad = np.random.default_rng(0), case.bad.reshape(case.shape)
    for _ in range(3):
        other = case.rerun(case.edit(lambda x: rng.permutation(x.reshape(-1)).reshape(x.shape)))
        if other is None or not other.bad.any():
            continue
        again = other.bad.reshape(case.shape)
        region = bad if (again & bad).sum() >= _KEPT * again.sum() else _extent(bad)
        if region.mean() > _REGION or (again & region).sum() < _KEPT * again.sum():
            return None
        spans = ", ".join(f"{i.min()}:{i.max() + 1}" for i in np.nonzero(bad))
        evidence = (
            f"the bad elements lie within [{spans}], and stay in their places "
            "when the inputs' values are shuffled."
        )
        return Diagnosis(cause=Cause.WRONG_REGION, evidence=evidence, fix=_REGION_FIX)
    return None
