"""An oracle as arrays and JSON data. Files hold this, so a change needs new versions of their formats."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Allowance, Limits
from ulprit._budget.basis import Bluntness, Decided, Mask, OwnRun
from ulprit._budget.conventions import Conventions
from ulprit._budget.doubts import Doubt, DoubtKind
from ulprit._budget.expected import Expected
from ulprit._budget.oracle import Oracle
from ulprit._budget.resemblance import WorkingBudget, sampled
from ulprit._budget.stages import AllowanceStages, Measured, Stages
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.verdict import Level, Verdict
from ulprit._values.arrays import Array, describe

Arrays = dict[str, NDArray[Any]]
_ARRAYS = {"truth": np.float64, "sigma": np.float64, "other": np.float64, "whole": np.uint64}
_WORKING_ARRAYS = ("unit", "patterns", "scatter", "share", "drift", "bins")
_WORKING_FIELDS = ("dtype", "rms", "pattern_names", "steps", "near_top")


@dataclass(kw_only=True)
class StoredBasis:
    contract: Contract
    expected: list[Expected]
    as_written: AllowanceStages
    working: Stages[WorkingBudget] | None
    bluntness: Bluntness
    own_runs: list[OwnRun]
    blind_spots: list[Doubt | None]
    estimated_ops: list[str]
    unstable: list[Mask | None]
    decided: Sequence[Decided] = ()
    obstacle: str | None = None

    def unstable_elements(self, index: int, allowance: Allowance) -> Mask | None:
        return self.unstable[index]

    def require_visible_work(self) -> None:
        """That was asked before it was stored."""

    def readings(self, gots: list[Array]) -> Iterator[Decided]:
        """A search for others would take replays of the reference."""
        return self.foreseen()

    def foreseen(self) -> Iterator[Decided]:
        return iter(self.decided)

    def has_narrowed_scale(self, index: int, first: Measured, got: Array, exact: list[int]) -> bool:
        return False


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
    working = basis.working.final if basis.working else []
    for i, budget in enumerate(working):
        arrays |= {f"working.{kind}.{i}": getattr(budget.allowance, kind) for kind in ("sigma", "other")}
        arrays |= {f"working.{kind}.{i}": getattr(budget, kind).reshape(-1) for kind in _WORKING_ARRAYS}
    data: dict[str, Any] = {
        "working": [{name: getattr(budget, name) for name in _WORKING_FIELDS} for budget in working],
        "bluntness": list(basis.bluntness),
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
    for n, reading in enumerate(basis.foreseen()):
        inner, described = export(Oracle(reading.basis, oracle.conventions))
        inner |= {f"unsettled.{i}": mask.astype(np.uint8) for i, mask in enumerate(reading.unsettled)}
        arrays |= {f"reading.{n}.{name}": array for name, array in inner.items()}
        data["readings"] = [*data.get("readings", ()), described]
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


def _working(arrays: Arrays, i: int, first: Allowance, fields: dict[str, Any]) -> WorkingBudget:
    sigma = np.array(arrays[f"working.sigma.{i}"], np.float64).reshape(first.truth.shape)
    other = (
        None
        if first.other is None
        else np.array(arrays[f"working.other.{i}"], np.float64).reshape(sigma.shape)
    )
    allowance = dataclasses.replace(
        first,
        sigma=sigma,
        other=other,
        noisy=bool(sigma.any()),
        unbounded=int(np.isinf(sigma).sum()),
        calibrated=Limits(math.inf, math.inf),
    )
    count, rows = len(sigma[sampled(len(sigma))]), len(fields["pattern_names"])
    parts: dict[str, Any] = {kind: np.array(arrays[f"working.{kind}.{i}"]) for kind in _WORKING_ARRAYS}
    shapes = {
        "unit": (count,),
        "patterns": (rows, count),
        "bins": (parts["bins"].size // max(count, 1), count),
    }
    parts = {kind: part.reshape(shapes.get(kind, (rows,))) for kind, part in parts.items()}
    return WorkingBudget(allowance=allowance, **parts, **_with_tuples(fields))


def _reading(arrays: Arrays, prefix: str, data: dict[str, Any]) -> Decided:
    inner = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    basis = restore(inner, data).basis
    masks = [
        inner[f"unsettled.{i}"].astype(bool).reshape(allowance.truth.shape)
        for i, allowance in enumerate(basis.as_written.first)
    ]
    return Decided(basis, Level.AS_WRITTEN, masks, searched=False)


def restore(arrays: Arrays, data: dict[str, Any]) -> Oracle:
    try:
        contract, outputs = Contract(**data["contract"]), data["outputs"]
        expected = [Expected(**_with_tuples(item)) for item in data["expected"]]
        pairs = enumerate(zip([item for item in expected if item.dtype], outputs, strict=True))
        allowances = [_allowance(arrays, i, item, contract, output) for i, (item, output) in pairs]
        working = [
            _working(arrays, i, allowances[i], fields) for i, fields in enumerate(data.get("working", ()))
        ]
        basis = StoredBasis(
            contract=contract,
            expected=expected,
            as_written=AllowanceStages([allowances]),
            working=Stages([working]) if working else None,
            bluntness=Bluntness(*data.get("bluntness", ())),
            own_runs=[
                OwnRun(Verdict(output["reference"][0]), int(output["reference"][1])) for output in outputs
            ],
            blind_spots=[output["blind"] and Doubt(DoubtKind.BLIND, output["blind"]) for output in outputs],
            decided=[
                _reading(arrays, f"reading.{n}.", one) for n, one in enumerate(data.get("readings", ()))
            ],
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


def unfollowable(obstacle: str, expected: list[Expected], conventions: Conventions) -> Oracle:
    """For a reference that has no budget. The oracle still checks shapes and dtypes."""
    basis = StoredBasis(
        contract=Contract(),
        expected=expected,
        as_written=AllowanceStages([]),
        working=None,
        bluntness=Bluntness(),
        own_runs=[],
        blind_spots=[],
        estimated_ops=[],
        unstable=[],
        obstacle=obstacle,
    )
    return Oracle(basis, conventions)
