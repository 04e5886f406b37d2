"""What the tests of `stress` share."""

import torch
import torch.nn.functional as F

import ulprit
from ulprit._stress.plan import FAMILIES


def rows(dtype, m=8, n=64):
    return (torch.randn(m, n).to(dtype),)


def row_sum(x):
    return x.float().sum(-1).to(x.dtype)


def silu(x):
    return F.silu(x.float()).to(x.dtype)


def search(kernel, reference, inputs=rows, dtype=torch.float16, only=None, **options):
    """`only` names the families to keep."""
    if only is not None:
        options["without"] = set(FAMILIES) - set(only.split())
    return ulprit.stress(kernel, reference, inputs, dtype=dtype, raise_exception=False, **options)
