"""Watching a model's modules being called."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ulprit._aten.watch import is_subclass
from ulprit._errors import UsageError
from ulprit._model.graph import Role, place_name
from ulprit._values import arrays, trees

# What `torch.compile` puts into the paths of the modules that it wraps.
_COMPILED = "_orig_mod"


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != _COMPILED)


def uncompiled(model: Module) -> Module:
    return model._modules.get(_COMPILED) or model


def is_plain(value: object) -> bool:
    """Whether it is a tensor that is no more than strides over values."""
    if not isinstance(value, Tensor) or is_subclass(type(value)) or value.layout is not torch.strided:
        return False
    try:
        arrays.describe(value.dtype)
    except UsageError:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta)


def named_tensors(owner: str, role: Role, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Objects such as a KV cache stay closed. `value` is an output, or for inputs (args, kwargs)."""
    if role is Role.INPUT:
        value = {**dict(enumerate(value[0])), **value[1]}
    found = [(key, x) for key, x in trees.leaves(value, objects=False) if is_plain(x) and x.numel()]
    for number, (key, tensor) in enumerate(found):
        yield place_name(owner, role, key, not number), tensor


Hook = Callable[[str, Module, Any], Any]
"""Takes the module's path, the module, and its (args, kwargs) or its output."""


@contextlib.contextmanager
def observing(model: Module, enter: Hook, leave: Hook) -> Iterator[None]:
    """Only this thread's calls are shown. A module's own hooks count as a part of it."""
    thread = threading.get_ident()

    def ours() -> bool:
        return torch.compiler.is_compiling() or threading.get_ident() == thread

    def before(path: str, module: Module, args: Any, kwargs: Any) -> None:
        if ours():
            enter(path, module, (args, kwargs))

    def after(path: str, module: Module, _: Any, output: Any) -> Any:
        return leave(path, module, output) if ours() else None

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule) or _COMPILED in module._modules:
                continue
            entering, leaving = (functools.partial(hook, plain_path(name)) for hook in (before, after))
            stack.enter_context(module.register_forward_pre_hook(entering, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leaving))
        yield
