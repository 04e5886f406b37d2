"""Is an op within its budget? One float64 run screens each element; `budget` decides where one stands out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.schemas import each, substitute
from ulprit._aten.sites import CallSite, SourceLine
from ulprit._audit import scans
from ulprit._audit.ledger import Harm, Ledger, Story
from ulprit._audit.results import Example
from ulprit._audit.scans import Screening
from ulprit._audit.step import Execution, format_of
from ulprit._budget import Budget
from ulprit._check import Standard
from ulprit._contract import Contract
from ulprit._results.report import Report
from ulprit._results.verdict import Cause, Verdict

# A budget takes 16 or more float64 runs, so it is derived for a part of this many elements around the worst.
_WINDOW = 1 << 16
# Beyond this, for an op that cannot be cut, those runs would take gigabytes.
_BUDGET_LIMIT = 1 << 24
# Naming a cause takes hundreds of runs.
_DIAGNOSIS_LIMIT = 1 << 18
# The largest of many like errors varies by less than this factor from call to call.
_ALIKE = 2.0
# An acquittal speaks for later calls only up to this score, or this many ULPs of a row's size.
_SCORE_CAP, _ULP_CAP = 16.0, 4.0
# An op that is off by no more than this costs a model about what the ops around it do.
_SLIGHT_ULPS = 4.0
_SUMS = (Kind.SUM, Kind.SCAN, Kind.LINEAR, Kind.MATMUL)
_TOO_LARGE = "it stands out from float64, but is too large for a budget"


class Worst(NamedTuple):
    score: float
    at: tuple[int, ...] | None
    """None for an op that has no float64 form."""


@dataclass
class Look:
    """The screening of a whole step."""

    screenings: dict[int, Screening] = field(default_factory=dict)
    """For each output, with its counts summed over the parts."""
    worst: dict[int, Worst] = field(default_factory=dict)
    """For each output that stands out."""
    beyond: int = 0


def _judged_outputs(step: Execution) -> list[int]:
    """A narrow forward op may keep wider statistics. They serve its backward op, which is judged in turn."""
    floats = step.floats
    if "backward" in step.name or step.op.written:
        return floats
    return [n for n in floats if format_of(step.outputs[n]).bits <= format_of(step.outputs[floats[0]]).bits]


def look(step: Execution) -> Look:
    seen, allowed = Look(), scans.slack(step)
    numbers = _judged_outputs(step)
    for part in step.parts(scans.PART):
        results = part.exact()
        for number in numbers:
            got, exact = part.outputs[number], scans.values(results[number])
            if results[number].shape != got.shape:
                raise NotImplementedError("its float64 form gives another shape")
            screening = scans.screen(got, exact, allowed)
            seen.beyond += screening.beyond
            if screening.score > (seen.worst[number].score if number in seen.worst else 1):
                index = part.whole_index(scans.unravel(screening.at, exact.shape))
                seen.worst[number] = Worst(screening.score, index)
            if earlier := seen.screenings.get(number):
                screening = Screening._make(a + b for a, b in zip(earlier, screening, strict=True))
            seen.screenings[number] = screening
    return seen


class _Trial(NamedTuple):
    """One output of an op, as a function of the op's tensors, with its budget."""

    function: Callable[..., Tensor]
    tensors: list[Tensor]
    budget: Budget
    diagnose: Callable[[], Report]
    report: Report


def _try(part: Execution, number: int, contract: Contract) -> _Trial:
    # A part's tensors are views, and the budget would copy their storages whole.
    tensors = [
        t.detach().clone()
        if t.layout is torch.strided and t.nbytes < t.untyped_storage().nbytes()
        else t.detach()
        for t in each(Tensor, part.operands)
    ]

    def function(*given: Tensor) -> Tensor:
        supply = iter(given)

        def replace(value: Any) -> Any:
            return next(supply) if isinstance(value, Tensor) else value

        return part.results({name: substitute(replace, v) for name, v in part.arguments.items()})[number]

    standard = Standard.of(function, (tuple(tensors), {}), contract=contract)
    oracle = standard.oracle((tuple(tensors), {}))
    budget = Budget(oracle)
    return _Trial(
        function,
        tensors,
        budget,
        lambda: standard.check(function, oracle),
        budget.judge(part.outputs[number].detach()),
    )


