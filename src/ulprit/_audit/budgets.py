"""Holds an op to its budget: asks the oracle, and has `check`'s diagnosis name the cause."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulprit import _diagnosis
from ulprit._aten import watch
from ulprit._aten.schemas import each, substitute
from ulprit._aten.sites import CallSite
from ulprit._audit import scans, screen
from ulprit._audit.ledger import Harm, Ledger, Story
from ulprit._audit.step import Execution, format_of
from ulprit._budget import judging
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._check import Standard
from ulprit._contract import Contract
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Level, loosest
from ulprit._runtime import environment
from ulprit._values import arrays

# An op that cannot be cut into parts holds about ten float64 copies for its budget: 5 GB at this size.
_BUDGET_LIMIT = 1 << 26
# Naming a cause takes hundreds of runs, so it is done on a part of at most this many elements.
_DIAGNOSIS_LIMIT = 1 << 18
# An op that is off by no more than this costs a model about what the ops around it do.
_SLIGHT_ULPS = 4.0
_TOO_LARGE = "it is not correctly rounded, and is too large for a budget"


class _Question(NamedTuple):
    """A part of an op as `check` would see it: a function of the op's tensors, and the oracle's answer."""

    part: Execution
    numbers: list[int]
    function: Callable[..., list[Tensor]]
    tensors: list[Tensor]
    oracle: Oracle
    judgement: judging.Judgement

    @property
    def wrong(self) -> Assessment | None:
        return next(iter(self.judgement.wrong_numbers), None)

    @property
    def doubt(self) -> str | None:
        if not self.judgement.assessments:
            return f"it {self.oracle.basis.obstacle or 'has no exact value'}"
        # A doubt about a pass is about the inputs as a test. The op is within its budget all the same.
        doubts = [one.doubt for one in self.judgement.assessments if one.level is None]
        return next((f"its budget is in doubt. {doubt.text}" for doubt in doubts if doubt), None)


def _finite_only(got: Tensor, oracle: Oracle, index: int) -> Tensor:
    """Takes the exact value wherever either is an infinity or NaN."""
    values = scans.values(got)
    truth = torch.from_numpy(oracle.truth(index).values()).reshape(values.shape)
    values = torch.where(values.isfinite() & truth.isfinite(), values, truth)
    return (torch.view_as_complex(values.contiguous()) if got.is_complex() else values).to(got.dtype)


def _ask(part: Execution, contract: Contract, finite_only: bool) -> _Question:
    numbers = screen.judged_outputs(part)
    # A part's tensors are views, and the oracle would copy their storages whole.
    tensors = [
        t.detach().clone() if t.nbytes < t.untyped_storage().nbytes() else t.detach()
        for t in each(Tensor, part.operands)
    ]

    def function(*given: Tensor) -> list[Tensor]:
        supply = iter(given)

        def replace(value: Any) -> Any:
            return next(supply) if isinstance(value, Tensor) else value

        results = part.results({name: substitute(replace, v) for name, v in part.arguments.items()})
        return [results[number] for number in numbers]

    call: Any = (tuple(tensors), {})
    oracle = Standard.of(function, call, contract=contract, overwrites=range(len(tensors))).oracle(call)
    gots = [part.outputs[number].detach() for number in numbers]
    if finite_only and oracle.basis.obstacle is None:
        gots = [_finite_only(got, oracle, index) for index, got in enumerate(gots)]
    return _Question(
        part, numbers, function, tensors, oracle, judging.judge(oracle, gots, {}, pictures=False)
    )


def _kernel(asked: _Question, modes: Sequence[Any]) -> Callable[..., Any] | None:
    """The op, if to run it again gives the same bits. It may be the work of one of the program's modes."""

    def under_modes(*tensors: Tensor) -> list[Tensor]:
        with watch.under(modes):
            return asked.function(*tensors)

    for kernel in (asked.function, under_modes)[: 1 + bool(modes)]:
        with contextlib.suppress(RuntimeError):
            pairs = zip(kernel(*asked.tensors), asked.numbers, strict=True)
            if all(arrays.same_bits(again, asked.part.outputs[number]) for again, number in pairs):
                return kernel
    return None


def _worst_index(wrong: Assessment) -> tuple[int, ...]:
    return scans.unravel(wrong.measure.worst_at, wrong.expected.flat_shape)


