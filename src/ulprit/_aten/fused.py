"""Finds the formula of a fused op: the one in its rule, or else PyTorch's own decomposition."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ulprit._aten import ops
from ulprit._aten.rules import Arguments, Formula, widened
from ulprit._aten.schemas import Schema, each, invoke, substitute


def states(op: Schema, arguments: Arguments) -> tuple[str, ...]:
    """The arguments that an op updates beside giving its results. Its formula updates copies of them."""
    if not op.overload._schema.returns:
        return ()
    return tuple(name for name in op.changes(arguments) if name not in op.outs and name != "self")


def find(op: Schema, arguments: Arguments) -> Formula | None:
    rule = op.rule
    if op.name.startswith(ops.FOREACH):
        return functools.partial(_for_each, op.overload, rule.item or op.name.removeprefix(ops.FOREACH))
    if rule.formula is not None:
        return rule.formula if rule.opens is None or rule.opens(arguments) else None
    if rule.classify(arguments) is not None:
        return None
    mutates = op.written and not states(op, arguments)
    pure = _without_mutation(op.overload, op.name) if mutates else op.overload
    decomposition = decomposition_table.get(pure)
    if decomposition is None:
        return None
    return lambda arguments: invoke(_Decomposed(pure._schema, decomposition), arguments)


def widened_arguments(op: Schema, arguments: Arguments) -> Arguments:
    return arguments if op.rule.stored else {name: substitute(widened, v) for name, v in arguments.items()}


def emulate(op: Schema, arguments: Arguments) -> list[Tensor]:
    """The defined results of an op that the host has no kernel for."""
    formula = find(op, arguments)
    if formula is None or op.rule.result_dtype is None or op.written:
        raise NotImplementedError(f"{op.title} runs only on a device")
    results = list(each(Tensor, formula(widened_arguments(op, arguments))))[: op.rule.defined]
    return [result.to(op.rule.result_dtype(arguments)) for result in results]


class _Decomposed:
    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        self._schema, self._function = schema, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._function(*args, **{key: value for key, value in kwargs.items() if value is not None})
        # A list of tensors is one result.
        return tuple(result) if len(self._schema.returns) > 1 else substitute(lambda item: item, result)


def _without_mutation(op: Any, name: str) -> Any:
    def signature(candidate: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in candidate._schema.arguments if not a.is_out]

    packet = getattr(torch.ops.aten, name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((c for c in candidates if not c._schema.is_mutable and signature(c) == signature(op)), None)


def _for_each(op: Any, name: str, a: Arguments) -> list[Tensor]:
    """The plain op on each tensor of the lists."""
    schema = op._schema.arguments
    function = getattr(torch.ops.aten, name, None)
    if function is None or op._overloadname.endswith("out"):
        raise NotImplementedError
    keywords = {s.name: a[s.name] for s in schema if s.kwarg_only and a[s.name] != s.default_value}
    if "tensor2" in a:
        # The plain op takes its factor by keyword.
        return [function(x, y, z, value=value) for x, y, z, value in _rows([a[s.name] for s in schema])]
    return [function(*row, **keywords) for row in _rows([a[s.name] for s in schema if not s.kwarg_only])]


def _rows(columns: list[Any]) -> list[list[Any]]:
    count = max(len(column) for column in columns if isinstance(column, list))
    return [[column[i] if isinstance(column, list) else column for column in columns] for i in range(count)]
