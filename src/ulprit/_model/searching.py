"""Finds the places of tensors whose names say nothing, by their values.

The model is run from the tensors that are placed already, so that each of the others is compared with what
the port should have made of its own earlier values. A tensor that a fault has changed resembles nothing. It
is placed by a guess, and the judging bears out the guess or drops it.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ulprit._budget.allowance import Floats
from ulprit._model import likeness, naming
from ulprit._model.cuts import Cut, Cuts, Grounds, NativeRun, stretch_to
from ulprit._model.dumps import Dumped
from ulprit._model.graph import Buffer, Graph, Place, Role
from ulprit._model.layouts import Layout, Shape, layouts
from ulprit._model.likeness import CLOSE, RELATED
from ulprit._values import arrays
from ulprit._values.arrays import Array

# Fewer values than this resemble something by chance.
_FEWEST = 12
# Two places this nearly as far from a tensor hold the same values but for a rounding.
_TIED = 1.25, 2e-3
# Of tensors that are within this factor as far from one place, all their values decide which is the nearest.
_RIVALS = 4
# One step from its own inputs, an honest tensor in bfloat16 is about 0.01 away.
_SHARP = 0.04
# Each guess costs a run of the model. Those that the numbers in the names suggest are seldom wrong.
_GUESSES, _GUESSES_BY_NUMBER = 12, 200
# How many places, and kinds of name, are tried for a tensor that resembles nothing; and how far on it shows.
_TRIED, _AHEAD = 12, 48


class _Candidate(NamedTuple):
    distance: float
    tensor: Dumped
    place: Place
    layout: Layout

    def cut(self) -> Cut:
        return Cut(self.tensor, self.place, self.layout, Grounds.VALUE)


class _Samples(NamedTuple):
    """Of all the tensors that may stand for the same part of a place of some shape."""

    rows: Floats
    owners: list[tuple[Dumped, Layout]]


def _distinct(places: Iterable[Place]) -> list[Place]:
    """One place for each view: the outermost module's output, if there is one."""
    ranked = sorted(places, key=lambda place: (place.role.value, -place.time * (place.role is Role.OUTPUT)))
    return list({place.view: place for place in reversed(ranked)}.values())


