"""Puts stretches before the oracle: each is a reference whose arguments are the port's earlier tensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from ulprit import _diagnosis
from ulprit._budget import judging
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import DoubtKind
from ulprit._budget.judging import Judgement
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._check.checking import Standard
from ulprit._contract import Contract
from ulprit._model import sizes
from ulprit._model.cuts import Cut, Cuts, NativeRun, Stretch, as_held, stretch_to
from ulprit._model.graph import Buffer, Step, View
from ulprit._model.sizes import Errors
from ulprit._results.report import Diagnosis, Output
from ulprit._results.verdict import Level, Verdict
from ulprit._values import arrays
from ulprit._values.trees import Name

# Takes a value off its format's grid, and moves it by 2^-16 of float32's rounding.
_NUDGE = 1 + 2.0**-40


class Reading(Enum):
    """What the port is taken to have computed from."""

    AS_DUMPED = auto()
    CAST_TABLES = auto()
    """Tables such as RoPE's frequencies are in the port's dtype, as `Module.to` leaves them."""
    UNROUNDED = auto()
    """It went on with wider values than it dumped, as fused kernels do, or than a narrow weight holds."""


@dataclass(frozen=True)
class Judged:
    cut: Cut
    stretch: Stretch
    output: Output
    errors: Errors
    reading: Reading


def _unrounded(x: Tensor) -> Tensor:
    """The same values, which the tape sees as the result of a rounding."""
    return (x.double() * _NUDGE).to(x.dtype) if x.is_floating_point() and 1 < x.itemsize < 8 else x


def _is_table(view: View) -> bool:
    return view.dtype.is_floating_point and not view.buffer.varies


def _labels(names: list[str]) -> Iterator[Name]:
    counts: dict[str, int] = {}
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        yield Name(name if counts[name] == 1 else f"{name} ({counts[name]})")


def _cost(steps: set[Step]) -> int:
    return sum(1 + sum(view.count for view in step.reads) for step in steps)


def _output(found: Assessment, output: Output) -> Output:
    """A tensor such as a mask or a zero state may be dull; in a model that is no reason for doubt."""
    dull = found.doubt is not None and found.doubt.kind is DoubtKind.BLIND and not found.allowance.sigma.any()
    if dull and np.array_equal(found.got.values().reshape(-1), found.allowance.truth):
        return replace(output, verdict=Verdict.ROUNDING, level=Level.AS_WRITTEN, reasons=())
    return output


class Judge:
    def __init__(self, cuts: Cuts, contract: Contract, seed: int, narrowed_to: torch.dtype | None) -> None:
        """`narrowed_to` is the port's dtype, if the model's weights were cast to it."""
        self._cuts, self._contract, self._seed, self._narrowed_to = cuts, contract, seed, narrowed_to

    def stretch(self, cut: Cut) -> Stretch:
        return stretch_to([cut.place], self._cuts, cut)

    def batches(self, cuts: list[Cut]) -> Iterator[list[tuple[Cut, Stretch]]]:
        """Where the residual stream is not dumped, each stretch holds all before it. Those are run once."""
        batch: list[tuple[Cut, Stretch]] = []
        steps: set[Step] = set()
        for cut in cuts:
            stretch = self.stretch(cut)
            own = set(stretch.steps)
            first = not self._cuts.seen(cut.buffer, cut.place.time, cut)
            if batch and not (first and 2 * _cost(own & steps) > _cost(own)):
                yield batch
                batch, steps = [], set()
            batch.append((cut, stretch))
            steps |= own if first else set()
        if batch:
            yield batch

    def _held(self, view: View, reading: Reading) -> Tensor:
        x = as_held(view)
        casts = reading is Reading.CAST_TABLES and _is_table(view) and view.buffer.name
        return x.to(self._narrowed_to).to(x.dtype) if casts else x

    def _may_be_wider(self, view: View) -> bool:
        narrow_table = _is_table(view) and view.dtype.itemsize == 2
        return narrow_table or (view.buffer.varies and view.dtype == self._narrowed_to)

    def _oracle(self, batch: list[tuple[Cut, Stretch]], reading: Reading) -> Oracle:
        steps = sorted({step for _, one in batch for step in one.steps}, key=lambda step: step.time)
        sources = list(dict.fromkeys(cut for _, one in batch for cut in one.cuts))
        views = list(dict.fromkeys(view for _, one in batch for view in one.given))
        names = [f"the port's {cut.tensor.name}" for cut in sources]
        names += [view.buffer.name or "a constant" for view in views]
        tensors = [cut.storage(cut.values()) for cut in sources] + [self._held(v, reading) for v in views]
        targets = [cut for cut, _ in batch]
        wider = reading is Reading.UNROUNDED

        def reference(**arguments: Tensor) -> list[Tensor]:
            values = list(arguments.values())
            stored = {cut: _unrounded(x) if wider else x for cut, x in zip(sources, values, strict=False)}
            given = {
                view: _unrounded(x) if wider and self._may_be_wider(view) else x
                for view, x in zip(views, values[len(sources) :], strict=True)
            }
            return self._run(steps, targets, given.__getitem__, stored.__getitem__)

        standard = Standard(reference, self._contract, Conventions(check_dtype=False), self._seed)
        return standard.oracle(((), dict(zip(_labels(names), tensors, strict=True))))

    def _run(
        self,
        steps: list[Step],
        targets: list[Cut],
        given: Callable[[View], Tensor],
        stored: Callable[[Cut], Tensor],
    ) -> list[Tensor]:
        if len(targets) == 1:
            (cut,) = targets
            run = NativeRun(self._cuts, cut, given, stored)
            run.through(steps, [cut.buffer])
            return [run.read(cut.view, cut.place.time)]
        run = NativeRun(self._cuts, None, given, stored)
        run.through(steps, [cut.buffer for cut in targets])
        return [run.made(cut.view) for cut in targets]

    def _judgement(self, batch: list[tuple[Cut, Stretch]], reading: Reading) -> tuple[Oracle, Judgement]:
        oracle = self._oracle(batch, reading)
        return oracle, judging.judge(oracle, [cut.values() for cut, _ in batch], {})

    def _judged(self, batch: list[tuple[Cut, Stretch]], reading: Reading) -> list[Judged]:
        _, judgement = self._judgement(batch, reading)
        report, results = judgement.report, []
        for number, (cut, stretch) in enumerate(batch):
            if judgement.assessments:
                found = judgement.assessments[number]
                output, errors = _output(found, report.outputs[number]), sizes.errors(found)
            else:
                reason = f"{report.summary[0].upper()}{report.summary[1:]}."
                dtype = arrays.dtype_name(cut.view.dtype)
                output = Output(
                    name="", dtype=dtype, shape=cut.view.shape, verdict=report.verdict, reasons=(reason,)
                )
                errors = Errors()
            results.append(Judged(cut, stretch, output, errors, reading))
        return results

    def _other_readings(self, stretches: list[Stretch]) -> Iterator[Reading]:
        views = [view for stretch in stretches for view in stretch.given]
        narrow = self._narrowed_to.itemsize if self._narrowed_to else math.inf
        if any(_is_table(view) and view.buffer.name and view.dtype.itemsize > narrow for view in views):
            yield Reading.CAST_TABLES
        computes = any(
            stretch.cuts and not all(step.copies for step in stretch.steps) for stretch in stretches
        )
        if computes or any(map(self._may_be_wider, views)):
            yield Reading.UNROUNDED

    def judge(self, batch: list[tuple[Cut, Stretch]]) -> list[Judged]:
        """A tensor is a bug only if it is one under every reading."""
        results = {judged.cut: judged for judged in self._judged(batch, Reading.AS_DUMPED)}
        for reading in self._other_readings([stretch for _, stretch in batch]):
            failed = [pair for pair in batch if results[pair[0]].output.verdict == Verdict.BUG]
            again = self._judged(failed, reading) if failed else []
            results |= {judged.cut: judged for judged in again if judged.output.verdict != Verdict.BUG}
        return list(results.values())

    def diagnoses(self, judged: Judged, reading: Reading) -> tuple[Diagnosis, ...]:
        oracle, judgement = self._judgement([(judged.cut, judged.stretch)], reading)
        return _diagnosis.diagnosed(None, oracle, judgement).diagnoses


def _same_values(cut: Cut, earlier: Cut) -> bool:
    if earlier.view == cut.view:
        return arrays.same_bits(cut.array(), earlier.array())
    if earlier.share != 1 or earlier.view.dtype != cut.view.dtype:
        return False
    return arrays.same_bits(cut.values(), earlier.storage(earlier.values()).as_strided(*cut.view.layout))


def distinct(matched: list[Cut]) -> tuple[list[Cut], Cuts]:
    """A tensor that the port passes on unchanged is judged once; its later names become its twins."""
    kept, cuts = [], Cuts()
    latest: dict[Buffer, Cut] = {}
    for cut in matched:
        earlier = latest.get(cut.buffer)
        holds = earlier in cuts.seen(cut.buffer, cut.place.time + 1)
        if earlier is not None and holds and _same_values(cut, earlier):
            earlier.twins.append(cut)
        else:
            kept.append(cut)
            cuts.add(cut)
            latest[cut.buffer] = cut
    return kept, cuts
