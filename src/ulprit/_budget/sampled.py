"""The oracle of a large program: every element is judged, but noise is simulated only for parts.

The ordinary oracle judges a sample. If that passes, all other elements are held to a floor of their budget,
and the tiles that miss it get a budget of their own. A tile that misses that too joins the sample, which is
judged again: so a bug is always one that the ordinary oracle has found. What parts cannot settle is left to
the whole.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ulprit._budget import doubts, parts
from ulprit._budget.allowance import Allowance, as_bits
from ulprit._budget.basis import Basis
from ulprit._budget.conventions import Conventions
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._budget.resident import Given
from ulprit._budget.screen import LargeOutput, Screen
from ulprit._budget.spread import flat
from ulprit._budget.stages import measured
from ulprit._error_model import scale
from ulprit._error_model.program import Program
from ulprit._results.verdict import Level, Verdict
from ulprit._runtime import terminal
from ulprit._tape import backend
from ulprit._tape.tiling import Units
from ulprit._values.arrays import Array

_Done = TypeVar("_Done")
# A tile may miss its budget alone and pass within the sample, by the chance of other noise or at the second
# level. After so many such tiles, the sample is not like the rest.
_MOST_JOINED = 4
# It looks for patterns in half as many elements, and has most power if they come from many rows.
_FOR_THE_SECOND_LEVEL = 1 << 15


class _PartsVerdict(NamedTuple):
    found: list[Assessment]
    settled: bool
    """If not, a larger sample may come to another verdict."""


def _is_settled(screen: Screen) -> bool:
    found = screen.found
    if found.level is None or found.doubt is not None:
        return found.doubt in (None, doubts.FLOAT64)
    if found.level == Level.WORKING:
        return screen.share == 1 or len(found.allowance.truth) >= _FOR_THE_SECOND_LEVEL
    return screen.is_typical()


class SampledOracle(Oracle):
    def __init__(
        self,
        basis: Basis,
        conventions: Conventions,
        program: Program,
        derive: Callable[[Program, Conventions], Oracle],
    ) -> None:
        super().__init__(basis, conventions)
        assert program.tiling is not None
        self._program, self._tiling, self._derive = program, program.tiling, derive
        self._samples, self._oracles = parts.samples(self._tiling), dict[int, Oracle]()
        self._outputs = self._large(program.swept)
        self._owns = [Given(result.value) for result in program.results if result.source is not None]

    def _large(self, truths: list[Tensor]) -> list[LargeOutput]:
        pairs = enumerate(zip(self.numeric, truths, strict=True))
        return [LargeOutput(self._tiling.axes, i, item, truth) for i, (item, truth) in pairs]

    def _attempt(self, work: Callable[[], _Done]) -> _Done:
        """Where the exact answer is. If that device fails, the host takes over for good."""
        there = next((one.truth.device for one in self._outputs if not one.truth.is_cpu), backend.HOST)

        def on(device: torch.device) -> _Done:
            if device != there:
                self._outputs = self._large(self._program.truth)
            return work()

        return backend.attempt(there, on)

    def _part(self, units: Units) -> Oracle:
        oracle = self._derive(self._program.part(units), self.conventions)
        oracle.require_truth()
        return oracle

    def _sample(self, number: int) -> Oracle:
        if number not in self._oracles:
            self._oracles[number] = self._part(self._samples[number])
        return self._oracles[number]

    def _cut(self, gots: list[Given], units: Units) -> list[Array]:
        return [output.part_of(got, units) for output, got in zip(self._outputs, gots, strict=True)]

    @cached_property
    def _own_run(self) -> _PartsVerdict:
        return self._attempt(lambda: self._by_parts(self._owns))

    @property
    def reference_is_unstable(self) -> bool:
        return any(
            one.level != Level.AS_WRITTEN and one.doubt != doubts.FLOAT64 for one in self._own_run.found
        )

    def truth(self, index: int) -> Array:
        format = self._outputs[index].format
        truth = flat(self._program.truth[index], format)
        return as_bits(Allowance(format, self.basis.contract, truth, truth, False).nearest(truth))

    @property
    def _fits(self) -> bool:
        return scale.shortage(self._program.tape) is None

    def _verdict_on(self, gots: list[Given]) -> _PartsVerdict:
        rows = zip(gots, self._owns, self._outputs, strict=True)
        same = all(got.equals(own, output.truth.device) for got, own, output in rows)
        return self._own_run if same else self._by_parts(gots)

    def assess(self, gots: list[Array]) -> list[Assessment]:
        # It would fail too if a cut had changed what the tape computes.
        if self.reference_is_unstable:
            if self._fits:
                return super().assess(gots)
            self.basis.require_visible_work()
        given = list(map(Given, gots))
        found, settled = self._attempt(lambda: self._verdict_on(given))
        if not settled and self._fits:
            return super().assess(gots)
        rows = zip(found, gots, self._own_run.found, strict=True)
        return [replace(one, got=got, own_run=own.own_run) for one, got, own in rows]

    def excerpt(self, found: list[Assessment], worst: Assessment) -> tuple[Oracle, list[Assessment]]:
        """A small part that holds the worst element of one of `found`, judged by itself."""
        layout, units = self._outputs[worst.index].layout, self._samples[0]
        units = parts.joined(units, layout.units_of(max(worst.measure.worst_at, 0), len(units)))
        gots = {one.index: one.got for one in found}
        oracle, whole = self._part(units), [gots.get(i) or self.truth(i) for i in range(len(self._outputs))]
        return oracle, oracle.assess(self._cut(list(map(Given, whole)), units))

    def _by_parts(self, gots: list[Given]) -> _PartsVerdict:
        for number, units in enumerate(self._samples):
            outcome = self._from(self._sample(number), units, gots, units is self._samples[-1])
            if outcome.settled:
                break
        return outcome

    def _screens(self, oracle: Oracle, units: Units, gots: list[Given]) -> list[Screen]:
        found = oracle.assess(self._cut(gots, units))
        rows = zip(self._outputs, gots, found, strict=True)
        return [Screen(output, got, one, units) for output, got, one in rows]

    def _from(self, oracle: Oracle, units: Units, gots: list[Given], last: bool) -> _PartsVerdict:
        for _ in range(_MOST_JOINED + 1):
            screens = self._screens(oracle, units, gots)
            passing = [screen for screen in screens if screen.found.level is not None]
            for screen in passing:
                screen.lay_floor()
            settled = all(map(_is_settled, screens))
            bug = any(screen.found.verdict == Verdict.BUG for screen in screens)
            if not (settled or bug or last):
                return _PartsVerdict([], False)
            culprit = self._culprit(passing, units, gots)
            if culprit is None:
                return _PartsVerdict([screen.assessment() for screen in screens], settled or bug)
            units = parts.joined(units, culprit)
            oracle = self._part(units)
        found = [screen.assessment() for screen in screens]
        return _PartsVerdict([replace(one, doubt=one.doubt or doubts.UNEVEN) for one in found], False)

    def _culprit(self, screens: list[Screen], sample: Units, gots: list[Given]) -> list[int] | None:
        """A unit with an element outside the budget of the level that the sample has reached."""
        if not any(screen.measure.outside for screen in screens):
            return None
        suspicion = np.zeros(self._tiling.counts)
        for screen in screens:
            screen.note_suspects(suspicion)
        suspicion[np.ix_(*sample)] = 0
        with terminal.progress(
            "Deriving the budget", int(np.count_nonzero(suspicion)), patient=True
        ) as advance:
            for units in parts.covering(self._tiling, suspicion):
                if (unit := self._clear(screens, units, gots)) is not None:
                    return unit
                advance(int(np.count_nonzero(suspicion[np.ix_(*units)])))
        return None

    def _clear(self, screens: list[Screen], units: Units, gots: list[Given]) -> list[int] | None:
        """Tiles that were picked for their errors say nothing by the mean of those: only elements count."""
        oracle, cut = self._part(units), self._cut(gots, units)
        # Where the truth follows the kernel's decisions, only an assessment knows it.
        decided = any(screen.found.oracle is not None for screen in screens)
        firsts = [] if decided else oracle.basis.as_written.settle(cut)
        outside = decided or any(firsts[screen.found.index].measure.outside for screen in screens)
        found = oracle.assess(cut) if outside else []
        for screen in screens:
            index, level = screen.found.index, screen.found.level
            known, measure = (found[index].allowance, found[index].measure) if decided else firsts[index]
            if measure.outside or (decided and found[index].level is not None):
                if found[index].level not in (Level.AS_WRITTEN, level):
                    working = (found[index].oracle or oracle).basis.working
                    if level == Level.WORKING and working is not None:
                        measure = measured(working.latest[index].allowance, cut[index]).measure
                    return self._outputs[index].unit_of(measure.worst_at, units)
                known = found[index].allowance
            screen.enter(known, units)
        return None
