"""Values for memory that a kernel must not rely on."""

import functools
import sys

from ulprit._errors import UsageError
from ulprit._values import arrays

# The bits of infinity. Any low bits on top of them, short of the quiet bit, make a signalling NaN: it spoils
# whatever reads it, and any arithmetic changes its bits, so even `+= 0` shows.
_INFINITY = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F80_0000, "float64": 0x7FF << 52}
# Payloads stay below bfloat16's quiet bit, 0x40. Guard bands take those below this one.
_UNWRITTEN_PAYLOAD = 0x35
# Seldom a right answer, and yet too small to hang a kernel that takes it for a count.
_UNWRITTEN_INTEGER = 0x5A5A


def is_unmistakable(dtype: object) -> bool:
    """Whether no computation gives the bits of `unwritten(dtype)`."""
    return arrays.describe(dtype)[0].name in _INFINITY


@functools.cache
def unwritten(dtype: object) -> tuple[int, int] | None:
    """The bits and the size in bytes of one component of fresh memory; None for an unknown dtype."""
    try:
        format = arrays.describe(dtype)[0]
    except UsageError:
        return None
    if format.name in _INFINITY:
        return _INFINITY[format.name] | _UNWRITTEN_PAYLOAD, format.itemsize
    if format.name == "bool":
        return 1, 1
    # 0x7F is NaN or the largest value in the 8-bit floats.
    return (0x7F if format.is_float else _UNWRITTEN_INTEGER % 256**format.itemsize), format.itemsize


def guard(dtype: object, number: int) -> bytes:
    """One component of the `number`th guard band. They differ, so that a copy from one to another shows.

    An integer is small, since a kernel may load an index that it then masks.
    """
    low = 2 + number % (_UNWRITTEN_PAYLOAD - 2)
    if unwritten(dtype) is None:
        return bytes([low])
    format = arrays.describe(dtype)[0]
    return (_INFINITY.get(format.name, 0) | low).to_bytes(format.itemsize, sys.byteorder)
