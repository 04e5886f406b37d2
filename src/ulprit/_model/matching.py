"""Gives each of the port's tensors its place in the model and its layout, or says why it has none."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ulprit._errors import UsageError
from ulprit._model import likeness
from ulprit._model.cuts import Cut, Cuts, Grounds, NativeRun, as_held
from ulprit._model.dumps import Dump, Dumped
from ulprit._model.graph import Buffer, Graph, Place, Role
from ulprit._model.layouts import Layout, layouts
from ulprit._model.naming import Names
from ulprit._model.searching import ValueSearch
from ulprit._results import text
from ulprit._values import arrays
from ulprit._values.arrays import Array

_CALL_NUMBER = re.compile(r" #[0-9]+")
# Queries, keys and values are the most that ports fuse.
_MOST_FUSED = 3
# Printed digits add under a tenth to the error of one rounding if they are this fine, in ULPs.
_FINE_ENOUGH = 0.2
UNPLACED = "no module has that name, and no tensor of the model has those values"


@dataclass
class Matching:
    cuts: list[Cut] = field(default_factory=list)
    """In the order of execution."""
    unjudged: dict[str, str] = field(default_factory=dict)
    """Why, for each name."""
    harmless: set[str] = field(default_factory=set)
    """Those of the unjudged that are the model's arguments, or parts of a module that is judged whole."""
    misshapen: list[tuple[Dumped, Place]] = field(default_factory=list)
    """Results of a port that is a module."""


def _concatenated(steps: list[Dumped], axis: int) -> Array:
    parts = [step.load() for step in steps]
    return parts[0]._replace(bits=np.concatenate([part.bits for part in parts], axis))


def _joined(tensors: list[Dumped], names: Names) -> list[Dumped]:
    """A port that decodes token by token calls a module many times where the model calls it once."""
    calls = collections.defaultdict(list)
    for tensor in tensors:
        calls[_CALL_NUMBER.sub("", tensor.name)].append(tensor)
    result = []
    for name, steps in calls.items():
        place = names.exact(name) or names.loose(name)
        once = place and len(steps) > 1 and not (names.exact(steps[1].name) or names.loose(steps[1].name))
        for axis in range(len(steps[0].shape)) if once and place else ():
            others = {(step.shape[:axis], step.shape[axis + 1 :], len(step.shape)) for step in steps}
            if len(others) == 1 and len({step.load().format for step in steps}) == 1:
                shape = list(steps[0].shape)
                shape[axis] = sum(step.shape[axis] for step in steps)
                if [n for n in shape if n != 1] == [n for n in place.view.shape if n != 1]:  # type: ignore[union-attr]
                    load = functools.partial(_concatenated, steps, axis)
                    steps = [Dumped(name, tuple(shape), load, parts=tuple(steps))]
                    break
        result += steps
    return result


def _fusable(graph: Graph) -> list[list[Place]]:
    """The outputs of sibling modules that take the same tensor, such as the projections of attention."""
    inputs = {p.call: p.view.buffer for p in reversed(graph.places) if p.role is Role.INPUT}
    groups = collections.defaultdict(list)
    for place in graph.places:
        if place.role is Role.OUTPUT and place.name == place.call.name and place.call in inputs:
            groups[place.call.parent, inputs[place.call], place.view.shape[:-1]].append(place)
    return [group for group in groups.values() if 1 < len(group) <= _MOST_FUSED and group[0].view.shape]


def _columns(tensor: Dumped, start: int, stop: int) -> Array:
    array = tensor.load()
    return array._replace(bits=array.bits[..., start:stop])


def _split(tensor: Dumped, widths: tuple[int, ...]) -> Iterator[Dumped]:
    for start, stop in itertools.pairwise(itertools.accumulate(widths, initial=0)):
        load, shape = functools.partial(_columns, tensor, start, stop), (*tensor.shape[:-1], stop - start)
        slack = None if tensor.slack is None else tensor.slack.reshape(tensor.shape)[..., start:stop]
        yield Dumped(f"{tensor.name}[..., {start}:{stop}]", shape, load, slack=slack, parts=(tensor,))


def _widths(tensor: Dumped, group: list[Place]) -> tuple[int, ...] | None:
    """Of the group's members, if the tensor may hold them side by side."""
    widths, rows = tuple(place.view.shape[-1] for place in group), math.prod(group[0].view.shape[:-1])
    fits = not tensor.raw and tensor.shape[-1:] == (sum(widths),) and math.prod(tensor.shape[:-1]) == rows
    return widths if fits else None


