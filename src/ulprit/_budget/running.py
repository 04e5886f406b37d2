"""Runs a kernel on copies of a budget's arguments."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ulprit._budget.budget import Budget, Judgement
from ulprit._error_model.program import keeping_random_state, same_bits
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, Inputs, arrays_of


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
    kernel: Callable[..., Any], budget: Budget, pictures: bool = True, inputs: Inputs | None = None
) -> Judgement:
    """`inputs` are for a restored budget, which has none of its own."""
    if inputs is None:
        assert budget._program is not None
        inputs = budget._program.inputs
    call = inputs.for_kernel()
    output, after = call_kernel(kernel, call), arrays_of(call)
    allowed = {item.name for item in budget._expected}
    for name, before in arrays_of(inputs.call).items():
        if arrays.is_jax(before):
            # It cannot be changed, but may have been donated.
            continue
        if name not in allowed and not same_bits(after.get(name, 0), before):
            summary = f"the kernel changes {name}, which the reference leaves alone"
            return Judgement(Report(verdict=Verdict.BUG, summary=summary), [], [])
    return budget._judge(output, after, pictures)
