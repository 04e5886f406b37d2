"""The values that a decision may take, given how far rounding can move its arguments.

A decision has units that are made one by one: the rows of a selection, or the elements of a step. A wish has
one row for each unit, and says which way it goes.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model.choices import is_quantizer
from ulprit._tape import rounding
from ulprit._tape.nodes import Node

# Beyond any value of a narrow format. Infinity ranks here, and NaN further out.
_FAR = 1e300
# Whole numbers up to this are distinct in float64.
_EXACT = 2**53
# Kernels break ties by index in a loop over at most this many winners, and sort beyond that.
_LOOP = 64


class Reach(NamedTuple):
    """How far an honest kernel's arguments of a decision can be from their exact values."""

    exact: Tensor
    distance: Tensor


def _distance(reach: Reach | None, x: Tensor, by_row: int | None) -> Tensor:
    if reach is None or reach.distance.shape != x.shape:
        return torch.zeros_like(x)
    distance = reach.distance.nan_to_num(math.inf, math.inf).where(reach.exact.isfinite(), 0)
    # Where an earlier choice has given the argument another value, it is taken to be as far off as its peers.
    if by_row is None:
        other = distance * (x / reach.exact).abs().nan_to_num(1, 1)
    else:
        other = distance.amax(by_row, keepdim=True)
    return distance.where(x == reach.exact, other).where(x.isfinite(), 0).clamp_max(_FAR)


class Picks:
    """A selection's winners. A wish holds their indices, in the order of the results."""

    def __init__(
        self, node: Node, arguments: Arguments, natural: Tensor, reach: Reach | None, order_matters: bool
    ) -> None:
        assert node.rule.ranking is not None
        ranking, x = node.rule.ranking(arguments), arguments["self"]
        if x.dtype == torch.int64 and x.abs().max() > _EXACT:
            x, reach = x.unique(return_inverse=True)[1], None
        x, distance = x.double(), _distance(reach, x.double(), ranking.dim or 0)
        if ranking.dim is None:
            x, distance = x.flatten(), distance.flatten()
        self._dim, self._shape, self.natural = (ranking.dim or 0) % x.ndim, x.shape, natural
        nan = 2 * _FAR if ranking.largest or ranking.nan_wins else -2 * _FAR
        self._x = self._rows((x if ranking.largest else -x).nan_to_num(nan, _FAR, -_FAR))
        self._low, self._high = self._x - self._rows(distance), self._x + self._rows(distance)
        self._order_matters, self._ordered = order_matters, ranking.ordered and order_matters
        self._stable = bool(arguments.get("stable"))
        self.default = self.wish_for(natural)
        self.choice_of = x.shape[self._dim]

    def _rows(self, x: Tensor) -> Tensor:
        return x.movedim(self._dim, -1).reshape(-1, x.shape[self._dim])

    def wish_for(self, indices: Tensor) -> Tensor:
        """From a result in any shape. It may hold only the first winners of each row."""
        return self._rows(indices.reshape(*self._shape[: self._dim], -1, *self._shape[self._dim + 1 :]))

    def result(self, wish: Tensor) -> Tensor:
        others = (*self._shape[: self._dim], *self._shape[self._dim + 1 :])
        return wish.reshape(*others, -1).movedim(-1, self._dim).reshape(self.natural.shape)

    def completed(self, first: Tensor) -> Tensor:
        """A wish that starts so, and goes on by rank."""
        more = self.default.shape[1] - first.shape[1]
        if not more:
            return first
        left = self._x.scatter(1, first.clamp(0, self.choice_of - 1), -math.inf)
        return torch.cat([first, left.argsort(dim=1, descending=True, stable=True)[:, :more]], 1)

    def admits(self, wish: Tensor) -> Tensor:
        inside = wish.clamp(0, self.choice_of - 1)
        losers = self._low.scatter(1, inside, -math.inf)
        distinct = (inside == wish).all(1) & ((losers == -math.inf).sum(1) == wish.shape[1])
        # What each winner must be able to beat.
        rivals = losers.amax(1, keepdim=True)
        if self._ordered:
            later = torch.cat([self._low.gather(1, inside[:, 1:]), rivals], 1)
            rivals = later.flip(1).cummax(1).values.flip(1)
        admitted = distinct & (self._high.gather(1, inside) >= rivals).all(1)
        if self._stable:
            admitted &= ((self._x.gather(1, inside).diff() != 0) | (wish.diff() > 0)).all(1)
        return admitted

    def by_index(self, lowest_first: bool) -> Tensor:
        """The wish of a kernel to which all that may be equal is equal."""
        x, low, high = (v.clone() if lowest_first else v.flip(1) for v in (self._x, self._low, self._high))
        winners, found = self.default.shape[1], []
        if winners > _LOOP:
            found.append(x.argsort(dim=1, descending=True, stable=True)[:, :winners])
        for _ in range(winners * (not found)):
            found.append((high >= low.amax(1, keepdim=True)).byte().argmax(1, keepdim=True))
            low.scatter_(1, found[-1], -math.inf), high.scatter_(1, found[-1], -math.inf)
        return torch.cat(found, 1) if lowest_first else self.choice_of - 1 - torch.cat(found, 1)

    def count(self, wish: Tensor) -> Tensor:
        """For each unit, how many exchanges of two elements are open to it."""
        low, high = self._low.gather(1, wish), self._high.gather(1, wish)
        best_loser = self._high.scatter(1, wish, -math.inf)
        leaving = (low <= best_loser.amax(1, keepdim=True)).sum(1)
        count = leaving * (best_loser >= low.amin(1, keepdim=True)).sum(1)
        if self._ordered:
            close = low[:, :-1] <= high.flip(1).cummax(1).values.flip(1)[:, 1:]
            return count + (close & ((self._x.gather(1, wish).diff() != 0) | (not self._stable))).sum(1)
        return count + math.comb(wish.shape[1], 2) * self._order_matters

    def moves(self, wish: Tensor, active: Tensor) -> Iterator[Tensor]:
        """Wishes that differ by one exchange in the active units. Both arguments may change on the way."""
        for place in range(wish.shape[1]):
            rows = active.nonzero()[:, 0]
            if not len(rows):
                return
            own, later = wish[rows, place : place + 1], wish[rows, place + 1 :]
            low, high = self._low[rows], self._high[rows]
            rivals = (high >= low.gather(1, own)) & (low <= high.gather(1, own))
            rivals.scatter_(1, wish[rows, : place + 1], False)
            if not self._ordered:
                rivals.scatter_(1, later, self._order_matters)
            while rivals.logical_and_(active[rows, None]).any():
                left, rival = rivals.any(1, keepdim=True), rivals.byte().argmax(1, keepdim=True)
                rivals.scatter_(1, rival, False)
                now = wish[rows]
                swapped = now.where(now != rival, now[:, place : place + 1])
                swapped[:, place] = rival[:, 0]
                yield wish.index_put((rows,), swapped.where(left, now))


