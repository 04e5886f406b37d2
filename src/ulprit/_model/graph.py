"""A model's forward pass as steps between buffers, and the places in it that a dump can stand for.

This is coarser than a tape: it holds no copy of a weight and opens no op. Any part of it can be run again,
and that run is the reference which is put on a tape.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.sites import SourceLine
from ulprit._values import arrays
from ulprit.formats import Format


@dataclass(eq=False)
class ModuleCall:
    """Times count steps, entries and exits together."""

    path: str
    number: int
    """1 for the module's first call."""
    parent: "ModuleCall | None"
    start: int
    end: float = math.inf

    @property
    def name(self) -> str:
        return self.path if self.number == 1 else f"{self.path} #{self.number}"

    def holds(self, time: int) -> bool:
        return self.start <= time <= self.end


@dataclass(eq=False)
class Buffer:
    """What one storage holds between two writes."""

    size: int
    """In bytes."""
    device: torch.device
    step: "Step | None" = None
    held: Tensor | None = None
    """A tensor on it, if no step made it."""
    name: str | None = None
    """Of the parameter, buffer or argument that it is."""
    is_parameter: bool = False
    varies: bool = False
    """Whether it depends on weights or float arguments, unlike a mask or a table of sines."""

    @property
    def time(self) -> int:
        return self.step.time if self.step else -1


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's storage, as a vector."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    tensor = torch._neg_view(tensor) if tensor.is_neg() else tensor
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    is_whole = tensor.shape == (size,) and tensor.is_contiguous()
    return tensor if is_whole else tensor.as_strided((size,), (1,), 0)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    flips: tuple[bool, bool] = (False, False)
    """Whether it is lazily conjugated, and negated."""

    @classmethod
    def of(cls, buffer: Buffer, x: Tensor) -> "View":
        return cls(buffer, x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()), _flips(x))

    @property
    def format(self) -> Format:
        return arrays.describe(self.dtype)[0]

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """As `as_strided` takes it."""
        return self.shape, self.stride, self.offset

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> bool:
        """Whether it is expanded."""
        return any(n > 1 and not step for n, step in zip(self.shape, self.stride, strict=True))

    def on(self, base: Tensor) -> Tensor:
        """`base` is any tensor on a storage that stands for the buffer."""
        if View.of(self.buffer, base) == self:
            return base
        if base.dtype != self.dtype or any(_flips(base)):
            base = whole(base).view(self.dtype)
        view = base.as_strided(*self.layout)
        view = view.conj() if self.flips[0] else view
        return torch._neg_view(view) if self.flips[1] else view


def _flips(x: Tensor) -> tuple[bool, bool]:
    return x.is_conj(), x.is_neg()


@dataclass(eq=False)
class Step:
    """One op, or one whole call of a module whose path depends on its values."""

    time: int
    call: ModuleCall
    """The innermost that it is part of."""
    line: SourceLine | None
    run: Callable[[list[Tensor]], list[Tensor]]
    """From a tensor for each of `reads`, to its results."""
    reads: list[View]
    copies: bool = False
    """It only moves or casts values."""
    is_module: bool = False
    makes: dict[int, Buffer] = field(default_factory=dict)
    """By their place among the results."""
    changes: dict[Buffer, Buffer] = field(default_factory=dict)
    """For each buffer that it writes to, what that becomes."""


class Role(Enum):
    """In the order in which places are preferred, where several hold the same values."""

    OUTPUT = auto()
    INPUT = auto()
    RESULT = auto()
    """Of the whole model."""
    INTERMEDIATE = auto()


@dataclass(eq=False, frozen=True)
class Place:
    name: str
    role: Role
    view: View
    time: int
    call: ModuleCall


@dataclass
class Graph:
    steps: list[Step]
    places: list[Place]
    """In the order of execution."""
    calls: list[ModuleCall]
    paths: list[str]
    """Of all the model's modules, also those that are not called."""
    tables: set[int]
    """How many rows its embedding tables have."""

    @property
    def results(self) -> list[Place]:
        return [place for place in self.places if place.role is Role.RESULT]


def place_name(owner: str, role: Role, key: tuple[Any, ...], first: bool) -> str:
    """A module's first tensor goes by the module's name, and the others by their keys as well."""
    keys = "".join(f"[{part}]" for part in key)
    if role is Role.RESULT:
        return keys[1:].replace("]", "", 1) if key and isinstance(key[0], str) else "output" + keys
    return owner + ".input" * (role is Role.INPUT) + keys * (not first)
