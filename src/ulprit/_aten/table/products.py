"""Matrix products and convolutions."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Kind, Rule


def _plus(a: Arguments, product: Tensor) -> Tensor:
    product = product if a["alpha"] == 1 else product * a["alpha"]
    if a["beta"] == 0:
        return product
    result: Tensor = product + (a["self"] if a["beta"] == 1 else a["self"] * a["beta"])
    return result


def grouped(a: Arguments, multiply: Callable[[Tensor, Tensor], Tensor] = torch.matmul) -> Tensor:
    """`multiply` is called on the matrices of each group in turn."""
    x: Tensor = a["self"]
    y: Tensor = a["mat2"]
    if a["bias"] is not None:
        raise NotImplementedError
    if a["offs"] is None:
        return torch.stack([multiply(*pair) for pair in zip(x, y, strict=True)])
    groups = [slice(*pair) for pair in itertools.pairwise([0, *map(int, a["offs"])])]
    if x.ndim == y.ndim:
        return torch.stack([multiply(x[:, group], y[group]) for group in groups])
    # What lies past the last offset is never written.
    result = x.new_empty(x.shape[-2], y.shape[-1])
    for i, group in enumerate(groups):
        if y.ndim == 3:
            result[group] = multiply(x[group], y[i])
        else:
            result[:, group] = multiply(x[i], y[:, group])
    return result


# Only a device has the overloads with `out_dtype`.
_with_out_dtype = functools.partial(
    Rule, result_dtype=lambda a: a.get("out_dtype") or a["self"].dtype, product=True
)
_plain = functools.partial(
    _with_out_dtype,
    formula=lambda a: a["self"] @ a["mat2"],
    opens=lambda a: "out_dtype" in a,
    kind=Kind.MATMUL,
    grows=True,
)

RULES = [
    _plain("mm", axes=lambda *_: {"self": (0, None), "mat2": (None, 1)}),
    _plain("bmm", axes=lambda *_: {"self": (0, 1, None), "mat2": (0, None, 2)}),
    _with_out_dtype(
        "addmm",
        formula=lambda a: _plus(a, a["mat1"] @ a["mat2"]),
        axes=lambda *_: {"self": (0, 1), "mat1": (0, None), "mat2": (None, 1)},
        grows=True,
    ),
    _with_out_dtype(
        "baddbmm",
        formula=lambda a: _plus(a, a["batch1"] @ a["batch2"]),
        axes=lambda *_: {"self": (0, 1, 2), "batch1": (0, 1, None), "batch2": (0, None, 2)},
    ),
    Rule("addbmm", formula=lambda a: _plus(a, (a["batch1"] @ a["batch2"]).sum(0))),
    Rule("addmv", formula=lambda a: _plus(a, (a["mat"] @ a["vec"][:, None])[:, 0])),
    Rule("mv", formula=lambda a: (a["self"] @ a["vec"][:, None])[:, 0]),
    Rule("dot", formula=lambda a: (a["self"] * a["tensor"]).sum()),
    Rule("vdot", formula=lambda a: (a["self"].conj() * a["other"]).sum()),
    Rule("_grouped_mm", formula=grouped),
    Rule(
        "convolution",
        Kind.LINEAR,
        axes=lambda _, rank: {"input": (0, *[None] * (rank - 1))},
        product=True,
        convolution=True,
    ),
    Rule("_convolution conv_tbc _trilinear", Kind.LINEAR, product=True, convolution=True),
    Rule("convolution_backward", Kind.LINEAR, product=True, convolution=True, across_batch=True),
]
