"""Is an op within its budget? One float64 run screens every element; `budget` decides on those that stand out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ulprit import _check
from ulprit._audit import scans
from ulprit._audit.ledger import Harm, Ledger, Story
from ulprit._audit.results import Example
from ulprit._audit.scans import Screening
from ulprit._audit.step import Step, format_of
from ulprit._contract import Contract
from ulprit._results.report import Report
from ulprit._results.verdict import Cause, Verdict
from ulprit._shadow import ops
from ulprit._shadow.ops import Kind
from ulprit._shadow.sites import Site
from ulprit._shadow.tape import each, substitute

# A budget takes 16 or more float64 runs, so it is derived for a part of this many elements around the worst.
_WINDOW = 1 << 16
# Beyond this, for an op that cannot be cut, those runs would take gigabytes.
_BUDGET_LIMIT = 1 << 24
# The largest of many like errors varies by less than this factor from call to call.
_ALIKE = 2.0
# An acquittal speaks for later calls only up to this score, or this many ULPs of a row's size.
_SCORE_CAP, _ULP_CAP = 16.0, 4.0
_SUMS = (Kind.SUM, Kind.SCAN, Kind.LINEAR, Kind.MATMUL)


@dataclass
class Look:
    """The screening of a whole step."""

    first: Screening
    """Of the first float output, summed over the parts."""
    score: float = 0.0
    number: int = 0
    index: tuple[int, ...] = ()
    """With `number`, the output and the element that has the score."""
    beyond: int = 0


def look(step: Step) -> Look:
    seen, allowed, floats = Look(Screening(0.0, -1, 0, 0, 0, 0.0, 0.0)), scans.slack(step), step.floats
    for part in step.parts(scans.PART):
        results = part.exact()
        for number in floats:
            got, exact = part.outputs[number], scans.values(results[number])
            if results[number].shape != got.shape:
                raise NotImplementedError("its float64 form gives another shape")
            screening = scans.screen(got, exact, allowed)
            seen.beyond += screening.beyond
            if screening.score > seen.score:
                index = scans.unravel(screening.at, exact.shape)
                seen.score, seen.number, seen.index = screening.score, number, part.whole_index(index)
            if number == floats[0]:
                seen.first = Screening._make(a + b for a, b in zip(seen.first, screening, strict=True))
    return seen


def _as_function(step: Step) -> tuple[Callable[..., list[Tensor]], list[Tensor]]:
    """The op as a function of its tensors. A part's tensors are copied, or the budget would copy them whole."""
    tensors = [
        t.detach().clone() if t.nbytes < t.untyped_storage().nbytes() else t.detach()
        for t in each(Tensor, step.operands)
    ]

    def function(*given: Tensor) -> list[Tensor]:
        supply = iter(given)

        def replace(value: Any) -> Any:
            return next(supply) if isinstance(value, Tensor) else value

        results = step.results({name: substitute(replace, v) for name, v in step.arguments.items()})
        return [results[number] for number in step.floats]

    return function, tensors


@dataclass
class _Precedent:
    """What the budget said of one op on one kind of input."""

    acquitted: float = 1.0
    """Scores up to this need no budget."""
    convicted: float | None = None
    conviction: tuple[Cause | None, str, str] = (None, "", "")
    doubted: float | None = None
    doubt: str = ""


