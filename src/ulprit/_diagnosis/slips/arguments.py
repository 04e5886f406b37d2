"""An argument that is misread: a length or an index, a norm's weight, or two that are swapped."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ulprit._aten.schemas import each
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._values import editing, trees
from ulprit._values.calls import Call, arrays_of

_BLOCKS = (16, 8, 32, 64, 128, 4)
# Of two that fit alike, a change to one op says more.
_BROAD = 0.02
# More arguments than this have too many pairs, and are a model's weights.
_FEW = 8


def _to_block(block: int, up: bool, value: Any) -> Any:
    return (value + (block - 1) * up) // block * block


_READINGS: dict[str, Callable[[Any], Any]] = {
    "is off by one: adding 1 to it": lambda value: value + 1,
    "is off by one: taking 1 from it": lambda value: value - 1,
    **{
        f"is taken in whole blocks: rounding it {way} to a multiple of {block}": functools.partial(
            _to_block, block, way == "up"
        )
        for block in _BLOCKS
        for way in ("up", "down")
    },
}


def _bounds(failure: FailedOutput, value: int) -> bool:
    """Whether the number is a length in the reference, or meets its indices."""
    nodes = failure.program.nodes
    on_indices = (node for node in nodes if not all(ref.real for ref in node.outputs))
    numbers = {number for node in on_indices for number in each(int, list(node.arguments.values()))}
    return value in numbers or any(value in ref.shape for node in nodes for ref in node.inputs)


def _with_number(call: Call, key: int | str, value: int) -> Call:
    args, kwargs = call
    return (
        (args, kwargs | {key: value})
        if isinstance(key, str)
        else ((*args[:key], value, *args[key + 1 :]), kwargs)
    )


def whole_numbers(failure: FailedOutput) -> Iterator[Hypothesis]:
    fix = "use that argument as the reference does: check where it counts from, and the last, partial block."
    given: dict[Any, Any] = dict(enumerate(failure.call[0])) | failure.call[1]
    for key, value in given.items():
        if type(value) is int:
            bounds, name = _bounds(failure, value), failure.named(trees.label("argument", (key,)))
            cause = Cause.WRONG_REGION if bounds else Cause.WRONG_FORMULA
            for said, read in itertools.islice(_READINGS.items(), None if bounds else 2):
                if read(value) not in (0, value):
                    result = failure.truth_on(_with_number(failure.call, key, read(value)))
                    yield Hypothesis(cause, f"{name} {said}", fix, result, None, _BROAD)
    for name, array in arrays_of(failure.call).items():
        if editing.format_of(array).is_float or editing.format_of(array).bits < 32 or len(array.shape) > 2:
            continue
        values = editing.values_of(array)
        readings = {said: read(values) for said, read in _READINGS.items()}
        if values.ndim:
            readings["is not read: counting 0, 1, 2 and so on in its place"] = np.indices(values.shape)[-1]
        for said, read in readings.items():
            if read.any() and (read != values).any():
                call = editing.replaced(failure.call, {name: editing.with_values(array, read)})
                said = f"{failure.named(name)} {said}"
                yield Hypothesis(Cause.WRONG_REGION, said, fix, failure.truth_on(call), None, _BROAD)


def offset_weights(failure: FailedOutput) -> Iterator[Hypothesis]:
    fix = "check whether the norm's weight is stored as it is, or less one as in Gemma."
    vectors = [name for name, a in editing.float_arguments(failure.call).items() if len(a.shape) == 1]
    for name, step in itertools.product(vectors, (1, -1)):
        result = failure.truth_on(failure.edit(functools.partial(np.add, step), [name]))
        said = f"adding {step} to {failure.named(name)}"
        yield Hypothesis(Cause.WRONG_FORMULA, said, fix, result, None, _BROAD)


def swapped(failure: FailedOutput) -> Iterator[Hypothesis]:
    floats = editing.float_arguments(failure.call)
    for (one, a), (other, b) in itertools.combinations(floats.items(), 2) if len(floats) <= _FEW else ():
        if (a.shape, a.dtype) == (b.shape, b.dtype):
            result = failure.truth_on(editing.replaced(failure.call, {one: b, other: a}))
            said, fix = (
                f"swapping {failure.named(one, other)}",
                "take the arguments in the reference's order.",
            )
            yield Hypothesis(Cause.WRONG_FORMULA, said, fix, result, None, _BROAD)


EXPERIMENTS = [Experiment(Rank.EDIT, run) for run in (whole_numbers, offset_weights, swapped)]
