"""The one dispatch mode, under `check`, `audit` and `drift`. It shows each op to a watcher, which runs it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from ulprit._aten import settings
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import Schema, describe

T = TypeVar("T")
_KEYS = torch._C.DispatchKey


class PendingOp(NamedTuple):
    """One op that is about to run. The watcher must run it once, by `run`, `expand` or `run_open`."""

    op: Schema
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mode: TorchDispatchMode
    """Inside it, the watcher's own ops are shown to it too."""

    def arguments(self) -> Arguments:
        return self.op.arguments(self.args, self.kwargs)

    def run(self) -> Any:
        return self.op.overload(*self.args, **self.kwargs)

    def expand(self) -> Any:
        """Run the ops that an expandable op stands for, and have them shown."""
        with self.mode:
            return self.op.overload._op_dk(_KEYS.CompositeImplicitAutograd, *self.args, **self.kwargs)

    def run_open(self, device: torch.device) -> Any:
        """Run a custom op so that the ops inside it are shown too."""
        key = getattr(_KEYS, torch._C._dispatch_key_for_device(device.type))
        with self.mode:
            return self.op.overload.redispatch(torch._C.DispatchKeySet(key), *self.args, **self.kwargs)


Watcher = Callable[[PendingOp], Any]


def is_subclass(kind: type[Tensor]) -> bool:
    """Whether tensors of this class carry out ops in their own way."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher, unseen: Callable[[str], None] | None) -> None:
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
        if not op.higher_order and any(map(is_subclass, types)):
            # The subclass turns the op into ops on plain tensors, which come back here.
            return NotImplemented
        call = PendingOp(op, args, kwargs, self)
        if op.composite:
            # These arrive whole only under inference mode.
            return call.expand()
        result, shy = self._watcher(call), op.rule.shy_argument
        if shy is not None and self._unseen and isinstance(args[shy], Tensor) and args[shy].requires_grad:
            # Its autograd node is attached only after this returns, so the next op takes it up.
            self._shy = op.name, result
        return result

    def _look_away(self, name: str, result: Tensor) -> None:
        """Has the backward node of `result` run without the mode."""
        self._shy, node, left = None, result.grad_fn, []

        def leave(_: Any) -> None:
            if _get_current_dispatch_mode() is self and self._unseen:
                left.append(_pop_mode())
                self._unseen(f"{name}_backward")

        def come_back(*_: Any) -> None:
            if left:
                _push_mode(left.pop())

        if node is not None:
            node.register_prehook(leave)
            node.register_hook(come_back)


@contextlib.contextmanager
def watching(watcher: Watcher, unseen: Callable[[str], None] | None = None) -> Iterator[None]:
    """Hands each op of this thread, and of its backward passes, to `watcher`. Compiled code runs eagerly.

    With `unseen`, a backward step whose result would change by being watched is not shown, but named to it.
    """
    with settings.without_compilation(), _Mode(watcher, unseen):
        yield


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For a watcher's own ops: hides them from autograd, autocast and the program's other modes."""
    others = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with others, torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def modes() -> list[TorchDispatchMode]:
    """For a watcher: the modes that carry out the op that it runs."""
    return _get_current_dispatch_mode_stack()


@contextlib.contextmanager
def under(modes: Sequence[TorchDispatchMode]) -> Iterator[None]:
    """Inside `aside`: has those modes carry out the ops again."""
    with contextlib.ExitStack() as stack:
        for mode in modes:
            _push_mode(mode)
            stack.callback(_pop_mode)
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
