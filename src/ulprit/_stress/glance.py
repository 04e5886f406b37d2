"""A glance at a kernel's output, without a budget. It gives no verdict, and only says where to look."""

from typing import Any

import numpy as np

from ulprit._error_model.program import Program
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, arrays_of

# Of an output's largest value: 16 roundings in bfloat16, and one in the 8-bit floats.
_FAR = 1 / 16


def is_near(program: Program, output: Any, call: Call) -> bool:
    """Whether every result is near that of the reference's own run."""
    given = {trees.label("output", path): value for path, value in trees.leaves(output)} | arrays_of(call)
    for result in program.results:
        if result.source is not None:
            got, own = (arrays.as_array(value).values() for value in (given[result.name], result.value))
            finite = np.isfinite(own)
            if got.shape != own.shape or not np.array_equal(np.isfinite(got), finite):
                return False
            if np.abs(got[finite] - own[finite]).max(initial=0) > _FAR * np.abs(own[finite]).max(initial=0):
                return False
    return True
