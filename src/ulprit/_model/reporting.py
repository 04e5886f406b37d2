"""From the judged stretches to one report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ulprit._model import blame, logits, notes, sizes, weights
from ulprit._model.blame import Suspicion
from ulprit._model.cuts import Cut, Grounds
from ulprit._model.dumps import Dump
from ulprit._model.graph import Role
from ulprit._model.judging import Judge, Judged, Reading
from ulprit._model.matching import UNPLACED, misfit
from ulprit._model.naming import Names
from ulprit._model.pairing import Paired
from ulprit._results import text
from ulprit._results.model import FAULTS_TOLD, Depth, Fault, ModelFacts, Token, kind_of, layer_title
from ulprit._results.report import Diagnosis, Output, Report
from ulprit._results.verdict import Verdict, loosest, worst

# A diagnosis takes seconds, and a slip that is made in every layer is the same in all. So the first few
# layers get one, and after them only the first of each kind.
_MOST = 2 * FAULTS_TOLD
_HINTS = 4


def _named(output: Output, cut: Cut) -> Output:
    place = cut.place.name if cut.place.name != cut.tensor.name else None
    return replace(output, name=cut.tensor.name, _parameter=place)


def _of_port(diagnosis: Diagnosis) -> Diagnosis:
    return replace(diagnosis, evidence=diagnosis.evidence.replace("the kernel", "the port"))


def _faults(
    paired: Paired, dump: Dump, judge: Judge, found: list[Suspicion], reading: Reading
) -> Iterator[Fault]:
    kinds: list[str] = []
    for suspicion in found:
        judged, kind = suspicion.judged, kind_of(suspicion.judged.cut.place.name)
        diagnoses: tuple[Diagnosis, ...] = ()
        changed: list[tuple[str, bool]] = []
        if len(kinds) < FAULTS_TOLD or (kind not in kinds and len(kinds) < _MOST):
            kinds.append(kind)
            read = (view for step in suspicion.steps for view in step.reads)
            changed = [] if dump.module is None else list(weights.differences(dump.module, read))
            if not any(quantised for _, quantised in changed):
                diagnoses = tuple(map(_of_port, judge.diagnoses(judged, reading)))
        call = blame.layer(paired.graph, suspicion, diagnoses)
        sources = sorted(judged.stretch.cuts, key=lambda cut: cut.place.time)
        yield Fault(
            layer=call.path,
            output=judged.output,
            sources=tuple(cut.tensor.name for cut in sources),
            others=tuple(blame.others(call, suspicion.steps, diagnoses)),
            diagnoses=diagnoses,
            remarks=(
                *(f"The port's {phrase}." for phrase, _ in changed[:_HINTS]),
                *[weights.QUANTISED] * any(quantised for _, quantised in changed),
            ),
        )


def _inheriting(suspicion: Suspicion, first: Suspicion) -> Judged:
    reason = (
        f"It is outside its budget, but may only inherit the fault that shows in {first.judged.output.name}: "
        "both come from a tensor that was not dumped."
    )
    output = replace(suspicion.judged.output, verdict=Verdict.INCONCLUSIVE, reasons=(reason,))
    return replace(suspicion.judged, output=output)


def _depth(paired: Paired, judged: Judged) -> Depth:
    own, (added, budget, truth) = paired.own.get(judged.cut), judged.errors
    inherited = None if own is None or truth is None else sizes.relative(truth - own, own)
    return Depth(
        place=judged.cut.place.name, output=judged.output, added=added, inherited=inherited, budget=budget
    )


def _is_complete(paired: Paired) -> bool:
    """Whether the model's answer was judged, in which any fault that matters shows."""
    results = [place.view.buffer for place in paired.graph.results]
    return any(cut.buffer is buffer for cut in paired.targets for buffer in results[:1])