def _pieces(tensor: Dumped, groups: list[list[Place]]) -> list[Dumped]:
    orders = dict.fromkeys(o for g in groups if (w := _widths(tensor, g)) for o in itertools.permutations(w))
    return list({piece.name: piece for order in orders for piece in _split(tensor, order)}.values())


def _comparable(tensor: Dumped, place: Place) -> tuple[Layout, ...]:
    array, view = tensor.load(), place.view
    if (array.complex, array.format.packed) != (view.dtype.is_complex, view.format.packed):
        return ()
    found = layouts(tensor.shape, view.shape, tensor.raw)
    return tuple(one for one in found if one.format is None or one.format.is_float == view.format.is_float)


def _laid_out(graph: Graph, named: dict[Dumped, Place]) -> list[Cut]:
    """Where the shapes leave a choice, values decide; and where a fault has changed those, habit does."""
    ways = {tensor: _comparable(tensor, place) for tensor, place in named.items()}
    cuts = [Cut(t, named[t], w[0], Grounds.NAME) for t, w in ways.items() if len(w) == 1 and w[0].is_whole]
    forced, habits, settled = Cuts(cuts), collections.Counter[Layout](), {cut.tensor for cut in cuts}
    open_: dict[Buffer, list[Dumped]] = collections.defaultdict(list)
    for tensor in (tensor for tensor in named if ways[tensor] and tensor not in settled):
        open_[named[tensor].view.buffer].append(tensor)
    run, unsure = NativeRun(forced), []

    def choose(buffer: Buffer) -> None:
        for tensor in open_.pop(buffer, ()):
            array, place = tensor.load(), named[tensor]
            read = run.made if buffer.step else as_held
            owns = (likeness.sample(arrays.as_array(read(way.within(place.view)))) for way in ways[tensor])
            found = [
                likeness.distances(likeness.sample(w.take(array)), own)
                for w, own in zip(ways[tensor], owns, strict=True)
            ]
            # The plainest layout wins a tie.
            best = next(n for n, distance in enumerate(found) if distance <= 2 * min(found))
            cut = Cut(tensor, place, ways[tensor][best], Grounds.NAME)
            if found[best] < likeness.RELATED:
                habits[cut.layout] += 1
                cuts.append(cut)
                forced.add(cut)
            else:
                unsure.append(tensor)

    for buffer in [buffer for buffer in open_ if buffer.step is None]:
        choose(buffer)
    if open_:
        run.through([step for step in graph.steps if step.time <= max(b.time for b in open_)], after=choose)
    formats = collections.Counter(cut.layout.format for cut in cuts)
    for tensor in unsure:
        own = named[tensor].view.format
        possible = (
            w for w in ways[tensor] if habits[w] or w.crop is None or w.has_blank_padding(tensor.load())
        )
        layout = max(possible, key=lambda w: (habits[w], formats[w.format], w.format == own), default=None)
        cuts += [Cut(tensor, named[tensor], layout, Grounds.NAME)] if layout else []
    return cuts


def _too_coarse(cut: Cut) -> bool:
    if cut.tensor.slack is None or not cut.view.format.is_float:
        return False
    values = cut.tensor.load().values().reshape(-1)
    # A format such as %g drops trailing zeros, so the odd number that looks short says nothing.
    steps = cut.view.format.ulp(np.nan_to_num(values, posinf=0, neginf=0))
    return bool(np.quantile(cut.tensor.slack.reshape(-1) / steps, 0.75) > _FINE_ENOUGH)


def _is_input(tensor: Dumped, graph: Graph) -> bool:
    views = {
        view
        for step in graph.steps
        for view in step.reads
        if view.buffer.name and not view.buffer.is_parameter
    }
    return any(
        np.array_equal(way.take(tensor.load()).values(), arrays.as_array(as_held(view)).values())
        for view in views
        for way in layouts(tensor.shape, view.shape, tensor.raw)
        if way.is_whole
    )


def misfit(tensor: Dumped, place: Place) -> str:
    given = f"{tensor.shape[0]:,} raw bytes" if tensor.raw else text.shape_text(tensor.shape)
    return f"{tensor.name} is {given}, but the model's {place.name} is {text.shape_text(place.view.shape)}"


