"""Whether an op's overridden tolerances suit it, by its derived budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._budget.running import run_kernel
from ulprit._plugin.fixed import Row
from ulprit._plugin.outcome import CaseRecord
from ulprit._plugin.trials import SizedInput
from ulprit._registry.op import NATIVE
from ulprit._results.suite import Case, Override
from ulprit._tolerances import DEFAULT_TOLERANCES
from ulprit._values import arrays

# Advice that admits every honest kernel is itself several times the errors that real ones make, and rtol is
# tried in factors of two. Beyond this factor over it, an override hides errors of an order of magnitude.
FAR_LOOSER = 5.0
# In units of eps. Beyond 2^12 no 16-bit output has a digit left.
_RTOLS = (0.0, *(2.0**power for power in range(13)))


def _round_up(value: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1) if value > 0 else 1.0
    return float(f"{math.ceil(value / step) * step:.2g}")


@dataclass
class _Need:
    """What honest kernels need of the tolerance for one dtype."""

    rtols: list[float]
    atols: list[float]
    """For each rtol, the atol with which every kernel within the budget passes."""
    typical: list[float] = field(default_factory=list)
    rejected: str | None = None
    """An honest result that the override rejects."""

    def include(self, native: Floats, reach: Floats) -> None:
        seen = np.isfinite(native) & np.isfinite(reach)
        size, reach = np.abs(native[seen]), reach[seen]
        if size.size:
            self.typical.append(float(np.median(size)))
            pairs = zip(self.atols, self.rtols, strict=True)
            self.atols = [max(atol, float((reach - rtol * size).max())) for atol, rtol in pairs]

    def allows(self, row: Row) -> float:
        return row["atol"] + row["rtol"] * float(np.median(self.typical))

    def advice(self) -> Row:
        pairs = zip(self.atols, self.rtols, strict=True)
        return min(({"atol": _round_up(atol), "rtol": rtol} for atol, rtol in pairs), key=self.allows)


def _overridden(op: Any) -> dict[str, Row]:
    found = {}
    for name, default in DEFAULT_TOLERANCES.items():
        try:
            row = op.get_tolerance(arrays.torch_dtype(name))
        except (ValueError, KeyError):
            continue
        if row != default:
            found[name] = row
    return found


def _rejects(row: Row, got: Floats, native: Floats) -> bool:
    with np.errstate(invalid="ignore"):
        error = np.abs(got - native)
        return bool((np.isfinite(error) & (error > row["atol"] + row["rtol"] * np.abs(native))).any())


def review(
    op: Any, case: Case, kernel: Callable[..., Any], trials: list[SizedInput], supported: list[SizedInput]
) -> CaseRecord:
    rows = _overridden(op)
    needs: dict[str, _Need] = {}
    for trial in trials if rows else ():
        own = run_kernel(trial.inputs.native, trial.oracle, pictures=False)
        honest = None
        if case.provider != NATIVE and trial in supported and str(trial.size) in case.inputs:
            honest = run_kernel(kernel, trial.oracle, pictures=False)
        for index, one in enumerate(own.assessments):
            got, allowance, dtype = one.got, one.allowance, one.got.dtype_name
            if dtype not in rows or one.doubt is not None:
                continue
            rtols = [_round_up(factor * allowance.format.eps) for factor in _RTOLS]
            need = needs.setdefault(dtype, _Need(rtols, [0.0] * len(rtols)))
            native = got.values().reshape(-1)
            with np.errstate(invalid="ignore"):
                need.include(native, allowance.detail(got)[1] + np.abs(native - allowance.truth))
            if (
                honest
                and honest.report.ok
                and _rejects(rows[dtype], honest.assessments[index].got.values().ravel(), native)
            ):
                need.rejected = f"{case.provider}, which is within the rounding budget"
            elif need.rejected is None and _rejects(rows[dtype], allowance.nearest(allowance.truth), native):
                need.rejected = "the correctly rounded answer"
    found = {
        dtype: _finding(case.op, dtype, rows[dtype], need) for dtype, need in needs.items() if need.typical
    }
    return CaseRecord(
        case=case,
        overrides=tuple(finding for finding in found.values() if finding is not None),
        needed=tuple(dtype for dtype, finding in found.items() if finding is None),
    )


def _finding(op: str, dtype: str, row: Row, need: _Need) -> Override | None:
    advice = need.advice()
    allowed, needed = need.allows(row), need.allows(advice)
    if need.rejected:
        words = f"is too tight to be met: it rejects {need.rejected}"
    elif allowed >= FAR_LOOSER * needed > 0:
        words = f"is far looser than needed, by {allowed / needed:,.0f} times for a typical element"
    else:
        return None
    message = (
        f"{op}, {dtype}: the override atol={row['atol']:g}, rtol={row['rtol']:g} {words}. At the sizes "
        f"tested, atol={advice['atol']:g}, rtol={advice['rtol']:g} admits any honest kernel."
    )
    return Override(
        op=op,
        dtype=dtype,
        atol=row["atol"],
        rtol=row["rtol"],
        finding="tight" if need.rejected else "loose",
        message=message,
    )