def _strays(paired: Paired, dump: Dump) -> list[str]:
    """The tensors that were not judged, and may hide a fault.

    A port with names and modules of its own forms values that the model never does. Those are only listed,
    provided that the answer which follows from them was judged.
    """
    matching = paired.matching
    by_value = sum(cut.grounds is Grounds.VALUE for cut in matching.cuts)
    if _is_complete(paired) and (dump.from_module or 2 * by_value >= len(matching.cuts)):
        return []
    return [name for name in matching.unjudged if name not in matching.harmless]


def _summary(paired: Paired, faults: list[Fault], results: Sequence[Judged], strays: list[str]) -> str:
    if faults:
        first, more = faults[0], len({fault.layer for fault in faults}) - 1
        what = first.diagnoses[0].cause.replace("-", " ") if first.diagnoses else "outside the budget"
        where = layer_title(first.layer) + ", or before it" * bool(first.others)
        return f"{what} in {where}" + f", and {text.plural(more, 'later layer')} at fault" * bool(more)
    if paired.matching.misshapen:
        return misfit(*paired.matching.misshapen[0])
    if doubtful := [one.output.name for one in results if one.output.verdict != Verdict.ROUNDING] + strays:
        return f"cannot judge {text.listed(doubtful, 3)}"
    left = len(paired.matching.unjudged)
    judged = text.plural(len(paired.matching.cuts), "tensor")
    return f"within the budget in {judged}" + f"; {left:,} more were not judged" * bool(left)


def _notes(paired: Paired, dump: Dump, results: Sequence[Judged], strays: list[str]) -> Iterator[str]:
    matching = paired.matching
    yield from dump.notes
    yield from (f"{misfit(*pair)}." for pair in matching.misshapen)
    yield from notes.assumptions(paired, results)
    yield from notes.matching(matching.cuts)
    lost = [name for name in strays if matching.unjudged[name] == UNPLACED][:_HINTS]
    yield from notes.omissions(matching.unjudged, {name: Names(paired.graph).nearest(name) for name in lost})
    if lost:
        yield "Give such a tensor its place with names={its name: module path}, or leave it out."
    if paired.targets and not _is_complete(paired):
        yield f"The port's tensors end at {paired.targets[-1].place.name}; the model's result was not judged."


def report(paired: Paired, dump: Dump, judge: Judge, judged: list[Judged], tokens: list[Token]) -> Report:
    judged = [replace(one, output=_named(one.output, one.cut)) for one in judged]
    suspicions = blame.suspicions(judged)
    inheriting = {one.judged.cut: _inheriting(one, one.after) for one in suspicions if one.after}
    results = [inheriting.get(one.cut, one) for one in judged]
    casts = any(one.reading is Reading.CAST_TABLES for one in results)
    reading = Reading.CAST_TABLES if casts else Reading.AS_DUMPED
    faults = list(_faults(paired, dump, judge, [one for one in suspicions if not one.after], reading))
    outputs = [
        _named(one.output, cut)
        for one in results
        for cut in (one.cut, *one.cut.twins)
        if cut is one.cut or not (dump.from_module and cut.place.role is Role.INPUT)
    ]
    strays = _strays(paired, dump)
    verdicts = [output.verdict for output in outputs] + [Verdict.INCONCLUSIVE] * len(strays)
    verdict = Verdict.BUG if paired.matching.misshapen else worst(verdicts)
    return Report(
        verdict=verdict,
        summary=_summary(paired, faults, results, strays),
        outputs=tuple(outputs),
        diagnoses=tuple(
            replace(diagnosis, evidence=f"In {layer_title(fault.layer)}, {diagnosis.evidence}")
            for fault in faults
            for diagnosis in fault.diagnoses[:1]
        ),
        notes=(*_notes(paired, dump, results, strays), *(logits.notes(tokens) if tokens else ())),
        level=loosest(output.level for output in outputs) if verdict == Verdict.ROUNDING else None,
        layers=tuple(dict.fromkeys(fault.layer for fault in faults)),
        _model=ModelFacts(
            depths=tuple(_depth(paired, one) for one in results), faults=tuple(faults), tokens=tuple(tokens)
        ),
    )
