"""PyTorch's settings that belong to the whole process, and that must be changed while ops are watched."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

# FlexAttention loads the compiler at its first call.
_COMPILERS = ("torch._dynamo", "torch.nn.attention.flex_attention")


class SharedSetting:
    """The first thread to enter applies it, and the last to leave puts back what was there before."""

    def __init__(self, apply: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply, self._applied = apply, contextlib.ExitStack()
        self._lock, self._users = threading.RLock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._applied.enter_context(self._apply())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._applied.close()


_EAGER = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))


@contextlib.contextmanager
def _awaiting_the_compiler() -> Iterator[None]:
    compile, stack = torch.compile, contextlib.ExitStack()

    @functools.wraps(compile)
    def eager(*args: Any, **kwargs: Any) -> Any:
        # The program may have kept this function, and call it when nothing is watched any more.
        if torch.compile is eager:
            stack.enter_context(_EAGER)
        return compile(*args, **kwargs)

    with stack:
        vars(torch)["compile"] = eager
        stack.callback(setattr, torch, "compile", compile)
        yield


_EAGER_ONCE_ASKED = SharedSetting(_awaiting_the_compiler)


def without_compilation() -> SharedSetting:
    """Otherwise one call under a mode would switch compilation off for that function for good.

    To switch it off imports the compiler, which takes seconds, so that waits until the program asks for it.
    """
    return _EAGER if any(name in sys.modules for name in _COMPILERS) else _EAGER_ONCE_ASKED


def _switch(owner: Any, name: str, on: bool) -> None:
    # To import PyTorch's own test utilities freezes the backends' flags.
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(owner, name, on)


def _without(*switches: tuple[Any, str]) -> SharedSetting:
    """Turns off those of these attributes that are on."""

    @contextlib.contextmanager
    def apply() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in switches:
                if getattr(owner, name):
                    _switch(owner, name, False)
                    stack.callback(_switch, owner, name, True)
            yield

    return SharedSetting(apply)


@contextlib.contextmanager
def _true_float32(
    keys: Sequence[tuple[str, str]], older: tuple[Any, Any, Any] | None = None
) -> Iterator[None]:
    """PyTorch has two sets of switches, and may raise where they disagree.

    `keys` name those of the newer set. `older` has the getter, setter and full-precision value of the other.
    """
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter

    def put_back(key: tuple[str, str], value: str) -> None:
        # A value that was inherited from a wider switch is to be inherited again.
        write(*key, "none")
        if read(*key) != value:
            write(*key, value)

    before = {key: read(*key) for key in keys}
    with contextlib.ExitStack() as stack:
        if not _NARROW.isdisjoint(before.values()):
            for key, value in before.items():
                stack.callback(put_back, key, value)
            # The getter raises if the program has used the newer set, which then rules alone.
            with contextlib.suppress(RuntimeError):
                if older is not None and (stated := older[0]()) != older[2]:
                    older[1](older[2])
                    stack.callback(older[1], stated)
            for key in keys:
                if read(*key) in _NARROW:
                    write(*key, "ieee")
        yield


_NARROW = frozenset({"tf32", "bf16"})
_FLOAT32_PRODUCTS = SharedSetting(
    lambda: _true_float32(
        [("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv")],
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    )
)
_FLOAT32_CUDNN = SharedSetting(
    lambda: _true_float32(
        [("cuda", "conv"), ("cuda", "rnn")],
        (torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False),
    )
)
_FLOAT32_SUMS = _without(
    (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
)
WITHOUT_RNN_LIBRARIES = _without((torch.backends.mkldnn, "enabled"), (torch.backends.cudnn, "enabled"))
"""Without oneDNN, cuDNN and MIOpen, a recurrent layer is made of ops that can be followed."""


@contextlib.contextmanager
def full_precision(on_device: bool, convolution: bool) -> Iterator[None]:
    """Turns off TF32, and sums in 16 bits. It is meant for one op, so that little else can notice."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_FLOAT32_PRODUCTS)
        if on_device:
            stack.enter_context(_FLOAT32_SUMS)
        if on_device and convolution:
            stack.enter_context(_FLOAT32_CUDNN)
        yield


_DEVICE_TURN = threading.RLock()


def device_turn() -> AbstractContextManager[Any]:
    """Held around a run on a device, so that no other thread's `full_precision` changes how it computes."""
    # All threads share a device's autograd thread, so that one must never wait here.
    return _DEVICE_TURN if torch._C._current_autograd_node() is None else contextlib.nullcontext()
