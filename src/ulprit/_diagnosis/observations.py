"""What is known of a failure whose cause is not: which elements, how far off, and on which inputs."""

import contextlib
from collections.abc import Callable

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._contract import Contract
from ulprit._diagnosis import options, roughness
from ulprit._diagnosis.effort import ExhaustedError
from ulprit._diagnosis.failure import FailedOutput
from ulprit._values import editing

# Errors of at least this many allowances do not come and go by chance.
_CLEAR = 2.0
# The mildest change comes first.
_EDITS: dict[str, Callable[[Floats], Floats]] = {
    "with its signs dropped": np.abs,
    "as normal random values": lambda x: np.random.default_rng(0).standard_normal(x.shape),
    "as all ones": np.ones_like,
    "as all zeros": np.zeros_like,
}


def _passing_input(failure: FailedOutput) -> str | None:
    """Completes "the kernel passes with"."""
    names = editing.float_arguments(failure.call) if failure.ratios.max(initial=0) >= _CLEAR else ()
    with contextlib.suppress(ExhaustedError):
        for how, edit in _EDITS.items():
            for name in names:
                other = failure.rerun(failure.edit(edit, [name]))
                if other is not None and other.passes and other.truth.any():
                    return f"{failure.named(name)} {how}"
    return None


def assumes_a_sign(failure: FailedOutput) -> bool:
    """Whether it passes once an argument is positive, which is then no matter of size or of place."""
    rng = np.random.default_rng(0)
    edits = (np.abs, lambda x: rng.permutation(np.abs(x).reshape(-1)).reshape(x.shape))
    for name in editing.float_arguments(failure.call):
        others = (failure.rerun(failure.edit(edit, [name])) for edit in edits)
        if all(other is not None and other.passes for other in others):
            return True
    return False


def which_inputs(failure: FailedOutput) -> list[str]:
    return [f"The kernel passes with {found}." for found in filter(None, [failure.once(_passing_input)])]


def _which_elements(failure: FailedOutput) -> list[str]:
    bad = failure.bad.reshape(failure.shape)
    if (
        not bad.any()
        or not bad.ndim
        or all(len(np.unique(i)) == n for i, n in zip(bad.nonzero(), bad.shape, strict=True))
    ):
        return []
    return [f"The bad elements of {failure.named()} lie within {failure.box(bad)}."]


def _how_large(failure: FailedOutput) -> list[str]:
    got, truth = failure.got[failure.bad], failure.truth[failure.bad]
    counts = {"zero": (got == 0).sum(), "NaN or infinite": (~np.isfinite(got)).sum()}
    notes = [
        f"The kernel gives {what} in {count:,} of the bad elements."
        for what, count in counts.items()
        if count
    ]
    finite = np.isfinite(got - truth)
    if truth[finite].any():
        share = np.linalg.norm((got - truth)[finite]) / np.linalg.norm(truth[finite])
        notes.append(
            f"The {'finite ' * (not finite.all())}bad elements have a relative error of {share:.2g}."
        )
    return notes


def of(failure: FailedOutput, contract: Contract | None) -> list[str]:
    """Notes for a report. `contract` is one under which the kernel passes."""
    notes = ["No experiment shows a cause.", *_which_elements(failure), *_how_large(failure)]
    failure.effort.renew()
    failure.effort.begin_experiment()
    if roughness.is_smooth(failure):
        notes.append("The errors hardly change with the last bits of the float arguments.")
    elif roughness.is_noisy(failure):
        notes.append("The errors change at random with the last bits of the float arguments.")
    notes += which_inputs(failure)
    if contract is not None:
        notes.append(f"It passes with contract=ulprit.{options.as_source(contract)}.")
        if contract.tf32 and not failure.program.contract.tf32:
            notes.append(f"Or {options.tf32_fix(failure)}")
    return notes
