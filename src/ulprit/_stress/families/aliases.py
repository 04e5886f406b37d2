"""An argument that is written is the very array of one that is read, as in a call that works in place."""

from collections.abc import Iterator

import numpy as np

from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, InvalidError, NamedEdit, Raising, Stage, Trial
from ulprit._values import editing
from ulprit._values.calls import Call, arrays_of


def _aliased(written: str, read: str) -> NamedEdit:
    def apply(call: Call, _: np.random.Generator) -> Call:
        target, source = (arrays_of(call)[name] for name in (written, read))
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise InvalidError("they differ in shape or dtype")
        return editing.replaced(call, {written: source})

    return NamedEdit(f"{read} given as {written} too", apply)


def _trials(scope: Scope) -> Iterator[Trial]:
    for written in (name for name in scope.arrays if name in scope.changed):
        yield from (
            scope.trial(_aliased(written, read)) for read in scope.arrays if read not in scope.changed
        )


FAMILIES = [Family("aliases", Stage.MEMORY, _trials, Raising.REFUSAL, tentative=True, default=False)]
