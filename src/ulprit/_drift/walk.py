"""Goes through the aligned steps of two runs, and finds for each difference the op that made it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ulprit._contract import Contract
from ulprit._drift import bridging, judging, origins
from ulprit._drift.alignment import Pair
from ulprit._drift.bridging import Bridge, SharedSteps
from ulprit._drift.differences import NOT_KEPT, Difference
from ulprit._drift.escapes import ArgumentChange, Escapes, changed_arguments
from ulprit._drift.exact import TooLargeError
from ulprit._drift.expressions import Expression, outputs_of, single
from ulprit._drift.results import DriftKind
from ulprit._drift.runs import NotKeptError, RecordedOp, Run, Value, same
from ulprit._drift.sizes import flat
from ulprit._results.verdict import Verdict

# Two formulas for one thing can have ops in common that do different jobs, as when a scale is applied
# earlier. So near ops that differ, a failed pair stays open for this many more: the runs may meet again.
_PATIENCE = 8
_NAMED = 6


@dataclass(eq=False)
class Attribution:
    difference: Difference
    a: RecordedOp | None
    b: RecordedOp | None
    causes: list["Attribution"] = field(default_factory=list)
    """The attributions, still open then, whose ops it covers."""
    depth: int = 0
    cleared: bool = False
    by_b: bool = False
    """Whether B's step names it better, because B takes fewer ops."""
    judge: Callable[[], Difference] | None = None
    """Set while `difference` is tentative."""

    def conclude(self) -> None:
        if self.judge is not None:
            self.difference, self.judge = self.judge(), None

    @property
    def stands(self) -> bool:
        return not self.cleared and all(cause.cleared for cause in self.causes)


def _names(steps: Sequence[RecordedOp]) -> str:
    if not steps:
        return "no op"
    more = f" and {len(steps) - _NAMED} more" * (len(steps) > _NAMED)
    lines = f" (from {steps[0].location})" * (steps[0].location != steps[-1].location)
    return ", ".join(step.name for step in steps[:_NAMED]) + more + lines


def _unexplained(covered: list[Attribution], whole: Difference, is_float: bool) -> list[Attribution]:
    """Clears what was only a step on another way to the same function, and gives the rest."""
    for attribution in covered if whole.equivalent and is_float else ():
        attribution.cleared |= whole.verdict == Verdict.ROUNDING or not attribution.difference.equivalent
    return [attribution for attribution in covered if not attribution.cleared]


def _outlasting(failed: list[Attribution], whole: Attribution, is_float: bool) -> list[Attribution]:
    """What still fails, given what was found of an op's inputs and of its result, which covers them."""
    failed = _unexplained(failed, whole.difference, is_float)
    if whole.difference.verdict != Verdict.ROUNDING:
        # A fault in an input is not reported twice.
        whole.causes += failed
    return failed + [whole] * (whole.difference.verdict == Verdict.BUG)


def _naming_step(steps: list[RecordedOp]) -> RecordedOp | None:
    """The step that a stretch of ops is known by."""
    return next((step for step in reversed(steps) if not step.rule.duplicates), steps[-1] if steps else None)


