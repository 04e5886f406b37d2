"""The compiled loops. Call them through `_native.core`, so that tests can switch the instruction set."""

import functools
import importlib
import importlib.util
import os
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from ulprit._errors import UsageError
from ulprit.formats import Format

# In the order of `Kind` in native/common/decode.hpp.
KINDS = "float64 float32 float16 bfloat16 table int16 int32 int64 uint16 uint32 uint64".split()  # noqa: SIM905

Codec = tuple[int, NDArray[np.float32] | None]


def _thread_count() -> int:
    stated = os.environ.get("ULPRIT_NUM_THREADS")
    if stated is None:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not stated.isdecimal() or int(stated) < 1:
        raise UsageError(f"ULPRIT_NUM_THREADS must be a positive whole number, not {stated!r}.")
    return int(stated)


@functools.cache
def available() -> dict[str, ModuleType]:
    """The builds of the core that this CPU can run, the fastest last."""
    cores = {"portable": importlib.import_module(f"{__package__}.portable")}
    if cores["portable"].cpu_has_avx2() and importlib.util.find_spec(f"{__package__}.avx2"):
        cores["avx2"] = importlib.import_module(f"{__package__}.avx2")
    for module in cores.values():
        module.set_threads(_thread_count())
    return cores


@functools.cache
def codec(format: Format, nibble: int = 0) -> Codec:
    """How the core reads a format. For a packed format, `nibble` picks the first or second element."""
    if format.itemsize > 1:
        return KINDS.index("float32" if format.name == "tf32" else format.name), None
    values = format.decode(np.arange(256, dtype=np.uint8))
    values = values[nibble::2] if format.packed else values
    table = values.astype(np.float32)
    # The one float32 subnormal in any table (e8m0's 2^-127) must survive a host that flushes to zero.
    table.view(np.uint32)[values == 2.0**-127] = 0x00400000
    return KINDS.index("table"), table


core: ModuleType = list(available().values())[-1]
