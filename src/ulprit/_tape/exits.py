"""Sees what a reference does above the dispatcher: chiefly, the ways out of PyTorch."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ulprit._aten import settings
from ulprit._aten.rules import is_real
from ulprit._aten.schemas import Schema, each
from ulprit._errors import UnfollowableError

_LEAVES = "leaves PyTorch through .{}(), where its rounding cannot be seen: references are PyTorch code"
_RAW = frozenset({"numpy", "__array__", "data_ptr", "__dlpack__"})
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
_BUILDERS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


def _built(result: Tensor, items: list[Any]) -> Tensor:
    """`torch.tensor([x, y])` reads tensors behind the dispatcher's back, so copy them again in its sight."""
    if len(items) == result.numel():
        for i, item in enumerate(items):
            if isinstance(item, Tensor):
                result.detach().view(-1)[i] = item.detach().reshape(())
    return result


class ExitObserver(Protocol):
    obstacle: str | None

    def give_up(self, reason: str) -> None: ...

    def hand_over(self, tensor: Tensor, name: str) -> Tensor: ...


class Exits(TorchFunctionMode):
    def __init__(self, observer: ExitObserver) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RECURRENT:
            with settings.WITHOUT_RNN_LIBRARIES:
                return func(*args, **kwargs)
        if name in _BUILDERS and args and isinstance(args[-1], (list, tuple)):
            return _built(func(*args, **kwargs), list(each((Tensor, int, float, complex), args[-1])))
        if args and isinstance(args[0], Tensor) and self._observer.obstacle is None:
            if name in _RAW and is_real(args[0].dtype):
                self._observer.give_up(_LEAVES.format(name))
            elif name in _RAW or name == "tolist":
                with _disable_current_modes():
                    values = self._observer.hand_over(args[0], name)
                    if name == "tolist":
                        return values.tolist()
        return func(*args, **kwargs)


class NumpyWatch:
    """Notices `.numpy()` where `Exits` is switched off: inside a custom op or a backward pass.

    The call reaches the dispatcher as `detach`, and afterwards fixes the storage's size.
    """

    def __init__(self) -> None:
        self._detached: list[torch.UntypedStorage] = []

    def see(self, op: Schema, tensors: list[Tensor]) -> None:
        if not all(storage.resizable() for storage in self._detached):
            raise UnfollowableError(_LEAVES.format("numpy"))
        if not op.overload.is_view:
            self._detached = []
        elif op.rule.detaches and tensors[0].layout is torch.strided and is_real(tensors[0].dtype):
            storage = tensors[0].untyped_storage()
            self._detached = [storage] if storage.resizable() else []
