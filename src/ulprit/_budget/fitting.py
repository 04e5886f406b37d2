"""Finds, among the decisions that an honest kernel may make, those that fit a kernel's outputs best."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._budget.basis import Mask
from ulprit._budget.spread import flat
from ulprit._error_model.alternatives import Picks, Reach, Steps, alternatives
from ulprit._error_model.choices import Choices, Key, Made, key, with_choice
from ulprit._error_model.program import Program
from ulprit._errors import UnfollowableError
from ulprit._tape.nodes import Node
from ulprit._values import arrays
from ulprit._values.arrays import Array

Wishes = dict[Key, Tensor]
Owners = NDArray[np.int64]
_NOBODY, _SHARED = -1, -2
# An element that is this many units off is worth a search. A unit is its standard error with half an ULP.
_MISFIT = 4.0
# A change of this many units is the order of a float64 sum, or too small to show a choice.
_UNCHANGED = 2.0**-6
# The search has this many replays, by the elements that they compute, with an op worth `_OP` of those.
_FEWEST, _MOST, _WORK, _OP = 48, 256, 1 << 26, 1 << 13
# Above the loss of any finite error.
_NOT_FINITE = 1500.0


class _OutOfReplaysError(Exception):
    """The search has had its replays."""


@dataclass
class _Attempt:
    """One exact replay under some choices. The arrays run over all the outputs' elements."""

    choices: Choices
    wishes: Wishes
    ways: dict[Key, Picks | Steps]
    values: Floats
    loss: Floats

    @property
    def misfits(self) -> Mask:
        return self.loss > math.log(math.hypot(1, _MISFIT))


