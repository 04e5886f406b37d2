"""What a family may ask when it makes its trials."""

import collections
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from ulprit._calling.invocation import call_kernel
from ulprit._error_model.program import Program
from ulprit._stress.bench import Bench
from ulprit._stress.growth import Cost
from ulprit._stress.trial import Function, Sizes, SkipError, Trial
from ulprit._stress.uses import Uses, uses_of
from ulprit._values import arrays, trees
from ulprit._values.calls import Call, arrays_of

# In elements of one run of the reference: a trial of the usual kind, and the largest of all.
USUAL_WORK, MOST_WORK = 1 << 18, 1 << 22
# A size stays at two of the widest vectors in common use, or at one if a trial would cost far more.
_LEAST_USUAL = 32
# A property that holds by chance in two draws of three is taken for a rule once in 600 times.
_DRAWS = 16

_Found = TypeVar("_Found")
Answer = tuple[tuple[tuple[int, ...], bytes], ...]
"""The shape and the bits of each output, and of each other argument afterwards."""


class Scope:
    def __init__(self, bench: Bench, families: frozenset[str]) -> None:
        self.bench, self.generator, self.families = bench, bench.generator, families
        self.sizes, self.program = _usual(bench, bench.own)
        """The sizes of most trials, and the reference on the generator's input at those."""
        self.call = self.generator.make(Trial(self.sizes))
        self.arrays = arrays_of(self.call)
        self.work = Cost.of(self.program).work
        self.last_skip: SkipError | None = None
        """Why the latest trial was not judged, if it was not."""
        self.unaffordable: list[Trial] = []
        self.listed: collections.Counter[str] = collections.Counter()
        """How many of its format's values each argument has taken."""
        self._found: dict[object, Any] = {}
        self._uses: dict[str, Uses] = {}

    def trial(self, *edits: Any, **fields: Any) -> Trial:
        return Trial(self.sizes, edits, **fields)

    def uses(self, name: str) -> Uses:
        if name not in self._uses:
            self._uses[name] = uses_of(self.program, name)
        return self._uses[name]

    @cached_property
    def draws(self) -> list[dict[str, Any]]:
        """The arrays that are not floats, from many draws. What all of them share is the generator's rule."""
        found = []
        for draw in range(_DRAWS):
            try:
                given = arrays_of(self.generator.make(Trial(self.sizes, draw=draw)))
            except SkipError:
                break
            found.append({name: a for name, a in given.items() if not arrays.describe(a.dtype)[0].is_float})
        return found

    def answer(
        self, call: Call, apart_from: tuple[str, ...] = (), function: Function | None = None
    ) -> Answer | None:
        """The reference's own run, which is far cheaper than a trial; None if it raises.

        It runs on the host, since an index out of range would leave a device unusable.
        """
        copies = trees.transform(lambda v: arrays.to_torch(v) if arrays.is_array(v) else v, call)
        try:
            output = call_kernel(function or self.bench.standard.reference, copies)
            values = [value for _, value in trees.leaves(output) if _is_numeric(value)]
            if any(arrays.is_torch(value) and not value.is_cpu for value in values):
                return None
            values += [a for name, a in arrays_of(copies).items() if name in self.changed - set(apart_from)]
            return tuple((array.shape, array.bits.tobytes()) for array in map(arrays.as_array, values))
        except Exception:
            return None

    @cached_property
    def changed(self) -> set[str]:
        """The arguments that the reference changes in place."""
        return {result.name for result in self.program.results if result.path is None}

    def once(self, find: Callable[["Scope"], _Found]) -> _Found:
        """For what several families need."""
        if find not in self._found:
            self._found[find] = find(self)
        found: _Found = self._found[find]
        return found


def _is_numeric(value: Any) -> bool:
    return arrays.is_array(value) or isinstance(value, (int, float, complex))


def _usual(bench: Bench, program: Program) -> tuple[Sizes, Program]:
    """The generator's own sizes, each halved while that saves much, until a trial is cheap."""
    sizes = dict(bench.generator.defaults)
    names = list(sizes)
    while names and (cost := Cost.of(program)).work > USUAL_WORK:
        name = max(names, key=sizes.__getitem__)
        if sizes[name] < (2 if cost.work > 4 * USUAL_WORK else 4) * _LEAST_USUAL:
            break
        halved = sizes | {name: sizes[name] // 2}
        try:
            smaller = bench.program(Trial(halved))
        except SkipError:
            smaller = program
        if smaller.obstacle is None and Cost.of(smaller).work <= 0.8 * cost.work:
            sizes, program = halved, smaller
        else:
            names.remove(name)
    return sizes, program
