"""An array's values in another format, without any framework."""

import numpy as np

from ulprit._values.arrays import Array
from ulprit.formats import Format

# Values that do not fit a format nearly always show it among the first few.
_GLANCE = 256


def rounded(array: Array, format: Format) -> Array:
    """To nearest. Neither format is packed."""
    if array.format == format:
        return array
    return Array(format._encode(array.values()), format, array.complex)


def fits(array: Array, format: Format) -> bool:
    """Whether the format holds every value."""
    glance = Array(array.bits.flat[:_GLANCE], array.format)
    for part in (glance, array):
        values = part.values()
        if not np.array_equal(format.round(values), values, equal_nan=format.has_nan):
            return False
    return True


def exactly(array: Array, format: Format) -> Array | None:
    """None if that would change a value."""
    if array.format == format:
        return array
    if format.packed or array.format.packed or not fits(array, format):
        return None
    return rounded(array, format)
