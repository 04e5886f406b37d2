"""Runs a kernel on copies of an oracle's arguments."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ulprit._budget.derivation import program_of
from ulprit._budget.judging import Judgement, judge
from ulprit._budget.oracle import Oracle
from ulprit._runtime.seeding import keeping_random_state
from ulprit._values import arrays, trees
from ulprit._values.arrays import same_bits
from ulprit._values.calls import Call, arrays_of
from ulprit._values.copies import Inputs


@contextlib.contextmanager
def _keeping_buffers(values: list[Any]) -> Iterator[None]:
    """A module in training mode updates its running statistics, which are the caller's."""
    buffers = [
        (b, b.clone()) for value in values if isinstance(value, torch.nn.Module) for b in value.buffers()
    ]
    try:
        yield
    finally:
        for buffer, before in buffers:
            if not same_bits(buffer, before):
                buffer.data.copy_(before)


def call_kernel(kernel: Callable[..., Any], call: Call) -> Any:
    owner = inspect.unwrap(kernel)
    values = [getattr(owner, "__self__", owner), *(value for _, value in trees.leaves(call))]
    with keeping_random_state(values), _keeping_buffers(values):
        return kernel(*call[0], **call[1])


def run_kernel(
    kernel: Callable[..., Any], oracle: Oracle, pictures: bool = True, inputs: Inputs | None = None
) -> Judgement:
    """`inputs` are for an oracle that was read from a file, which has none of its own."""
    if inputs is None:
        program = program_of(oracle)
        assert program is not None
        inputs = program.inputs
    call = inputs.for_kernel()
    output, after = call_kernel(kernel, call), arrays_of(call)
    changed = {
        name: not same_bits(after[name], before)
        for name, before in arrays_of(inputs.call).items()
        # A JAX array cannot be changed, but may have been donated.
        if name in after and not arrays.is_jax(before)
    }
    return judge(oracle, output, after, changed, pictures)
