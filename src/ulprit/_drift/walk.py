"""Goes through the aligned steps of two runs, and finds for each difference the op that made it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ulprit._drift import bridging, judging, origins
from ulprit._drift.alignment import Pair
from ulprit._drift.bridging import NOT_KEPT, Bridge, Pairing
from ulprit._drift.escapes import ArgumentChange, Escapes, changed_arguments
from ulprit._drift.expressions import outputs_of, single
from ulprit._drift.judging import Judgement
from ulprit._drift.results import Kind
from ulprit._drift.runs import NotKeptError, Run, Step, Value, same
from ulprit._drift.yardstick import flat
from ulprit._results.verdict import Verdict

# Two formulas for one thing can have ops in common that do different jobs, as when a scale is applied
# earlier. So near ops that differ, a failed pair stays open for this many more: the runs may meet again.
_PATIENCE = 8
_NAMED = 6


@dataclass(eq=False)
class Finding:
    judgement: Judgement
    a: Step | None
    b: Step | None
    causes: list["Finding"] = field(default_factory=list)
    """The findings, still open then, whose ops it covers."""
    depth: int = 0
    cleared: bool = False
    by_b: bool = False
    """Whether B's step names it better, because B takes fewer ops."""

    @property
    def stands(self) -> bool:
        return not self.cleared and all(cause.cleared for cause in self.causes)


def _names(steps: Sequence[Step]) -> str:
    if not steps:
        return "no op"
    more = f" and {len(steps) - _NAMED} more" * (len(steps) > _NAMED)
    lines = f" (from {steps[0].location})" * (steps[0].location != steps[-1].location)
    return ", ".join(step.name for step in steps[:_NAMED]) + more + lines


def _outlasting(failed: list[Finding], whole: Finding, is_float: bool) -> list[Finding]:
    """What still fails, given the findings on an op's inputs and that on its result, which covers them."""
    if whole.judgement.verdict != Verdict.ROUNDING:
        # A fault in an input is not reported twice.
        whole.causes += failed
    elif whole.judgement.equivalent and is_float:
        for finding in failed:
            finding.cleared = True
        return []
    return failed + [whole] * (whole.judgement.verdict == Verdict.BUG)


def _doer(steps: list[Step]) -> Step | None:
    """The step that a stretch of ops is known by."""
    return next((step for step in reversed(steps) if step.name != "clone"), steps[-1] if steps else None)


