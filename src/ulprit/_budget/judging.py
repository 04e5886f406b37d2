"""From all that a kernel's call left behind, through the oracle, to a report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ulprit._budget import findings
from ulprit._budget.expected import NOT_GIVEN, Expected, MismatchError, pair_outputs
from ulprit._budget.oracle import Assessment, Oracle
from ulprit._errors import UnfollowableError
from ulprit._results import text
from ulprit._results.report import Output, Report
from ulprit._results.verdict import Level, Verdict, loosest, worst
from ulprit._values import arrays


@dataclass(frozen=True)
class Judgement:
    report: Report
    assessments: Sequence[Assessment] = ()
    """One for each numeric output, as the first of `report.outputs`; none if no number was judged."""
    wrong_numbers: Sequence[Assessment] = ()
    """The assessments that are bugs of the kernel's arithmetic, which a diagnosis can look into."""


@dataclass(frozen=True)
class Breach:
    """A way in which the kernel breaks the calling convention. Its numbers may be right all the same."""

    name: str
    summary: str
    advice: str


def _without_numbers(verdict: Verdict, summary: str) -> Judgement:
    return Judgement(Report(verdict=verdict, summary=summary))


def _other_dtype(item: Expected, got: arrays.Array) -> Breach:
    shape = text.shape_text(item.shape)
    return Breach(
        item.name,
        f"{item.name} is {got.dtype_name}, {shape}, but the reference gives {item.dtype}, {shape}",
        "If another dtype is intended: check_dtype=False",
    )


def _changed_arguments(oracle: Oracle, found: Sequence[Assessment], changed: dict[str, bool]) -> list[Breach]:
    """Arguments that only one side changes."""
    conventions, expected = oracle.conventions, {item.name for item in oracle.basis.expected}
    claims = {
        name: "the kernel changes {}, which the reference leaves alone"
        for name, differs in changed.items()
        if differs and name not in expected and not conventions.is_scratch(name)
    }
    claims |= {
        one.expected.name: "the reference changes {} in place, and the kernel leaves it alone"
        for one in found
        if one.verdict == Verdict.BUG and changed.get(one.expected.name) is False
    }
    return [
        Breach(
            name,
            claim.format(conventions.named(name)),
            f"If it is only scratch: {conventions.overwrites_option(name)}",
        )
        for name, claim in claims.items()
    ]


def _with_breaches(outputs: list[Output], breaches: list[Breach], arguments: dict[str, Any]) -> list[Output]:
    by_name = {output.name: output for output in outputs}
    for breach in breaches:
        if breach.name not in by_name:
            array = arguments[breach.name]
            dtype, shape = arrays.dtype_name(array.dtype), tuple(array.shape)
            by_name[breach.name] = Output(name=breach.name, dtype=dtype, shape=shape, verdict=Verdict.BUG)
        output = by_name[breach.name]
        passed = ["Its values are within the rounding budget."] * (output.verdict == Verdict.ROUNDING)
        reasons = (
            f"{breach.summary[0].upper()}{breach.summary[1:]}.",
            breach.advice,
            *passed,
            *output.reasons,
        )
        by_name[breach.name] = replace(output, verdict=Verdict.BUG, level=None, reasons=reasons)
    return list(by_name.values())


def _assess(oracle: Oracle, gots: dict[str, arrays.Array]) -> list[Assessment]:
    oracle.require_truth()
    whole = [
        gots[item.name] if item.name in gots else oracle.truth(i) for i, item in enumerate(oracle.numeric)
    ]
    return [one for one in oracle.assess(whole) if one.expected.name in gots] if gots else []


