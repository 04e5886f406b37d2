"""Makes a function give its gradients too, so that they are judged like any output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._errors import UsageError
from ulprit._values import arrays, trees
from ulprit._values.calls import arrays_of


def _differentiable(value: Any) -> bool:
    return isinstance(value, Tensor) and (
        value.is_complex() or (value.is_floating_point() and value.itemsize > 1)
    )


def _cotangent(output: Tensor, seed: list[int]) -> Tensor:
    """Random, but exact in the output's dtype and drawn apart from PyTorch's generators."""
    format, is_complex = arrays.describe(output.dtype)
    values = np.random.default_rng(seed).standard_normal((*output.shape, 1 + is_complex))
    exact = torch.from_numpy(format.round(values).astype(np.float32))
    return (torch.view_as_complex(exact) if is_complex else exact[..., 0]).to(output.device, output.dtype)


def with_gradients(function: Callable[..., Any], seed: int, role: str) -> Callable[..., Any]:
    """Differentiates by the tensors that require gradients, or by every float tensor if none does."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            raise UsageError("gradients=True cannot work under torch.inference_mode().")
        tensors = {name: t for name, t in arrays_of((args, kwargs)).items() if _differentiable(t)}
        wanted = {name: t for name, t in tensors.items() if t.requires_grad} or tensors
        if not wanted:
            raise UsageError("gradients=True needs a float PyTorch tensor among the arguments.")
        with torch.enable_grad():
            leaves = [tensor.requires_grad_() for tensor in wanted.values()]
            output = function(*args, **kwargs)
            floats = [value for _, value in trees.leaves(output) if _differentiable(value)]
            pairs = [(y, _cotangent(y, [seed, i])) for i, y in enumerate(floats) if y.requires_grad]
            if not pairs:
                raise UsageError(
                    f"gradients=True needs a differentiable {role}, but no output has a gradient."
                )
            ys, cotangents = zip(*pairs, strict=True)
            grads = torch.autograd.grad(ys, leaves, cotangents, materialize_grads=True)
        named = {trees.Name(trees.label("output", path)): value for path, value in trees.leaves(output)}
        return named | {
            trees.Name(f"gradient of {name}"): grad for name, grad in zip(wanted, grads, strict=True)
        }

    # So that a module's buffers are still found, and put back.
    call.__dict__["__wrapped__"] = function
    return call