class Fitting:
    """`sigmas` are the outputs' standard errors where the decisions of `choices` are held."""

    def __init__(
        self,
        program: Program,
        choices: Choices,
        reaches: dict[Key, Reach],
        sigmas: list[Floats],
        gots: list[Array],
    ) -> None:
        self._program, self._reaches = program, reaches
        self._formats = [arrays.describe(r.value.dtype)[0] for r in program.results if r.source is not None]
        values = [got.values().reshape(-1) for got in gots]
        ends = list(itertools.accumulate(map(len, values)))
        self._spans = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        self._widths = [max((got.shape or (1,))[-1], 1) for got in gots]
        self._got = np.concatenate(values)
        lasts = [
            got.format.ulp(np.nan_to_num(v, posinf=0, neginf=0)) / 2 if got.format.is_float else 1 / 8
            for got, v in zip(gots, values, strict=True)
        ]
        self._unit = np.concatenate([np.hypot(*pair) for pair in zip(sigmas, lasts, strict=True)])
        self._left = min(max(_WORK // (program.work + _OP * len(program.nodes)), _FEWEST), _MOST)
        self._shown: Wishes = {}
        """The winners that the kernel gives as an output."""
        self._any_order: set[Key] = set()
        self._touched, self._unsettled = np.zeros((2, len(self._got)), bool)
        own = {key(node): node.picked for node in program.recorded if node.picked is not None}
        self._best = self._attempt(choices, lambda at, picks: picks.wish_for(own.get(at, picks.natural)))

    def _losses(self, values: Floats, target: Floats) -> Floats:
        """Logarithmic, so that a unit that is partly right shows, and no element outweighs the rest."""
        with np.errstate(all="ignore"):
            loss = np.log(np.hypot(1, (values - target) / self._unit))
        if not np.isfinite(loss.sum()):
            alike = (values == target) | (np.isnan(values) & np.isnan(target)) | np.isinf(self._unit)
            loss = np.where(alike, 0, np.nan_to_num(loss, nan=_NOT_FINITE, posinf=_NOT_FINITE))
        return np.asarray(loss)

    def _attempt(
        self, choices: Choices, wishes: Wishes | Callable[[Key, Picks], Tensor], forced: Wishes | None = None
    ) -> _Attempt:
        """A wish that is not admitted gives way to the natural choice, unless it is `forced`."""
        if (left := self._left - 1) < 0:
            raise _OutOfReplaysError
        self._left, plain = left, replace(choices, made={})
        granted: Wishes = {}
        found: dict[Key, Picks | Steps] = {}
        made: dict[Key, Made] = {}

        def choosing(node: Node, arguments: Arguments) -> list[Tensor]:
            results, at = plain.apply(node, arguments, node.call(arguments)), key(node)
            if not plain.holds(node):
                return results
            ways = alternatives(
                node, arguments, results[-1], self._reaches.get(at), at not in self._any_order
            )
            wanted = [wishes.get(at)] if isinstance(wishes, dict) else []
            if isinstance(ways, Picks):
                wanted += [] if isinstance(wishes, dict) else [wishes(at, ways)]
                wanted += [ways.completed(self._shown[at])] if at in self._shown else []
            wish = ways.default
            for one in wanted:
                if one is not None and one.shape == wish.shape:
                    wish = one.where(ways.admits(one)[:, None], wish)
            granted[at], found[at] = (forced or {}).get(at, wish), ways
            if torch.equal(granted[at], ways.default):
                return results
            made[at] = Made(results[-1].clone(), ways.result(granted[at]))
            return with_choice(node, arguments, made[at].chosen)

        results = self._program.replay(choosing)
        values = np.concatenate([flat(*pair) for pair in zip(results, self._formats, strict=True)])
        return _Attempt(replace(plain, made=made), granted, found, values, self._losses(values, self._got))

    def _with(self, at: Key, wish: Tensor, forced: bool = False) -> _Attempt:
        best = self._best
        return self._attempt(best.choices, best.wishes | {at: wish}, {at: wish} if forced else None)

    def _keep_if_better(self, attempt: _Attempt) -> None:
        if attempt.loss.sum() < self._best.loss.sum():
            self._best = attempt

    def _changes(self, attempt: _Attempt) -> Mask:
        return self._losses(attempt.values, self._best.values) > _UNCHANGED**2 / 2

    def choose_casts(self, groups: list[frozenset[Key]]) -> None:
        """Leave out each group of quantising casts, or put it back, if that fits better."""
        for group in groups * self.misfits:
            choices = self._best.choices
            self._keep_if_better(
                self._attempt(replace(choices, wide=choices.wide ^ group), self._best.wishes)
            )

    @property
    def misfits(self) -> bool:
        return bool(self._best.misfits.any())

    def fit(self) -> tuple[Choices, list[Mask]]:
        """The choices, and for each output the elements that choices which were not tried may yet explain."""
        try:
            for step in self._steps():
                if not self.misfits:
                    break
                step()
        except (_OutOfReplaysError, UnfollowableError):
            self._unsettled[:] = self.misfits
        return self._best.choices, [self._unsettled[span] for span in self._spans]

    def _steps(self) -> Iterator[Callable[[], None]]:
        selections = [at for at, ways in self._best.ways.items() if isinstance(ways, Picks)]
        if selections:
            yield self._read_winners
        if any(at not in self._shown for at in selections):
            yield lambda: self._break_ties_by_index(lowest_first=True)
            yield lambda: self._break_ties_by_index(lowest_first=False)
        for at in list(self._best.ways):
            if at not in self._shown:
                yield lambda: self._search(at)  # noqa: B023 (it is called at once)

    def _output_of(self, at: Key, attempt: _Attempt) -> Iterator[slice]:
        """The outputs that equal a selection's first winners."""
        picks, wish = attempt.ways[at], attempt.wishes[at]
        for span in self._spans:
            winners, rest = divmod(span.stop - span.start, len(wish))
            if isinstance(picks, Picks) and not rest and 0 < winners <= wish.shape[1]:
                values = picks.wish_for(torch.from_numpy(attempt.values[span]))
                if (values == wish[:, :winners]).all():
                    yield span

    def _read_winners(self) -> None:
        for at, picks in self._best.ways.items():
            spans = list(self._output_of(at, self._best))
            if spans and isinstance(picks, Picks):
                # They may be equal by chance.
                moved = self._with(at, (self._best.wishes[at] + 1) % picks.choice_of, forced=True)
                if span := next((span for span in self._output_of(at, moved) if span in spans), None):
                    got = torch.from_numpy(self._got[span]).nan_to_num(-1).clamp(-1, picks.choice_of)
                    self._shown[at] = picks.wish_for(got.long())
        if self._shown:
            self._best = self._attempt(self._best.choices, self._best.wishes)

    def _break_ties_by_index(self, lowest_first: bool) -> None:
        self._keep_if_better(self._attempt(self._best.choices, lambda _, picks: picks.by_index(lowest_first)))

    def likely(self) -> list[Choices]:
        """With no search: those of the reference's own run, the exact run, and a loop over indices."""
        choices = self._best.choices
        by_index = self._attempt(choices, lambda _, picks: picks.by_index(lowest_first=True))
        return [choices, self._attempt(choices, {}).choices, by_index.choices]

    def contested(self) -> list[Mask]:
        """For each output, the elements that some other admitted choice would change."""
        found = np.zeros(len(self._got), bool)
        try:
            for at in list(self._best.ways):
                if (count := self._open_ways(at)).any():
                    found |= self._owners(at, count > 0) != _NOBODY
        except (_OutOfReplaysError, UnfollowableError):
            found[:] = True
        return [found[span] for span in self._spans]

    def _open_ways(self, at: Key) -> Tensor:
        """For each unit, how many other ways would show in the outputs."""
        wish = self._best.wishes[at]
        if wish.shape[1] > 1 and not self._changes(self._with(at, wish.roll(1, 1), forced=True)).any():
            self._any_order.add(at)
            self._best = self._attempt(self._best.choices, self._best.wishes)
        return self._best.ways[at].count(wish)

    def _search(self, at: Key) -> None:
        if at not in self._best.ways or not (count := self._open_ways(at)).any():
            return
        owners = self._owners(at, count > 0)
        # Only where one of two ways must have been taken does a search that finds neither prove anything.
        plain = (owners >= 0) & (count.numpy()[owners.clip(0)] == 1) & ~self._touched
        self._touched |= owners != _NOBODY
        self._unsettled |= (owners != _NOBODY) & ~plain
        self._improve(at, owners)
        shared = owners == _SHARED
        for unit in count.nonzero()[:, 0].tolist():
            if not (self._best.misfits & shared).any():
                break
            self._improve(at, np.where(shared | (owners == unit), unit, _NOBODY))

    def _owners(self, at: Key, contested: Tensor) -> Owners:
        """The one unit that each element depends on. Each unit changes in its own half of the replays."""
        wish, ways = self._best.wishes[at], self._best.ways[at]
        other, waiting = wish.clone(), contested.clone()
        for move in ways.moves(wish, waiting):
            moved = (move != wish).any(1) & ways.admits(move)
            other[moved], waiting[moved] = move[moved], False
        units = contested.nonzero()[:, 0]
        length = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= len(units))
        halves = itertools.islice(itertools.combinations(range(length), (length + 1) // 2), len(units))
        codes = torch.tensor([sum(1 << bit for bit in half) for half in halves])
        seen = np.zeros(len(self._got), np.int64)
        for bit in range(length):
            some = units[codes >> bit & 1 == 1]
            seen |= (
                self._changes(self._with(at, wish.index_put((some,), other[some]))).astype(np.int64) << bit
            )
        table = np.full(1 << length, _SHARED)
        table[0], table[codes.numpy()] = _NOBODY, units.numpy()
        owners: Owners = table[seen]
        for span, width in zip(self._spans, self._widths, strict=True):
            _fill_rows(owners[span].reshape(-1, width), isinstance(ways, Picks))
        return owners

    def _improve(self, at: Key, owners: Owners) -> None:
        """Try the moves of all units at once, and keep each unit's if its own elements fit better."""
        owned, start = np.flatnonzero(owners >= 0), self._best
        wish, loss = start.wishes[at].clone(), start.loss[owned]

        def by_unit(values: Floats | Mask) -> Tensor:
            return torch.from_numpy(np.bincount(owners[owned], values, len(wish)))

        misfits = start.misfits[owned]
        active = by_unit(misfits) > 0
        for move in start.ways[at].moves(wish, active):
            move = move.where(start.ways[at].admits(move)[:, None], wish)
            if torch.equal(move, wish):
                continue
            attempt = self._with(at, move)
            better = (by_unit(attempt.loss[owned]) < by_unit(loss)) & (move != wish).any(1)
            wish[better], theirs = move[better], better.numpy()[owners[owned]]
            loss, misfits = (
                np.where(theirs, attempt.loss[owned], loss),
                np.where(theirs, attempt.misfits[owned], misfits),
            )
            active &= by_unit(misfits) > 0
        if not torch.equal(wish, start.wishes[at]):
            self._best = self._with(at, wish)


def _fill_rows(rows: Owners, moves_about: bool) -> None:
    """Another choice than the one that was tried may show in other elements of the same row."""
    highest = rows.max(1, keepdims=True, initial=_NOBODY)
    alone = ((rows == highest) | (rows == _NOBODY)).all(1, keepdims=True)
    np.copyto(rows, np.where(alone, highest, _SHARED if moves_about else _NOBODY), where=rows == _NOBODY)
