"""NaN and infinity in memory that no result depends on, and NaN where the reference carries it."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from ulprit._aten.ops import Kind
from ulprit._errors import UnfollowableError
from ulprit._stress import fairness, liveness
from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.changes import size_of, varied
from ulprit._stress.families import integers
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Edit, Family, InvalidError, Raising, SkipError, Stage, Trial
from ulprit._values import editing
from ulprit._values.calls import Call

# NaN goes into this many arguments, one at a time.
_MOST_ARGUMENTS = 3


def _live(bench: Bench, call: Call) -> dict[str, np.typing.NDArray[np.bool_]]:
    try:
        return liveness.live_elements(bench.program_on(call))
    except UnfollowableError as error:
        raise InvalidError(str(error)) from error


def _free(bench: Bench, call: Call) -> list[str]:
    """The float arguments that nothing restricts."""
    conventions, domains = bench.standard.conventions, bench.generator.domains
    return [n for n in editing.float_arguments(call) if not (conventions.is_scratch(n) or n in domains)]


@dataclasses.dataclass(frozen=True)
class Garbage:
    bench: Bench
    value: float
    """A finite one counts in the argument's own size."""
    targets: tuple[str, ...]

    def __str__(self) -> str:
        what = "other numbers" if math.isfinite(self.value) else f"{self.value}".replace("nan", "NaN")
        return f"{what} in the elements of {' and '.join(self.targets)} that no result depends on"

    def __call__(self, call: Call, rng: np.random.Generator) -> Call:
        live, floats, made = _live(self.bench, call), editing.float_arguments(call), {}
        for name in self.targets:
            if name in live and not live[name].all():
                x = editing.values_of(floats[name])
                garbage = self.value * size_of(x) * rng.choice([-1, 1], x.shape)
                made[name] = editing.with_values(floats[name], np.where(live[name], x, garbage))
        if not made:
            raise InvalidError("every element is used")
        return editing.replaced(call, made)


def _ignores(scope: Scope, trial: Trial, base: Trial) -> bool:
    """Whether the reference's outputs stay. A weight of zero, for one, does not stop a NaN."""
    try:
        dirty, clean = (scope.bench.program(t) for t in (trial, base))
    except SkipError:
        return False
    outputs = sum(result.path is not None and result.source is not None for result in clean.results)
    same = all(map(torch.equal, dirty.truth[:outputs], clean.truth[:outputs]))
    return dirty.obstacle is None and same


def _bases(scope: Scope) -> Iterator[tuple[Edit, ...]]:
    """The generator's own input, and for one whose sequences are all full, shorter ones."""
    yield ()
    if "integers" in scope.families:
        for argument in scope.once(integers.whole_arguments):
            if argument.uses.compared or argument.uses.escapes:
                yield from ((edit,) for edit in itertools.islice(integers.renumberings(argument), 1))


def _unused_memory(scope: Scope) -> Iterator[Trial]:
    bench, done = scope.bench, set[str]()
    for edits in _bases(scope):
        try:
            call = scope.generator.make(base := scope.trial(*edits))
            live = _live(bench, call)
        except SkipError:
            continue
        for name in _free(bench, call):
            if name in done or name not in live or live[name].all():
                continue
            done.add(name)
            for value in (math.nan, math.inf, 100.0):
                trial = scope.trial(*edits, Garbage(bench, value, (name,)), holds_nan=True)
                if math.isfinite(value) or _ignores(scope, trial, base):
                    yield trial
                    if math.isinf(value):
                        break


def _is_the_kernels_own(bench: Bench, failure: Outcome) -> str | None:
    """An argument that the reference never touches may hold something that was worked out for the kernel."""
    *edits, garbage = failure.trial.edits
    assert isinstance(garbage, Garbage)
    program, name = bench.program(failure.trial.plain), garbage.targets[0]
    slot = program.arguments[name].slot
    if any(ref.slot is slot for node in program.nodes for ref in (*node.inputs, *node.outputs)):
        return None
    finite = dataclasses.replace(failure.trial, edits=(*edits, dataclasses.replace(garbage, value=100.0)))
    return None if bench.passes(finite) else f"the kernel takes its own data from {name}"


@dataclasses.dataclass(frozen=True)
class OneNaN:
    bench: Bench
    name: str

    def __str__(self) -> str:
        return f"one NaN in {self.name}"

    def __call__(self, call: Call, rng: np.random.Generator) -> Call:
        array = editing.float_arguments(call)[self.name]
        x = editing.values_of(array)
        places = np.flatnonzero(_live(self.bench, call).get(self.name, []))
        if not len(places):
            raise InvalidError("no element is known to be used")
        x.flat[rng.choice(places)] = math.nan
        return editing.replaced(call, {self.name: editing.with_values(array, x)})


def _live_nans(scope: Scope) -> Iterator[Trial]:
    # No rank is defined for NaN.
    if not any(node.kind is Kind.SELECT for node in scope.program.nodes):
        names = [name for name in varied(scope) if name in _free(scope.bench, scope.call)]
        yield from (
            scope.trial(OneNaN(scope.bench, name), holds_nan=True) for name in names[:_MOST_ARGUMENTS]
        )


def _shows_the_nan(bench: Bench, failure: Outcome) -> str | None:
    """How far a NaN spreads depends on the algorithm. It is a fault only to hide it altogether."""
    if not failure.judgement.assessments or failure.report.diagnoses:
        return None
    if not any(map(fairness.has_nan, bench.program(failure.trial, failure.call).truth)):
        return "the reference does not carry the NaN"
    shown = any(not np.isfinite(one.got.values()).all() for one in failure.judgement.assessments)
    return "the NaN spreads otherwise, but shows" if shown else None


FAMILIES = [
    Family(
        "unused-memory",
        Stage.MILD,
        _unused_memory,
        Raising.REFUSAL_IF_MEANT,
        tentative=True,
        excuse=_is_the_kernels_own,
    ),
    Family("nans", Stage.LAST, _live_nans, Raising.REFUSAL, tentative=True, excuse=_shows_the_nan),
]
