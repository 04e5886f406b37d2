"""The kernels of `ulprit demo`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ulprit._check import check
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict

# The release in which the embedding fault was confirmed. Another may have mended it.
_CONFIRMED_IN = "2.13."


class Scene(NamedTuple):
    title: str
    story: str
    described: tuple[Verdict, ...]
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    args: tuple[Tensor, ...]


def _row_sums(x: Tensor) -> Tensor:
    return x.float().sum(-1).to(x.dtype)


def _in_lanes(dtype: torch.dtype, x: Tensor) -> Tensor:
    lanes = torch.zeros(len(x), 8, dtype=dtype)
    for block in x.split(8, -1):
        lanes += block
    return lanes.double().sum(-1).to(x.dtype)


def _embedding_gradient(grad: Tensor) -> Tensor:
    table = grad.new_zeros(1, grad.shape[1]).requires_grad_()
    rows = F.embedding(torch.zeros(len(grad), dtype=torch.long), table)
    return torch.autograd.grad(rows, table, grad)[0][0]


def _forwards(x: Tensor, basis: Tensor) -> Tensor:
    first, *rest = (x[:, None] * basis).unbind()
    return sum(rest, first)


def _backwards(x: Tensor, basis: Tensor) -> Tensor:
    return _forwards(x.flip(0), basis.flip(0))


def _dct_inputs(n: int) -> tuple[Tensor, Tensor]:
    k = torch.arange(n, dtype=torch.float64)
    basis = torch.cos(math.pi * (k[:, None] + 0.5) * k / n) * torch.where(k > 0, 2 / n, 1 / n).sqrt()
    return k.float(), basis.float()


def _scenes() -> list[Scene]:
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(64, 1024, generator=generator).half()
    grad = torch.randn(4096, 64, generator=generator).bfloat16()
    dct = _dct_inputs(8)
    noise = (
        "; ".join(f"{value:.2g}" for value in order(*dct)[2::2].tolist()) for order in (_forwards, _backwards)
    )
    bug, rounding = (Verdict.BUG,), (Verdict.ROUNDING,)
    return [
        Scene(
            "A float16 sum in eight float16 lanes",
            "A SIMD loop that never widens: a bug.",
            bug,
            functools.partial(_in_lanes, torch.float16),
            _row_sums,
            (rows,),
        ),
        Scene(
            "The same sum in float32 lanes",
            "Another order than PyTorch's, and sound: rounding.",
            rounding,
            functools.partial(_in_lanes, torch.float32),
            _row_sums,
            (rows,),
        ),
        Scene(
            "PyTorch's own bfloat16 F.embedding backward",
            "4,096 gradients for one token: a bug that is live in PyTorch "
            f"2.13. This is {torch.__version__}.",
            bug if torch.__version__.startswith(_CONFIRMED_IN) else bug + rounding,
            _embedding_gradient,
            lambda grad: _row_sums(grad.T),
            (grad,),
        ),
        Scene(
            "The float32 DCT-II of 0..7, summed in two orders",
            "Entries 2, 4 and 6 are noise around zero ({} forwards, {} backwards): rounding.".format(*noise),
            rounding,
            _backwards,
            _forwards,
            dct,
        ),
    ]


def play() -> Iterator[tuple[Scene, Report]]:
    for scene in _scenes():
        yield scene, check(scene.kernel, scene.reference, scene.args, raise_exception=False)
