"""A recorded reference: storages, views of them, and the ops between them. Views need no op."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ulprit._aten import ops
from ulprit._aten.ops import Kind, Rule
from ulprit._aten.rules import Arguments, is_real
from ulprit._aten.schemas import each, invoke, returned, substitute
from ulprit._errors import UnfollowableError
from ulprit._tape import backend, rounding
from ulprit._values import arrays
from ulprit.formats import Format

CAST = "cast"
"""The name of a node that the reference makes by `.to` or `.copy_`."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def wide(dtype: torch.dtype) -> torch.dtype:
    if not is_real(dtype):
        return torch.uint8 if dtype.is_floating_point else dtype
    return torch.complex128 if dtype.is_complex else torch.float64


def component(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def as_integers(stored: Tensor) -> Tensor:
    """The same bits in a dtype that every op can move."""
    return stored.view(_INTEGERS[stored.itemsize])


def widen(stored: Tensor) -> Tensor:
    """A new tensor with the values of a stored one."""
    if is_real(stored.dtype):
        return backend.decode(stored)
    return backend.fetch(stored).view(wide(stored.dtype)).clone()


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(256)
def _is_row_major(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, stride, row_major(shape), strict=True))


@dataclass(eq=False)
class Slot:
    """One storage, as elements of one dtype."""

    dtype: torch.dtype
    size: int
    initial: Tensor | None = None
    """What it held when the reference began; None if an op made it."""
    mutable: bool = False


@dataclass(unsafe_hash=True, slots=True)
class Ref:
    """A tensor, as a view of a slot. It is never changed, but a frozen class is slow to make."""

    slot: Slot
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    conj: bool = False
    neg: bool = False

    @property
    def format(self) -> Format:
        return arrays.describe(self.dtype)[0]

    @property
    def real(self) -> bool:
        return is_real(self.dtype)

    @property
    def is_row_major(self) -> bool:
        return _is_row_major(self.shape, self.stride)

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for two views of one slot that are the same tensor."""
        return self.shape, self.stride, self.offset, self.dtype, self.conj, self.neg


def stored_view(stored: Tensor, ref: Ref) -> Tensor:
    """A view that is not complex, of a slot's values in any dtype."""
    return stored.as_strided(ref.shape, ref.stride, stored.storage_offset() + ref.offset)