@dataclass
class _Precedent:
    """What the budget said of one output of one op, on one kind of input."""

    acquitted: float = 1.0
    """Scores up to this need no budget."""
    convicted: dict[SourceLine | None, float] = field(default_factory=dict)
    conviction: tuple[Cause | None, str, str] | None = None
    doubted: float = 0.0
    doubt: str = ""


class Judge:
    def __init__(self, ledger: Ledger, contract: Contract) -> None:
        self._ledger, self._contract = ledger, contract
        self._precedents: dict[object, _Precedent] = {}

    def judge(self, site: CallSite, step: Execution, seen: Look | None) -> bool:
        """Says whether the op could be judged. `seen` is None for an op that has no float64 form."""
        worst = seen.worst if seen else dict.fromkeys(_judged_outputs(step), Worst(math.inf, None))
        doubts = []
        for number, one in sorted(worst.items(), key=lambda item: -item[1].score):
            outcome = self._judge(site, step, number, one)
            if outcome is Verdict.BUG:
                return True
            doubts += [outcome] * (outcome is not Verdict.ROUNDING)
        if doubts:
            self._ledger.cannot_judge(site, step.op.title, doubts[0])
        return not doubts

    def _judge(self, site: CallSite, step: Execution, number: int, worst: Worst) -> str:
        """A verdict, or the reason that there is none."""
        # Sizes count by their order of magnitude, so that a growing sequence makes few kinds.
        kinds = [(t.dtype, *(n.bit_length() for n in t.shape)) for t in (*step.inputs, *step.outputs)]
        flags = [repr(v) for k, v in step.arguments.items() if isinstance(v, (bool, str)) or k == "dim"]
        precedent = self._precedents.setdefault((step.op.overload, number, *kinds, *flags), _Precedent())
        score, index = worst
        if score <= precedent.acquitted:
            return Verdict.ROUNDING
        if (
            index is None
            or site.line not in precedent.convicted
            or _ALIKE * score < precedent.convicted[site.line]
        ):
            if precedent.doubted / _ALIKE <= score <= precedent.doubted * _ALIKE:
                return precedent.doubt
            part = step if index is None else step.around(index, _WINDOW)
            trial = _try(part, number, self._contract) if part.size <= _BUDGET_LIMIT else None
            doubt = _doubt(trial.report) if trial else _TOO_LARGE
            if trial is None or doubt:
                precedent.doubted, precedent.doubt = score, doubt
                return doubt
            if trial.report.verdict != Verdict.BUG:
                if index is not None:
                    ulps = format_of(step.outputs[number]).eps / scans.slack(step)[1]
                    precedent.acquitted = min(_ALIKE * score, max(_SCORE_CAP, _ULP_CAP * ulps))
                return Verdict.ROUNDING
            precedent.convicted[site.line] = score
            precedent.conviction = precedent.conviction or _diagnose(part, number, trial)
        assert precedent.conviction is not None
        cause, summary, fix = precedent.conviction
        if index is None:
            assert trial is not None
            output, harm = trial.report.outputs[0], Harm.OUTSIDE_BUDGET
            assert output.worst is not None
            example = Example(index=output.worst.index, got=output.worst.got, exact=output.worst.exact)
            elements = output.outside
        else:
            example, (elements, error) = (
                _example(step, number, index),
                _extent(step, number, precedent.acquitted),
            )
            slight = error <= _SLIGHT_ULPS * format_of(step.outputs[number]).eps
            harm = Harm.SLIGHT if slight else Harm.OUTSIDE_BUDGET
            summary += f" Its worst row has a relative error of {error:.2g}." * math.isfinite(error)
        story = Story(summary, example, fix)
        self._ledger.group(site, step, harm, cause, lambda: story).add(max(elements, 1))
        return Verdict.BUG


