"""Which parameter of the kernel stands for which of the reference."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ulprit._values import trees
from ulprit._values.calls import Call


def _module(function: Callable[..., Any]) -> torch.nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that the code reads."""
    inner = (name for part in code.co_consts if isinstance(part, CodeType) for name in _names(part))
    return [*code.co_names, *inner]


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, defaults = function.__code__, function.__defaults__ or ()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is assigned.
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    yield from ((name, function.__globals__[name]) for name in _names(code) if name in function.__globals__)


def _mentioned(function: Callable[..., Any]) -> Iterator[tuple[str, torch.nn.Module | torch.nn.Parameter]]:
    """The modules and parameters that a function names, itself or through other functions of its file."""
    seen: set[int] = set()
    files: list[dict[str, Any]] = []

    def visit(name: str, value: Any, attributes: list[str]) -> Iterator[tuple[str, Any]]:
        if id(value) in seen:
            return
        seen.add(id(value))
        parts: list[tuple[str, Any]] = []
        if isinstance(value, (torch.nn.Module, torch.nn.Parameter)):
            yield name, value
        elif isinstance(value, functools.partial):
            parts = [(name, value.func), *value.keywords.items()]
            parts += [(str(place), item) for place, item in enumerate(value.args)]
        elif isinstance(value, MethodType):
            parts = [(name, value.__self__)]
            attributes = _names(value.__code__) if hasattr(value, "__code__") else []
        elif isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
            parts = [(name, value.__wrapped__)]
        elif isinstance(value, FunctionType):
            files.append(value.__globals__)
            if value.__globals__ is files[0]:
                parts, attributes = list(_variables(value)), _names(value.__code__)
        elif isinstance(value, (list, tuple, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parts = [(f"{name}.{key}", item) for key, item in items]
        elif not isinstance(value, ModuleType):
            own = getattr(value, "__dict__", {})
            parts = [(key, own[key]) for key in attributes if key in own]
        for key, part in parts:
            yield from visit(key, part, attributes)

    return visit("module", function, [])


def _own(function: Callable[..., Any]) -> dict[str, Tensor]:
    module = _module(function)
    holders = [("", module)] if module is not None else list(_mentioned(function))
    found: dict[int, tuple[str, Tensor]] = {}
    for variable, holder in holders:
        if isinstance(holder, Tensor):
            found.setdefault(id(holder), (variable, holder))
        else:
            for name, parameter in holder.named_parameters(variable if len(holders) > 1 else ""):
                found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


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
    function: Callable[..., Any], reference: Callable[..., Any], call: Call, frozen: bool = False
) -> dict[str, tuple[Tensor, bool]]:
    """By the reference's names: the tensor to differentiate `function` by, and whether it surely is its own.

    A function that is no module may use any of the parameters that it names, or the reference's very own.
    `frozen` also pairs those that need no gradient.
    """
    wanted = {name: p for name, p in _own(reference).items() if p.requires_grad or frozen}
    own = _own(function)
    pairs = {name: (p, True) for name, p in _of_arguments(call).items()}
    with torch.no_grad():
        for name, parameter in wanted.items():
            found = parameter if function is reference else _counterpart(name, wanted, own)
            pairs[name] = (parameter, False) if found is None else (found, _module(function) is not None)
    return {name: pair for name, pair in pairs.items() if pair[0].requires_grad or frozen}