@dataclass(eq=False)
class Node:
    """One op. `arguments` are by the schema's names, with a `Ref` for each tensor."""

    op: Any
    name: str
    kind: Kind
    arguments: Arguments
    outputs: list[Ref]
    written: tuple[str, ...] = ()
    """The arguments that it changes in place, which are its first outputs."""
    location: str | None = None
    within: str | None = None
    """The fused op whose formula it is part of."""
    index: int = 0
    last: bool = False
    """Its result reaches the outputs with no further arithmetic, so its rounding is judged, not simulated."""
    picked: Tensor | None = None
    """The indices that a selection gave in the reference's own run."""
    inputs: list[Ref] = field(init=False)
    tensors: tuple[str, ...] = field(init=False)
    """The arguments that hold `inputs`."""
    rule: Rule = field(init=False)
    """The cast that ends a formula bears the fused op's name, but has none of its facts."""

    def __post_init__(self) -> None:
        own = self.op is not None
        self.rule = ops.rule(self.name) if own else ops.CAST if self.name == CAST else Rule(self.name)
        held = {name: refs for name, value in self.arguments.items() if (refs := list(each(Ref, value)))}
        self.tensors, self.inputs = tuple(held), [ref for refs in held.values() for ref in refs]

    @property
    def title(self) -> str:
        return f"{self.name} in {self.within}" if self.within else self.name

    @functools.cached_property
    def estimated(self) -> bool:
        """Whether no rule says how it errs: it is opaque, or a special function that is not listed."""
        unlisted = self.kind is Kind.LIBRARY and self.rule.kind is None
        return self.kind is Kind.OPAQUE or unlisted

    @functools.cached_property
    def rounds(self) -> bool:
        """Whether the result may need more bits than its dtype has."""
        reals = [ref for ref in self.outputs if ref.real and ref.format.bits < 64]
        if not reals or self.kind in (Kind.EMPTY, Kind.BITS):
            return False
        if self.kind is Kind.CAST:
            source, target = self.inputs[0].format, reals[0].format
            return source != target and (source.precision > target.precision or source.max > target.max)
        if self.kind in (Kind.MOVE, Kind.KINK, Kind.SELECT):
            scalars = any(isinstance(value, float) and value != 0 for value in self.arguments.values())
            return scalars or any(ref.real and ref.format.bits > reals[0].format.bits for ref in self.inputs)
        return True

    @functools.cached_property
    def _is_plain(self) -> bool:
        """Whether its op needs no help on float64 arguments."""
        special = self.kind in (Kind.CAST, Kind.EMPTY, Kind.BITS, Kind.ESCAPE) or self.rule.of_the_format
        return not (special or self.rule.gathers or self.written or "device" in self.arguments)

    def call(self, arguments: Arguments) -> list[Tensor]:
        """The exact results on float64 arguments, which are left unchanged. A cast may return its input.

        What it gathers from may be in its stored dtype.
        """
        if self._is_plain and backend.has_kernel(self.op):
            result = invoke(self.op, arguments)
            return [result] if type(result) is Tensor else list(each(Tensor, returned(self.op, result)))
        if self.kind is Kind.CAST:
            target, source = self.outputs[0], arguments["self"]
            if source.is_complex() and not target.dtype.is_complex and target.dtype != torch.bool:
                source = source.real
            return [source.to(wide(target.dtype)).expand(target.shape)]
        if self.kind is Kind.EMPTY:
            # NaN marks what the reference never writes.
            return [
                torch.full(r.shape, torch.nan if r.real else 0, dtype=wide(r.dtype)) for r in self.outputs
            ]
        if self.kind in (Kind.BITS, Kind.ESCAPE):
            return list(self.op(self, arguments))
        if self.rule.of_the_format:
            target = self.outputs[0]
            x, y = (rounding.quantize(arguments[k].double(), target.format) for k in ("self", "other"))
            return [getattr(torch, self.name)(x.to(target.dtype), y.to(target.dtype)).double()]
        if not backend.has_kernel(self.op):
            reason = self.rule.device_only or "it has no formula for these arguments"
            raise UnfollowableError(f"calls {self.title}, which runs only on a device: {reason}")
        if "device" in arguments:
            arguments = arguments | {"device": backend.device()}
        source = arguments[self.rule.gathers] if self.rule.gathers else None
        if source is not None and source.dtype != wide(source.dtype):
            gathered = invoke(self.op, arguments | {self.rule.gathers or "": as_integers(source)})
            return [widen(gathered.view(source.dtype))]
        if self.written:
            arguments = arguments | {name: substitute(torch.clone, arguments[name]) for name in self.written}
        results = returned(self.op, invoke(self.op, arguments))
        return list(each(Tensor, [*(arguments[name] for name in self.written), *results]))


def prune(nodes: list[Node], results: list[Ref]) -> list[Node]:
    """Drop the ops that no result depends on, and mark those whose rounding is the last."""
    needed = {ref.slot for ref in results}
    computed_on: set[Slot] = set()
    kept = []
    for node in reversed(nodes):
        slots = {ref.slot for ref in node.outputs}
        if not (slots & needed or node.kind is Kind.ESCAPE):
            continue
        node.last = not slots & computed_on
        moves = node.last and node.kind in (Kind.MOVE, Kind.CAST)
        for ref in node.inputs:
            needed.add(ref.slot)
            if node.kind is not Kind.BITS and not (moves and ref.dtype == node.outputs[0].dtype):
                computed_on.add(ref.slot)
        kept.append(node)
    return kept[::-1]