class Steps:
    """Elements that are rounded or compared. A wish says where in its reach the argument is taken to be."""

    # In shares of the reach. The inner ones matter where the reach spans several steps.
    _PLACES = (0.0, -1.0, 1.0, -0.5, 0.5, -0.25, 0.25)

    def __init__(self, node: Node, arguments: Arguments, natural: Tensor, reach: Reach | None) -> None:
        x, self.natural = arguments["self"], natural
        distance = _distance(reach, x.double(), None)

        def at(place: float) -> Tensor:
            move = distance * place
            moved = x + (move if x.is_floating_point() else move.round().to(x.dtype))
            result = node.call(arguments | {"self": moved})[0]
            return rounding.quantize(result, node.outputs[0].format) if is_quantizer(node) else result

        values = [natural, *(map(at, self._PLACES[1:]) if distance.any() else ())]
        self._values = torch.stack([value.reshape(-1) for value in values], 1)
        self._new = self._values == self._values
        for earlier, later in itertools.combinations(range(len(values)), 2):
            self._new[:, later] &= self._values[:, later] != self._values[:, earlier]
        self.default = torch.zeros(len(self._values), 1, dtype=torch.int64)

    def result(self, wish: Tensor) -> Tensor:
        return self._values.gather(1, wish).reshape(self.natural.shape)

    def admits(self, wish: Tensor) -> Tensor:
        return wish[:, 0] < self._values.shape[1]

    def count(self, wish: Tensor) -> Tensor:
        """For each unit, how many other values are open to it."""
        return self._new[:, 1:].sum(1)

    def moves(self, wish: Tensor, active: Tensor) -> Iterator[Tensor]:
        left = self._new.scatter(1, wish, False)
        while left.logical_and_(active[:, None]).any():
            some, place = left.any(1, keepdim=True), left.byte().argmax(1, keepdim=True)
            left.scatter_(1, place, False)
            yield place.where(some, wish)


def alternatives(
    node: Node, arguments: Arguments, natural: Tensor, reach: Reach | None, order_matters: bool
) -> Picks | Steps:
    if node.kind is Kind.SELECT:
        return Picks(node, arguments, natural, reach, order_matters)
    return Steps(node, arguments, natural, reach)
