"""`check_model`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn import Module

from ulprit import _contract, formats
from ulprit._check.checking import require_seed
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._model import dumps, hooks, logits, reporting
from ulprit._model.judging import Judge, Judged
from ulprit._model.pairing import Paired, pair
from ulprit._results.report import Report, deliver
from ulprit._runtime import terminal
from ulprit._runtime.seeding import keeping_random_state
from ulprit._values.calls import as_call


def _judge_all(judge: Judge, paired: Paired) -> list[Judged]:
    results: list[Judged] = []
    with terminal.progress("Judging the port's tensors", len(paired.targets)) as advance:
        for batch in judge.batches(paired.targets):
            results += judge.judge(batch)
            advance(len(batch))
    return results


def check_model(
    port: Module | Mapping[str, Any] | str | os.PathLike[str],
    model: Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Mapping[str, str] | None = None,
    contract: Contract | None = None,
    seed: int = 0,
    raise_exception: bool = True,
) -> Report:
    """Say whether a port differs from `model(*args, **kwargs)` by more than rounding, where, and why.

    The port is another module, a mapping from names to arrays, or the path of a dump. A name is a module
    path of the model, or `names` maps it to one; any other tensor is matched by its values. Each tensor is
    judged from the port's own earlier ones, so `Report.layers` lists only the layers that add an error.

    Unless the verdict is "rounding", raises `CheckError`, or with `raise_exception=False` returns the
    report all the same.
    """
    __tracebackhide__ = True
    if not isinstance(model, Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    require_seed(seed)
    model, call, stated = hooks.uncompiled(model), as_call(args, kwargs), _contract.resolve(contract)
    with torch.no_grad(), keeping_random_state([]):
        dump = dumps.of(port, model, call)
        with terminal.progress("Matching the port's tensors", None):
            paired = pair(model, call, dump, names)
        judge = Judge(paired.cuts, stated, seed, paired.narrowed_to)
        results = _judge_all(judge, paired)
        tokens = []
        if paired.logits is not None:
            roundoff = formats.get(stated.working_dtype or "float64").unit_roundoff
            with terminal.progress("Measuring the noise of the logits", None):
                tokens = logits.tokens(*paired.logits, seed, roundoff)
        report = reporting.report(paired, dump, judge, results, tokens)
    return deliver(report, raise_exception)
