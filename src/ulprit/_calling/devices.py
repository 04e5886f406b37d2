"""A device reports a kernel's error late, and after some errors it fails every call."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ulprit._errors import DeviceDiedError


def devices_of(values: Iterable[Any]) -> set[torch.device]:
    """Those of the tensors and modules among `values`, and the current GPU if it is in use; not the host."""
    found = {torch.device("cuda", torch.cuda.current_device())} if torch.cuda.is_initialized() else set()
    for value in values:
        held = [*value.parameters(), *value.buffers()] if isinstance(value, torch.nn.Module) else [value]
        found |= {t.device for t in held if isinstance(t, torch.Tensor) and not (t.is_cpu or t.is_meta)}
    return found


def require_alive(devices: Iterable[torch.device]) -> None:
    """Waits for all the work on each device, then has it do a little more."""
    for device in devices:
        try:
            torch.get_device_module(device).synchronize(*[device] * (device.type != "mps"))
            torch.zeros((), device=device).item()
        except torch.OutOfMemoryError:
            continue
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise DeviceDiedError(f"the kernel leaves the device {device} unusable: {reason}") from error


def any_dead(values: Iterable[Any] = ()) -> bool:
    try:
        require_alive(devices_of(values))
    except DeviceDiedError:
        return True
    return False


@contextlib.contextmanager
def synchronised(values: Iterable[Any]) -> Iterator[None]:
    """A dead device raises `DeviceDiedError`, also in place of the error that its death caused."""
    try:
        yield
    except Exception:
        require_alive(devices_of(values))
        raise
    require_alive(devices_of(values))
