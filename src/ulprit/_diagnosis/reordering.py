"""Gives the kernel the terms of its sums in another order. Only a running sum's errors change with that."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulprit._aten.ops import Kind
from ulprit._budget.allowance import Floats
from ulprit._diagnosis.failure import FailedOutput, Indices
from ulprit._tape.nodes import Node
from ulprit._values import editing
from ulprit._values.calls import Call, arrays_of

_SUMS = (Kind.SUM, Kind.SCAN, Kind.MATMUL, Kind.LINEAR, Kind.PRODUCT, Kind.FFT)
# Independent errors differ by twice their energy. This share of it is a change, and that one none.
_CHANGED, _UNCHANGED = 0.4, 0.2
_MOST_WAYS = 8


def length_of(node: Node) -> int:
    """How many terms each of its sums has."""
    shape, results = node.inputs[0].shape or (1,), max(math.prod(node.outputs[0].shape), 1)
    if node.kind is Kind.SCAN:
        return int(shape[node.arguments["dim"]])
    return shape[-1] if node.kind is Kind.MATMUL else math.prod(shape) // results


def running_sums(failure: FailedOutput) -> list[Node]:
    """Two terms have no order."""
    sums = [node for node in failure.program.nodes if node.kind in _SUMS and node.outputs[0].real]
    return [n for n in sums if n.kind not in (Kind.SUM, Kind.MATMUL, Kind.SCAN) or length_of(n) > 2]


def _permuted(array: Any, order: Indices, axis: int) -> Any:
    return editing.with_values(array, editing.values_of(array).take(order, axis))


def _calls(failure: FailedOutput, order: Indices) -> Iterator[Call]:
    """In each, every argument that has axes of that length is permuted along one of them."""
    arrays = {n: a for n, a in arrays_of(failure.call).items() if not editing.format_of(a).packed}
    axes = {name: [i for i, n in enumerate(a.shape) if n == len(order)][::-1] for name, a in arrays.items()}
    axes = {name: found for name, found in axes.items() if found}
    for way in itertools.islice(itertools.product(*axes.values()), _MOST_WAYS if axes else 0):
        moved = {name: _permuted(arrays[name], order, axis) for name, axis in zip(axes, way, strict=True)}
        yield editing.replaced(failure.call, moved)


def _put_back(failure: FailedOutput, truth: Floats, order: Indices) -> Indices | None:
    """Where each element has gone, if the answer is the same but for that order."""
    places = np.arange(len(truth)).reshape(failure.shape)
    moved = [places.take(np.argsort(order), i) for i, n in enumerate(failure.shape) if n == len(order)]
    for found in (each.reshape(-1) for each in (places, *moved)):
        if not (np.abs(truth[found] - failure.truth) > failure.allowed).any():
            return found
    return None


def _change(failure: FailedOutput, length: int) -> float | None:
    """The share of the errors that changes; None if no order of the arguments leaves the answer alone."""
    order, shares = np.random.default_rng(0).permutation(length), []
    for call in _calls(failure, order):
        truth = failure.truth_on(call)
        places = None if truth is None else _put_back(failure, truth, order)
        if places is not None and (got := failure.got_on(call)) is not None:
            changes = failure.in_units(got[places] - failure.got)
            shares.append(float(changes @ changes / (2 * failure.errors @ failure.errors)))
    return max(shares, default=None)


class OrderEffect(NamedTuple):
    matters_in: Node | None
    """A sum whose order changes the errors."""
    matters_nowhere: bool
    """Whether every sum was put in another order, and the errors stayed."""


def order_of_terms(failure: FailedOutput) -> OrderEffect:
    sums = {length_of(node): node for node in running_sums(failure)}
    shares = []
    for length, node in sorted(sums.items(), reverse=True) if failure.repeatable else ():
        shares.append(_change(failure, length) if node.kind in (Kind.SUM, Kind.MATMUL) else None)
        if (shares[-1] or 0) >= _CHANGED:
            return OrderEffect(node, False)
    return OrderEffect(
        None, bool(shares) and all(share is not None and share < _UNCHANGED for share in shares)
    )