def _notes(oracle: Oracle, found: Sequence[Assessment]) -> list[str]:
    notes = [
        f"Nothing bounds {one.allowance.unbounded:,} elements of {one.expected.name}, "
        "so they were not judged."
        for one in found
        if one.allowance.unbounded and one.doubt is None
    ]
    notes += [
        f"The errors of {one.expected.name} are up to {one.excess:.2g} times "
        "the budget of the reference as written, "
        f"and are those of a stable algorithm in {one.working_dtype}. Contract(strict=True) forbids them."
        for one in found
        if one.level == Level.WORKING
    ]
    notes += [
        f"The verdict on {one.expected.name} rests on {one.sampled:.2%} of its elements. The budget of the "
        "rest is estimated from theirs, and so is the count of those outside it."
        for one in found
        if one.level is None and one.measure.outside and one.sampled < 1
    ]
    if left_out := [item.name for item in oracle.numeric if all(one.expected is not item for one in found)]:
        notes.append(f"Not judged, since the kernel trains no such parameter: {text.listed(left_out, 8)}.")
    if estimated := oracle.basis.estimated_ops:
        notes.append(f"The budget of {', '.join(estimated)} is an estimate: it has no rule of its own.")
    return notes


def _closed(item: Expected, value: Any) -> Output:
    reason = (
        f"It is a {type(value).__name__}, whose contents cannot be compared. Return its tensors, register it "
        "as a pytree, or leave it out. If a golden holds it, update the golden."
    )
    return Output(
        name=item.name, dtype=type(value).__name__, shape=(), verdict=Verdict.INCONCLUSIVE, reasons=(reason,)
    )


def place(report: Report) -> str:
    """The outputs that decide the verdict."""
    return ", ".join(text.title(output) for output in report.outputs if output.verdict == report.verdict)


def conclude(outputs: Sequence[Output], notes: Sequence[str] = ()) -> Report:
    verdict = worst(output.verdict for output in outputs)
    level = loosest(output.level for output in outputs) if verdict == Verdict.ROUNDING else None
    report = Report(verdict=verdict, summary="", outputs=tuple(outputs), notes=tuple(notes), level=level)
    return replace(report, summary=f"{findings.headline(verdict, level)} {place(report)}")


def judge(
    oracle: Oracle,
    output: Any,
    arguments: dict[str, Any],
    changed: dict[str, bool] | None = None,
    pictures: bool = True,
) -> Judgement:
    """`arguments` are the arrays as the kernel left them, by label, and `changed` says which it changed."""
    expected = oracle.basis.expected
    absent = [item.name for item in expected if item.path is None and item.name not in arguments]
    try:
        values = pair_outputs(expected, output)
        values += [arguments.get(item.name) for item in expected if item.path is None]
        pairs = [
            (item, value) for item, value in zip(expected, values, strict=True) if item.name not in absent
        ]
        taken = [(item, value, item.take(value)) for item, value in pairs if value is not NOT_GIVEN]
    except MismatchError as error:
        return _without_numbers(Verdict.BUG, str(error))
    if absent:
        names = " and ".join(map(oracle.conventions.named, absent))
        advice = "pass args= as the kernel left them"
        return _without_numbers(Verdict.INCONCLUSIVE, f"the reference changes {names} in place: {advice}")
    gots = {item.name: got for item, _, got in taken if got is not None}
    breaches = [
        _other_dtype(item, got)
        for item, value, got in taken
        if got is not None and oracle.conventions.check_dtype and item.has_other_dtype(value, got)
    ]
    found: list[Assessment] = []
    try:
        found = _assess(oracle, gots)
        unjudged = "the reference gives no numbers and changes no argument"
    except UnfollowableError as error:
        unjudged = f"the reference {error}"
    one_sided = _changed_arguments(oracle, found, changed or {})
    breaches += one_sided
    closed = [_closed(item, value) for item, value, _ in taken if item.is_closed(value)]
    if not found and (breaches or not closed):
        return _without_numbers(
            *((Verdict.BUG, breaches[0].summary) if breaches else (Verdict.INCONCLUSIVE, unjudged))
        )
    outputs = (
        _with_breaches([findings.describe(one, pictures) for one in found], breaches, arguments) + closed
    )
    outputs = [replace(output, _parameter=oracle.conventions.parameter(output.name)) for output in outputs]
    report = conclude(outputs, _notes(oracle, found) if found else ())
    untouched = {breach.name for breach in one_sided}
    wrong = [one for one in found if one.verdict == Verdict.BUG and one.expected.name not in untouched]
    if breaches:
        report = replace(report, summary=breaches[0].summary)
    return Judgement(report, found, wrong)
