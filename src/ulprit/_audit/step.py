"""One op that has run, with the values that it read, and how to cut it into parts that stand alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.schemas import Arguments, each, substitute
from ulprit._aten.watch import Op
from ulprit._audit.results import Example
from ulprit._values import arrays
from ulprit.formats import Format


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NAMES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
FLOATS = frozenset({torch.complex64, torch.complex128, *(getattr(torch, name) for name in names(_NAMES))})
CASTS = frozenset({"_to_copy", "copy"})
SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax"})
FOREACH = "_foreach_"
FUSED_OPTIMIZERS = names("_fused_adam _fused_adamw _fused_sgd _fused_adagrad")

# For each argument that is cut, the axis of the result that each of its own axes follows, or None.
Axes = dict[str, tuple[int | None, ...]]
_AXES: dict[str, Axes] = {
    "mm": {"self": (0, None), "mat2": (None, 1)},
    "addmm": {"self": (0, 1), "mat1": (0, None), "mat2": (None, 1)},
    "bmm": {"self": (0, 1, None), "mat2": (0, None, 2)},
    "baddbmm": {"self": (0, 1, 2), "batch1": (0, 1, None), "batch2": (0, None, 2)},
    "embedding_dense_backward": {"grad_output": (1,)},
}
_OPERANDS = names("grad_output self src other scalar exponent tensor1 tensor2 end tensors1 min max")
_ALONG_DIM = SOFTMAXES | {"_softmax_backward_data", "_log_softmax_backward_data", "cumsum"}


def format_of(tensor: Tensor) -> Format:
    return arrays.describe(tensor.dtype)[0]


def widen(value: Any) -> Any:
    """An argument of the float64 run, which is made on the host."""
    if isinstance(value, Tensor):
        return value.to("cpu", widen(value.dtype))
    if isinstance(value, torch.dtype) and value in FLOATS:
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


@dataclass
class Step:
    """`arguments` hold what the op read, though it may have overwritten that since."""

    op: Op
    name: str
    arguments: Arguments
    outputs: list[Tensor]
    listed: tuple[str, ...] = ()
    """For one item of a foreach op: the arguments that the op takes as lists."""
    corner: tuple[int, ...] = ()
    """For a part: where it begins in the whole result."""

    @cached_property
    def inputs(self) -> list[Tensor]:
        read = [value for name, value in self.arguments.items() if name not in self.op.outs]
        return [t for t in each(Tensor, read[self.name == "copy" :]) if t.dtype in FLOATS and t.numel()]

    @property
    def operands(self) -> list[Any]:
        return list(self.arguments.values())

    @property
    def pointwise(self) -> bool:
        each_item = self.op.name.startswith(FOREACH) and self.name not in ("norm", "max", "powsum")
        return self.op.pointwise or self.name in CASTS or each_item

    @property
    def floats(self) -> list[int]:
        """Which of the outputs hold floats."""
        # The rest of what these give is a workspace, partly never written.
        outputs = self.outputs[:1] if self.name.endswith("ctc_loss") else self.outputs
        return [number for number, t in enumerate(outputs) if t.dtype in FLOATS and t.numel()]

    def example(self, index: tuple[int, ...], got: Tensor, exact: Tensor | None) -> Example:
        """`got` and `exact` are float64 values of one of the outputs."""
        operands = [v for k, v in self.arguments.items() if k in _OPERANDS] if self.pointwise else []
        inputs = (
            [
                float(v.expand(got.shape)[index] if isinstance(v, Tensor) else v)
                for v in operands[self.name == "copy" :]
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
        if self.name in CASTS:
            source = self.arguments["src" if self.name == "copy" else "self"]
            source = source.real if source.is_complex() and not self.outputs[0].is_complex() else source
            return [source.to("cpu", widen(self.outputs[0].dtype)).expand(self.outputs[0].shape)]
        arguments = {name: substitute(widen, value) for name, value in self.arguments.items()}
        if self.name == "native_dropout":
            kept = 1 - arguments["p"] * (arguments["train"] is not False)
            return [arguments["input"] * self.outputs[1].cpu() / (kept or 1), self.outputs[1]]
        if arguments.get("half_to_float"):
            arguments["half_to_float"] = False
        if "dtype" in arguments:
            arguments["dtype"] = widen(self.outputs[0].dtype)
        return self.results(arguments)

    def parts(self, limit: int) -> Iterator["Step"]:
        """Parts of at most `limit` elements each, as far as the op can be cut."""
        halves = self._halves(limit)
        if halves is None:
            yield self
        else:
            for half in halves[1:]:
                yield from half.parts(limit)

    def around(self, index: tuple[int, ...], limit: int) -> "Step":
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
        tensors = {name: v for name, v in self.arguments.items() if isinstance(v, Tensor)}
        every = tuple(range(self.outputs[0].ndim))
        if not self.op.builtin or self.op.outs:
            return {}
        if self.pointwise:
            return dict.fromkeys(tensors, every)
        if self.name == "convolution":
            return {"input": (0, *(None for _ in every[1:]))}
        if self.name in _ALONG_DIM and every:
            dim = self.arguments["dim"] % len(every)
            return dict.fromkeys(tensors, tuple(None if axis == dim else axis for axis in every))
        if self.name == "native_layer_norm":
            rows = len(every) - len(self.arguments["normalized_shape"])
            return {"input": tuple(axis if axis < rows else None for axis in every)}
        if self.name.startswith("_scaled_dot_product_flash_attention_for_cpu") and len(every) == 4:
            heads = 1 if tensors["query"].shape[1] == tensors["key"].shape[1] else None
            return {name: (0, heads, None, None)[: 3 if name == "logsumexp" else 4] for name in tensors}
        return _AXES.get(self.name, {})

    def _halves(self, limit: int) -> tuple[int, "Step", "Step"] | None:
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

    def _cut(self, axes: Axes, axis: int, start: int, length: int) -> "Step":
        arguments = dict(self.arguments)
        for name, followed in axes.items():
            tensor = arguments[name]
            # Axes line up from the right, as in broadcasting.
            own = followed.index(axis) - len(followed) + tensor.ndim if axis in followed else -1
            if own >= 0 and tensor.shape[own] > 1:
                arguments[name] = tensor.narrow(own, start, length)
        corner = list(self.corner or [0] * self.outputs[0].ndim)
        corner[axis] += start
        outputs = [output.narrow(axis, start, length) for output in self.outputs]
        return Step(self.op, self.name, arguments, outputs, self.listed, tuple(corner))


def steps(op: Op, arguments: Arguments, outputs: list[Tensor]) -> list[Step]:
    """One step, or for a foreach op or a fused optimizer one for each tensor."""
    fused = op.name in FUSED_OPTIMIZERS and bool(op.written)
    if not (fused or op.name.startswith(FOREACH)):
        return [Step(op, op.name, arguments, outputs)]
    listed = tuple(name for name, value in arguments.items() if isinstance(value, list) and value)
    count, made = len(arguments[listed[0]]), []
    for i in range(count):
        own = arguments | {name: arguments[name][i] for name in listed}
        # Some take their scalars as one tensor with an element for each item.
        if isinstance(own.get("scalars"), Tensor):
            own["scalars"] = own["scalars"][i : i + 1]
        made.append(Step(op, op.name.removeprefix(FOREACH), own, outputs[i::count], listed))
    return made
