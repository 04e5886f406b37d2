"""wrong-layout: right arithmetic on elements in the wrong order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._budget.allowance import Floats
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.dependencies import dependencies
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._values import arrays, editing
from ulprit._values.calls import Call, arrays_of

_FIX = "index with the arguments' strides and the stated order, or make the arguments contiguous first."
# Elements are taken for misplaced if this share of them is off by half of a typical value.
_MISPLACED = 0.3
# Sorting matches any values that are alike in distribution, so it takes this many, and this share equal.
_DISTINCT, _EQUAL, _SORTED = 16, 0.9, 0.2
# Two changes of the output are the same if they differ by less than this share.
_ALIKE = 0.1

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
}


def _nibbles(order: tuple[int, ...], bits: Any) -> Any:
    if 2 * bits.itemsize != len(order):
        raise ValueError
    return functools.reduce(
        np.bitwise_or, ((bits >> 4 * old & 15) << 4 * new for new, old in enumerate(order))
    )


_PACKINGS: dict[str, Shuffle] = {
    "with its nibbles swapped": functools.partial(_nibbles, (1, 0)),
    "with the nibbles of each byte swapped": functools.partial(_nibbles, (1, 0, 3, 2, 5, 4, 7, 6)),
    "with the nibbles of each word in reverse order": functools.partial(_nibbles, (7, 6, 5, 4, 3, 2, 1, 0)),
    "with its nibbles in the order 0 2 4 6 1 3 5 7": functools.partial(_nibbles, (0, 2, 4, 6, 1, 3, 5, 7)),
    "with its nibbles in the order 0 4 1 5 2 6 3 7": functools.partial(_nibbles, (0, 4, 1, 5, 2, 6, 3, 7)),
}


def _shuffled(values: Any, shuffles: dict[str, Shuffle]) -> Iterator[tuple[str, Any]]:
    """The results of the shuffles that apply to an array and change it."""
    for how, shuffle in shuffles.items():
        try:
            moved = shuffle(values)
        except (ValueError, IndexError):
            continue
        if not np.array_equal(moved, values):
            yield how, moved


def _is_far_off(failure: FailedOutput) -> bool:
    """Misplaced elements are far off, so orders are tried only where a fair share is."""
    far = failure.got != failure.truth if failure.allowance.discrete else failure.ratios > 2
    return bool(8 * far.sum() >= len(far))


def _reordered(said: str, prediction: Floats | None, penalty: float = 0.0) -> Hypothesis:
    return Hypothesis(Cause.WRONG_LAYOUT, said, _FIX, prediction, None, penalty)


def of_the_output(failure: FailedOutput) -> Iterator[Hypothesis]:
    if not _is_far_off(failure):
        return
    format, truth = failure.allowance.format, failure.unchanged.reshape(failure.shape)
    for how, moved in _shuffled(truth, _SHUFFLES):
        yield _reordered(f"storing the right {failure.named()} {how}", moved.reshape(-1))
    if not format.is_float and format.bits in (8, 32):
        for how, moved in _shuffled(format._encode(truth), _PACKINGS):
            yield _reordered(f"packing the right {failure.named()} {how}", format.decode(moved).reshape(-1))
    ranked = np.empty_like(failure.truth)
    ranked[np.argsort(failure.got)] = np.sort(failure.truth)
    if (
        len(np.unique(ranked)) >= _DISTINCT
        and np.mean(failure.allowance.nearest(ranked) == failure.got) > _EQUAL
    ):
        error = np.median(np.abs(failure.got - failure.truth)[failure.got != failure.truth])
        if error > 0.1 * np.median(np.abs(failure.truth)):
            yield _reordered(
                f"putting the right values of {failure.named()} in another order", ranked, _SORTED
            )


def of_the_arguments(failure: FailedOutput) -> Iterator[Hypothesis]:
    # Swapped nibbles in a weight look like swapped neighbours in what it multiplies, and are likelier.
    packed_first = sorted(
        arrays_of(failure.call).items(), key=lambda item: editing.format_of(item[1]).is_float
    )
    for name, array in packed_first if _is_far_off(failure) else ():
        given = arrays.as_array(array)
        orders = list(_shuffled(given.bits, _SHUFFLES if given.format.is_float else _PACKINGS | _SHUFFLES))
        if isinstance(array, Tensor) and not array.is_contiguous():
            with contextlib.suppress(RuntimeError):
                dense = array.as_strided(array.shape, torch.empty(array.shape, device="meta").stride())
                orders.insert(0, ("read as if it were contiguous", arrays.as_array(dense).bits))
        for how, moved in orders:
            copy = arrays.to_torch(given._replace(bits=moved))
            copy = (
                copy.to(array.device).requires_grad_(array.requires_grad)
                if isinstance(array, Tensor)
                else copy
            )
            result = failure.truth_on(editing.replaced(failure.call, {name: copy}))
            yield _reordered(f"giving the reference {failure.named(name)} {how}", result)


def strides(failure: FailedOutput) -> Iterator[Diagnosis]:
    def plain(call: Call) -> dict[str, Any]:
        return {name: editing.plain_copy(a) for name, a in arrays_of(call).items() if not editing.is_plain(a)}

    whole, odd = failure.surroundings.call, plain(failure.surroundings.call)
    if not odd or not failure.bad.any():
        return
    kernel = failure.surroundings.kernel_within(editing.replaced(whole, odd))
    other = failure.rerun(editing.replaced(failure.call, plain(failure.call)), kernel)
    if other is not None and other.passes:
        evidence = f"the kernel passes on a contiguous copy of {failure.named(*odd)}."
        yield Diagnosis(cause=Cause.WRONG_LAYOUT, evidence=evidence, fix=_FIX)


def misplaced(failure: FailedOutput) -> Iterator[Diagnosis]:
    push = failure.once(dependencies).ignored
    if push is None or not push.leaked.any() or failure.bad.mean() <= _MISPLACED:
        return
    error, size = (np.nan_to_num(np.abs(x)) for x in (failure.got - failure.truth, failure.truth))
    if np.median(error[failure.bad]) > np.median(size) / 2:
        evidence = f"changing {push.where(failure)} moves other elements than those that depend on it."
        yield Diagnosis(cause=Cause.WRONG_LAYOUT, evidence=evidence, fix=_FIX)


def _with_one_slice(array: Any, axis: int, place: int | None) -> Any:
    """The first slice all along the axis, and the last one in this place."""
    values = editing.values_of(array)
    picks = np.where(np.arange(values.shape[axis]) == place, -1, 0)
    return editing.with_values(array, values.take(picks, axis))


def _read_as(failure: FailedOutput, name: str, axis: int) -> tuple[int, int] | None:
    """A place on the axis, and another one at which the reference gives what the kernel gives for it."""
    array = arrays_of(failure.call)[name]

    def call(place: int | None) -> Call:
        return editing.replaced(failure.call, {name: _with_one_slice(array, axis, place)})

    even, length = failure.rerun(call(None)), array.shape[axis]
    if even is None or not even.passes:
        return None
    for place in dict.fromkeys((1, length // 2 - 1, length - 2)):
        outputs = failure.outputs_on(call(place))
        if outputs is None:
            return None
        got, near = outputs[0], _ALIKE * np.linalg.norm(outputs[0] - even.got)
        if near > 0 and np.linalg.norm(got - outputs[1]) > near / _ALIKE / 2:
            truths = ((other, failure.truth_on(call(other))) for other in range(length))
            alike = (
                other for other, truth in truths if truth is not None and np.linalg.norm(got - truth) < near
            )
            return next(((place, other) for other in alike), None)
    return None


def permuted(failure: FailedOutput) -> Iterator[Diagnosis]:
    """Any other order along one axis, such as a swizzle or a packing for one instruction."""
    for name, array in arrays_of(failure.call).items() if failure.bad.mean() > _MISPLACED else ():
        format = editing.format_of(array)
        # Wide integers are lengths and offsets, which may not be reordered.
        for axis in range(len(array.shape))[::-1] if format.is_float or format.bits == 8 else ():
            if array.shape[axis] > 2 and not format.packed and (found := _read_as(failure, name, axis)):
                evidence = (
                    f"a change at {failure.slice_of(name, axis, found[0])} does to the kernel what one at "
                    f"{failure.slice_of(name, axis, found[1]).partition(' on ')[0]} does to the reference."
                )
                yield Diagnosis(cause=Cause.WRONG_LAYOUT, evidence=evidence, fix=_FIX)


EXPERIMENTS = [
    Experiment(Rank.EDIT, of_the_output),
    Experiment(Rank.EDIT, of_the_arguments),
    Experiment(Rank.STRIDES, strides),
    Experiment(Rank.MISPLACED, misplaced),
    Experiment(Rank.PERMUTED, permuted),
]
