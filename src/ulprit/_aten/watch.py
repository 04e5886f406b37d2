"""Shows each op of a running program to a function, which runs it. The program's results are its own."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)

from ulprit._aten import ops
from ulprit._aten.schemas import Arguments, each, invoke, substitute

T = TypeVar("T")
_KEYS = torch._C.DispatchKey
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Under any dispatch mode, PyTorch takes the gradient of this argument by another formula, with other bits.
_SHY = {"prod": 0, "masked_fill": 2}
# Batch normalisation changes these without saying so in its schema.
_UNANNOUNCED = ("running_mean", "running_var")


class Op(NamedTuple):
    """What an op's schema says. `name` is shared with its in-place form; `title` is as people know it."""

    overload: Any
    name: str
    title: str
    defaults: Arguments
    written: tuple[str, ...]
    outs: tuple[str, ...]
    """The written arguments that are not read."""
    builtin: bool
    view: bool
    pointwise: bool
    seeded: bool
    composite: bool

    def results(self, arguments: Arguments) -> list[Tensor]:
        """The op's results on arguments that are left unchanged."""
        changed = [name for name in (*self.written, *_UNANNOUNCED) if arguments.get(name) is not None]
        arguments = arguments | {name: substitute(torch.clone, arguments[name]) for name in changed}
        return self.outputs(arguments, invoke(self.overload, arguments))

    def outputs(self, arguments: Arguments, returned: Any) -> list[Tensor]:
        if isinstance(returned, Tensor):
            return [returned]
        return list(each(Tensor, [arguments[n] for n in self.written] if returned is None else returned))


def is_composite(overload: Any) -> bool:
    """Whether the op has no kernel but its expansion into other ops. Kernels in Python do not count."""
    name = overload.name()
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return (
        torch._C._dispatch_has_kernel(name)
        and has("CompositeImplicitAutograd")
        and not any(map(has, _OWN_KERNELS))
    )


@functools.cache
def describe(overload: Any) -> Op:
    if not isinstance(overload, torch._ops.OpOverload):
        return Op(overload, overload.name(), overload.name(), {}, (), (), False, False, False, False, False)
    schema, tags, builtin = overload._schema.arguments, overload.tags, overload.namespace == "aten"
    written = [a for a in schema if a.alias_info is not None and a.alias_info.is_write]
    title = overload._opname if builtin else overload._schema.name
    return Op(
        overload,
        ops.base_name(title),
        title,
        {a.name: a.default_value for a in schema},
        tuple(a.name for a in written),
        tuple(a.name for a in written if a.is_out),
        builtin,
        overload.is_view or torch.Tag.inplace_view in tags or overload.namespace in ("profiler", "prim"),
        torch.Tag.pointwise in tags,
        torch.Tag.nondeterministic_seeded in tags,
        is_composite(overload),
    )


class Call(NamedTuple):
    """One op that is about to run. The watcher must run it once, by `run` or `run_open`."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mode: TorchDispatchMode

    def arguments(self) -> Arguments:
        """By the schema's names, in its order."""
        named = self.op.defaults | self.kwargs
        named.update(zip(self.op.defaults, self.args, strict=False))
        return named

    def run(self) -> Any:
        return self.op.overload(*self.args, **self.kwargs)

    def run_open(self, device: torch.device) -> Any:
        """Run a custom op so that the ops inside it are shown too."""
        key = getattr(_KEYS, torch._C._dispatch_key_for_device(device.type))
        with self.mode:
            return self.op.overload.redispatch(torch._C.DispatchKeySet(key), *self.args, **self.kwargs)


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Callable[[Call], Any], unseen: Callable[[str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher, self._unseen, self._process = watcher, unseen, os.getpid()
        self._shy: tuple[str, Tensor] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The compiler is off already, and the wrapper that this would add slows every op.
        return False

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, describe(overload)
        if self._shy is not None:
            self._look_away(*self._shy)
        # A forked data loader inherits the mode, but has nobody to report to.
        if os.getpid() != self._process:
            return overload(*args, **kwargs)
        if op.defaults and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # The subclass turns the op into ops on plain tensors, which come back here.
            return NotImplemented
        if op.composite:
            # These arrive whole only under inference mode.
            with self:
                return overload._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)
        result = self._watcher(Call(op, args, kwargs, self))
        if op.name in _SHY and isinstance(shy := args[_SHY[op.name]], Tensor) and shy.requires_grad:
            # Its autograd node is attached only after this returns, so the next op takes it up.
            self._shy = op.name, result
        return result

    def _look_away(self, name: str, result: Tensor) -> None:
        """Has the backward node of `result` run without the mode."""
        self._shy, node, left = None, result.grad_fn, []

        def leave(_: Any) -> None:
            if _get_current_dispatch_mode() is self:
                left.append(_pop_mode())
                self._unseen(f"{name}_backward")

        def come_back(*_: Any) -> None:
            if left:
                _push_mode(left.pop())

        if node is not None:
            node.register_prehook(leave)
            node.register_hook(come_back)


@contextlib.contextmanager
def watching(watcher: Callable[[Call], Any], unseen: Callable[[str], None]) -> Iterator[None]:
    """Hands each op of this thread, and of its backward passes, to `watcher`. Compiled code runs eagerly.

    `unseen` gets the name of each backward step that is not shown, because watching would change its result.
    """
    # Otherwise one call under a mode would switch compilation off for that function for good.
    with torch.compiler.set_stance("force_eager"), _Mode(watcher, unseen):
        yield


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For a watcher's own ops: hides them from autograd, autocast and the program's other modes."""
    others = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with others, torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def nodes_made() -> int:
    """How many autograd nodes this thread has made. An op's node is made before the op is shown."""
    return int(torch._C._autograd._get_sequence_nr())


class Backward(NamedTuple):
    number: int
    """How many nodes were made before this one."""
    leaf: Tensor | None
    """The tensor whose `grad` is being added to, if that is the node's job."""


def running_backward() -> Backward | None:
    node = torch._C._current_autograd_node()
    return None if node is None else Backward(node._sequence_nr(), getattr(node, "variable", None))


class ByStorage(Generic[T]):
    """A value for each storage, which its views share, and which ends with it."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], T]] = {}

    def __bool__(self) -> bool:
        return bool(self._items)

    def get(self, tensor: Tensor) -> T | None:
        item = self._items.get(tensor.untyped_storage()._cdata)
        return None if item is None else item[1]

    def set(self, tensor: Tensor, value: T | None) -> None:
        storage, items = tensor.untyped_storage(), self._items
        key = storage._cdata
        if value is None:
            items.pop(key, None)
        else:
            items[key] = weakref.ref(storage, lambda _: items.pop(key, None)), value
