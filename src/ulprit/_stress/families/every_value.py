"""Every value of a 16- or 8-bit format, for kernels that work element by element."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch

from ulprit._aten.ops import Kind
from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.changes import varied
from ulprit._stress.fairness import NEAR_TOP
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Raising, SkipError, Stage, Trial
from ulprit._tape.nodes import Node
from ulprit._values import arrays, editing
from ulprit._values.calls import Call
from ulprit._values.editing import Floats

_MOST_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class Listed:
    """Fills an argument with these very values, over and over."""

    name: str
    values: Floats

    def __call__(self, call: Call, _: np.random.Generator) -> Call:
        array = editing.float_arguments(call)[self.name]
        filled = editing.with_values(array, np.resize(self.values, tuple(array.shape)))
        return editing.replaced(call, {self.name: filled})

    def __str__(self) -> str:
        count = len(self.values)
        return f"{self.name} " + (f"= {self.values[0]:.8g}" if count == 1 else f"taking {count:,} values")


def _pointwise(node: Node) -> bool:
    copies = node.kind in (Kind.CAST, Kind.EMPTY, Kind.BITS) or node.rule.elementwise
    return copies or not node.inputs or torch.Tag.pointwise in getattr(node.op, "tags", ())


def _arguments(scope: Scope) -> list[str]:
    """The narrow arguments whose elements each make one element of every output."""
    shapes = {tuple(truth.shape) for truth in scope.program.truth}
    if scope.program.live or len(shapes) != 1 or not all(map(_pointwise, scope.program.nodes)):
        return []
    return [
        name
        for name in varied(scope)
        if {tuple((array := scope.arrays[name]).shape)} == shapes
        and editing.format_of(array).bits <= 16
        and not arrays.describe(array.dtype)[1]
    ]


def _fair(bench: Bench, trial: Trial, values: Floats) -> Floats:
    """Those of the values at which the reference is defined, and its own run finite where the answer is."""
    program = bench.program(trial)
    keep = np.ones(len(values), bool)
    owns = [result.value for result in program.results if result.source is not None]
    for truth, own in zip(program.truth, owns, strict=False):
        if truth.is_floating_point():
            exact, got = truth.numpy().reshape(-1), editing.values_of(own).reshape(-1)
            top = editing.format_of(own).max
            sound = (
                (np.isfinite(got) | (np.abs(exact) > top)) & ~np.isnan(exact) & ~(np.abs(exact) > NEAR_TOP)
            )
            np.logical_and.at(keep, np.arange(len(sound)) % len(values), sound)
    return values[keep]


def _trials_of(scope: Scope, name: str) -> Iterator[Trial]:
    """Magnitudes from 1 outward, so that the first failure is the mildest."""
    array, generator = scope.arrays[name], scope.generator
    format = editing.format_of(array)
    values = format.decode(np.arange(1 << format.bits))
    values = values[np.abs(values) <= NEAR_TOP]
    values = values[generator.within_domain(name, values) == values]
    values = values[np.argsort(np.abs(np.log(np.abs(values) + 1e-300)), kind="stable")]
    room, sizes = math.prod(array.shape), scope.sizes
    if sizes and room < len(values):
        # The first size is usually a count of rows, which no kernel's cost is the square of.
        first = next(iter(sizes))
        larger = sizes | {first: sizes[first] * -(-len(values) // room)}
        with contextlib.suppress(SkipError):
            next_up = editing.float_arguments(generator.make(Trial(sizes | {first: sizes[first] + 1})))[name]
            if room < math.prod(next_up.shape) <= room + room // sizes[first]:
                room = math.prod(editing.float_arguments(generator.make(Trial(larger)))[name].shape)
                sizes = larger
    for start in range(0, len(values), room)[:_MOST_BATCHES]:
        batch = values[start : start + room]
        try:
            batch = _fair(scope.bench, Trial(sizes, (Listed(name, batch),)), batch)
        except SkipError:
            continue
        if len(batch):
            yield Trial(sizes, (Listed(name, batch),))
            if scope.last_skip is None:
                scope.listed[name] += len(batch)


def _failing(outcome: Outcome) -> Listed:
    """In the order listed, which is from the mildest."""
    listed = outcome.trial.edits[0]
    assert isinstance(listed, Listed)
    found = outcome.judgement.assessments
    places = [np.flatnonzero(one.allowance.ratios(one.got) > 1) % len(listed.values) for one in found]
    return Listed(listed.name, listed.values[np.unique(np.concatenate([np.zeros(0, int), *places]))])


def _one_value(bench: Bench, outcome: Outcome) -> Outcome:
    failing = _failing(outcome)
    one = dataclasses.replace(outcome.trial, edits=(Listed(failing.name, failing.values[:1]),))
    return (bench.fails(one) if len(failing.values) else None) or outcome


def _range(_: Bench, first: Outcome, __: Outcome) -> str | None:
    sizes, listed = np.abs(_failing(first).values), first.trial.edits[0]
    assert isinstance(listed, Listed)
    share = f"{len(sizes):,} of the {len(listed.values):,} values tried"
    return f"fails for {share}, with |x| from {sizes.min():.6g} to {sizes.max():.6g}" if len(sizes) else None


def _trials(scope: Scope) -> Iterator[Trial]:
    for name in _arguments(scope):
        yield from _trials_of(scope, name)


FAMILIES = [Family("every-value", Stage.LAST, _trials, Raising.REFUSAL, shrink=_one_value, cliff=_range)]