class DriftWalk:
    def __init__(self, a: Run, b: Run, contract: Contract) -> None:
        self._contract = contract
        self.attributions: list[Attribution] = []
        self.differing = 0
        self.escapes = Escapes(a, b)
        self.flip: RecordedOp | None = None
        """The first op that turned an inherited difference into another index, mask or special value."""
        self.harmless: dict[str, None] = {}
        """Changed arguments that changed no bit."""
        self._runs = self._a, self._b = a, b
        self._forward: dict[int, int] = {}
        self._backward: dict[int, int] = {}
        self._faulty: set[int] = set()
        self._pairing = SharedSteps(self._forward, self._backward, self._faulty, set())
        # The rest are keyed by A's numbers.
        self._carriers: set[int] = set()
        """The steps that left a difference in their storage, and where it lies is alike in both runs."""
        self._laid_out_apart: set[int] = set()
        """The steps after which the two storages are not known to be laid out alike."""
        self._open: dict[int, list[Attribution]] = {}
        self._bugs: dict[object, Difference] = {}
        self._tried: set[tuple[RecordedOp, RecordedOp]] = set()
        self._bridges: dict[tuple[Value, Value], Attribution] = {}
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
        for attribution in self.attributions:
            if attribution.stands:
                attribution.conclude()

    def _same(self, a: Sequence[Value], b: Sequence[Value]) -> bool:
        return len(a) == len(b) and all(same(self._a, x, self._b, y) for x, y in zip(a, b, strict=True))

    def _visit(self, a: RecordedOp, b: RecordedOp, unsettled: bool) -> None:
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
            self.attributions.append(Attribution(self._bugs[repeat], a, b))
            return self._settle(a, b, faulty=True)
        found = [attribution for x, y in inputs if (attribution := self._trace_back(a, b, x, y))]
        failed = [f for f in found if f.difference.verdict == Verdict.BUG or f.causes]
        if not shared:
            for x, y in inputs:
                self.escapes.add(a, x, y)
            return self._settle(a, b)
        if a.generator or b.generator:
            drawn = origins.drawn(self._runs, (a, b), changes, bool(inputs), self.escapes)
            own: Attribution | None = Attribution(drawn, a, b)
        elif failed or changes:
            own = self._span(a, b, ours, theirs, changes, tentative=bool(failed))
            if a.number in self._forward or b.number in self._backward:
                return self._part(a, b, failed)
            failed = _outlasting(failed, own, ours[0].is_float)
            # The operands of a sum or product may just have changed places.
            swapped = not changes and len(inputs) > 1
            if failed and (unsettled or swapped or own.depth) and own.depth < _PATIENCE:
                self.attributions.append(own)
                self._open[a.number] = failed
                return None
        else:
            added = self._same_op(a, b, ours, theirs, not inputs and not any(changed_arguments(a, b)))
            own = Attribution(added, a, b) if added else None
        if own is not None:
            self.attributions.append(own)
            if not own.causes:
                own.conclude()
            if own.difference.verdict == Verdict.BUG and not own.causes:
                self._bugs[repeat] = own.difference
        faulty = bool(failed) or (own is not None and own.difference.verdict != Verdict.ROUNDING)
        return self._settle(a, b, faulty=faulty)

    def _part(self, a: RecordedOp, b: RecordedOp, failed: list[Attribution]) -> None:
        """One of two aligned steps has turned out to belong with another, so their inputs need not agree."""
        for attribution in failed:
            attribution.cleared = True
        self._dead_ends([a] * (a.number not in self._forward), [b] * (b.number not in self._backward))

    def _settle(self, a: RecordedOp, b: RecordedOp, differs: bool = True, faulty: bool = False) -> None:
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
            if (x.offset, x.steps) != (y.offset, y.steps) or before in self._laid_out_apart or not paired:
                self._laid_out_apart.add(a.number)

    def _clear_behind(self, step: RecordedOp) -> None:
        """The runs have met again, bit for bit, so what was open in all that this step reads is void."""
        for value in step.inputs:
            if value.digest is None or value.source is None or value.source[0] not in self._open:
                continue
            attributions = [
                attribution for attribution in self._open[value.source[0]] if not attribution.cleared
            ]
            if attributions and math.prod(value.shape) >= math.prod(self._a.output(value.source).shape):
                for attribution in attributions:
                    attribution.cleared = True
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
        return x.lies_in(p) or x.source[0] not in self._laid_out_apart

    def _trace_back(self, a: RecordedOp, b: RecordedOp, x: Value, y: Value) -> Attribution | None:
        """Accounts for an input that differs. None if a pair of steps that was judged has made it."""
        if self._inherits(x, y):
            return None
        if (x, y) not in self._bridges:
            if x.source is None and y.source is None:
                attribution = Attribution(origins.from_outside(self._runs, x, y, self.escapes), a, b)
            else:
                attribution = self._span(a, b, [x], [y], [], reader=True)
            self._bridges[x, y] = attribution
            self.attributions.append(attribution)
        elif x.source is None and y.source is None:
            return None
        elif self._bridges[x, y].cleared:
            # Another op reads it, for which the runs may not meet again.
            earlier = self._bridges[x, y]
            self._bridges[x, y] = replace(earlier, causes=[], depth=0, cleared=False)
            self.attributions.append(self._bridges[x, y])
        return self._bridges[x, y]

    def _span(
        self,
        a: RecordedOp,
        b: RecordedOp,
        x: list[Value],
        y: list[Value],
        changes: list[ArgumentChange],
        reader: bool = False,
        tentative: bool = False,
    ) -> Attribution:
        """Judges values by all the steps that led to them since the runs were last alike."""
        made = self._bridge(x, y, tentative)
        while made.difference.verdict == Verdict.BUG and self._meet_within(made):
            made = self._bridge(x, y, tentative)
        return self._finding(made, a, b, changes, reader)

    def _bridge(self, x: list[Value], y: list[Value], tentative: bool) -> Bridge:
        return bridging.bridge(
            self._runs,
            x,
            y,
            self._pairing,
            self._contract,
            lambda side: tentative or bool(self._covered(side)),
        )

    def _covered(self, side: Expression) -> list[Attribution]:
        """What is still open among A's steps of a bridge."""
        reached = {
            *side.steps,
            *(key.source[0] for key in side.leaves if isinstance(key, Value) and key.source),
        }
        return [f for number in reached for f in self._open.get(number, ()) if not f.cleared]

    def _meet_within(self, made: Bridge) -> bool:
        """Narrows a bridge that failed, by pairing two of its steps that give the same thing by other ops."""
        for a, b in [pair for pair in bridging.meeting_points(made) if pair not in self._tried][:_PATIENCE]:
            self._tried.add((a, b))
            x, y = outputs_of(a)[:1], outputs_of(b)[:1]
            inner = self._bridge(x, y, tentative=True)
            if inner.difference.verdict == Verdict.ROUNDING and inner.difference.equivalent:
                attribution = self._finding(inner, a, b, [], reader=True)
                self.attributions += [] if self._same(x, y) else [attribution]
                self._settle(a, b)
                return True
        return False

    def _finding(
        self, made: Bridge, a: RecordedOp, b: RecordedOp, changes: list[ArgumentChange], reader: bool
    ) -> Attribution:
        """With `reader`, the steps only read the bridge's results, and its own ops are named."""
        found, ours, theirs = self._in_words(made, changes), made.a.ordered, made.b.ordered
        covered = _unexplained(self._covered(made.a), found, made.a.results[0].is_float)
        depth = max((attribution.depth + 1 for attribution in covered), default=0)
        attribution = Attribution(found, a, b, covered, depth)
        if judge := made.judge:
            attribution.judge = lambda: self._in_words(made._replace(difference=judge()), changes)
        if reader and (ours or theirs):
            attribution.a, attribution.b = _naming_step(ours), _naming_step(theirs)
            attribution.by_b = bool(theirs) and not 0 < len(ours) <= len(theirs)
        return attribution

    def _in_words(self, made: Bridge, changes: list[ArgumentChange]) -> Difference:
        found, ours, theirs = made.difference, made.a.ordered, made.b.ordered
        notes = [str(change) for change in changes]
        if [step.name for step in ours] != [step.name for step in theirs]:
            notes.append(f"A runs {_names(ours)}; B runs {_names(theirs)}.")
        elif not changes and found.kind == DriftKind.OPS:
            notes.append("It reads another tensor, or another part or order of one.")
        kind = (
            DriftKind.ARGUMENTS if changes and found.kind in (DriftKind.OPS, DriftKind.SHAPE) else found.kind
        )
        if found.verdict == Verdict.BUG and found.kind in (DriftKind.OPS, DriftKind.SHAPE):
            sites = {(step.name, step.code) for step in ours + theirs}
            if doubt := self.escapes.doubt(changes, sites <= self._sites[0] & self._sites[1]):
                return found.but(Verdict.INCONCLUSIVE, kind, *notes, doubt)
        return found.but(found.verdict, kind, *notes)

    def _same_op(
        self, a: RecordedOp, b: RecordedOp, x: list[Value], y: list[Value], same_inputs: bool
    ) -> Difference | None:
        try:
            found = judging.same_op(single(self._a, a, x), single(self._b, b, y), same_inputs, self._contract)
            if not same_inputs and self.flip is None and any(map(self._flipped, x, y)):
                self.flip = a
        except NotKeptError:
            return NOT_KEPT
        except TooLargeError:
            return judging.TOO_LARGE
        if not same_inputs and x[0].shape != y[0].shape:
            self.escapes.fork = (
                self.escapes.fork or f"{a.name} at {a.location} gave another shape, which may be why."
            )
        return found

    def _flipped(self, x: Value, y: Value) -> bool:
        if not x.is_float or x.shape != y.shape:
            return not self._same([x], [y])
        return not np.array_equal(np.isfinite(flat(self._a.array(x))), np.isfinite(flat(self._b.array(y))))

    def _ends(self, side: int, steps: list[RecordedOp]) -> Iterator[tuple[RecordedOp, Value]]:
        """The results of unpaired steps that no op reads."""
        run, paired = self._runs[side], (self._forward, self._backward)[side]
        for step in steps:
            if step.outputs and step.number not in self._read[side]:
                yield step, outputs_of(step)[0]
            for value in () if step.outputs else step.inputs:
                if value.source is not None and value.source[0] not in paired:
                    yield run.steps[value.source[0]], value

    def _dead_ends(self, a: list[RecordedOp], b: list[RecordedOp]) -> None:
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
                self.attributions.append(self._span(step, match[0], [x], [match[1]], []))
        for step, value, side in alone + [(step, value, "B") for step, value in theirs]:
            # Checks such as isnan().any(), and constants that nothing reads, come and go between versions.
            if (
                value.dtype != "bool"
                and 0 not in value.shape
                and (any(v.digest for v in step.inputs) or step.generator)
            ):
                why = f"Only {side} computes this result, so there is nothing to compare it with."
                found = Difference(Verdict.INCONCLUSIVE, DriftKind.OPS, (why,))
                self.attributions.append(Attribution(found, *((step, None) if side == "A" else (None, step))))
