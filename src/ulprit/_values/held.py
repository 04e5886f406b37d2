"""The arrays that a function holds on to, which are its inputs as much as its arguments are."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch

from ulprit._values import arrays, trees
from ulprit._values.calls import Call


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _variables(function: Any) -> dict[str, Any]:
    """What a Python function can reach by name, besides its arguments."""
    code = function.__code__
    found = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
    return found | dict(defaults) | (function.__kwdefaults__ or {})


def _joined(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)


def _parts(name: str, value: Any, home: str | None) -> dict[str, Any]:
    if isinstance(value, torch.nn.Module):
        state = (*value.named_parameters(), *value.named_buffers())
        return {_joined(name, key): tensor for key, tensor in state}
    if isinstance(value, functools.partial):
        bound = dict(enumerate(value.args)) | value.keywords
        return {name: value.func} | {_joined(name, key): item for key, item in bound.items()}
    if inspect.ismethod(value):
        return {name: value.__self__}
    # A library's functions hold caches and tables, and no weights.
    if inspect.isfunction(value):
        return _variables(value) if home in (None, value.__module__) else {}
    container = trees.opened(value, objects=False)
    return {_joined(name, key): item for key, item in container.items.items()} if container else {}


def held_arrays(function: Callable[..., Any], call: Call) -> dict[str, Any]:
    """By name: the parameters and buffers of modules, be they the function or arguments, and the arrays in
    the variables that the function and its neighbours refer to."""
    leaves = (leaf for part in call for leaf in trees.leaves(part))
    waiting = [("", function)]
    waiting += [(trees.label("argument", path), v) for path, v in leaves if isinstance(v, torch.nn.Module)]
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    home = None
    for name, value in waiting:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if arrays.is_array(value) and not isinstance(value, np.generic):
            found.setdefault(name, value)
        else:
            waiting += _parts(name, value, home).items()
            home = home or (value.__module__ if inspect.isfunction(value) else None)
    return found
