"""Which parameter of the kernel stands for which of the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulprit._values import trees
from ulprit._values.calls import Call


def _own(function: Callable[..., Any]) -> dict[str, Tensor]:
    owner = getattr(function, "__self__", function)
    return dict(owner.named_parameters()) if isinstance(owner, torch.nn.Module) else {}


def _of_arguments(call: Call) -> dict[str, Tensor]:
    return {
        f"{name} of {trees.label('argument', path)}": parameter
        for part in call
        for path, value in trees.leaves(part)
        if isinstance(value, torch.nn.Module)
        for name, parameter in value.named_parameters()
    }


def _alike(a: Tensor, b: Tensor) -> bool:
    """Whether one holds the other's values, in its own dtype."""
    if a is b or a.shape != b.shape:
        return a is b
    return any(torch.equal(x.to(y.device, y.dtype), y) for x, y in ((a, b), (b, a)))


def _counterpart(name: str, wanted: dict[str, Tensor], own: dict[str, Tensor]) -> Tensor | None:
    """By name, under any wrapper's prefix; else by values that no other parameter has."""
    alike = {key: p for key, p in own.items() if _alike(p, wanted[name])}
    if name in alike:
        return alike[name]
    named = [p for key, p in alike.items() if key.endswith(f".{name}") or name.endswith(f".{key}")]
    if len(named) == 1:
        return named[0]
    unique = len(alike) == 1 and sum(_alike(p, wanted[name]) for p in wanted.values()) == 1
    return next(iter(alike.values())) if unique else None


def paired(
    function: Callable[..., Any], reference: Callable[..., Any], call: Call
) -> dict[str, tuple[Tensor, bool]]:
    """By the reference's names: the tensor to differentiate `function` by, and whether it surely is its own.

    A function that is no module may still use the reference's very parameters.
    """
    wanted, own = {name: p for name, p in _own(reference).items() if p.requires_grad}, _own(function)
    pairs = {name: (p, True) for name, p in _of_arguments(call).items()}
    with torch.no_grad():
        for name, parameter in wanted.items():
            found = parameter if function is reference else _counterpart(name, wanted, own)
            pairs[name] = (parameter, False) if found is None else (found, True)
    return {name: pair for name, pair in pairs.items() if pair[0].requires_grad}
