"""Variances, norms and normalisation layers."""

import functools
import math

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Axes, Rule


def _square_size(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.is_complex() else x * x


def _var_mean(a: Arguments) -> tuple[Tensor, Tensor]:
    x, dim, keepdim = a["self"], a["dim"] or None, a["keepdim"]
    mean = x.mean(dim, keepdim=True)
    count = x.numel() // max(mean.numel(), 1) - (1 if a["correction"] is None else a["correction"])
    variance = _square_size(x - mean).sum(dim, keepdim=keepdim) / max(count, 0)
    return variance, mean.reshape(variance.shape)


def _std_mean(a: Arguments) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(a)
    return variance.sqrt(), mean


def _vector_norm(a: Arguments) -> Tensor:
    x, order, where = a["self"], a["ord"], {"dim": a["dim"] or (), "keepdim": a["keepdim"]}
    if order == 2:
        return _square_size(x).sum(**where).sqrt()
    size: Tensor = x.abs()
    if math.isinf(order):
        return size.amax(**where) if order > 0 else size.amin(**where)
    if order in (0, 1):
        return (size if order else (size != 0).float()).sum(**where)
    return size.pow(order).sum(**where).pow(1 / order)


def _batch_norm(training: bool, a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """As x * scale + shift, which is how inference folds it, and errs more than (x - mean) * scale."""
    x, mean, variance = a["input"], a.get("running_mean"), a.get("running_var")
    if a.get("training", training):
        running = mean, variance
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // len(mean)
        for kept, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.copy_(kept * (1 - a["momentum"]) + new * a["momentum"])
    assert mean is not None and variance is not None
    inverse = (variance + a["eps"]).rsqrt()
    scale = inverse if a["weight"] is None else inverse * a["weight"]
    shift = -mean * scale if a["bias"] is None else a["bias"] - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + shift.reshape(shape), mean, inverse


def _miopen_batch_norm(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    return _batch_norm(True, a | {"momentum": a["exponential_average_factor"], "eps": a["epsilon"]})


def _running_statistics(a: Arguments) -> dict[str, bool]:
    """Some schemas hide the update, and some claim one that is not made."""
    return dict.fromkeys(("running_mean", "running_var"), bool(a.get("training", True)))


def _by_row(a: Arguments, rank: int) -> Axes:
    rows = rank - len(a["normalized_shape"])
    return {"input": tuple(axis if axis < rows else None for axis in range(rank))}


def _largest_distance(a: Arguments) -> str | None:
    return "it looks for a rounded distance, which float64 misses" if math.isinf(a["p"]) else None


RULES = [
    Rule("var_mean", formula=_var_mean),
    Rule("var", formula=lambda a: _var_mean(a)[0]),
    Rule("std_mean", formula=_std_mean),
    Rule("std", formula=lambda a: _var_mean(a)[0].sqrt()),
    Rule("linalg_vector_norm", formula=_vector_norm, reduces=True),
    Rule("norm", reduces=True),
    Rule("_pdist_backward _cdist_backward", no_truth=_largest_distance),
    Rule("native_layer_norm", axes=_by_row, layer_norm=True),
    Rule(
        "native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
        formula=functools.partial(_batch_norm, True),
        changes=_running_statistics,
    ),
    Rule("cudnn_batch_norm", changes=_running_statistics, defined=3),
    Rule("miopen_batch_norm", formula=_miopen_batch_norm, changes=_running_statistics),
    Rule("batch_norm_update_stats", changes=_running_statistics),
    Rule(
        "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
        changes=_running_statistics,
        device_only="it is one step of SyncBatchNorm. Use BatchNorm on the whole batch",
    ),
    Rule(
        "_native_batch_norm_legit_no_training _batch_norm_no_update",
        formula=functools.partial(_batch_norm, False),
    ),
]
