"""The safe reductions stay within the default contract on the inputs that stress chooses."""

import pytest
import torch

import ulprit
from ulprit import safe

REFERENCES = {"sum": torch.sum, "mean": torch.mean, "var": torch.var, "min": torch.amin, "max": torch.amax}
DTYPES = ["float16", "bfloat16", "float32"]
ALONG_LAST = [(name, dtype, -1) for name in REFERENCES for dtype in DTYPES]
ALONG_FIRST = [("sum", "float16", 0), ("mean", "bfloat16", 0), ("var", "float32", 0), ("max", "float16", 0)]


def matrix(dtype, m=6, n=96):
    return (torch.randn(m, n).to(dtype),)


def stress(kernel, name, dtype, dim):
    def reference(x):
        return REFERENCES[name](x.float(), dim).to(x.dtype)

    return ulprit.stress(kernel, reference, matrix, dtype=getattr(torch, dtype), raise_exception=False)


# torch.var warns of an axis of size 1, which stress tries.
@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize(("name", "dtype", "dim"), ALONG_LAST + ALONG_FIRST)
@pytest.mark.slow
def test_safe_reduction_passes_stress(name, dtype, dim):
    report = stress(lambda x: getattr(safe, name)(x, dim), name, dtype, dim)
    assert report.ok, str(report)


def test_the_same_stress_fails_a_mean_that_narrows_its_sum():
    report = stress(lambda x: safe.sum(x, -1) / x.shape[-1], "mean", "float16", -1)
    assert report.verdict == "bug", str(report)
