"""Ops that pick by rank. A kernel may break an exact tie either way."""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._tape import backend
from ulprit._tape.nodes import Node

# Far below any format's ULP, and far above float64's.
_JITTER = 2.0**-44
_FAR = 1e300


def _ranked(node: Node, arguments: Arguments, jitter: Tensor) -> Tensor:
    x = arguments["self"]
    if node.rule.by_frequency:
        # Jitter would part the equal values that make a mode. Any of their places will do.
        holds = x == x.mode(arguments["dim"], keepdim=True).values
        return torch.where(holds, jitter, -2).argmax(arguments["dim"], keepdim=arguments["keepdim"])
    if arguments.get("stable") or (
        not x.is_floating_point() and x.numel() and x.double().abs().max() * _JITTER > 0.1
    ):
        return node.call(arguments)[-1]
    x = x.double().clamp(-_FAR, _FAR)
    outs = {name: arguments[name].double() for name in node.written[:-1]}
    return node.call(arguments | outs | {"self": x + (x.abs() * _JITTER + 1 / _FAR) * jitter})[-1]


def has_ties(node: Node, arguments: Arguments) -> bool:
    x = arguments["self"]
    ramp = backend.uniform(x.shape, backend.generator(0))
    unordered = not arguments.get("sorted", True)
    return unordered or not torch.equal(_ranked(node, arguments, ramp), _ranked(node, arguments, -ramp))


def select(node: Node, arguments: Arguments, deciding: Arguments, seed: int) -> list[Tensor]:
    """The values from `arguments`, and the indices from `deciding` with ties broken at random."""
    generator = backend.generator(seed)
    jitter = backend.uniform(arguments["self"].shape, generator)
    results = node.call(arguments)[:-1] if len(node.outputs) > 1 else []
    results.append(_ranked(node, deciding, jitter))
    if not arguments.get("sorted", True) and results[0].ndim:
        order = backend.uniform(results[0].shape, generator, torch.float32).argsort(arguments["dim"])
        results = [result.gather(arguments["dim"], order) for result in results]
    return results


def results_for(node: Node, arguments: Arguments, indices: Tensor) -> list[Tensor]:
    """What a selection gives if it picks these."""
    if len(node.outputs) == 1:
        return [indices]
    x, dim = arguments["self"], arguments["dim"]
    kept = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    return [x.gather(dim, kept).reshape(indices.shape), indices]
