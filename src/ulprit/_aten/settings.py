"""PyTorch's settings that belong to the whole process, and that must be changed while ops are watched."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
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
