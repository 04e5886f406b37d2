"""Factorisations are defined only up to signs, phases or an order. Does a result depend on those?"""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._tape.machine import Policy
from ulprit._tape.nodes import Node

# Far above float64's rounding in any usable factorisation, and below float32's.
_SAME = 2.0**-26


def _phases(count: int, like: Tensor, period: int) -> Tensor:
    """Turns every `period`-th of `count` vectors."""
    turned = torch.arange(count) % period == 0
    return torch.where(turned, torch.tensor(1j if like.is_complex() else -1, dtype=like.dtype), 1)


def another_choice(period: int) -> Policy:
    """The policy of an exact run that picks other, equally right factors."""

    def policy(node: Node, arguments: Arguments) -> list[Tensor]:
        results = node.call(arguments)
        if node.rule.ambiguous is None:
            return results
        columns, rows, any_order = node.rule.ambiguous
        if any_order:
            results = [result.roll(1, -1) for result in results]
        if columns is not None and (left := results[columns]).ndim > 1:
            results[columns] = left * _phases(left.shape[-1], left, period)
        if rows is not None and (right := results[rows]).ndim > 1:
            results[rows] = right * _phases(right.shape[-2], right, period).conj()[:, None]
        return results

    return policy


def differ(a: Tensor, b: Tensor) -> bool:
    if not a.numel() or not (a.is_floating_point() or a.is_complex()):
        return not torch.equal(a, b)
    return bool(((a - b).abs() > _SAME * a.abs().nan_to_num(0, 0).max()).any())