class ValueSearch:
    def __init__(self, graph: Graph, cuts: list[Cut], tensors: list[Dumped]) -> None:
        self._graph, self.cuts, self.left = graph, list(cuts), list(tensors)
        grouped = collections.defaultdict(list)
        for place in graph.places:
            grouped[place.view.buffer].append(place)
        self._places = {buffer: _distinct(places) for buffer, places in grouped.items() if buffer.step}
        self._by_name = {place.name: place for place in graph.places}
        self._tensors = [tensor for tensor in tensors if np.prod(tensor.shape) >= _FEWEST]
        self._samples: dict[Shape, list[_Samples]] = {}
        self._marks: dict[Dumped, bytes] = {}

    def _samples_for(self, shape: Shape) -> list[_Samples]:
        if shape not in self._samples:
            groups = collections.defaultdict(list)
            for tensor in self._tensors:
                ways = layouts(tensor.shape, shape, tensor.raw, named=False)
                array = tensor.load() if ways else None
                for layout in ways if array and not array.complex and not array.format.packed else ():
                    row = likeness.sample(layout.take(array))  # type: ignore[arg-type]
                    if len(row) >= _FEWEST and row.min() < row.max():
                        groups[layout.part, layout.shape].append((row, (tensor, layout)))
            self._samples[shape] = [
                _Samples(np.array([row for row, _ in group]), [owner for _, owner in group])
                for group in groups.values()
            ]
        return self._samples[shape]

    def _compare(self, run: NativeRun, buffer: Buffer) -> Iterator[_Candidate]:
        for place in self._places.get(buffer, ()):
            if place.view.dtype.is_complex or place.view.format.packed:
                continue
            for rows, owners in self._samples_for(place.view.shape):
                own = arrays.as_array(run.made(owners[0][1].within(place.view)))
                found = likeness.distances(rows, likeness.sample(own), exact=not place.view.format.is_float)
                rivals = np.flatnonzero(found <= min(CLOSE, _RIVALS * found.min()))
                if len(np.unique(found[rivals])) > 1:
                    # A sample cannot tell a product from the same with a small bias added.
                    wholes = (owners[n][1].take(owners[n][0].load()) for n in rivals)
                    order = np.argsort([likeness.squared_error(x, own) for x in wholes], kind="stable")
                    found[rivals[order]] = np.sort(found[rivals])
                for number in np.flatnonzero(found < RELATED):
                    tensor, layout = owners[number]
                    yield _Candidate(found[number], tensor, place, layout)

    def _best(self, cuts: list[Cut], places: list[Place] | None = None) -> dict[Dumped, _Candidate]:
        """For each tensor that resembles anything, on a run to `places` or to the end."""
        found, forced = collections.defaultdict(list), Cuts(cuts)
        run = NativeRun(forced)

        def compare(buffer: Buffer) -> None:
            for candidate in self._compare(run, buffer):
                found[candidate.tensor].append(candidate)

        steps = self._graph.steps
        if places is not None:
            # A cut hides the step that makes its buffer, which is the one to look at.
            inner = [
                Place("", Role.INPUT, view, step.time, step.call)
                for step in {place.view.buffer.step for place in places}
                if step is not None
                for view in step.reads
            ]
            own = {place.view.buffer.step for place in places if place.view.buffer.step}
            steps = sorted(own.union(stretch_to(inner, forced).steps), key=lambda step: step.time)
        run.through(steps, after=compare)
        best = {}
        for tensor, candidates in found.items():
            limit = _TIED[0] * min(one.distance for one in candidates) + _TIED[1]
            tied = (one for one in candidates if one.distance <= limit)
            best[tensor] = min(
                tied, key=lambda one: (not one.layout.is_whole, one.place.role.value, one.distance)
            )
        return best

    def _is_free(self, place: Place, layout: Layout) -> bool:
        return not any(
            cut.buffer is place.view.buffer and None in (cut.layout.part, layout.part) for cut in self.cuts
        )

    def _take(self, cut: Cut) -> None:
        """A tensor that was dumped under several names has one place."""
        tensor, array = cut.tensor, cut.tensor.load()
        alike = (t for t in self.left if t.shape == tensor.shape and t is not tensor)
        for one in [tensor, *(t for t in alike if self._is_copy(t, tensor, array))]:
            self.cuts.append(Cut(one, cut.place, cut.layout, cut.grounds))
            # The other ways to split or join the same tensors are out of the question now.
            self.left = [t for t in self.left if t is not one and t not in one.parts]

    def _is_copy(self, other: Dumped, tensor: Dumped, array: Array) -> bool:
        return self._mark(other) == self._mark(tensor) and arrays.same_bits(other.load(), array)

    def _mark(self, tensor: Dumped) -> bytes:
        """A few of its bits, which spare loading most tensors again."""
        if tensor not in self._marks:
            self._marks[tensor] = likeness.picked_bits(tensor.load()).tobytes()
        return self._marks[tensor]

    def _take_close(self, best: dict[Dumped, _Candidate]) -> bool:
        count = len(self.cuts)
        for one in sorted(best.values(), key=lambda one: one.distance):
            if one.distance >= CLOSE or one.tensor not in self.left:
                continue
            cut = one.cut()
            same = (other for other in self.cuts if other.view == cut.view)
            if self._is_free(one.place, one.layout) or any(
                arrays.same_bits(o.array(), cut.array()) for o in same
            ):
                self._take(cut)
        return len(self.cuts) > count

    def _by_number(self) -> Iterator[Cut]:
        """If "blk.2.att" is layer 2's attention, "blk.3.att" is layer 3's."""
        rules: dict[tuple[str, str], dict[tuple[tuple[str, str], int], Layout]] = collections.defaultdict(
            dict
        )
        for cut in self.cuts:
            intermediate = cut.place.role is Role.INTERMEDIATE
            start = len(cut.place.name) - len(cut.place.call.name) if intermediate else 0
            given, own = naming.numbered(cut.tensor.name), naming.numbered(cut.place.name[start:])
            if cut.grounds is Grounds.VALUE and given and own and abs(own[1] - given[1]) <= 1:
                around = cut.place.name[:start] + own[0][0], own[0][1]
                rules[given[0]][around, own[1] - given[1]] = cut.layout
        for tensor in self.left:
            given = naming.numbered(tensor.name)
            if given and len(rules.get(given[0], ())) == 1:
                ((((head, tail), shift), layout),) = rules[given[0]].items()
                place = self._by_name.get(f"{head}{given[1] + shift}{tail}")
                fits = place and layout in layouts(tensor.shape, place.view.shape, tensor.raw, named=False)
                if place and fits and self._is_free(place, layout):
                    yield Cut(tensor, place, layout, Grounds.VALUE)

    def _by_shape(self) -> Iterator[Cut]:
        """A tensor of a shape that only one of the model's results has, such as the logits."""
        for tensor in self.left:
            fits = [
                (place, layout)
                for place in self._graph.results
                for layout in layouts(tensor.shape, place.view.shape, tensor.raw)[:1]
                if layout.crop is None and not tensor.raw and self._is_free(place, layout)
            ]
            if len(fits) == 1 and sum(other.shape == tensor.shape for other in self.left) == 1:
                place, layout = fits[0]
                rivals = [
                    other
                    for places in self._places.values()
                    for other in places
                    if other.role is Role.OUTPUT and other.view.shape == place.view.shape
                ]
                if all(other.view.buffer is place.view.buffer for other in rivals):
                    yield Cut(tensor, place, layout, Grounds.VALUE)

    def _by_effect(self, best: dict[Dumped, _Candidate]) -> Cut | None:
        """A tensor belongs where it makes a later one fall into place."""
        far = (
            c.buffer.time for c in self.cuts if c.tensor in self._tensors and not _is_sharp(best, c.tensor)
        )
        trouble = min(far, default=np.inf)
        sound = [cut for cut in self.cuts if cut.buffer.time < trouble]
        last = max(sound, key=lambda cut: cut.buffer.time, default=None)
        # The wrong tensor may be an earlier sibling of the last right one, as the queries are of the values.
        sources = (
            stretch_to([last.place], Cuts([c for c in sound if c.buffer is not last.buffer])).cuts
            if last
            else []
        )
        since = max((cut.buffer.time for cut in sources), default=-1)
        ahead = [
            p
            for ps in self._places.values()
            for p in ps
            if p.view.buffer.time > since and p.view.buffer.varies
        ]
        taken = {cut.buffer for cut in self.cuts if cut.layout.part is None}
        outputs = sorted(
            (p for p in ahead if p.role is not Role.INTERMEDIATE and p.view.buffer not in taken),
            key=lambda p: p.view.buffer.time,
        )
        kinds = {
            (naming.numbered(t.name) or [t.name])[0]: t for t in reversed(self.left) if t in self._tensors
        }
        firsts = [tensor for tensor in self.left if tensor in kinds.values()]
        tensors = list(dict.fromkeys(firsts[:_TRIED] + [t for t in self.left if t in self._tensors][:2]))
        for (number, place), tensor in itertools.product(enumerate(outputs[:_TRIED]), tensors):
            ways = [way for way in layouts(tensor.shape, place.view.shape, tensor.raw) if way.is_whole]
            usual = {cut.layout.format for cut in self.cuts}
            layout = next((way for way in ways if way.format in usual or not tensor.raw), None)
            if layout is None or not self._is_free(place, layout) or not place.view.format.is_float:
                continue
            cut = Cut(tensor, place, layout, Grounds.VALUE)
            later = [p for p in ahead if 0 < p.view.buffer.time - place.view.buffer.time <= _AHEAD]
            for other, one in self._best([*self.cuts, cut], later + outputs[number + 1 :][:1]).items():
                before = best[other].distance if other in best else 1.0
                if other is not tensor and one.distance < min(_SHARP, before / 4) and before > _SHARP:
                    return cut
        return None

    def run(self) -> None:
        guesses = by_number = 0
        while any(tensor in self._tensors for tensor in self.left):
            best = self._best(self.cuts)
            if self._take_close(best):
                continue
            numbered = list(self._by_number()) if by_number < _GUESSES_BY_NUMBER else []
            related = [
                one.cut()
                for one in best.values()
                if one.tensor in self.left and one.place.role is not Role.INTERMEDIATE
                if self._is_free(one.place, one.layout) and guesses < _GUESSES
                if one.layout.is_whole or any(cut.layout == one.layout for cut in self.cuts)
                if all(one.tensor is not cut.tensor for cut in numbered)
            ]
            guess = min([*numbered, *related], key=lambda cut: cut.buffer.time, default=None)
            if guess not in numbered and guesses < _GUESSES:
                # What resembles its place may be the sum of a right tensor and one that resembles nothing.
                shown = self._by_effect(best)
                guess = shown if shown and not (guess and guess.buffer.time <= shown.buffer.time) else guess
            guess = guess or next(self._by_shape(), None)
            if guess is None:
                break
            self._take(guess)
            by_number, guesses = by_number + (guess in numbered), guesses + (guess not in numbered)
        for cut in self._by_shape():
            self._take(cut)


def _is_sharp(best: dict[Dumped, _Candidate], tensor: Dumped) -> bool:
    return tensor in best and best[tensor].distance < _SHARP
