"""Some steps of a run as a function of their inputs, which can be run again on either run's values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ulprit._aten import trace
from ulprit._drift.runs import RecordedOp, Run, Source, Value
from ulprit._values import arrays


def to_tensor(run: Run, value: Value) -> Tensor:
    """Laid out as it was recorded, because a kernel's order of additions follows the strides."""
    array, axes = run.array(value), value.axes
    if 0 in value.shape:
        return arrays.to_torch(array)
    order = [*axes, *(d for d in range(array.bits.ndim) if d not in axes)]
    bits = array.bits.transpose(order)[
        (slice(None),) * len(axes) + (slice(1),) * (len(value.shape) - len(axes))
    ]
    strides = [p if n > 1 else s for n, p, s in zip(value.shape, value.packing, value.strides, strict=True)]
    return arrays.to_torch(array._replace(bits=np.asarray(bits))).as_strided(value.shape, strides)


def _view(tensor: Tensor, whole: Value, part: Value) -> Tensor:
    if (part.shape, part.steps, part.offset) == (whole.shape, whole.steps, whole.offset):
        return tensor
    axes = whole.axes
    flat = tensor.permute([*axes, *(d for d in range(tensor.ndim) if d not in axes)]).contiguous()
    return flat.as_strided(part.shape, part.strides, flat.storage_offset() + part.offset - whole.offset)


def outputs_of(step: RecordedOp) -> list[Value]:
    """The step's outputs as a later step would read them."""
    return [
        Value(v.dtype, v.shape, v.strides, v.offset, v.digest, (step.number, index))
        for index, v in enumerate(step.outputs)
    ]


@dataclass
class Expression:
    """`shared` tells the steps that the other run has too. They are its inputs, and are not run."""

    run: Run
    results: list[Value]
    shared: Callable[[int], bool] = lambda _: False
    steps: dict[int, RecordedOp] = field(default_factory=dict)

    def _link(self, value: Value) -> Source | None:
        if value.digest is None or value.source is None:
            return None
        whole = self.run.output(value.source)
        same = (value.dtype, value.shape, value.strides, value.offset, value.digest)
        exact = same == (whole.dtype, whole.shape, whole.strides, whole.offset, whole.digest)
        return value.source if exact or value.lies_in(whole) else None

    def grow(self, values: Iterable[Value], limit: int) -> None:
        """Take in the steps behind these values, back to the shared ones."""
        waiting = list(values)
        while waiting and len(self.steps) < limit:
            source = self._link(waiting.pop(0))
            if source is None or source[0] in self.steps or self.shared(source[0]):
                continue
            step = self.run.steps[source[0]]
            if step.replayable:
                self.steps[step.number] = step
                waiting += step.inputs

    def _leaf(self, value: Value) -> Source | Value | None:
        source = self._link(value)
        if source is not None and source[0] in self.steps:
            return None
        return source if source is not None and self.shared(source[0]) else value

    @property
    def ordered(self) -> list[RecordedOp]:
        return [self.steps[number] for number in sorted(self.steps)]

    @property
    def leaves(self) -> dict[Source | Value, Value]:
        """An output of a shared step is keyed by its source; any other input stands for itself."""
        read = [value for step in self.ordered for value in step.inputs] + self.results
        keys = (key for key in map(self._leaf, read) if key is not None)
        return {key: key if isinstance(key, Value) else self.run.output(key) for key in keys}

    def tensors(self) -> list[Tensor]:
        return [to_tensor(self.run, value) for value in self.leaves.values()]

    def recorded(self) -> list[arrays.Array]:
        return [self.run.array(value) for value in self.results]

    def frozen(self) -> "Expression":
        """A copy that stays as it is while more steps are paired."""
        shared = frozenset(key[0] for key in self.leaves if isinstance(key, tuple))
        return Expression(self.run, self.results, shared.__contains__, dict(self.steps))

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        known = dict(zip(self.leaves, tensors, strict=True))

        def read(value: Value) -> Tensor:
            if self._leaf(value) is value:
                return known[value]
            assert value.source is not None
            return _view(known[value.source], self.run.output(value.source), value)

        for step in self.ordered:
            results = trace.replay(step.op, step.arguments, step.written, [read(v) for v in step.inputs])
            known |= {(step.number, index): result for index, result in enumerate(results)}
        return [read(value) for value in self.results]


def single(run: Run, step: RecordedOp, results: list[Value]) -> Expression:
    return Expression(run, results, steps={step.number: step})