class Walk:
    def __init__(self, a: Run, b: Run) -> None:
        self.findings: list[Finding] = []
        self.differing = 0
        self.escapes = Escapes(a, b)
        self.flip: Step | None = None
        """The first op that turned an inherited difference into another index, mask or special value."""
        self.harmless: dict[str, None] = {}
        """Changed arguments that changed no bit."""
        self._runs = self._a, self._b = a, b
        self._forward: dict[int, int] = {}
        self._backward: dict[int, int] = {}
        self._faulty: set[int] = set()
        # The rest are keyed by A's numbers.
        self._carriers: set[int] = set()
        """The steps that left a difference in their storage, and where it lies is alike in both runs."""
        self._murky: set[int] = set()
        """The steps after which the two storages are not known to be laid out alike."""
        self._open: dict[int, list[Finding]] = {}
        self._bugs: dict[object, Judgement] = {}
        self._tried: set[tuple[Step, Step]] = set()
        self._bridges: dict[tuple[Value, Value], Finding] = {}
        self._read = [
            {
                v.source[0]
                for step in run.steps
                for v in step.inputs
                if v.source and (v.digest or step.written)
            }
            for run in (a, b)
        ]
        self._sites = [{(step.name, step.code) for step in run.steps} for run in (a, b)]

    def go(self, pairs: list[Pair], advance: Callable[[float], None]) -> None:
        ends = [(-1, -1), *pairs, (len(self._a.steps), len(self._b.steps))]
        gaps = [(i - h, j - k) != (1, 1) for (h, k), (i, j) in itertools.pairwise(ends)]
        for position, ((h, k), (i, j)) in enumerate(itertools.pairwise(ends)):
            if gaps[position]:
                self._dead_ends(self._a.steps[h + 1 : i], self._b.steps[k + 1 : j])
            if position < len(pairs):
                unsettled = any(gaps[max(position - _PATIENCE, 0) : position + _PATIENCE])
                self._visit(self._a.steps[i], self._b.steps[j], unsettled)
                advance(1)

    def _same(self, a: Sequence[Value], b: Sequence[Value]) -> bool:
        return len(a) == len(b) and all(same(self._a, x, self._b, y) for x, y in zip(a, b, strict=True))

    def _visit(self, a: Step, b: Step, unsettled: bool) -> None:
        changes = [change for change in changed_arguments(a, b) if not self.escapes.explains(change)]
        names = [name for name in a.options if name in b.options]
        inputs = [pair for name in names for pair in zip(a.tensors(name), b.tensors(name), strict=False)]
        inputs = [(x, y) for x, y in inputs if x.digest and y.digest and not self._same([x], [y])]
        # Versions differ in the by-products that an op gives for its gradient.
        outputs = enumerate(zip(outputs_of(a), outputs_of(b), strict=False))
        shared = [(x, y) for k, (x, y) in outputs if not k or x.shape == y.shape]
        ours, theirs = [x for x, _ in shared], [y for _, y in shared]
        if shared and self._same(ours, theirs):
            self.harmless |= {f"{a.name} at {a.location}: {c}": None for c in changes if c.typed}
            if ours[0].is_float and not changes:
                self._clear_behind(a)
            return self._settle(a, b, differs=False)
        self.differing += bool(shared or inputs)
        # A loop meets one fault many times, and judging it once is enough.
        repeat = a.name, a.location, *(value.dtype for value in ours), *map(str, changes)
        if repeat in self._bugs:
            self.findings.append(Finding(self._bugs[repeat], a, b))
            return self._settle(a, b, faulty=True)
        found = [finding for x, y in inputs if (finding := self._trace_back(a, b, x, y))]
        failed = [f for f in found if f.judgement.verdict == Verdict.BUG or f.causes]
        if not shared:
            for x, y in inputs:
                self.escapes.add(a, x, y)
            return self._settle(a, b)
        if a.generator or b.generator:
            drawn = origins.drawn(self._runs, (a, b), changes, bool(inputs), self.escapes)
            own: Finding | None = Finding(drawn, a, b)
        elif failed or changes:
            own = self._span(a, b, ours, theirs, changes)
            if a.number in self._forward or b.number in self._backward:
                return self._part(a, b, failed)
            failed = _outlasting(failed, own, ours[0].is_float)
            # The operands of a sum or product may just have changed places.
            swapped = not changes and len(inputs) > 1
            if failed and (unsettled or swapped or own.depth) and own.depth < _PATIENCE:
                self.findings.append(own)
                self._open[a.number] = failed
                return None
        else:
            added = self._same_op(a, b, ours, theirs, not inputs and not any(changed_arguments(a, b)))
            own = Finding(added, a, b) if added else None
        if own is not None:
            self.findings.append(own)
            if own.judgement.verdict == Verdict.BUG and not own.causes:
                self._bugs[repeat] = own.judgement
        faulty = bool(failed) or (own is not None and own.judgement.verdict != Verdict.ROUNDING)
        return self._settle(a, b, faulty=faulty)

    def _part(self, a: Step, b: Step, failed: list[Finding]) -> None:
        """One of two aligned steps has turned out to belong with another, so their inputs need not agree."""
        for finding in failed:
            finding.cleared = True
        self._dead_ends([a] * (a.number not in self._forward), [b] * (b.number not in self._backward))

    def _settle(self, a: Step, b: Step, differs: bool = True, faulty: bool = False) -> None:
        self._forward[a.number], self._backward[b.number] = b.number, a.number
        if faulty:
            self._faulty.add(a.number)
        if differs:
            self._carriers.add(a.number)
        # An op that writes a part of a storage leaves the rest as it was.
        for x, y in itertools.zip_longest(a.tensors(*a.written), b.tensors(*b.written)):
            if x is None or y is None:
                continue
            before = x.source[0] if x.source else None
            if before in self._carriers:
                self._carriers.add(a.number)
            paired = self._forward.get(-1 if before is None else before) == (
                y.source[0] if y.source else None
            )
            if (x.offset, x.steps) != (y.offset, y.steps) or before in self._murky or not paired:
                self._murky.add(a.number)

    def _clear_behind(self, step: Step) -> None:
        """The runs have met again, bit for bit, so the open findings that this step reads whole are void."""
        for value in step.inputs:
            if value.digest is None or value.source is None or value.source[0] not in self._open:
                continue
            findings = [finding for finding in self._open[value.source[0]] if not finding.cleared]
            if findings and math.prod(value.shape) >= math.prod(self._a.output(value.source).shape):
                for finding in findings:
                    finding.cleared = True
                self._clear_behind(self._a.steps[value.source[0]])

    def _inherits(self, x: Value, y: Value) -> bool:
        """Whether two inputs are the same part of the results of one pair of steps, which differ."""
        if x.source is None or y.source is None or x.source[0] not in self._carriers:
            return False
        if (self._forward.get(x.source[0]), x.source[1]) != y.source:
            return False
        p, q = self._a.output(x.source), self._b.output(y.source)
        if all((v.shape, v.steps, v.offset) == (w.shape, w.steps, w.offset) for v, w in ((x, p), (y, q))):
            return True
        if (x.shape, x.steps, x.offset - p.offset, p.steps) != (
            y.shape,
            y.steps,
            y.offset - q.offset,
            q.steps,
        ):
            return False
        return x.lies_in(p) or x.source[0] not in self._murky

    def _trace_back(self, a: Step, b: Step, x: Value, y: Value) -> Finding | None:
        """Accounts for an input that differs. None if a pair of steps that was judged has made it."""
        if self._inherits(x, y):
            return None
        if (x, y) not in self._bridges:
            if x.source is None and y.source is None:
                finding = Finding(origins.from_outside(self._runs, x, y, self.escapes), a, b)
            else:
                finding = self._span(a, b, [x], [y], [], reader=True)
            self._bridges[x, y] = finding
            self.findings.append(finding)
        elif x.source is None and y.source is None:
            return None
        elif self._bridges[x, y].cleared:
            # Another op reads it, for which the runs may not meet again.
            earlier = self._bridges[x, y]
            self._bridges[x, y] = Finding(earlier.judgement, earlier.a, earlier.b, by_b=earlier.by_b)
            self.findings.append(self._bridges[x, y])
        return self._bridges[x, y]

    def _span(
        self,
        a: Step,
        b: Step,
        x: list[Value],
        y: list[Value],
        changes: list[ArgumentChange],
        reader: bool = False,
    ) -> Finding:
        """Judges values by all the steps that led to them since the runs were last alike."""
        made = self._bridge(x, y)
        while made.judgement.verdict == Verdict.BUG and self._meet_within(made):
            made = self._bridge(x, y)
        return self._finding(made, a, b, changes, reader)

    def _bridge(self, x: list[Value], y: list[Value]) -> Bridge:
        return bridging.bridge(self._runs, x, y, Pairing(self._forward, self._backward, self._faulty))

    def _meet_within(self, made: Bridge) -> bool:
        """Narrows a bridge that failed, by pairing two of its steps that give the same thing by other ops."""
        for a, b in [pair for pair in bridging.meeting_points(made) if pair not in self._tried][:_PATIENCE]:
            self._tried.add((a, b))
            x, y = outputs_of(a)[:1], outputs_of(b)[:1]
            inner = self._bridge(x, y)
            if inner.judgement.verdict == Verdict.ROUNDING and inner.judgement.equivalent:
                finding = self._finding(inner, a, b, [], reader=True)
                self.findings += [] if self._same(x, y) else [finding]
                self._settle(a, b)
                return True
        return False

    def _finding(
        self, made: Bridge, a: Step, b: Step, changes: list[ArgumentChange], reader: bool
    ) -> Finding:
        """With `reader`, the steps only read the bridge's results, and the finding is about its own ops."""
        found, ours, theirs = self._in_words(made, changes), made.a.ordered, made.b.ordered
        reached = {
            *made.a.steps,
            *(key.source[0] for key in made.a.leaves if isinstance(key, Value) and key.source),
        }
        covered = [f for number in reached for f in self._open.get(number, ()) if not f.cleared]
        if found.verdict == Verdict.ROUNDING and found.equivalent and made.a.results[0].is_float:
            for finding in covered:
                finding.cleared = True
            covered = []
        depth = max((finding.depth + 1 for finding in covered), default=0)
        if reader and (ours or theirs):
            by_b = bool(theirs) and not 0 < len(ours) <= len(theirs)
            return Finding(found, _doer(ours), _doer(theirs), covered, depth, by_b=by_b)
        return Finding(found, a, b, covered, depth)

    def _in_words(self, made: Bridge, changes: list[ArgumentChange]) -> Judgement:
        found, ours, theirs = made.judgement, made.a.ordered, made.b.ordered
        notes = [str(change) for change in changes]
        if [step.name for step in ours] != [step.name for step in theirs]:
            notes.append(f"A runs {_names(ours)}; B runs {_names(theirs)}.")
        elif not changes and found.kind == Kind.OPS:
            notes.append("It reads another tensor, or another part or order of one.")
        kind = Kind.ARGUMENTS if changes and found.kind in (Kind.OPS, Kind.SHAPE) else found.kind
        if found.verdict == Verdict.BUG and found.kind in (Kind.OPS, Kind.SHAPE):
            sites = {(step.name, step.code) for step in ours + theirs}
            if doubt := self.escapes.doubt(changes, sites <= self._sites[0] & self._sites[1]):
                return found.but(Verdict.INCONCLUSIVE, kind, *notes, doubt)
        return found.but(found.verdict, kind, *notes)

    def _same_op(
        self, a: Step, b: Step, x: list[Value], y: list[Value], same_inputs: bool
    ) -> Judgement | None:
        try:
            found = judging.same_op(single(self._a, a, x), single(self._b, b, y), same_inputs)
            if not same_inputs and self.flip is None and any(map(self._flipped, x, y)):
                self.flip = a
        except NotKeptError:
            return NOT_KEPT
        if not same_inputs and x[0].shape != y[0].shape:
            self.escapes.fork = (
                self.escapes.fork or f"{a.name} at {a.location} gave another shape, which may be why."
            )
        return found

    def _flipped(self, x: Value, y: Value) -> bool:
        if not x.is_float or x.shape != y.shape:
            return not self._same([x], [y])
        return not np.array_equal(np.isfinite(flat(self._a.array(x))), np.isfinite(flat(self._b.array(y))))

    def _ends(self, side: int, steps: list[Step]) -> Iterator[tuple[Step, Value]]:
        """The results of unpaired steps that no op reads."""
        run, paired = self._runs[side], (self._forward, self._backward)[side]
        for step in steps:
            if step.outputs and step.number not in self._read[side]:
                yield step, outputs_of(step)[0]
            for value in () if step.outputs else step.inputs:
                if value.source is not None and value.source[0] not in paired:
                    yield run.steps[value.source[0]], value

    def _dead_ends(self, a: list[Step], b: list[Step]) -> None:
        theirs, alone = list(self._ends(1, b)), []
        for step, x in self._ends(0, a):
            match = next(
                (end for end in theirs if (end[1].shape, end[1].is_float) == (x.shape, x.is_float)), None
            )
            if match is None:
                alone.append((step, x, "A"))
                continue
            theirs.remove(match)
            if not self._same([x], [match[1]]):
                self.findings.append(self._span(step, match[0], [x], [match[1]], []))
        for step, value, side in alone + [(step, value, "B") for step, value in theirs]:
            # Checks such as isnan().any(), and constants that nothing reads, come and go between versions.
            if (
                value.dtype != "bool"
                and 0 not in value.shape
                and (any(v.digest for v in step.inputs) or step.generator)
            ):
                why = f"Only {side} computes this result, so there is nothing to compare it with."
                found = Judgement(Verdict.INCONCLUSIVE, Kind.OPS, (why,))
                self.findings.append(Finding(found, *((step, None) if side == "A" else (None, step))))
