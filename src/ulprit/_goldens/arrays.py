"""A golden of bare arrays. With no mathematics to go by, it is judged as `ulprit diff` judges two files."""

from pathlib import Path
from typing import Any

import numpy as np

from ulprit import _diff
from ulprit._errors import UsageError
from ulprit._goldens import files
from ulprit._readers import model
from ulprit._results import text
from ulprit._results.report import Output, Report
from ulprit._results.verdict import Verdict, worst
from ulprit._values import arrays, trees
from ulprit._values.arrays import Array

_SUBJECT = "array"
_ESTIMATE = (
    "A bare array has no reference, so its tolerance is an estimate from its dtype and scale. "
    "Pass the function and its inputs for a derived one, or give rtol and atol."
)


def _of_numbers(value: Any, storing: bool) -> Array:
    array = np.asarray(value)
    # Python's floats most often come from `.item()` or `.tolist()` of float32.
    if storing and array.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float32)
        array = narrow if np.array_equal(narrow, array, equal_nan=True) else array
    return arrays.as_array(array)


def _named(value: Any, storing: bool) -> dict[str, Array]:
    leaves = list(trees.leaves(value))
    if isinstance(value, (list, tuple)) and leaves and all(type(leaf) in (int, float) for _, leaf in leaves):
        try:
            return {trees.label("output", ()): _of_numbers(value, storing)}
        except ValueError:
            raise UsageError("These nested lists of numbers do not form an array.") from None
    named = {
        trees.label("output", path): _of_numbers(leaf, storing)
        if type(leaf) is float
        else arrays.as_array(leaf)
        for path, leaf in leaves
        if leaf is not None
    }
    if not any(array.bits.size for array in named.values()):
        raise UsageError("There are no numbers in this value to keep as a golden.")
    return named


def _output(name: str, golden: Array, got: Array | None, tolerance: tuple[float, float] | None) -> Output:
    def output(verdict: Verdict, *reasons: str, **details: Any) -> Output:
        return Output(
            name=name,
            dtype=golden.dtype_name,
            shape=golden.shape,
            verdict=verdict,
            reasons=reasons,
            **details,
        )

    if got is None:
        return output(Verdict.BUG, "The golden has it, and the test no longer gives it.")
    # A narrower dtype would bring its own, looser floor.
    wider = got.format.is_float and golden.format.is_float and got.format.precision > golden.format.precision
    if got.format != golden.format and not wider:
        return output(Verdict.BUG, f"It is now {got.dtype_name}.")
    found = _diff.diff_tensors(model.held(name, got), model.held(name, golden), tolerance)
    if found.verdict == Verdict.ROUNDING:
        return output(found.verdict)
    # No `worst`: its `exact` would claim for the golden what a bare array does not have.
    lines = (line.replace("first side", "output").replace("second side", "golden") for line in found.lines())
    return output(found.verdict, *lines, outside=found.outside)


class Arrays:
    def __init__(self, value: Any, tolerance: tuple[float, float] | None) -> None:
        self._value, self._arrays, self._tolerance = value, _named(value, storing=False), tolerance

    def store(self, path: Path) -> bool:
        files.refuse_all_nan(self._arrays)
        return files.store(path, _named(self._value, storing=True), {"subject": _SUBJECT})

    def judge(self, path: Path) -> tuple[Report, bool]:
        stored = files.load(path, _SUBJECT)
        goldens = sorted(stored.arrays.items())
        outputs = [_output(name, golden, self._arrays.get(name), self._tolerance) for name, golden in goldens]
        outputs += [
            Output(
                name=name,
                dtype=new.dtype_name,
                shape=new.shape,
                verdict=Verdict.BUG,
                reasons=("The golden lacks it.",),
            )
            for name, new in self._arrays.items()
            if name not in stored.arrays
        ]
        verdict = worst(output.verdict for output in outputs)
        words = {Verdict.ROUNDING: "as the golden in", Verdict.BUG: "unlike the golden in"}
        named = ", ".join(text.title(output) for output in outputs if output.verdict == verdict)
        report = Report(
            verdict=verdict,
            summary=f"{words.get(verdict, 'cannot judge')} {named}",
            outputs=tuple(outputs),
            notes=(_ESTIMATE,) if self._tolerance is None else (),
        )
        return files.annotated(report, path, stored), False