def _wrong_shape(tensor: Dumped, place: Place, graph: Graph) -> UsageError:
    fitting = [
        other
        for other in graph.places
        if other.role is Role.OUTPUT and any(way.is_whole for way in _comparable(tensor, other))
    ]
    fitting.sort(key=lambda other: abs(other.time - place.time))
    hint = f"The nearest with that shape: {text.listed([other.name for other in fitting[:3]])}."
    hint = hint if fitting else "Were the port and the model given the same arguments?"
    return UsageError(f"{misfit(tensor, place)}. {hint}")


def _unplaced(tensor: Dumped, names: Names, graph: Graph, dump: Dump) -> str:
    if (outer := names.hidden_in(tensor.name)) is not None:
        return f"{outer or 'the model'} takes a path that depends on its values, and is judged as a whole"
    return (
        "the model is given those values" if not dump.from_module and _is_input(tensor, graph) else UNPLACED
    )


def _by_name(graph: Graph, claims: dict[Dumped, Place]) -> dict[Dumped, Place]:
    """A tensor that has the name of one of the modules that it fuses is split here."""
    named, groups = {}, _fusable(graph)
    for tensor, place in claims.items():
        group = next((g for g in groups if place in g and _widths(tensor, g)), None)
        if group is None:
            named[tensor] = place
        else:
            named |= zip(_split(tensor, _widths(tensor, group) or ()), group, strict=True)
    return named


def _is_setting(place: Place) -> bool:
    """Each port hands masks and tables to its modules in a form of its own. They show in the results."""
    return place.role is Role.INPUT and not (place.view.buffer.varies and place.view.buffer.step)


def match(graph: Graph, dump: Dump, given_names: object) -> Matching:
    names, found = Names(graph), Matching(unjudged={n: why.rstrip(".") for n, why in dump.unread.items()})
    stated = names.stated(dump, given_names)
    tensors = [*stated, *_joined([t for t in dump.tensors if t not in stated and 0 not in t.shape], names)]
    exact = {t: place for t in tensors if (place := stated[t] if t in stated else names.exact(t.name))}
    loose = {
        t: place for t in tensors if t not in exact and t not in stated and (place := names.loose(t.name))
    }
    claims = {t: p for t, p in (exact | loose).items() if not (dump.from_module and _is_setting(p))}
    cuts = _laid_out(graph, _by_name(graph, claims))
    placed = {tensor for cut in cuts for tensor in (cut.tensor, *cut.tensor.parts)}
    for tensor, place in exact.items():
        if tensor not in placed and not dump.from_module:
            raise _wrong_shape(tensor, place, graph)
        if tensor not in placed and place.role is Role.RESULT:
            found.misshapen.append((tensor, place))
    left = [tensor for tensor in tensors if tensor not in placed]
    if dump.from_module:
        # Of a port's modules, what they take is some other module's output as a rule.
        left = [tensor for tensor in left if ".input" not in tensor.name]
    groups = _fusable(graph)
    free = [t for t in left if names.hidden_in(t.name) is None and t not in stated and t not in exact]
    search = ValueSearch(graph, cuts, free + [piece for tensor in free for piece in _pieces(tensor, groups)])
    search.run()
    for cut in sorted(search.cuts, key=lambda cut: (cut.buffer.time, cut.place.time)):
        if _too_coarse(cut):
            found.unjudged[cut.tensor.name] = (
                'it is printed with too few digits; use "%.9g", or a binary file'
            )
        else:
            found.cuts.append(cut)
    placed = {tensor for cut in search.cuts for tensor in (cut.tensor, *cut.tensor.parts)}
    for tensor in (tensor for tensor in left if tensor not in placed):
        why = "the model's has another shape" if tensor in exact else _unplaced(tensor, names, graph, dump)
        found.unjudged[tensor.name] = why
        if tensor not in exact and why != UNPLACED:
            found.harmless.add(tensor.name)
    if not (search.cuts or found.misshapen):
        raise _nothing_matches(found, names)
    return found


def _nothing_matches(found: Matching, names: Names) -> UsageError:
    if not found.unjudged:
        return UsageError("The port gives no tensor to judge.")
    lines = [
        f"{name}: {why}. {names.nearest(name)}" for name, why in itertools.islice(found.unjudged.items(), 5)
    ]
    advice = "Check that both ran on the same arguments, or pass names={the dump's name: module path}."
    headline = f"None of the port's {text.plural(len(found.unjudged), 'tensor')} matches the model."
    return UsageError(text.message(headline, [*lines, advice]))
