"""Sums, products and scans along axes, scattered sums, and Fourier transforms."""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Axes, Kind, Rule

_BY_REDUCTION = {
    "sum": Kind.LINEAR,
    "add": Kind.LINEAR,
    "mean": Kind.LINEAR,
    "prod": Kind.PRODUCT,
    "multiply": Kind.PRODUCT,
    "amax": Kind.MOVE,
    "amin": Kind.MOVE,
}


def _by_reduction(a: Arguments) -> Kind | None:
    reduction = a.get("reduce")
    return _BY_REDUCTION.get(reduction, Kind.OPAQUE) if isinstance(reduction, str) else None


def across_dim(a: Arguments, rank: int) -> Axes:
    """For an op that works along `dim`, and whose tensors all have the shape of its result."""
    others = tuple(None if axis == a["dim"] % rank else axis for axis in range(rank))
    return {name: others for name, value in a.items() if isinstance(value, Tensor)}


def _nansum(a: Arguments) -> Tensor:
    return torch.where(a["self"].isnan(), 0, a["self"]).sum(a["dim"], keepdim=a["keepdim"])


RULES = [
    Rule("sum", Kind.SUM, reduces=True, grows=True),
    Rule("mean", Kind.SUM, reduces=True, mean=True),
    Rule("nansum", formula=_nansum, absorbs=True),
    Rule("cumsum", Kind.SCAN, axes=across_dim, grows=True),
    Rule("prod", Kind.PRODUCT, along_dim=True, shy_argument=0, grows=True),
    Rule("cumprod", Kind.PRODUCT, along_dim=True, grows=True),
    Rule("index_add scatter_add", Kind.LINEAR, across_batch=True),
    Rule("scatter", Kind.MOVE, refine=_by_reduction, along_dim=True),
    Rule("scatter_reduce", refine=_by_reduction, across_batch=True),
    Rule("index_reduce", refine=_by_reduction, vector_index=True),
    Rule("_fft_c2c _fft_c2r _fft_r2c", Kind.FFT),
]
