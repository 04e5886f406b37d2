"""The port's tensors at their places in the graph, and runs of the graph that start from them."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from ulprit import formats
from ulprit._model.dumps import Dumped
from ulprit._model.graph import Buffer, Place, Role, Step, View, whole
from ulprit._model.layouts import Layout
from ulprit._values import arrays, conversion
from ulprit._values.arrays import Array

_PLAIN = tuple(map(formats.get, ("float32", "bfloat16", "float16", "float64")))


def _same_values(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | b.isnan()).all())


class Grounds(Enum):
    """Why a tensor is taken for a place."""

    NAME = auto()
    VALUE = auto()


@dataclass(eq=False)
class Cut:
    tensor: Dumped
    place: Place
    layout: Layout
    grounds: Grounds
    twins: list["Cut"] = field(default_factory=list)
    """Later cuts of the same buffer with the same values."""

    @functools.cached_property
    def view(self) -> View:
        return self.layout.within(self.place.view)

    @property
    def buffer(self) -> Buffer:
        return self.view.buffer

    @property
    def share(self) -> float:
        """Of its buffer."""
        return 0 if self.view.repeats else self.view.count * self.view.dtype.itemsize / self.buffer.size

    def array(self) -> Array:
        return self.layout.take(self.tensor.load())

    def values(self) -> Tensor:
        """In the model's dtype if they fit it; else in one that holds both."""
        array, format = self.array(), self.view.format
        if self.tensor.slack is not None or not format.is_float:
            array = conversion.rounded(array, format)
        if not (array.format in _PLAIN and format in _PLAIN and not array.complex):
            array = conversion.exactly(array, format) or conversion.exactly(array, _PLAIN[0]) or array
            return arrays.to_torch(array).to(self.buffer.device)
        # The same by PyTorch's casts, which are many times as fast.
        given = arrays.to_torch(array).to(self.buffer.device)
        casts = (given.to(dtype) for dtype in (self.view.dtype, torch.float32))
        return next((x for x in casts if x is given or _same_values(x.to(given.dtype), given)), given)

    def storage(self, values: Tensor) -> Tensor:
        """The values as they lie in the buffer, with zeros for the rest of it."""
        view = self.view
        if self.share == 1 and values.stride() == view.stride:
            return values
        flat = values.new_zeros(self.buffer.size // view.dtype.itemsize)
        flat.as_strided(*view.layout).copy_(values)
        return flat


class Cuts:
    """Which of the port's tensors each step reads."""

    def __init__(self, cuts: Iterable[Cut] = ()) -> None:
        self._by_buffer: dict[Buffer, list[Cut]] = {}
        for cut in cuts:
            self.add(cut)

    def add(self, cut: Cut) -> None:
        if not (cut.view.repeats or any(cut.view.flips)) and cut.buffer.step is not None:
            cuts = self._by_buffer.setdefault(cut.buffer, [])
            cuts.append(cut)
            cuts.sort(key=lambda one: one.place.time)

    def seen(self, buffer: Buffer, time: int, before: Cut | None = None) -> tuple[Cut, ...]:
        """Those that a step at this time reads the buffer through, the lowest first.

        The first cut of a buffer holds from the start. The port may change the tensor where the model only
        passes it on, so a later cut holds from its own time, and one of a module's input only within it.
        """
        found: list[Cut] = []
        cuts = self._by_buffer.get(buffer, [])
        for cut in cuts:
            place = cut.place
            if before is not None and before.buffer is buffer and place.time >= before.place.time:
                continue
            holds = place.time < time and (place.role is not Role.INPUT or place.call.holds(time))
            if holds or place.time == cuts[0].place.time:
                found = [cut] if cut.share == 1 else [*found, cut]
        return tuple(found)


def covers(cuts: tuple[Cut, ...]) -> bool:
    shares = {(cut.view.offset, cut.view.shape): cut.share for cut in cuts}
    return bool(cuts) and (cuts[0].share == 1 or math.isclose(sum(shares.values()), 1))


@dataclass
class Stretch:
    """All that it takes to compute some places from the nearest cuts before them."""

    steps: list[Step]
    cuts: list[Cut]
    given: list[View]
    """The weights, arguments and constants that it reads."""


def stretch_to(places: Iterable[Place], cuts: Cuts, before: Cut | None = None) -> Stretch:
    steps: set[Step] = set()
    used: dict[Cut, None] = {}
    given: dict[View, None] = {}
    pending = [(place.view, place.time) for place in places]
    while pending:
        view, time = pending.pop()
        seen, step = cuts.seen(view.buffer, time, before), view.buffer.step
        used |= dict.fromkeys(seen)
        if step is None:
            given[view] = None
        elif step not in steps and not covers(seen):
            steps.add(step)
            pending += [(read, step.time) for read in step.reads]
    return Stretch(sorted(steps, key=lambda step: step.time), list(used), list(given))


def as_held(view: View) -> Tensor:
    assert view.buffer.held is not None
    return view.on(view.buffer.held.detach())


class NativeRun:
    """Runs steps in their own dtypes."""

    def __init__(
        self,
        cuts: Cuts,
        before: Cut | None = None,
        given: Callable[[View], Tensor] = as_held,
        stored: Callable[[Cut], Tensor] = lambda cut: cut.storage(cut.values()),
    ) -> None:
        """`given` gives the views that no step makes, and `stored` a cut's `storage`."""
        self._cuts, self._before, self._given, self._stored = cuts, before, given, stored
        self._memory: dict[Buffer, dict[tuple[Cut, ...], Tensor]] = {}

    def _base(self, buffer: Buffer, time: int) -> Tensor:
        versions, seen = self._memory.setdefault(buffer, {}), self._cuts.seen(buffer, time, self._before)
        if seen not in versions:
            flats = [self._stored(cut).to(cut.view.dtype) for cut in seen]
            base, rest = flats[0], list(zip(seen, flats, strict=True))
            if len(seen) > 1 or not covers(seen):
                base = (base if covers(seen) else whole(versions[()])).clone()
                for cut, flat in rest:
                    cut.view.on(base).copy_(cut.view.on(flat))
            versions[seen] = base
        return versions[seen]

    def read(self, view: View, time: int) -> Tensor:
        return self._given(view) if view.buffer.step is None else view.on(self._base(view.buffer, time))

    def made(self, view: View) -> Tensor:
        """As its step has just left it, whatever the cuts."""
        return view.on(self.base(view.buffer))

    def base(self, buffer: Buffer) -> Tensor:
        """The result that its step has just given."""
        return self._memory[buffer][()]

    def replace(self, buffer: Buffer, values: Tensor) -> None:
        """Gives that result other values. A result that is expanded keeps its own."""
        if not View.of(buffer, self.base(buffer)).repeats:
            self.base(buffer).copy_(values)

    def _copy(self, view: View, time: int) -> Tensor:
        if view.buffer.step is not None:
            return whole(self._base(view.buffer, time)).clone()
        return whole(as_held(view)).clone()

    def _step(self, step: Step) -> None:
        changed = {v.buffer: self._copy(v, step.time) for v in step.reads if v.buffer in step.changes}
        tensors = [
            v.on(changed[v.buffer]) if v.buffer in changed else self.read(v, step.time) for v in step.reads
        ]
        results = step.run(tensors)
        self._memory |= {buffer: {(): results[number]} for number, buffer in step.makes.items()}
        self._memory |= {step.changes[old]: {(): base} for old, base in changed.items()}

    def through(
        self, steps: list[Step], keep: Iterable[Buffer] = (), after: Callable[[Buffer], None] = lambda _: None
    ) -> None:
        """`after` is shown each new buffer. All but those to `keep` are freed after their last use."""
        made = {step: (*step.makes.values(), *step.changes.values()) for step in steps}
        touched = {step: (*made[step], *(view.buffer for view in step.reads)) for step in steps}
        last = {buffer: step for step in steps for buffer in touched[step]}
        for buffer in keep:
            last.pop(buffer, None)
        for step in steps:
            self._step(step)
            for buffer in made[step]:
                after(buffer)
            for buffer in touched[step]:
                if last.get(buffer) is step:
                    self._memory.pop(buffer, None)
