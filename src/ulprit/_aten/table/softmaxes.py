"""The softmax and its kin."""

import math
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Rule
from ulprit._aten.table.sums import across_dim


def shifted(x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    top = x.amax(dim, keepdim=True)
    return (x - top).exp(), top


def _softmax(a: Arguments) -> Tensor:
    weights, _ = shifted(a["self"], a["dim"])
    return weights / weights.sum(a["dim"], keepdim=True)


def _safe_softmax(a: Arguments) -> Tensor:
    return torch.where((a["self"] == -math.inf).all(a["dim"], keepdim=True), 0, _softmax(a))


def _log_softmax(a: Arguments) -> Tensor:
    weights, top = shifted(a["self"], a["dim"])
    result: Tensor = a["self"] - (top + weights.sum(a["dim"], keepdim=True).log())
    return result


def _logaddexp(a: Arguments) -> Tensor:
    x, y = a["self"], a["other"]
    if x.is_complex():
        raise NotImplementedError
    return torch.maximum(x, y) + torch.where(x.isinf() & (x == y), 0, -(x - y).abs()).exp().log1p()


RULES = [
    Rule("_softmax", formula=_softmax, axes=across_dim, softmax=True, absorbs=True, tail=True),
    Rule("_safe_softmax", formula=_safe_softmax, axes=across_dim, softmax=True, absorbs=True, tail=True),
    Rule("_log_softmax", formula=_log_softmax, axes=across_dim, softmax=True, logarithmic=True),
    Rule("_softmax_backward_data _log_softmax_backward_data", axes=across_dim, tail=True),
    Rule("logaddexp", formula=_logaddexp, absorbs=True),
    Rule("logsumexp logcumsumexp", absorbs=True),
]
