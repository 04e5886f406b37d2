"""Every value of a 16- or 8-bit format, for kernels that work element by element."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch

from ulprit._aten.ops import Kind
from ulprit._error_model.program import Program
from ulprit._stress.bench import NEAR_TOP, Bench
from ulprit._stress.trial import SkipError, Trial
from ulprit._tape.nodes import Node
from ulprit._values import arrays as _arrays
from ulprit._values import editing
from ulprit._values.editing import Floats

_MOST_BATCHES = 64


def _pointwise(node: Node) -> bool:
    copies = node.kind in (Kind.CAST, Kind.EMPTY, Kind.BITS) or node.rule.elementwise
    return copies or not node.inputs or torch.Tag.pointwise in getattr(node.op, "tags", ())


def arguments(bench: Bench, program: Program) -> list[str]:
    """The narrow arguments whose elements each make one element of every output."""
    shapes = {tuple(truth.shape) for truth in program.truth}
    if program.live or len(shapes) != 1 or not all(map(_pointwise, program.nodes)):
        return []
    arrays = {name: bench.generator.arrays[name] for name in bench.generator.varied}
    return [
        name
        for name, array in arrays.items()
        if {tuple(array.shape)} == shapes
        and editing.format_of(array).bits <= 16
        and not _arrays.describe(array.dtype)[1]
    ]


def _fair(bench: Bench, trial: Trial, values: Floats) -> Floats:
    """Those of the values at which the reference is defined, and its own run finite where the answer is."""
    program = bench.program(bench.generator.make(trial))
    keep = np.ones(len(values), bool)
    owns = [result.value for result in program.results if result.source is not None]
    for truth, own in zip(program.truth, owns, strict=False):
        if truth.is_floating_point():
            exact, got = truth.numpy().reshape(-1), editing.values_of(own).reshape(-1)
            top = editing.format_of(own).max
            sound = (
                (np.isfinite(got) | (np.abs(exact) > top)) & ~np.isnan(exact) & ~(np.abs(exact) > NEAR_TOP)
            )
            # The values repeat to fill the argument.
            np.logical_and.at(keep, np.arange(len(sound)) % len(values), sound)
    return values[keep]


def trials(bench: Bench, name: str) -> Iterator[Trial]:
    """Magnitudes from 1 outward, so that the first failure is the mildest."""
    array = bench.generator.arrays[name]
    format = editing.format_of(array)
    values = format.decode(np.arange(1 << format.bits))
    values = values[np.abs(values) <= NEAR_TOP]
    values = values[bench.generator.within_domain(name, values) == values]
    values = values[np.argsort(np.abs(np.log(np.abs(values) + 1e-300)), kind="stable")]
    room = math.prod(array.shape)
    sizes = bench.generator.defaults
    if sizes and room < len(values):
        last = list(sizes)[-1]
        larger = sizes | {last: sizes[last] * -(-len(values) // room)}
        with contextlib.suppress(SkipError):
            room, sizes = (
                math.prod(editing.float_arguments(bench.generator.make(Trial(larger)))[name].shape),
                larger,
            )
    for start in range(0, len(values), room)[:_MOST_BATCHES]:
        batch = values[start : start + room]
        try:
            batch = _fair(bench, Trial(sizes, "every-value", listed=(name, batch)), batch)
        except Exception:
            continue
        if len(batch):
            yield Trial(sizes, "every-value", listed=(name, batch))
