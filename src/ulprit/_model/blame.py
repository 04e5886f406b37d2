"""Which module a failed stretch is laid to, and which failures only repeat an earlier one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ulprit._model.cuts import Cut, Grounds
from ulprit._model.graph import Graph, ModuleCall, Role, Step
from ulprit._model.judging import Judged
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Verdict


@dataclass
class Suspicion:
    judged: Judged
    steps: list[Step]
    """Those of its stretch that no pass has cleared."""
    after: "Suspicion | None" = None
    """An earlier failure that may have come from the same steps."""


def _on_data(step: Step) -> bool:
    return any(buffer.varies for buffer in (*step.makes.values(), *step.changes.values()))


def suspicions(results: Sequence[Judged]) -> list[Suspicion]:
    cleared = {
        step for one in results if one.output.verdict == Verdict.ROUNDING for step in one.stretch.steps
    }
    found: list[Suspicion] = []
    first: dict[Step, Suspicion] = {}
    for judged in results:
        if judged.output.verdict != Verdict.BUG:
            continue
        # Masks and tables are the same in every layer, and a port applies them anew in each.
        own = [step for step in judged.stretch.steps if _on_data(step)] or judged.stretch.steps
        steps = [step for step in own if step not in cleared] or own
        suspicion = Suspicion(judged, steps, next((first[step] for step in steps if step in first), None))
        found.append(suspicion)
        first = dict.fromkeys(steps, suspicion.after or suspicion) | first
    return found


def _outward(call: ModuleCall | None) -> Iterator[ModuleCall]:
    while call is not None:
        yield call
        call = call.parent


def _holds(call: ModuleCall, steps: Iterable[Step]) -> bool:
    return all(call.holds(step.time) for step in steps)


def _candidates(graph: Graph, cut: Cut, steps: list[Step]) -> list[ModuleCall]:
    """The modules that end in the tensor, the innermost first: those dumped, and those mostly in doubt."""
    named = {one.place.call for one in (cut, *cut.twins) if one.grounds is Grounds.NAME}
    ending = [p.call for p in graph.places if p.role is Role.OUTPUT and p.view.buffer is cut.buffer]
    making = [call for call in dict.fromkeys(ending) if call.holds(steps[-1].time)]

    def is_in_doubt(call: ModuleCall) -> bool:
        inside = [step for step in graph.steps if call.holds(step.time) and _on_data(step)]
        return 2 * len(set(inside).intersection(steps)) >= len(inside)

    # What lies within a dumped module is no name of the port's.
    first = next((number for number, call in enumerate(making) if call in named), 0)
    return [call for call in making[first:] if call in named or is_in_doubt(call)]


def _points_to(diagnosis: Diagnosis, step: Step) -> bool:
    weights = (view.buffer.name for view in step.reads if view.buffer.is_parameter)
    return str(step.line) == diagnosis.location or any(name == diagnosis._argument for name in weights)


def _shown(steps: list[Step], diagnoses: Sequence[Diagnosis]) -> list[Step]:
    """The steps that the causes point to; all of them, unless each cause points to some."""
    lines = [[step for step in steps if _points_to(diagnosis, step)] for diagnosis in diagnoses]
    found = [[step for step in line if not step.copies] or line for line in lines]
    return [step for some in found for step in some] if found and all(found) else steps


def layer(graph: Graph, suspicion: Suspicion, diagnoses: Sequence[Diagnosis] = ()) -> ModuleCall:
    cut, steps = suspicion.judged.cut, suspicion.steps
    if not steps:
        # The model only passes the tensor on, and the port has changed it.
        return cut.place.call
    candidates = _candidates(graph, cut, steps)
    narrowest = (call for call in candidates if _holds(call, _shown(steps, diagnoses)))
    return next(narrowest, candidates[-1] if candidates else steps[-1].call)


def others(call: ModuleCall, steps: list[Step], diagnoses: Sequence[Diagnosis]) -> list[str]:
    """The modules of the steps outside the call, as far out as they can be named without including it."""
    enclosing = set(_outward(call))

    def name(step: Step) -> str:
        apart = list(itertools.takewhile(lambda one: one not in enclosing, _outward(step.call)))
        whole = [one for one in apart if one.start >= steps[0].call.start]
        return (whole or apart)[-1].path if apart else f"{step.call.path or 'the model'}'s own ops"

    return list(dict.fromkeys(name(step) for step in _shown(steps, diagnoses) if not call.holds(step.time)))
