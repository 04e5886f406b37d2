"""Finds the narrowest change of the contract under which a failure passes. Each is tried, not guessed."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ulprit import formats
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._contract import Contract
from ulprit._diagnosis.failure import FailedOutput, passes_under
from ulprit._diagnosis.injection import BFLOAT16, FLOAT16, FLOAT32
from ulprit._results.verdict import Cause
from ulprit._runtime import environment
from ulprit._values.calls import arrays_of

Change = dict[str, Any]
# Options that allow one named thing each, the narrowest first, and the causes that they answer. An option
# that merely has room for the errors of another cause would hide a bug. None stands for no known cause.
_SWITCHES: dict[str, tuple[Cause | None, ...]] = {
    "flush_subnormals": (None, Cause.UNDERFLOW),
    "stochastic_rounding": (None, Cause.NARROW_INTERMEDIATE),
    "tensor_cores": (None, Cause.NARROW_ACCUMULATOR, Cause.NARROW_INTERMEDIATE, Cause.TRUNCATION),
    "tf32": (None, Cause.NARROW_INTERMEDIATE, Cause.TRUNCATION),
}
_OF_PRECISION = (None, Cause.NARROW_ACCUMULATOR, Cause.NARROW_INTERMEDIATE)


def has_products(failure: FailedOutput) -> bool:
    return any(node.rule.product for node in failure.program.nodes)


def may_be_tf32(failure: FailedOutput) -> bool:
    return has_products(failure) and FLOAT32 in failure.program.input_formats


def _switches(failure: FailedOutput, cause: Cause | None) -> list[str]:
    applies = {"tensor_cores": has_products(failure), "tf32": may_be_tf32(failure)}
    contract = failure.program.contract
    return [
        name
        for name, causes in _SWITCHES.items()
        if cause in causes and applies.get(name, True) and not getattr(contract, name)
    ]


def _changes(failure: FailedOutput, cause: Cause | None) -> Iterator[Change]:
    """Those that hide less come first."""
    contract, switches = failure.program.contract, _switches(failure, cause)
    # Each trial costs a whole check. What fails with every switch on fails with fewer.
    hopeless = len(switches) > 2 and not failure.passes_under(**dict.fromkeys(switches, True))
    for count in () if hopeless else (1, 2):
        yield from (dict.fromkeys(names, True) for names in itertools.combinations(switches, count))
    if contract.strict and cause in _OF_PRECISION:
        yield {"strict": False}
        yield from ({"strict": False, name: True} for name in switches)
    for format in (FLOAT32, FLOAT16, BFLOAT16):
        if (
            cause is Cause.NARROW_ACCUMULATOR
            and format.precision < formats.get(contract.accumulator).precision
        ):
            yield {"accumulator": format.name}
    working = formats.get(failure.assessment.working_dtype or FLOAT32)
    for format in (FLOAT16, BFLOAT16):
        if cause is Cause.NARROW_INTERMEDIATE and format.precision < working.precision:
            yield {"strict": False, "working_dtype": format.name}


def narrowest(
    failure: FailedOutput, cause: Cause | None, whole: Oracle, assessments: Sequence[Assessment]
) -> Contract | None:
    """The caller's contract, changed so that all of the `whole` call's outputs pass."""
    for change in _changes(failure, cause):
        if failure.passes_under(**change) and (
            not failure.surroundings.output or passes_under(whole, assessments, **change)
        ):
            return dataclasses.replace(failure.program.contract, **change)
    return None


def tf32_fix(failure: FailedOutput) -> str:
    kinds = sorted({node.rule.convolution for node in failure.program.nodes if node.rule.product})
    devices = {a.device.type for a in arrays_of(failure.call).values() if isinstance(a, Tensor)}
    flags = {
        device: " and ".join(
            f'torch.backends.{environment.precision_flag(device, c)} = "ieee"' for c in kinds
        )
        for device in ("cuda", "cpu")
    }
    on_host = "" if "cuda" in devices else f", or on a CPU {flags['cpu']}"
    return (
        f"switch TF32 and its like off: {flags['cuda']} (formerly allow_tf32 = False){on_host}. "
        'In Triton, give tl.dot input_precision="ieee".'
    )


def as_source(contract: Contract) -> str:
    return repr(contract).replace("'", '"')
