"""What a golden is of: a function with its inputs, or a bare array."""

import math
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from ulprit._errors import UsageError
from ulprit._results.report import Report


class Subject(Protocol):
    def store(self, path: Path) -> bool:
        """Write the golden, and say whether its file changed."""

    def judge(self, path: Path) -> tuple[Report, bool]:
        """The report, and whether the stored inputs differ from the ones given."""


def tolerance(rtol: float | None, atol: float | None) -> tuple[float, float] | None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
            raise UsageError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return None if rtol is None and atol is None else (float(rtol or 0), float(atol or 0))


def of(
    value: Any,
    args: Any,
    kwargs: Any,
    *,
    reference: Any,
    contract: Any,
    seed: int,
    rtol: float | None,
    atol: float | None,
) -> Subject:
    if not callable(value):
        if any(option is not None for option in (args, kwargs, reference, contract)):
            raise UsageError(
                "args, kwargs, reference and contract go with a function, not with a bare array."
            )
        from ulprit._goldens.arrays import Arrays

        return Arrays(value, tolerance(rtol, atol))
    if tolerance(rtol, atol) is not None:
        raise UsageError(
            "A function's tolerance is derived, so it takes no rtol or atol. Widen it with contract=."
        )
    from ulprit._goldens.functions import Function

    return Function(value, () if args is None else args, kwargs, reference, contract, seed)
