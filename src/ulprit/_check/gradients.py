"""Makes a function give its gradients too, so that they are judged like any output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulprit._budget.expected import PARAMETER_GRADIENT
from ulprit._check import parameters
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


def cotangents(outputs: dict[str, Any], seed: int) -> dict[str, Tensor]:
    """What `with_gradients` sends back through each of the outputs, which go by their labels."""
    floats = [(name, value) for name, value in outputs.items() if _differentiable(value)]
    return {f"gradient of {name}": _cotangent(y, [seed, i]) for i, (name, y) in enumerate(floats)}


def with_gradients(
    function: Callable[..., Any], seed: int, role: str, reference: Callable[..., Any]
) -> Callable[..., Any]:
    """Differentiates by the tensors that require gradients, or by every float tensor if none does, and by
    the parameters that stand for the reference's."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            raise UsageError("gradients=True cannot work under torch.inference_mode().")
        tensors = {name: t for name, t in arrays_of((args, kwargs)).items() if _differentiable(t)}
        wanted = {name: t for name, t in tensors.items() if t.requires_grad} or tensors
        pairs = {f"gradient of {name}": (tensor, True) for name, tensor in wanted.items()}
        found = parameters.paired(function, reference, (args, kwargs))
        pairs |= {PARAMETER_GRADIENT + name: pair for name, pair in found.items()}
        if not pairs:
            raise UsageError("gradients=True needs a float PyTorch tensor among the arguments, or a module.")
        with torch.enable_grad():
            leaves = [tensor.requires_grad_() for tensor, _ in pairs.values()]
            output = function(*args, **kwargs)
            floats = [value for _, value in trees.leaves(output) if _differentiable(value)]
            seeds = [(y, _cotangent(y, [seed, i])) for i, y in enumerate(floats) if y.requires_grad]
            if not seeds:
                raise UsageError(
                    f"gradients=True needs a differentiable {role}, but no output has a gradient."
                )
            ys, cotangents = zip(*seeds, strict=True)
            grads = torch.autograd.grad(ys, leaves, cotangents, allow_unused=True)
        named = {trees.label("output", path): value for path, value in trees.leaves(output)}
        for (name, (leaf, surely_own)), grad in zip(pairs.items(), grads, strict=True):
            if grad is not None or surely_own:
                named[name] = torch.zeros_like(leaf) if grad is None else grad
        return {trees.Name(name): value for name, value in named.items()}

    # So that a module's buffers are still found, and put back.
    call.__dict__["__wrapped__"] = function
    return call
