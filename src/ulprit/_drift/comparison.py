"""`ulprit diff` for two recordings."""

import bisect
import importlib.util
import math
from typing import TYPE_CHECKING

from ulprit._contract import Contract
from ulprit._drift import alignment
from ulprit._drift.results import HEADLINES, Drift, DriftKind, OpDiff
from ulprit._drift.runs import Run
from ulprit._errors import UsageError
from ulprit._results.text import plural
from ulprit._results.verdict import Verdict, loosest, worst
from ulprit._runtime import terminal

if TYPE_CHECKING:
    from ulprit._drift.walk import Attribution, DriftWalk

# Naming a cause takes seconds, and later bugs often have the cause of the first.
_DIAGNOSED = 3


def require_torch(purpose: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"{purpose} needs PyTorch: install ulprit with its [torch] extra.")


def _op(attribution: "Attribution", count: int, diagnose: bool) -> OpDiff:
    step, found = (
        attribution.b if attribution.by_b else attribution.a or attribution.b,
        attribution.difference,
    )
    assert step is not None
    diagnosis = found.diagnose() if diagnose and found.diagnose else None
    notes = list(found.notes)
    if diagnosis is not None:
        notes.append(f"Cause: {diagnosis.cause}. Evidence: {diagnosis.evidence}")
        if diagnosis.contract:
            notes.append(f"If this is intended, give --contract a ulprit.{diagnosis.contract}.")
    return OpDiff(
        op=step.name,
        verdict=found.verdict,
        kind=found.kind,
        index_a=attribution.a.number if attribution.a else None,
        index_b=attribution.b.number if attribution.b else None,
        location=step.location,
        location_b=attribution.b.location if attribution.b else None,
        called_from=step.called_from,
        code=step.code,
        inherited=found.inherited,
        added=found.added,
        error_a=found.error_a,
        error_b=found.error_b,
        nearer=found.nearer,
        count=count,
        notes=tuple(notes),
        level=found.level if found.verdict == Verdict.ROUNDING else None,
        cause=diagnosis.cause if diagnosis else None,
    )


def _by_line(attributions: "list[Attribution]", pairs: list[alignment.Pair]) -> list[OpDiff]:
    def place(attribution: "Attribution") -> float:
        """In A's numbers. A stretch of ops is judged only when its result is read, perhaps much later."""
        if attribution.a is not None and not attribution.by_b:
            return attribution.a.number
        assert attribution.b is not None
        before = bisect.bisect_right(pairs, attribution.b.number, key=lambda pair: pair[1])
        return pairs[before - 1][0] + 0.5 if before else -1

    groups: dict[object, list[Attribution]] = {}
    for attribution in sorted(attributions, key=place):
        if attribution.stands:
            op = _op(attribution, 1, diagnose=False)
            groups.setdefault((op.op, op.location, op.verdict, op.kind, op.level), []).append(attribution)
    bugs = [group[0] for group in groups.values() if group[0].difference.verdict == Verdict.BUG]
    return [_op(group[0], len(group), group[0] in bugs[:_DIAGNOSED]) for group in groups.values()]


def _blind_spots(a: Run, b: Run) -> list[str]:
    found = []
    for side, run in (("A", a), ("B", b)):
        found += [f"in {side}, {reason}" for reason in run.blind_spots]
        found += [f"in {side}, the script failed with status {run.status}"] * bool(run.status)
    return found


def _notes(walk: "DriftWalk", a: Run, b: Run) -> list[str]:
    notes = [f"An argument changed, but no bit of the result, in {change}" for change in walk.harmless]
    if walk.flip is not None:
        notes.append(
            f"{walk.flip.name} at {walk.flip.location} turned an inherited difference into another index, "
            "mask or special value, so what follows it can be far apart."
        )
    if walk.escapes.result is not None:
        size, step = walk.escapes.result
        how = f"by up to {size:.2g} (relative)" if math.isfinite(size) else "in an infinity or NaN"
        notes.append(f"Values that left PyTorch differ {how}, at {step.location}.")
    if a.args != b.args:
        notes.append(f"The script's arguments were {a.args} in A and {b.args} in B.")
    return notes


def _identical(a: Run, b: Run) -> bool:
    return len(a.steps) == len(b.steps) and all(
        (x.name, x.inputs, x.outputs, x.options) == (y.name, y.inputs, y.outputs, y.options)
        for x, y in zip(a.steps, b.steps, strict=True)
    )


def compare(a: Run, b: Run, names: tuple[str, str], contract: Contract | None = None) -> Drift:
    ops, notes, matched, differing = list[OpDiff](), list[str](), len(a.steps), 0
    if not _identical(a, b):
        require_torch("Comparing recordings that differ")
        from ulprit._drift.walk import DriftWalk

        pairs, walk = alignment.align(a.steps, b.steps), DriftWalk(a, b, contract or Contract())
        with terminal.progress("Judging ops", len(pairs)) as advance:
            walk.go(pairs, advance)
        ops, notes, matched, differing = (
            _by_line(walk.attributions, pairs),
            _notes(walk, a, b),
            len(pairs),
            walk.differing,
        )
    blind_spots = _blind_spots(a, b) + ["the runs have no op in common"] * (not matched)
    verdict = worst([Verdict.INCONCLUSIVE if blind_spots else Verdict.ROUNDING, *(op.verdict for op in ops)])
    lead = next((op for op in ops if op.verdict == verdict), None)
    if verdict == Verdict.INCONCLUSIVE and (lead is None or a.status or b.status):
        summary = blind_spots.pop(0)
    elif lead is None:
        summary = f"the runs are identical, bit for bit, in {plural(matched, 'op')}"
    elif verdict == Verdict.ROUNDING:
        summary = f"the runs differ only by rounding, first in {lead.title}"
    else:
        summary = HEADLINES[lead.kind].format(lead.title)
        summary += (
            f": {lead.cause.replace('-', ' ')}" if lead.cause and lead.kind != DriftKind.ARGUMENTS else ""
        )
    return Drift(
        verdict=verdict,
        summary=summary,
        a=names[0],
        b=names[1],
        identical=verdict == Verdict.ROUNDING and not ops,
        first_difference=ops[0] if ops else None,
        first_beyond_rounding=lead if verdict == Verdict.BUG else None,
        ops=tuple(ops),
        level=loosest(op.level for op in ops) if verdict == Verdict.ROUNDING else None,
        matched=matched,
        differing=differing,
        only_in_a=len(a.steps) - matched,
        only_in_b=len(b.steps) - matched,
        environment={
            name: (a.environment.get(name), b.environment.get(name)) for name in a.environment | b.environment
        },
        notes=(*(f"{reason[0].upper()}{reason[1:]}." for reason in blind_spots), *notes),
    )