def _doubt(report: Report) -> str:
    """A budget too wide to tell zeros from the answer leaves `check` in doubt, but the op is within it."""
    if report.verdict != Verdict.INCONCLUSIVE:
        return ""
    if not report.outputs:
        return report.summary.replace("the reference", "it", 1).partition(" (")[0]
    output = report.outputs[0]
    if len(output.reasons) == 1 and output.worst:
        return ""
    return f"it stands out from float64, but its budget is in doubt. {output.reasons[0]}"


def _diagnose(part: Execution, number: int, trial: _Trial) -> tuple[Cause | None, str, str]:
    """The cause, the summary and the fix."""
    which = f"Output {number} of the op" if len(part.outputs) > 1 else "The op's own result"
    summary = f"{which} is outside its rounding budget."
    if trial.report.outputs and not trial.report.outputs[0].outside:
        summary = f"{summary} {trial.report.outputs[0].reasons[-1]}"
    output = part.outputs[number]
    narrow = output.itemsize < 4
    fix = f"give this op {'float32' if narrow else 'float64'} inputs, and narrow its result."
    if part.name == "embedding_dense_backward" and narrow:
        fix = "keep the embedding table in float32, and narrow what is looked up."
    if narrow and _cured_by_float32(trial, output):
        sums = part.rule.classify(part.arguments) in _SUMS
        cause = Cause.NARROW_ACCUMULATOR if sums else Cause.NARROW_INTERMEDIATE
        cured = "The same op in float32, rounded once, is within it."
        if sums or part.size > _DIAGNOSIS_LIMIT:
            return cause, f"{summary} {cured}", fix
        found = trial.diagnose().diagnoses
        # What float32 cures is a matter of precision or range, whatever else the errors resemble.
        found = tuple(d for d in found if not d.cause.startswith("wrong"))
        return (found[0].cause if found else cause), f"{summary} {cured}", fix
    if part.size <= _DIAGNOSIS_LIMIT and (found := trial.diagnose().diagnoses):
        return found[0].cause, f"{summary} Evidence: {found[0].evidence}", fix
    return None, summary, fix


def _cured_by_float32(trial: _Trial, output: Tensor) -> bool:
    try:
        # A fault that the op does not repeat when it is run again says nothing about its dtype.
        if trial.budget.judge(trial.function(*trial.tensors)).verdict != Verdict.BUG:
            return False
        result = trial.function(*(t.float() if t.is_floating_point() else t for t in trial.tensors))
    except (RuntimeError, TypeError):
        return False
    return trial.budget.judge(result.to(output.dtype)).verdict != Verdict.BUG


def _example(step: Execution, number: int, index: tuple[int, ...]) -> Example:
    part = step.around(index, scans.PART)
    got, exact = scans.values(part.outputs[number]), scans.values(part.exact()[number])
    corner = part.whole_index((0,) * got.ndim)
    return part.example(tuple(i - start for i, start in zip(index, corner, strict=True)), got, exact)


def _extent(step: Execution, number: int, acquitted: float) -> tuple[int, float]:
    """How many elements stand out from the screen, and the largest relative error of a row, by its 2-norm."""
    format, (absolute, relative, by_row) = format_of(step.outputs[number]), scans.slack(step)
    count, worst = 0, 0.0
    for part in step.parts(scans.PART):
        got, exact = scans.values(part.outputs[number]), scans.values(part.exact()[number])
        same = (got == exact) | (got.isnan() & exact.isnan())
        error, size = (
            torch.where(same, 0, got - exact).nan_to_num(math.inf).abs(),
            exact.nan_to_num(0, 0, 0).abs(),
        )
        row = size.square().mean(-1, keepdim=True).sqrt()
        ulp = torch.as_tensor(format.ulp(size.numpy()), device="cpu")
        count += int((error > ulp / 2 + acquitted * (absolute + relative * size + by_row * row)).sum())
        shares = error.square().mean(-1, keepdim=True).sqrt() / row
        worst = max(worst, float(shares.nan_to_num(0, math.inf).max()))
    return count, worst
