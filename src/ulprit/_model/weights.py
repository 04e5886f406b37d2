"""Where a port is a module: whether a layer at fault has the model's weights at all."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulprit._aten.watch import is_subclass
from ulprit._model import hooks
from ulprit._model.graph import View
from ulprit._values import arrays

QUANTISED = (
    "Quantised weights are other weights, and no rounding of this model. "
    "To judge the port's arithmetic, load its dequantised weights into the model."
)
# Two bits a weight are about this far off. What is further off is another tensor.
_QUANTISED = 0.4


def _weight(port: Module, name: str) -> Tensor | None:
    found: Any = hooks.uncompiled(port)
    for part in name.split("."):
        found = getattr(found, part, None)
    # PyTorch's quantised layers give their weight by a method.
    found = found() if callable(found) and not isinstance(found, Module) else found
    return found if isinstance(found, Tensor) else None


def _difference(theirs: Tensor, own: Tensor) -> tuple[str, bool] | None:
    """Its description, and whether it is that of a quantised weight."""
    if theirs.is_quantized or is_subclass(type(theirs)):
        return "is quantised", True
    if theirs.itemsize == 1 or not theirs.is_floating_point():
        return f"is {arrays.dtype_name(theirs.dtype)}", True
    if theirs.numel() != own.numel():
        return None
    ours, theirs = own.detach().flatten(), theirs.detach().flatten().to(own.device)
    if torch.equal(theirs.to(ours.dtype), ours) or torch.equal(ours.to(theirs.dtype), theirs):
        return None
    ours, theirs = ours.float(), theirs.float()
    distance = float((theirs - ours).norm() / ours.norm())
    # Quantisation leaves the weight's size as it is.
    resized = abs(float(theirs @ ours / (ours @ ours)) - 1) > distance / 2
    return f"differs from the model's by {distance:.2%}", distance < _QUANTISED and not resized


def differences(port: Module, views: Iterable[View]) -> Iterator[tuple[str, bool]]:
    """For each weight that the port has with other values: a phrase, and whether it is quantised."""
    for view in {view.buffer: view for view in views if view.buffer.is_parameter}.values():
        name, held = view.buffer.name or "", view.buffer.held
        theirs = _weight(port, name)
        if theirs is not None and held is not None and (found := _difference(theirs, held)):
            yield f"{name} {found[0]}", found[1]
