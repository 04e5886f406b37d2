"""One op that has run, with the values that it read, and how to cut it into parts that stand alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ulprit._aten import fused, ops
from ulprit._aten.rules import Arguments, Axes, Rule
from ulprit._aten.schemas import Schema, each, substitute
from ulprit._audit.results import Example
from ulprit._values import arrays
from ulprit.formats import Format

_NAMES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
FLOATS = frozenset({torch.complex64, torch.complex128, *(getattr(torch, name) for name in _NAMES.split())})
# The arguments, by their names in the schemas, that an example of a pointwise op shows.
_OPERANDS = "grad_output self src other scalar exponent tensor1 tensor2 end tensors1 min max"


def format_of(tensor: Tensor) -> Format:
    return arrays.describe(tensor.dtype)[0]


def widen(value: Any) -> Any:
    """An argument of the float64 run, which is made on the host."""
    if isinstance(value, Tensor):
        # In two steps, because MPS has no float64.
        return value.cpu().to(widen(value.dtype))
    if isinstance(value, torch.dtype) and value in FLOATS:
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


@dataclass
class Execution:
    """`arguments` hold what the op read, though it may have overwritten that since."""

    op: Schema
    name: str
    arguments: Arguments
    outputs: list[Tensor]
    listed: tuple[str, ...] = ()
    """For one item of a foreach op: the arguments that the op takes as lists."""
    corner: tuple[int, ...] = ()
    """For a part: where it begins in the whole result."""

    @property
    def rule(self) -> Rule:
        return ops.rule(self.name)

    @property
    def first_read(self) -> int:
        """The place of the first argument that the op reads. A copy only writes to `self`."""
        return int(self.rule.cast and self.rule.overwrites)

    @cached_property
    def inputs(self) -> list[Tensor]:
        read = [value for name, value in self.arguments.items() if name not in self.op.outs]
        return [t for t in each(Tensor, read[self.first_read :]) if t.dtype in FLOATS and t.numel()]

    @property
    def operands(self) -> list[Any]:
        return list(self.arguments.values())

    @property
    def pointwise(self) -> bool:
        each_item = self.op.name.startswith(ops.FOREACH) and not self.op.rule.reduces
        return self.op.pointwise or self.rule.cast or each_item

    @property
    def floats(self) -> list[int]:
        """Which of the outputs hold floats."""
        outputs = self.outputs[: self.rule.defined]
        return [number for number, t in enumerate(outputs) if t.dtype in FLOATS and t.numel()]

    def example(self, index: tuple[int, ...], got: Tensor, exact: Tensor | None) -> Example:
        """`got` and `exact` are float64 values of one of the outputs."""
        operands = [v for k, v in self.arguments.items() if k in _OPERANDS.split()] if self.pointwise else []
        inputs = (
            [
                float(v.expand(got.shape)[index] if isinstance(v, Tensor) else v)
                for v in operands[self.first_read :]
                if isinstance(v, (int, float)) or (isinstance(v, Tensor) and not v.is_complex())
            ]
            if not self.outputs[0].is_complex()
            else []
        )
        return Example(
            index=self.whole_index(index),
            got=float(got[index]),
            exact=None if exact is None else float(exact[index]),
            inputs=tuple(inputs),
        )

    def results(self, arguments: Arguments) -> list[Tensor]:
        return self.op.results(arguments | {name: [arguments[name]] for name in self.listed})

    def exact(self) -> list[Tensor]:
        if self.rule.cast:
            source = self.arguments["src" if self.first_read else "self"]
            source = source.real if source.is_complex() and not self.outputs[0].is_complex() else source
            return [source.cpu().to(widen(self.outputs[0].dtype)).expand(self.outputs[0].shape)]
        arguments = {name: substitute(widen, value) for name, value in self.arguments.items()}
        if self.rule.given_draws:
            return self.rule.given_draws(arguments, self.outputs)
        if not self.op.on_host and (formula := fused.find(self.op, arguments)):
            return list(each(Tensor, formula(arguments)))
        if arguments.get("half_to_float"):
            arguments["half_to_float"] = False
        if "dtype" in arguments:
            arguments["dtype"] = widen(self.outputs[0].dtype)
        return self.results(arguments)

    def parts(self, limit: int) -> Iterator["Execution"]:
        """Parts of at most `limit` elements each, as far as the op can be cut."""
        halves = self._halves(limit)
        if halves is None:
            yield self
        else:
            for half in halves[1:]:
                yield from half.parts(limit)

    def around(self, index: tuple[int, ...], limit: int) -> "Execution":
        """The one of `parts` that holds this element of the whole result."""
        halves = self._halves(limit)
        if halves is None:
            return self
        axis, first, second = halves
        return (second if index[axis] >= second.corner[axis] else first).around(index, limit)

    def whole_index(self, index: tuple[int, ...]) -> tuple[int, ...]:
        corner = self.corner + (0,) * len(index)
        return tuple(int(i) + start for i, start in zip(index, corner, strict=False))

    @property
    def size(self) -> int:
        return sum(t.numel() for t in (*self.inputs, *self.outputs))

    def _axes(self) -> Axes:
        if not self.op.builtin or self.op.outs:
            return {}
        rank = self.outputs[0].ndim
        if self.pointwise:
            return {name: tuple(range(rank)) for name, v in self.arguments.items() if isinstance(v, Tensor)}
        return self.rule.axes(self.arguments, rank) if self.rule.axes else {}

    def _halves(self, limit: int) -> tuple[int, "Execution", "Execution"] | None:
        if self.size <= limit:
            return None
        axes, shape = self._axes(), self.outputs[0].shape
        free = {
            axis for followed in axes.values() for axis in followed if axis is not None and shape[axis] > 1
        }
        # Cutting does not shrink what every part needs whole, such as a convolution's weight.
        shared = sum(v.numel() for k, v in self.arguments.items() if isinstance(v, Tensor) and k not in axes)
        if not free or self.size <= 2 * shared:
            return None
        axis = min(free) if self.pointwise else max(sorted(free), key=shape.__getitem__)
        half = shape[axis] // 2
        return axis, self._cut(axes, axis, 0, half), self._cut(axes, axis, half, shape[axis] - half)

    def _cut(self, axes: Axes, axis: int, start: int, length: int) -> "Execution":
        arguments = dict(self.arguments)
        for name, followed in axes.items():
            tensor = arguments[name]
            # Axes line up from the right, as in broadcasting.
            own = followed.index(axis) - len(followed) + tensor.ndim if axis in followed else -1
            if own >= 0 and tensor.shape[own] > 1:
                arguments[name] = tensor.narrow(own, start, length)
        corner = list(self.corner or [0] * self.outputs[0].ndim)
        corner[axis] += start
        outputs = [output.narrow(axis, start, length) for output in self.outputs[: self.rule.defined]]
        return Execution(self.op, self.name, arguments, outputs, self.listed, tuple(corner))


def steps(op: Schema, arguments: Arguments, outputs: list[Tensor]) -> list[Execution]:
    """One step, or for a foreach op or a fused optimizer one for each tensor."""
    fused = op.rule.optimizer and bool(op.written)
    if not (fused or op.name.startswith(ops.FOREACH)):
        return [Execution(op, op.name, arguments, outputs)]
    listed = tuple(name for name, value in arguments.items() if isinstance(value, list) and value)
    count, made = len(arguments[listed[0]]), []
    for i in range(count):
        own = arguments | {name: arguments[name][i] for name in listed}
        # Some take their scalars as one tensor with an element for each item.
        if isinstance(own.get("scalars"), Tensor):
            own["scalars"] = own["scalars"][i : i + 1]
        made.append(Execution(op, op.name.removeprefix(ops.FOREACH), own, outputs[i::count], listed))
    return made
