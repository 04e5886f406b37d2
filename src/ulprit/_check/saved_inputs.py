"""All that a kernel outside this process needs, to compute what a budget is for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ulprit._budget.files import HELD, SavedInputs
from ulprit._check import gradients
from ulprit._error_model.program import Program
from ulprit._values import arrays, trees
from ulprit._values.calls import arrays_of
from ulprit._values.held import held_arrays

_PLAIN = (int, float, complex, str, np.generic, torch.dtype, type(None))


def of(program: Program, reference: Callable[..., Any], cotangent_seed: int | None) -> SavedInputs:
    """`cotangent_seed` is None unless gradients are judged."""
    call = program.inputs.call
    found = arrays_of(call)
    for name, held in held_arrays(reference, call).items():
        if arrays.is_torch(held) and (read := program.as_first_read(held)) is not None:
            found[HELD + name] = read
    if cotangent_seed is not None:
        outputs = {
            result.name: result.value for result in program.results if result.name.startswith("output")
        }
        found |= gradients.cotangents(outputs, cotangent_seed)
    leaves = (leaf for part in call for leaf in trees.leaves(part, objects=False))
    others = {
        trees.label("argument", path): str(value) for path, value in leaves if isinstance(value, _PLAIN)
    }
    return SavedInputs({name: arrays.as_array(value) for name, value in found.items()}, others)
