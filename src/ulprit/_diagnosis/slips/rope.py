"""RoPE with another base, pairing, direction or position."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.fitting import fit_number, squared_error
from ulprit._diagnosis.injection import BFLOAT16, FLOAT16
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._diagnosis.rotations import (
    Frequencies,
    Rotation,
    angles_of,
    doubling,
    frequencies,
    rotations,
    turned,
)
from ulprit._results.verdict import Cause
from ulprit._tape import rounding
from ulprit._tape.nodes import Node

# Where the search for a base starts: those of well-known models, and enough between them.
_BASES = (1e4, 1e6, 5e5, 1e5, 1e3, 3e4, 5e6)
# A start that leaves more than this share of the squared error is not near the kernel's base.
_NEAR = 0.7
_FITTED = 0.05
Turn = Callable[[Rotation, Tensor], Tensor]


def _rotations(failure: FailedOutput) -> list[Rotation]:
    return rotations(failure.tape)


def _turning(failure: FailedOutput, found: list[Rotation], turn: Turn) -> Floats | None:
    """The output when `turn` stands in for each rotation."""
    by_node = {rotation.node.index: rotation for rotation in found}

    def compute(node: Node, arguments: Arguments) -> list[Tensor]:
        rotation = by_node[node.index]
        return [rotation.as_result(turn(rotation, rotation.undone(node.call(arguments)[0])))]

    return failure.replay([rotation.node for rotation in found], compute)


def _table(like: Tensor, angles: Tensor) -> Tensor:
    """Of the same radius, and as coarsely rounded."""
    table = torch.polar(like.abs().median(), angles)
    coarse = next((f for f in (BFLOAT16, FLOAT16) if rounding.representable(like, f, 0.0)), None)
    return table if coarse is None else rounding.quantize(table, coarse)


def _with_other_tables(
    failure: FailedOutput,
) -> tuple[Node, Frequencies, Callable[[float], Floats | None]] | None:
    """For tables that arrive ready: a node, their frequencies, and the output as a function of the base."""
    read = ((rotation, frequencies(angles_of(rotation.table))) for rotation in failure.once(_rotations))
    known = {rotation.node.index: (rotation, found) for rotation, found in read if found is not None}

    def predict(base: float) -> Floats | None:
        def turn(rotation: Rotation, x: Tensor) -> Tensor:
            angles = known[rotation.node.index][1].angles(base)
            return turned(x, _table(rotation.table, angles), rotation.pairing)

        return _turning(failure, [rotation for rotation, _ in known.values()], turn) if base > 1 else None

    return next(((rotation.node, found, predict) for rotation, found in known.values()), None)


def _with_other_angles(
    failure: FailedOutput,
) -> tuple[Node, Frequencies, Callable[[float], Floats | None]] | None:
    """The same for a reference that takes the sines and cosines itself."""
    known = {}
    for node in injection.computing(failure):
        angles = failure.tape.operand(node, "self")
        if (
            angles is not None
            and angles.ndim
            and angles.numel()
            and injection.computes(node, torch.cos, torch.sin)
        ):
            layout = doubling(angles)
            if not angles.is_complex() and (
                found := frequencies(layout.split(angles)[0] if layout else angles)
            ):
                known[node.index] = node, found, layout

    def predict(base: float) -> Floats | None:
        def compute(node: Node, arguments: Arguments) -> list[Tensor]:
            _, found, layout = known[node.index]
            angles = found.angles(base)
            return node.call(arguments | {"self": layout.join(angles, angles) if layout else angles})

        return failure.replay([node for node, _, _ in known.values()], compute) if base > 1 else None

    return next(((node, found, predict) for node, found, _ in known.values()), None)


def base(failure: FailedOutput) -> Iterator[Hypothesis]:
    found = _with_other_angles(failure) or _with_other_tables(failure)
    if found is None:
        return
    node, stated, predict = found
    fix = "take RoPE's base (rope_theta) and its scaling from the model's configuration."

    left = functools.partial(squared_error, failure)
    tried = {value: predict(value) for value in dict.fromkeys((stated.base, *_BASES))}
    said = (
        f"RoPE's frequencies are the plain powers of {stated.base:.10g}, not rescaled or rounded: using those"
    )
    yield Hypothesis(Cause.WRONG_FORMULA, said, fix, tried[stated.base], node.location)
    best = min(tried, key=lambda value: left(tried[value]))
    if best == stated.base or left(tried[best]) < _NEAR * left(failure.unchanged):
        fitted = fit_number(failure, predict, best, best / 32, None if best == stated.base else tried[best])
        if fitted is not None and fitted.value != stated.base:
            said = f"RoPE's base is {fitted.value:.10g}, not {stated.base:.10g}: using that base"
            yield Hypothesis(Cause.WRONG_FORMULA, said, fix, fitted.prediction, node.location, _FITTED)


def _half_changed(rotation: Rotation, x: Tensor) -> Tensor:
    """The other pairing, with tables that are still laid out for the reference's."""
    table, other = rotation.pairing.join(rotation.table, rotation.table), rotation.pairing.other
    a, b = other.split(x)
    return x * table.real + other.join(-b, a) * table.imag


def _shifted(places: int, rotation: Rotation, x: Tensor) -> Tensor:
    angles = angles_of(rotation.table)
    found = frequencies(angles)
    table = rotation.table if found is None else rotation.table * (1j * places * found.steps).exp()
    return turned(x, table, rotation.pairing)


def style(failure: FailedOutput) -> Iterator[Hypothesis]:
    found = failure.once(_rotations)
    if not found:
        return
    own, location = found[0].pairing, found[0].node.location
    pairs = f"RoPE's style is to pair {own.other.value}, not {own.value}"
    fix = "rotate the same pairs as the reference, or permute the rows of the query and key weights to match."
    layouts: dict[str, Turn] = {
        f"{pairs}: pairing them so": lambda r, x: turned(x, r.table, r.pairing.other),
        f"{pairs}, with cos and sin still laid out the old way: pairing them so": _half_changed,
    }
    for said, turn in layouts.items():
        yield Hypothesis(Cause.WRONG_LAYOUT, said, fix, _turning(failure, found, turn), location)
    formulas: dict[str, Turn] = {
        "RoPE turns the other way: negating its sines": lambda r, x: turned(x, r.table.conj(), r.pairing),
        "RoPE is not applied: leaving it out": lambda _, x: x,
        "RoPE's positions are off by one: adding 1 to them": functools.partial(_shifted, 1),
        "RoPE's positions are off by one: taking 1 from them": functools.partial(_shifted, -1),
    }
    groups = {"": found}
    if len(found) == 2:
        groups |= {
            " in the first of the two rotations": found[:1],
            " in the second of the two rotations": found[1:],
        }
    for (where, group), (said, turn) in itertools.product(groups.items(), formulas.items()):
        result = _turning(failure, group, turn)
        yield Hypothesis(
            Cause.WRONG_FORMULA, said + where, "apply RoPE as the reference does.", result, location
        )


EXPERIMENTS = [Experiment(Rank.SLIP, style), Experiment(Rank.SLIP, base)]
