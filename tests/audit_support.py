"""Shared by the audit's tests."""

import inspect
import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ulprit


def line(tag):
    """The location of the line that ends in `# tag`, in the calling function."""
    frame = inspect.currentframe().f_back
    source, start = inspect.getsourcelines(frame.f_code)
    (offset,) = [i for i, text in enumerate(source) if text.rstrip().endswith(f"# {tag}")]
    return f"{os.path.basename(frame.f_code.co_filename)}:{start + offset}"


def audited(function, *args, **options):
    with ulprit.audit(**options) as audit:
        function(*args)
    return audit


def brief(audit):
    return [(finding.cause, finding.op, finding.location) for finding in audit.findings]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


class Faulty(TorchDispatchMode):
    """Entered before an audit, it stands for a backend in which `op` has another kernel."""

    def __init__(self, op, kernel):
        super().__init__()
        self.op, self.kernel = op, kernel

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (self.kernel if op is self.op else op)(*args, **(kwargs or {}))
