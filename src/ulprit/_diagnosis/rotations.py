"""Finds rotary position embeddings (RoPE) on a tape by their values, however they are written."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._diagnosis.fitting import roundest
from ulprit._diagnosis.replays import Replays
from ulprit._tape.nodes import Node

# A rotation's products and the ops that join them lie within this many nodes.
_NEAR = 12
# Tables in bfloat16 are off by 2^-9 each, so cos^2 + sin^2 and a ratio of two angles stray by less than this.
_TABLE_ERROR = 0.012


class Pairing(Enum):
    """Which two elements of a head are turned together."""

    HALVES = "the two halves of a head (NeoX, rotate_half)"
    NEIGHBOURS = "neighbouring elements (GPT-J, interleaved)"

    @property
    def other(self) -> "Pairing":
        return Pairing.NEIGHBOURS if self is Pairing.HALVES else Pairing.HALVES

    def split(self, x: Tensor) -> tuple[Tensor, Tensor]:
        half = x.shape[-1] // 2
        return (x[..., :half], x[..., half:]) if self is Pairing.HALVES else (x[..., ::2], x[..., 1::2])

    def join(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.stack([a, b], -2 if self is Pairing.HALVES else -1).flatten(-2)


def doubling(table: Tensor) -> Pairing | None:
    """How a table that holds each column twice is laid out."""
    return next((pairing for pairing in Pairing if torch.equal(*pairing.split(table))), None)


def turned(x: Tensor, table: Tensor, pairing: Pairing) -> Tensor:
    z = torch.complex(*pairing.split(x)) * table
    return pairing.join(z.real, z.imag)


class Rotation(NamedTuple):
    node: Node
    """Its result is the rotated tensor."""
    table: Tensor
    """cos + i sin, with one column for each pair."""
    pairing: Pairing

    def as_rows(self, result: Tensor) -> Tensor:
        real = torch.view_as_real(result) if result.is_complex() else result
        return real if real.shape[-1] == 2 * self.table.shape[-1] else real.flatten(-2)

    def as_result(self, rows: Tensor) -> Tensor:
        made = self.node.outputs[0]
        if made.dtype.is_complex:
            return torch.complex(rows[..., ::2], rows[..., 1::2])
        return rows.reshape(made.shape)

    def undone(self, result: Tensor) -> Tensor:
        return turned(self.as_rows(result), 1 / self.table, self.pairing)


def _on_a_circle(table: Tensor) -> bool:
    radius = table.abs()
    return table.shape[-1] > 1 and bool(0 < radius.max() <= radius.min() * (1 + _TABLE_ERROR))


def _factors(tape: Replays, node: Node) -> list[tuple[Tensor, Tensor]]:
    """A product's operands as (table, turned values), in each order that their sizes allow."""
    values = [value for _, ref, value in tape.operands(node) if ref.real and value.ndim and value.numel()]
    if not node.rule.scales or node.rule.divides or len(values) != 2:
        return []
    return [(table, x) for table, x in (values, values[::-1]) if table.numel() <= x.numel()]


def _joined(tape: Replays, nodes: list[Node], table: Tensor, x: Tensor) -> Rotation | None:
    """The node whose result, turned back, is `x` or has it as the first of each pair."""
    for node, pairing in itertools.product(nodes, Pairing):
        result, rotation = tape.result(node), Rotation(node, table, pairing)
        if result is None or result.dtype != x.dtype or result.numel() not in (x.numel(), 2 * x.numel()):
            continue
        with contextlib.suppress(RuntimeError, IndexError):
            before = rotation.undone(result)
            part = before if before.numel() == x.numel() else pairing.split(before)[0]
            if part.shape == x.shape and part.allclose(x):
                return rotation
    return None


def _starting_at(tape: Replays, node: Node, near: list[Node]) -> Iterator[Rotation | None]:
    for cos, x in _factors(tape, node):
        if cos.is_complex():
            yield Rotation(node, cos, Pairing.NEIGHBOURS) if _on_a_circle(cos) else None
            continue
        for sin, _ in (pair for other in near if other is not node for pair in _factors(tape, other)):
            if sin.shape == cos.shape and not sin.is_complex() and _on_a_circle(torch.complex(cos, sin)):
                # The second of each pair has the sine as it is, also where the first has its negative.
                table, layout = torch.complex(cos, sin), doubling(cos)
                later = [other for other in near if other.index > node.index]
                yield _joined(tape, later, table if layout is None else layout.split(table)[1], x)


def rotations(tape: Replays) -> list[Rotation]:
    found: dict[int, Rotation] = {}
    for at, node in enumerate(tape.nodes):
        near = tape.nodes[max(at - _NEAR // 2, 0) : at + _NEAR]
        if rotation := next(filter(None, _starting_at(tape, node, near)), None):
            found.setdefault(rotation.node.index, rotation)
    return list(found.values())


def angles_of(table: Tensor) -> Tensor:
    """Counts the whole turns, from the slowest column, which has made none, to the fastest."""
    columns = list(table.angle().unbind(-1))
    for i in range(len(columns) - 3, -1, -1):
        guess = (columns[i + 1].square() / columns[i + 2]).nan_to_num(0, 0, 0)
        columns[i] = columns[i] + math.tau * ((guess - columns[i]) / math.tau).round()
    return torch.stack(columns, -1)


class Frequencies(NamedTuple):
    """Angles of position * base^(-i / count) in column i."""

    positions: Tensor
    steps: Tensor
    """Each column's angle at position 1, as the reference has it."""
    base: float

    def angles(self, base: float) -> Tensor:
        count = len(self.steps)
        return self.positions * base ** (-torch.arange(count, dtype=self.steps.dtype) / count)


def frequencies(angles: Tensor) -> Frequencies | None:
    count, rows = angles.shape[-1], angles.reshape(-1, angles.shape[-1])
    row = rows[rows[:, 0].abs().argmax()]
    falls, columns = (row[0] / row).log(), torch.arange(count)
    if count < 2 or not (falls.diff() > 0).all():
        return None
    # Long-context models slow the slow columns further, so only those in line with the first ones count.
    first = max(count // 4, 1)
    in_line = (falls - columns * falls[first] / first).abs() <= _TABLE_ERROR * (1 + columns / first)
    last = int(in_line.cumprod(0).sum()) - 1
    if last < first:
        return None
    slope = float(falls[last]) / last
    doubt = 3 * float((falls - columns * slope)[: last + 1].abs().max()) * count / last
    base, positions = math.exp(slope * count), angles[..., :1]
    whole = (positions - positions.round()).abs().max() <= _TABLE_ERROR
    return Frequencies(positions.round() if whole else positions, row / row[0], roundest(base, base * doubt))
