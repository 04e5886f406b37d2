"""Runs a kernel on copies of an oracle's arguments, and distrusts what it does to memory."""

from collections.abc import Callable
from typing import Any

from ulprit._budget import memory_faults
from ulprit._budget.derivation import program_of
from ulprit._budget.judging import Judgement, judge
from ulprit._budget.oracle import Oracle
from ulprit._calling.invocation import call_kernel
from ulprit._calling.poison import Poison
from ulprit._errors import DeviceDiedError
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._values import arrays
from ulprit._values.arrays import same_bits
from ulprit._values.calls import arrays_of
from ulprit._values.copies import GuardedCall, Inputs

# PyTorch gives this error no type of its own.
_FIXED_SIZE = "not resizable"


def call_guarded(kernel: Callable[..., Any], inputs: Inputs, poison: Poison) -> tuple[Any, GuardedCall]:
    """The kernel's output, and the copies that it was called on."""
    guarded = inputs.guarded()
    try:
        return call_kernel(kernel, guarded.call, poison), guarded
    except RuntimeError as error:
        if _FIXED_SIZE not in str(error):
            raise
    # The kernel grows an argument, which cannot be done between guard bands.
    guarded = inputs.guarded(resizable=True)
    return call_kernel(kernel, guarded.call, poison), guarded


def _run_once(
    kernel: Callable[..., Any], oracle: Oracle, inputs: Inputs, poison: Poison, pictures: bool
) -> Judgement:
    output, guarded = call_guarded(kernel, inputs, poison)
    after = arrays_of(guarded.call)
    changed = {
        name: not same_bits(after[name], before)
        for name, before in arrays_of(inputs.call).items()
        # A JAX array cannot be changed, but may have been donated.
        if name in after and not arrays.is_jax(before)
    }
    strays = guarded.stray_writes()
    # The copy of a large argument that is as it was need not stay for the judging.
    after |= {name: array for name, array in arrays_of(inputs.call).items() if changed.get(name) is False}
    del guarded
    judgement = judge(oracle, output, after, changed, pictures)
    return memory_faults.with_stray_writes(judgement, strays, after, oracle.conventions)


def run_kernel(
    kernel: Callable[..., Any], oracle: Oracle, pictures: bool = True, inputs: Inputs | None = None
) -> Judgement:
    """`inputs` are for an oracle that was read from a file, which has none of its own.

    The kernel is called again if only that can tell whether it left memory unwritten. Raises what its first
    call raises, or `DeviceDiedError`.
    """
    if inputs is None:
        program = program_of(oracle)
        assert program is not None
        inputs = program.inputs

    def again(zeros: bool) -> Judgement | None:
        try:
            return _run_once(kernel, oracle, inputs, Poison(zeros), pictures)
        except DeviceDiedError:
            raise
        except Exception:
            return None

    poison = Poison()
    judgement = _run_once(kernel, oracle, inputs, poison, pictures)
    return memory_faults.with_unwritten(judgement, poison.dtypes, again)


def report_of_death(error: DeviceDiedError) -> Report:
    notes = (
        "Look for an access outside a tensor; on CUDA, compute-sanitizer finds its line.",
        "Nothing more can run on this device until the process starts again.",
    )
    return Report(verdict=Verdict.BUG, summary=str(error), notes=notes)
