"""Sums, products and scans along axes, scattered sums, and Fourier transforms."""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Kind, Rule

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


def _nansum(a: Arguments) -> Tensor:
    return torch.where(a["self"].isnan(), 0, a["self"]).sum(a["dim"], keepdim=a["keepdim"])


RULES = [
    Rule("sum", Kind.SUM, reduces=True, grows=True),
    Rule("mean", Kind.SUM, reduces=True, mean=True),
    Rule("nansum", formula=_nansum, absorbs=True),
    Rule("cumsum", Kind.SCAN, grows=True),
    Rule("prod cumprod", Kind.PRODUCT, grows=True),
    Rule("index_add scatter_add", Kind.LINEAR, across_batch=True),
    Rule("scatter", Kind.MOVE, refine=_by_reduction),
    Rule("scatter_reduce", refine=_by_reduction, across_batch=True),
    Rule("index_reduce", refine=_by_reduction, vector_index=True),
    Rule("_fft_c2c _fft_c2r _fft_r2c", Kind.FFT),
]
