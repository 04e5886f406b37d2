"""An oracle as arrays and JSON data. Files hold this, so a change needs new versions of their formats."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Allowance, Limits
from ulprit._budget.basis import Mask, OwnRun
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import Doubt, DoubtKind
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Oracle
from ulprit._budget.stages import Stages
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.verdict import Verdict
from ulprit._values.arrays import describe

Arrays = dict[str, NDArray[Any]]
_ARRAYS = {"truth": np.float64, "sigma": np.float64, "other": np.float64, "whole": np.uint64}


@dataclass(kw_only=True)
class StoredBasis:
    contract: Contract
    expected: list[Expected]
    as_written: Stages
    own_runs: list[OwnRun]
    blind_spots: list[Doubt | None]
    estimated_ops: list[str]
    unstable: list[Mask | None]
    obstacle: str | None = None

    def unstable_elements(self, index: int, allowance: Allowance) -> Mask | None:
        return self.unstable[index]

    def require_visible_work(self) -> None:
        """That was asked before it was stored."""


def export(oracle: Oracle) -> tuple[Arrays, dict[str, Any]]:
    """Finishes every estimate. Raises `UnfollowableError` if the reference has no budget."""
    basis = oracle.basis
    oracle.require_truth()
    basis.require_visible_work()
    allowances = basis.as_written.final
    arrays = {f"{kind}.{i}": getattr(a, kind) for i, a in enumerate(allowances) for kind in _ARRAYS}
    for i, allowance in enumerate(allowances):
        unstable = basis.unstable_elements(i, allowance)
        arrays[f"unstable.{i}"] = None if unstable is None else unstable.astype(np.uint8)
    data = {
        "contract": dataclasses.asdict(basis.contract),
        "conventions": dataclasses.asdict(oracle.conventions),
        "expected": [dataclasses.asdict(item) for item in basis.expected],
        "estimated": basis.estimated_ops,
        "outputs": [
            {
                "noisy": allowance.noisy,
                "limits": list(allowance.limits(0)),
                "reference": [str(own.verdict), own.outside],
                "blind": spot and spot.text,
            }
            for allowance, own, spot in zip(allowances, basis.own_runs, basis.blind_spots, strict=True)
        ],
    }
    return {name: array for name, array in arrays.items() if array is not None}, data


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _allowance(
    arrays: Arrays, i: int, item: Expected, contract: Contract, output: dict[str, Any]
) -> Allowance:
    parts: dict[str, Any] = {
        kind: np.array(arrays[f"{kind}.{i}"], dtype).reshape(math.prod(item.flat_shape))
        for kind, dtype in _ARRAYS.items()
        if f"{kind}.{i}" in arrays
    }
    if not (parts["sigma"] >= 0).all():
        raise ValueError("a standard error is negative or NaN")
    parts |= {"noisy": output["noisy"], "unbounded": int(np.isinf(parts["sigma"]).sum())}
    return Allowance(describe(item.dtype)[0], contract, calibrated=Limits(*output["limits"]), **parts)


def restore(arrays: Arrays, data: dict[str, Any]) -> Oracle:
    try:
        contract, outputs = Contract(**data["contract"]), data["outputs"]
        expected = [Expected(**_with_tuples(item)) for item in data["expected"]]
        pairs = enumerate(zip([item for item in expected if item.dtype], outputs, strict=True))
        allowances = [_allowance(arrays, i, item, contract, output) for i, (item, output) in pairs]
        basis = StoredBasis(
            contract=contract,
            expected=expected,
            as_written=Stages([allowances]),
            own_runs=[
                OwnRun(Verdict(output["reference"][0]), int(output["reference"][1])) for output in outputs
            ],
            blind_spots=[output["blind"] and Doubt(DoubtKind.BLIND, output["blind"]) for output in outputs],
            estimated_ops=list(data.get("estimated", ())),
            unstable=[
                arrays[f"unstable.{i}"].astype(bool).reshape(a.truth.shape)
                if f"unstable.{i}" in arrays
                else None
                for i, a in enumerate(allowances)
            ],
        )
        return Oracle(basis, Conventions(**_with_tuples(data.get("conventions", {}))))
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UsageError(f"The stored budget is damaged: {error!r}.") from error
