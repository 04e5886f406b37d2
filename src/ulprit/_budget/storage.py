"""A budget as arrays and JSON data. Goldens hold this, so a change here needs a new golden format version."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Allowance, Limits
from ulprit._budget.expected import Expected
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.verdict import Verdict
from ulprit._values import arrays as _arrays

_ARRAYS = {"truth": np.float64, "sigma": np.float64, "other": np.float64, "whole": np.uint64}


def export(
    expected: list[Expected],
    allowances: list[Allowance],
    own_run: list[tuple[Verdict, int]],
    blind: list[str | None],
) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    arrays = {f"{kind}.{i}": getattr(a, kind) for i, a in enumerate(allowances) for kind in _ARRAYS}
    data = {
        "contract": dataclasses.asdict(allowances[0].contract if allowances else Contract()),
        "expected": [dataclasses.asdict(item) for item in expected],
        "outputs": [
            {"noisy": a.noisy, "limits": list(a.limits(0)), "reference": [str(own[0]), own[1]], "blind": spot}
            for a, own, spot in zip(allowances, own_run, blind, strict=True)
        ],
    }
    return {name: array for name, array in arrays.items() if array is not None}, data


def restore(
    arrays: dict[str, NDArray[Any]], data: dict[str, Any]
) -> tuple[list[Expected], list[Allowance], list[tuple[Verdict, int]], list[str | None]]:
    try:
        contract, outputs = Contract(**data["contract"]), data["outputs"]
        expected = [
            Expected(
                **item
                | {
                    "shape": tuple(item["shape"]),
                    "path": None if item["path"] is None else tuple(item["path"]),
                }
            )
            for item in data["expected"]
        ]
        allowances = []
        for i, (item, output) in enumerate(zip([e for e in expected if e.dtype], outputs, strict=True)):
            parts: dict[str, Any] = {
                kind: np.array(arrays[f"{kind}.{i}"], dtype).reshape(math.prod(item.flat_shape))
                for kind, dtype in _ARRAYS.items()
                if f"{kind}.{i}" in arrays
            }
            if not (parts["sigma"] >= 0).all():
                raise ValueError("a standard error is negative or NaN")
            parts |= {"noisy": output["noisy"], "unbounded": int(np.isinf(parts["sigma"]).sum())}
            format = _arrays.describe(item.dtype)[0]
            allowances.append(Allowance(format, contract, calibrated=Limits(*output["limits"]), **parts))
        own_run = [(Verdict(output["reference"][0]), int(output["reference"][1])) for output in outputs]
        return expected, allowances, own_run, [output["blind"] for output in outputs]
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UsageError(f"The stored budget is damaged: {error!r}.") from error