class Judge:
    def __init__(self, ledger: Ledger, contract: Contract) -> None:
        self._ledger, self._contract = ledger, contract
        self._precedents: dict[object, _Precedent] = {}

    def judge(self, site: Site, step: Step, seen: Look | None) -> bool:
        """Says whether the op could be judged. `seen` is None for an op that has no float64 form."""
        score = math.inf if seen is None else seen.score
        if score <= 1:
            return True
        # Sizes count by their order of magnitude, so that a growing sequence makes few kinds.
        kinds = [(t.dtype, *(n.bit_length() for n in t.shape)) for t in (*step.inputs, *step.outputs)]
        precedent = self._precedents.setdefault((step.op.overload, *kinds), _Precedent())
        if score <= precedent.acquitted:
            return True
        if (
            precedent.doubted is not None
            and score <= _ALIKE * precedent.doubted
            and precedent.convicted is None
        ):
            self._ledger.cannot_judge(site, step.op.title, precedent.doubt)
            return False
        if seen is None or precedent.convicted is None or score < precedent.convicted / _ALIKE:
            part = step if seen is None else step.around(seen.index, _WINDOW)
            report = self._ask(part)
            doubt = _doubt(report)
            if doubt is not None:
                precedent.doubted, precedent.doubt = score, doubt
                self._ledger.cannot_judge(site, step.op.title, doubt)
                return False
            if report.verdict != Verdict.BUG:
                if seen is not None:
                    ulps = format_of(step.outputs[seen.number]).eps / scans.slack(step)[1]
                    precedent.acquitted = min(_ALIKE * score, max(_SCORE_CAP, _ULP_CAP * ulps))
                return True
            precedent.convicted, precedent.conviction = score, self._diagnose(part, report)
            if seen is None:
                output = next(o for o in report.outputs if o.verdict == Verdict.BUG)
                assert output.worst is not None
                example = Example(index=output.worst.index, got=output.worst.got, exact=output.worst.exact)
                self._report(site, step, precedent, example, output.outside)
                return True
        self._report(site, step, precedent, *_worst(step, seen, precedent.acquitted))
        return True

    def _ask(self, part: Step) -> Report:
        if part.size > _BUDGET_LIMIT:
            return Report(
                verdict=Verdict.INCONCLUSIVE, summary="it stands out, but is too large for a budget"
            )
        function, tensors = _as_function(part)
        derived = _check.budget(function, tensors, contract=self._contract)
        return derived.judge([part.outputs[number].detach() for number in part.floats])

    def _diagnose(self, part: Step, report: Report) -> tuple[Cause | None, str, str]:
        output = next((o for o in report.outputs if o.verdict == Verdict.BUG), None)
        allowed = f" (+-{output.worst.allowed:.2g} at the worst)" if output and output.worst else ""
        summary = f"The op's own result is outside its rounding budget{allowed}."
        if output is not None and not output.outside:
            summary = " ".join(output.reasons)
        narrow = part.outputs[part.floats[0]].itemsize < 4
        fix = f"give this op {'float32' if narrow else 'float64'} inputs, and narrow its result."
        if part.name == "embedding_dense_backward":
            fix = "keep the embedding table in float32, and narrow what is looked up."
        function, tensors = _as_function(part)
        diagnosed = _check.check(function, function, tensors, contract=self._contract, raise_exception=False)
        if diagnosed.diagnoses:
            return diagnosed.diagnoses[0].cause, f"{summary} {diagnosed.diagnoses[0].evidence}", fix
        if narrow and diagnosed.verdict == Verdict.BUG and _cured_by_float32(part):
            sums = ops.classify(part.name, part.arguments, False) in _SUMS
            cause = Cause.NARROW_ACCUMULATOR if sums else Cause.NARROW_INTERMEDIATE
            return cause, f"{summary} The same op in float32, rounded once, is within it.", fix
        return None, summary, fix

    def _report(self, site: Site, step: Step, precedent: _Precedent, example: Example, elements: int) -> None:
        cause, summary, fix = precedent.conviction
        group = self._ledger.group(
            site, step, Harm.OUTSIDE_BUDGET, cause, lambda: Story(summary, example, fix)
        )
        group.add(elements)


def _doubt(report: Report) -> str | None:
    """A budget too wide to tell zeros from the answer leaves `check` in doubt, but the op is within it."""
    if report.verdict != Verdict.INCONCLUSIVE:
        return None
    outside = [o for o in report.outputs if o.verdict == Verdict.INCONCLUSIVE and (o.outside or not o.worst)]
    if report.outputs and not outside:
        return None
    if not outside:
        return report.summary.replace("the reference", "it", 1).partition(" (")[0]
    return outside[0].reasons[0].replace("The reference", "Its formula", 1)


def _cured_by_float32(part: Step) -> bool:
    function, tensors = _as_function(part)
    outputs = [part.outputs[number] for number in part.floats]
    try:
        results = function(*(t.float() if t.is_floating_point() else t for t in tensors))
    except (RuntimeError, TypeError):
        return False
    rounded = [result.to(output.dtype) for result, output in zip(results, outputs, strict=True)]
    return _check.budget(function, tensors).judge(rounded).verdict != Verdict.BUG


def _worst(step: Step, seen: Look, acquitted: float) -> tuple[Example, int]:
    """The worst element, and how many stand out from the screen."""
    format, elements = format_of(step.outputs[seen.number]), 0
    part = step.around(seen.index, scans.PART)
    got, exact = scans.values(part.outputs[seen.number]), scans.values(part.exact()[seen.number])
    index = tuple(i - start for i, start in zip(seen.index, part.whole_index((0,) * got.ndim), strict=True))
    example = part.example(index, got, exact)
    absolute, relative, by_row = scans.slack(step)
    for part in step.parts(scans.PART):
        got, exact = scans.values(part.outputs[seen.number]), scans.values(part.exact()[seen.number])
        size = exact.nan_to_num(0, 0, 0).abs()
        row = size.square().mean(-1, keepdim=True).sqrt()
        ulp = torch.as_tensor(format.ulp(size.numpy()), device="cpu")
        allowed = ulp / 2 + acquitted * (absolute + relative * size + by_row * row)
        elements += int(
            (~((got - exact).abs() <= allowed) & (got != exact) & ~(got.isnan() & exact.isnan())).sum()
        )
    return example, max(elements, 1)
