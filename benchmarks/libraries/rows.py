"""What the benchmark knows of one kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Row:
    name: str
    kernel: Callable
    reference: Callable
    inputs: Callable
    """Gives the arguments for a dtype."""
    gradients: bool = True
    dtypes: tuple[str, ...] = ("float16", "float32")
    """Those that the kernel takes."""
    options: Mapping = field(default_factory=dict)
    """Further options of `check`, which state the kernel's calling convention."""
    bugs: Mapping[str, str] = field(default_factory=dict)
    """By dtype: the real fault, as the kernel's source shows it."""
    explained: Mapping[str, str] = field(default_factory=dict)
    """By dtype: why a kernel with no known fault does not pass."""


def normal(*shapes):
    """A generator of one standard normal tensor for each shape."""
    return lambda dtype: tuple(torch.randn(shape).to(dtype) for shape in shapes)


def trained(*tensors):
    """Marks the tensors whose gradients the kernel gives."""
    return tuple(tensor.requires_grad_() for tensor in tensors)
