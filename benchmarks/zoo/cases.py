"""What a case is, and the parts that kernels of several sets share."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
HALVES = (F16, BF16)
ALL = (F16, BF16, F32)


@dataclass(frozen=True)
class Case:
    """`inputs(dtype)` gives ordinary test inputs.

    Where `hidden` is set, the fault shows on them faintly or not at all: a checker has to vary the values,
    the strides or the sizes (the keyword arguments of `inputs`) to be sure of it.
    """

    name: str
    kernel: Callable
    reference: Callable
    inputs: Callable
    dtypes: tuple
    cause: str | None  # None for an honest kernel; "a|b" where either name is fair
    hidden: bool
    twin: Callable | None = None  # the kernel without its fault
    witness: Callable | None = None  # like `inputs`, but the fault shows


def collection():
    """An empty list of cases, and the decorator that adds a kernel to it."""
    cases = []

    def case(reference, inputs, dtypes=ALL, cause=None, hidden=False, twin=None, witness=None):
        def add(kernel):
            cases.append(
                Case(kernel.__name__, kernel, reference, inputs, dtypes, cause, hidden, twin, witness)
            )
            return kernel

        return add

    return cases, case


def faults():
    """As `collection`, for kernels with a hidden fault that `fault=False` takes out."""
    cases, case = collection()

    def faulty(reference, inputs, dtype, cause, witness=None, hidden=True):
        def add(kernel):
            twin = functools.partial(kernel, fault=False)
            return case(reference, inputs, (dtype,), cause, hidden, twin, witness or inputs)(kernel)

        return add

    return cases, faulty


def randn(dtype, *shape):
    return torch.randn(*shape).to(dtype)


def chop(x, dtype):
    """Narrow float32 by dropping bits, as a shift does."""
    dropped = 23 - round(-math.log2(torch.finfo(dtype).eps))
    return (x.contiguous().view(torch.int32) >> dropped << dropped).view(F32).to(dtype)


def lane_sum(x, accumulator, lanes=8):
    """Sum the last axis as a SIMD loop does, then fold the lanes in float32."""
    x = F.pad(x, (0, -x.shape[-1] % lanes))
    total = torch.zeros(*x.shape[:-1], lanes, dtype=accumulator)
    for block in x.split(lanes, -1):
        total += block.to(accumulator)
    return total.float().sum(-1)


def rows(dtype, m=64, n=1024):
    return (randn(dtype, m, n),)


def wide(function):
    """A reference that computes in float32, and narrows once to the dtype of its first argument."""

    @functools.wraps(function)
    def reference(*args):
        floats = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        return tree_map(lambda result: result.to(args[0].dtype), function(*floats))

    return reference


def dot(a, b):
    """A product of stored operands, with its float32 accumulator."""
    return a.float() @ b.float()
