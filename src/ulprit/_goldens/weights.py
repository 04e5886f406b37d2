"""A golden stores only digests of the weights that its function holds, to tell when they have changed."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ulprit._errors import UsageError
from ulprit._results import text
from ulprit._results.report import Report
from ulprit._results.verdict import Verdict
from ulprit._values import arrays
from ulprit._values.calls import Call
from ulprit._values.held import held_arrays

_DIGITS, _LISTED = 16, 4
_ADVICE = "A golden stores no weights. Load or seed them alike in each run, or pass them as arguments."


def _digest(value: Any) -> str:
    array = arrays.as_array(value)
    outline = f"{array.dtype_name} {array.shape}".encode()
    return hashlib.sha256(outline + array.bits.tobytes()).hexdigest()[:_DIGITS]


class Weights:
    def __init__(self, functions: list[Callable[..., Any]], call: Call) -> None:
        """Where the functions hold two arrays of one name, the last one's counts."""
        self._held = {name: x for function in functions for name, x in held_arrays(function, call).items()}
        self.digests: dict[str, str] = {}
        for name, value in self._held.items():
            # An array of objects, or a module's lazy parameter, has no numbers to give.
            with contextlib.suppress(UsageError, ValueError, RuntimeError):
                self.digests[name] = _digest(value)

    def explaining(self, failure: Report, before: Mapping[str, str]) -> Report:
        """With other parameters the stored answer is to another question. A buffer or a table may have been
        computed by the code under test, so a change to one of those is still a bug."""
        changed = [name for name, digest in self.digests.items() if before.get(name, digest) != digest]
        if not changed:
            return failure
        said = f"weights changed since the golden was written: {text.listed(changed, _LISTED)}"
        if failure.outputs and any(isinstance(self._held[name], torch.nn.Parameter) for name in changed):
            notes = (f"Against the stored answer: {failure.summary}.", _ADVICE)
            return Report(verdict=Verdict.INCONCLUSIVE, summary=f"the {said}", notes=notes)
        return replace(failure, notes=(*failure.notes, f"The {said}. {_ADVICE}"))
