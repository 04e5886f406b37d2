"""A golden of a function: its inputs, the exact answer, and the budget around that."""

import enum
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulprit import _contract
from ulprit._budget import files as budget_files
from ulprit._budget.running import run_kernel
from ulprit._check import Standard
from ulprit._errors import UnfollowableError, UsageError
from ulprit._goldens import files
from ulprit._goldens.weights import Weights
from ulprit._readers import model
from ulprit._results import text
from ulprit._results.report import CheckError, Report
from ulprit._results.verdict import Level, Verdict
from ulprit._values import trees
from ulprit._values.arrays import Array, as_array, is_array, is_jax, is_torch, to_torch
from ulprit._values.calls import Call, arrays_of, as_call
from ulprit._values.copies import Inputs

_SUBJECT = "function"
_OTHER_INPUTS = "The test's inputs differ from the stored ones, and the stored ones were used."
_ONE_LEVEL = "It passes at working precision, but this golden is older than that level. Update it."
_OTHER_MATHEMATICS = "It is within the budget of its reference as that is now, so the reference has changed."
_NO_BUDGET = (
    "No golden was written. Give reference= in plain PyTorch, or pass the function's output as a bare array."
)


def _describe(value: Any) -> str:
    """What must stay the same about an argument. Of an object only the type is known to print stably."""
    if is_array(value) and not isinstance(value, np.generic):
        array = as_array(value)
        return f"{array.dtype_name}, {text.shape_text(array.shape)}"
    value = value.item() if isinstance(value, np.generic) else value
    plain = (bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, np.dtype, type)
    return repr(value) if value is None or isinstance(value, plain) else f"a {type(value).__name__}"


def _like(given: Any, stored: Array) -> Any:
    """The stored values as the same kind of array as `given`, with its device and strides."""
    if is_torch(given):
        values = to_torch(stored).to(given.device)
        if given.layout is not torch.strided:
            return values.to_sparse(layout=given.layout)
        # Where a stride is zero the stored values may no longer be equal, so they keep their own layout.
        if 0 not in given.stride():
            values = torch.empty_strided(
                given.shape, given.stride(), dtype=given.dtype, device=given.device
            ).copy_(values)
        return values.requires_grad_(given.requires_grad)
    copy = np.empty_like(np.asarray(given))
    as_array(copy).bits[...] = stored.bits
    return sys.modules["jax"].device_put(copy, given.sharding) if is_jax(given) else copy


class Function:
    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, reference: Any, contract: Any, seed: int
    ) -> None:
        self._function, self._reference = function, function if reference is None else reference
        self._call, self._contract, self._seed = as_call(args, kwargs), _contract.resolve(contract), seed
        leaves = [leaf for part in self._call for leaf in trees.leaves(part, objects=False)]
        self._signature = {trees.label("argument", path): _describe(value) for path, value in leaves}
        self._signature["the contract"] = repr(self._contract)

    def store(self, path: Path) -> bool:
        standard = Standard.of(self._reference, self._call, contract=self._contract, seed=self._seed)
        oracle = standard.oracle(self._call)
        try:
            tables, data = budget_files.tables_of(oracle)
        except UnfollowableError as error:
            report = Report(
                verdict=Verdict.INCONCLUSIVE, summary=f"the reference {error}", notes=(_NO_BUDGET,)
            )
            raise CheckError(report) from None
        files.refuse_all_nan({item.name: oracle.truth(i) for i, item in enumerate(oracle.numeric)})
        metadata = {"subject": _SUBJECT, "signature": self._signature, "budget": data}
        if digests := self._weights().digests:
            metadata["weights"] = digests
        return files.store(path, arrays_of(self._call) | tables, metadata)

    def _weights(self) -> Weights:
        return Weights([self._function, self._reference], self._call)

    def _with_stored_inputs(self, stored: dict[str, Array]) -> Call | None:
        """None if the given inputs are the stored ones."""
        others: dict[int, Any] = {}
        firsts: dict[int, str] = {}
        for name, given in arrays_of(self._call).items():
            array = as_array(given)
            if name not in stored or (stored[name].dtype_name, stored[name].shape) != (
                array.dtype_name,
                array.shape,
            ):
                raise UsageError(f"the golden is damaged: it does not hold {name}.")
            first = firsts.setdefault(id(given), name)
            if not np.array_equal(stored[first].bits, stored[name].bits):
                raise UsageError(f"{first} and {name} were different arrays and are now one. {files.UPDATE}")
            if not np.array_equal(array.bits, stored[name].bits):
                others[id(given)] = _like(given, stored[name])
        if not others:
            return None
        call: Call = trees.transform(lambda value: others.get(id(value), value), self._call)
        return call

    def _with_cause(self, failure: Report, call: Call, has_both_levels: bool) -> Report:
        """The file gives the verdict. A cause takes experiments on the reference, as it is written now."""
        try:
            standard = Standard.of(self._reference, call, contract=self._contract, seed=self._seed)
            now = standard.check(self._function, standard.oracle(call))
        except Exception:
            # The reference may need what only the machine that wrote the golden has.
            return failure
        if now.diagnoses:
            return replace(failure, summary=now.summary, diagnoses=now.diagnoses)
        if not now.ok:
            return failure
        note = _ONE_LEVEL if now.level == Level.WORKING and not has_both_levels else _OTHER_MATHEMATICS
        return replace(failure, notes=(*failure.notes, note))

    def judge(self, path: Path) -> tuple[Report, bool]:
        stored = files.load(path, _SUBJECT, signature=dict, budget=dict)
        before = stored.metadata["signature"]
        for name in (*before, *self._signature):
            if (then := before.get(name, "absent")) != (now := self._signature.get(name, "absent")):
                raise UsageError(
                    f"{path} is out of date: {name} was ({then}) and is now ({now}). {files.UPDATE}"
                )
        with model.naming(path):
            oracle = budget_files.oracle_among(stored.arrays, stored.metadata["budget"])
            other = self._with_stored_inputs(stored.arrays)
        # Before the call, which may change what the function holds.
        weights = self._weights() if "weights" in stored.metadata else None
        report = run_kernel(self._function, oracle, inputs=Inputs(*(other or self._call))).report
        report = replace(report, notes=(*report.notes, _OTHER_INPUTS)) if other else report
        if weights is not None and not report.ok:
            report = weights.explaining(report, stored.metadata["weights"])
        if report.verdict == Verdict.BUG and report.outputs:
            report = self._with_cause(report, other or self._call, "working" in stored.metadata["budget"])
        return files.annotated(report, path, stored), other is not None