def _row_error(wrong: Assessment) -> float:
    """The largest relative error of a row, by its 2-norm."""
    shape = wrong.expected.flat_shape or (1,)
    got, exact = (torch.from_numpy(x).reshape(shape) for x in (wrong.got.values(), wrong.allowance.truth))
    same = (got == exact) | (got.isnan() & exact.isnan())
    error = torch.where(same, 0, got - exact).nan_to_num(math.inf)
    return float((error.norm(dim=-1) / exact.nan_to_num(0, 0, 0).norm(dim=-1)).nan_to_num(0, math.inf).max())


def _fix(step: Execution, output: Tensor, diagnosis: Diagnosis | None) -> str:
    """The op's kernel is not the program's to change, so this differs from the fix that `check` gives."""
    narrow = output.itemsize < 4
    fix = f"give this op {'float32' if narrow else 'float64'} inputs, and narrow its result."
    if step.rule.table_gradient and narrow:
        fix = "keep the embedding table in float32, and narrow what is looked up."
    if diagnosis is None or diagnosis.contract is None:
        return fix
    if "tf32=True" in diagnosis.contract:
        flag = environment.precision_flag(output.device.type, step.rule.convolution)
        fix = f'switch TF32 off with torch.backends.{flag} = "ieee".'
    return f"{fix} If this is intended: contract=ulprit.{diagnosis.contract}"


class Budgets:
    def __init__(self, ledger: Ledger, contract: Contract) -> None:
        self._ledger, self._contract = ledger, contract
        self._diagnoses: dict[object, Diagnosis | None] = {}

    def hold(
        self, site: CallSite, step: Execution, parts: list[Execution], finite_only: bool, modes: Sequence[Any]
    ) -> bool:
        """Says whether the op could be judged. `parts` are those that the screen did not pass.

        With `finite_only`, its infinities and NaN are accounted for. `modes` are those that it ran under.
        """
        doubt, levels = None, [Level.AS_WRITTEN]
        for part in parts:
            if part.size > _BUDGET_LIMIT:
                doubt = doubt or _TOO_LARGE
                continue
            asked = _ask(part, self._contract, finite_only)
            if asked.wrong is not None:
                self._report(site, step, asked, asked.wrong, finite_only, modes)
                return True
            doubt = doubt or asked.doubt
            levels += [one.level for one in asked.judgement.assessments if one.level]
        if doubt is not None:
            self._ledger.cannot_judge(site, step.op.title, doubt)
        elif loosest(levels) == Level.WORKING:
            self._ledger.needs_working_precision(site, step.op.title)
        return doubt is None

    def _diagnose(
        self, asked: _Question, wrong: Assessment, finite_only: bool, modes: Sequence[Any]
    ) -> Diagnosis | None:
        if asked.part.size > _DIAGNOSIS_LIMIT:
            window = asked.part.around(asked.part.whole_index(_worst_index(wrong)), _DIAGNOSIS_LIMIT)
            # What cannot be cut any smaller is diagnosed whole, up to the size of a part.
            if window.size > scans.PART:
                return None
            asked = _ask(window, self._contract, finite_only)
        found = _diagnosis.diagnosed(_kernel(asked, modes), asked.oracle, asked.judgement).diagnoses
        return found[0] if found else None

    def _report(
        self,
        site: CallSite,
        step: Execution,
        asked: _Question,
        wrong: Assessment,
        finite_only: bool,
        modes: Sequence[Any],
    ) -> None:
        number, error = asked.numbers[wrong.index], _row_error(wrong)
        output, described = asked.part.outputs[number], asked.judgement.report.outputs[wrong.index]
        # The layers of a model repeat one fault at one line, and naming its cause takes seconds.
        key = site.line, site.backward, step.op.overload, number, output.dtype
        if key not in self._diagnoses:
            self._diagnoses[key] = self._diagnose(asked, wrong, finite_only, modes)
        diagnosis = self._diagnoses[key]

        def tell() -> Story:
            which = f"Output {number} of the op" if len(step.outputs) > 1 else "The op's own result"
            sentences = [f"{which} is outside its rounding budget."]
            sentences += () if described.outside else described.reasons[-1:]
            sentences += [f"Its worst row has a relative error of {error:.2g}."] * math.isfinite(error)
            sentences += [f"Evidence: {diagnosis.evidence}"] if diagnosis else []
            exact = torch.from_numpy(wrong.allowance.truth).reshape(wrong.expected.flat_shape)
            example = asked.part.example(_worst_index(wrong), scans.values(output), exact)
            return Story(" ".join(sentences), example, _fix(step, output, diagnosis))

        harm = Harm.SLIGHT if error <= _SLIGHT_ULPS * format_of(output).eps else Harm.OUTSIDE_BUDGET
        group = self._ledger.group(site, step, harm, diagnosis.cause if diagnosis else None, tell)
        group.add(described.outside or output.numel())
