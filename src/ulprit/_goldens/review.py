"""The review of a golden that was typed into a test."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._contract import Contract
from ulprit._diff import noise
from ulprit._diff.noise import Floats
from ulprit._errors import UnfollowableError, UsageError
from ulprit._goldens import subjects
from ulprit._readers import Hints, model
from ulprit._readers import text as text_reader
from ulprit._readers.text.numbers import Numbers
from ulprit._results import text
from ulprit._results.base import VerdictResult
from ulprit._results.verdict import Verdict
from ulprit._values import arrays
from ulprit._values.calls import as_call

Indices = tuple[tuple[int, ...], ...]
_LISTED = 8
# Tolerances that people write: 1, 2 or 5 times a power of ten.
_STEPS = (1, 2, 5)
_RTOLS = [0.0] + [float(f"{step}e{power}") for power in range(-16, 0) for step in _STEPS]


@dataclass(frozen=True, kw_only=True, repr=False)
class Review(VerdictResult):
    """`str(review)` is the message for people."""

    verdict: Verdict
    summary: str
    noise: Indices
    """The entries that hold rounding noise, where the answer cannot be told from zero."""
    wrong: Indices
    """With a reference: the entries further from its exact value than their digits and rounding explain."""
    fragile: Indices
    """With a tolerance: the entries at which an honest build can fail it."""
    rtol: float
    atol: float
    """With `rtol`, a sound tolerance: every honest output is within atol + rtol * |golden|."""
    notes: tuple[str, ...]

    _DERIVED = ("ok",)

    def __str__(self) -> str:
        return text.message(self._headline(), self.notes)


class _Typed(NamedTuple):
    values: Floats
    slack: Floats
    dtype: str | None


def _read(golden: Any) -> _Typed:
    if isinstance(golden, str):
        with model.naming("The golden"):
            tensor, *others = text_reader.read(golden.encode(errors="replace"), Hints()).tensors
        if others or not (tensor.printed and (tensor.printed.whole or "..." not in golden)):
            raise UsageError("The golden's text must show one tensor, with no values left out.")
        dtype = tensor.dtype
    else:
        try:
            array = arrays.as_array(golden if arrays.is_array(golden) else np.array(golden, np.float64))
        except (TypeError, ValueError) as error:
            raise UsageError(f"The golden must be an array, a list of numbers or text: {error}") from None
        # The shortest digits that give a value back are the ones that were typed.
        kind = {"float64": np.float64, "float16": np.float16}.get(array.format.name, np.float32)
        values = array.values()
        tensor = Numbers(1, (str(kind(value)) for value in values.flat)).tensor(
            "", values.shape, by_library=True
        )
        dtype = array.dtype_name if arrays.is_array(golden) else None
    assert tensor.printed is not None
    if tensor.load().complex or (dtype or "").startswith("complex"):
        raise UsageError("Review the real and imaginary parts of a complex golden one at a time.")
    if not math.prod(tensor.shape) or tensor.printed.scattered is not None:
        raise UsageError("The golden must give each of its values, and at least one.")
    return _Typed(tensor.load().values(), tensor.printed.slack, dtype)


def _derived(
    shape: tuple[int, ...], reference: Any, *call: Any, **options: Any
) -> tuple[Floats, Floats, str] | str:
    """The truth, how far from it an honest output can be, and its dtype; or why they are not known."""
    from ulprit._check import Standard

    given = as_call(*call)
    oracle = Standard.of(reference, given, **options).oracle(given)
    try:
        oracle.require_truth()
        outputs, allowances = oracle.numeric, oracle.basis.as_written.final
    except UnfollowableError as error:
        return f"the reference {error}"
    if len(outputs) != 1 or outputs[0].flat_shape != shape:
        shapes = ", ".join(text.shape_text(output.shape) for output in outputs) or "nothing"
        raise UsageError(
            f"The reference must give one array shaped {text.shape_text(shape)}, but gives {shapes}."
        )
    allowance = allowances[0]
    if allowance.format.name == "float64":
        return "float64 cannot be the truth for a float64 function"
    allowed = allowance.detail(arrays.as_array(allowance.truth))[1]
    return allowance.truth.reshape(shape), allowed.reshape(shape), allowance.format.name


def _rounded_up(value: float) -> float:
    if value <= 0:
        return 0.0
    power = math.floor(math.log10(value))
    return next(size for step in (*_STEPS, 10, 20) if (size := float(f"{step}e{power}")) >= value)


def _sound(size: Floats, needed: Floats) -> tuple[float, float]:
    """Of the (rtol, atol) that allow what is needed, the pair that allows least, by the geometric mean."""
    pairs = [(rtol, _rounded_up(float((needed - rtol * size).max(initial=0)))) for rtol in _RTOLS]
    tiny = np.finfo(np.float64).tiny
    return min(pairs, key=lambda pair: float(np.log(pair[1] + pair[0] * size + tiny).sum()))


def _indices(mask: NDArray[np.bool_]) -> Indices:
    return tuple(map(tuple, np.argwhere(mask).tolist()))


def _entries(indices: Indices) -> str:
    names = [str(index[0]) if len(index) == 1 else text.index_text(index) for index in indices[:_LISTED]]
    names += [f"{len(indices) - _LISTED:,} more"] * (len(indices) > _LISTED)
    return f"entry {names[0]}" if len(names) == 1 else f"entries {', '.join(names[:-1])} and {names[-1]}"


def review_golden(
    golden: Any,
    reference: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: object = None,
    rtol: float | None = None,
    atol: float | None = None,
    contract: Contract | None = None,
    seed: int = 0,
) -> Review:
    """Say which entries of a typed-in golden are rounding noise, and what tolerance is sound.

    `golden` is a list, an array or text. With a reference and its arguments the answer is derived, and wrong
    entries are found; without, it is estimated from `dtype` (the golden's own, or float32) and the scale.
    Give the test's `rtol` and `atol` to learn where an honest build can fail them. It raises for no verdict.
    """
    stated, typed = subjects.tolerance(rtol, atol), _read(golden)
    if reference is None and (len(args) or kwargs or contract):
        raise UsageError("args, kwargs and contract go with a reference.")
    values, size = typed.values, np.abs(typed.values)
    found = (
        None
        if reference is None
        else _derived(values.shape, reference, args, kwargs, contract=contract, seed=seed)
    )
    notes = []
    with np.errstate(invalid="ignore"):
        if isinstance(found, tuple):
            truth, allowed, name = found
            same = (values == truth) | (np.isnan(values) & np.isnan(truth))
            same |= np.isinf(values) & (formats.get(name).round(truth) == values)
            distance = np.where(same, 0, np.abs(values - truth))
            wrong = ~(distance <= typed.slack + allowed) | (~same & ~np.isfinite(values))
            around_zero = (np.abs(truth) <= allowed) & np.isfinite(allowed) & ~wrong
            # The tolerance must still hold once the noise is replaced by zeros.
            needed = (
                np.maximum(np.where(wrong, typed.slack, distance), np.where(around_zero, np.abs(truth), 0))
                + allowed
            )
        else:
            format = formats.get(dtype or typed.dtype or "float32")
            bound = noise.estimate(format, noise.scale(values.ravel())).near
            wrong, around_zero = np.zeros(values.shape, bool), (size <= bound.atol) & format.is_float
            needed = typed.slack + bound.allowed(size)
            notes.append(
                f"With no budget from a reference, this is an estimate from {format} and the golden's scale."
            )
        judged = np.isfinite(values) & np.isfinite(needed)
        fragile = _indices(judged & (needed > stated[1] + stated[0] * size)) if stated else ()
    sound = _sound(size[judged], needed[judged])
    noisy, mistaken = _indices(around_zero & (values != 0)), _indices(wrong)
    notes.insert(0, f"A sound tolerance is rtol={sound[0]:g}, atol={sound[1]:g}.")
    if noisy:
        notes.insert(
            0, f"Noise around zero: {_entries(noisy)}. Another build may give any sign there; write 0."
        )
    if isinstance(found, tuple) and (unbounded := _indices(np.isinf(allowed))):
        found = f"nothing bounds the rounding of {_entries(unbounded)}"
    if mistaken:
        verdict, summary = Verdict.BUG, f"the golden is not the reference's answer at {_entries(mistaken)}"
        notes.insert(
            0, f"At {_entries(mistaken[:1])} it has {values[mistaken[0]]:.9g} for {truth[mistaken[0]]:.9g}."
        )
    elif isinstance(found, str):
        verdict, summary = Verdict.INCONCLUSIVE, found
    elif stated and fragile:
        verdict = Verdict.BUG
        summary = f"an honest build can fail rtol={stated[0]:g}, atol={stated[1]:g} at {_entries(fragile)}"
    else:
        verdict, summary = (
            Verdict.ROUNDING,
            f"the golden is usable with {'its' if stated else 'a sound'} tolerance",
        )
    return Review(
        verdict=verdict,
        summary=summary,
        noise=noisy,
        wrong=mistaken,
        fragile=fragile,
        rtol=sound[0],
        atol=sound[1],
        notes=tuple(notes),
    )
