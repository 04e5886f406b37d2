"""A provider against native under the op's fixed tolerances, as vLLM tests it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ulprit import _compare
from ulprit._budget import findings, memory_faults
from ulprit._budget.judging import Judgement
from ulprit._budget.running import report_of_death
from ulprit._errors import DeviceDiedError
from ulprit._plugin.trials import PlainCall, SizedInput
from ulprit._results import text
from ulprit._results.report import Output, Report
from ulprit._results.verdict import Verdict
from ulprit._values import arrays, trees

Row = Mapping[str, float]
_EXACT = {"atol": 0.0, "rtol": 0.0}


def tolerance(op: Any, dtype: str) -> Row:
    try:
        row: Row = op.get_tolerance(arrays.torch_dtype(dtype))
    except ValueError:
        if arrays.describe(dtype)[0].is_float:
            raise
        return _EXACT
    return row


def _named(run: PlainCall) -> dict[str, Any]:
    return {trees.label("output", path): value for path, value in trees.leaves(run.result)} | run.changed


def _output(op: Any, name: str, got: Any, wanted: Any, check_dtype: bool) -> Output:
    if not (arrays.is_array(wanted) or isinstance(wanted, (int, float, complex))):
        same = not arrays.is_array(got) and got == wanted
        reasons = () if same else (f"It is {got!r}, but native gives {wanted!r}.",)
        verdict = Verdict.ROUNDING if same else Verdict.BUG
        return Output(name=name, dtype=type(wanted).__name__, shape=(), verdict=verdict, reasons=reasons)
    expected = arrays.as_array(wanted)
    row = tolerance(op, expected.dtype_name)
    found = _compare.compare(got, wanted, atol=row["atol"], rtol=row["rtol"], check_dtype=check_dtype)
    heat_map: tuple[tuple[float, ...], ...] = ()
    if found.mismatches:
        ours, theirs = arrays.as_array(got).values(), expected.values()
        with np.errstate(all="ignore"):
            ratios = np.abs(ours - theirs) / (row["atol"] + row["rtol"] * np.abs(theirs))
        ratios = np.where(ours == theirs, 0, np.where(np.isnan(ratios), np.inf, ratios))
        heat_map = findings.heat_map(ratios, ratios.shape)
    return Output(
        name=name,
        dtype=expected.dtype_name,
        shape=expected.shape,
        verdict=Verdict.ROUNDING if found.ok else Verdict.BUG,
        reasons=() if found.ok else tuple(line.strip() for line in str(found).splitlines() if line.strip()),
        outside=found.mismatches,
        heat_map=heat_map,
        ulp_histogram=found.failures[0].ulp_histogram if found.failures else (),
    )


def compare(op: Any, kernel: Callable[..., Any], trial: SizedInput) -> Report:
    wanted, conventions = _named(trial.native_run), trial.standard.conventions
    try:
        run = trial.run(kernel)
    except DeviceDiedError as error:
        return report_of_death(error)
    judgement = Judgement(_report(op, _named(run), wanted, conventions.check_dtype))
    # Native may address an argument's storage beyond the view, and then a provider may too.
    strays = [] if trial.native_run.strays else run.strays
    return memory_faults.with_stray_writes(judgement, strays, run.arguments, conventions).report


def _report(op: Any, got: dict[str, Any], wanted: dict[str, Any], check_dtype: bool) -> Report:
    if got.keys() != wanted.keys():
        ours, theirs = (", ".join(side) or "nothing" for side in (got, wanted))
        return Report(verdict=Verdict.BUG, summary=f"the provider writes {ours}, but native writes {theirs}")
    outputs = [_output(op, name, got[name], value, check_dtype) for name, value in wanted.items()]
    failed = tuple(output for output in outputs if output.verdict != Verdict.ROUNDING)
    if failed:
        summary = f"outside the fixed tolerance in {', '.join(map(text.title, failed))}"
        return Report(verdict=Verdict.BUG, summary=summary, outputs=failed)
    if all(value is None for value in wanted.values()):
        return Report(verdict=Verdict.INCONCLUSIVE, summary="native gives no numbers and changes no argument")
    return Report(verdict=Verdict.ROUNDING, summary="within the fixed tolerances of native")
