"""The records of a search: a family of inputs, one input, and the edits that make it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ulprit._results.report import Diagnosis
from ulprit._values.calls import Call

if TYPE_CHECKING:
    from ulprit._stress.bench import Bench, Outcome
    from ulprit._stress.scope import Scope

Sizes = dict[str, int]
Function = Callable[..., Any]


class SkipError(Exception):
    """This input cannot be judged. The message says why."""


class InvalidError(SkipError):
    """It is no input of this function, so the search has lost nothing."""


class RefusedError(SkipError):
    """The kernel raises, which gives no wrong number."""


class Stage(IntEnum):
    """The order of a search. Mild inputs come first, since their failures are the clearest."""

    STATE = auto()
    """Before all else, or a kernel that remembers would seem to fail on whatever comes next."""
    MEMORY = auto()
    SHAPES = auto()
    ARGUMENTS = auto()
    MILD = auto()
    HARSH = auto()
    EXTREME = auto()
    FEW = auto()
    """A failure on a few elements says little about its cause."""
    LONG = auto()
    LAST = auto()


class Raising(Enum):
    """What it means if the kernel raises on an input that the reference takes."""

    BUG = auto()
    REFUSAL_IF_MEANT = auto()
    """An assertion or a ValueError states a precondition, and any other error is an accident."""
    REFUSAL = auto()


@dataclass(frozen=True)
class Family:
    name: str
    stage: Stage
    trials: "Callable[[Scope], Iterable[Trial]]"
    """Each is run before the next is asked for, unless it names a later stage."""
    raising: Raising = Raising.BUG
    tentative: bool = False
    """Its inputs are proposals, and those that the reference does not define are dropped unmentioned."""
    default: bool = True
    excuse: "Callable[[Bench, Outcome], str | None] | None" = None
    """Says why a failure cannot be held against the kernel, if it cannot."""
    shrink: "Callable[[Bench, Outcome], Outcome] | None" = None
    """Makes a failure smaller, before its sizes are."""
    cliff: "Callable[[Bench, Outcome, Outcome], str | None] | None" = None
    """Says where the kernel starts to fail, from the first failure and the smallest."""
    cause: "Callable[[Outcome], Diagnosis | None] | None" = None
    """For a family whose own trials are the experiment that shows it."""


ORDINARY = Family("ordinary", Stage.STATE, lambda _: ())


class Edit(Protocol):
    """A change to the generator's arguments. It works at any sizes, or raises `SkipError`."""

    def __call__(self, call: Call, rng: np.random.Generator, /) -> Call: ...


@dataclass(frozen=True)
class NamedEdit:
    text: str
    apply: Edit

    def __call__(self, call: Call, rng: np.random.Generator) -> Call:
        return self.apply(call, rng)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Wrapper:
    """Puts `function(kernel, *extra)` in the kernel's place. Its source goes into a regression test."""

    text: str
    function: Callable[..., Function]
    extra: tuple[Any, ...] | Callable[[Sizes], tuple[Any, ...]]
    reference_too: bool = False

    def extra_for(self, sizes: Sizes) -> tuple[Any, ...]:
        return self.extra if isinstance(self.extra, tuple) else self.extra(sizes)

    def __str__(self) -> str:
        return self.text


class Setting(Protocol):
    """Other values for the parameters of modules, for as long as a trial runs."""

    def applied(self) -> AbstractContextManager[None]: ...

    def values(self) -> dict[str, Any]:
        """By the expressions that reach the parameters from `kernel`, `reference` and `args`."""


@dataclass(frozen=True, eq=False)
class Trial:
    sizes: Sizes
    edits: tuple[Edit, ...] = ()
    draw: int = 0
    """Which of the generator's draws it starts from."""
    wrapper: Wrapper | None = None
    setting: Setting | None = None
    stage: Stage | None = None
    """If it comes later than its family does."""
    same_answer: bool = False
    """It has the values of the plain trial, whose budget therefore serves for a pass."""
    calls: int = 1
    """How often the kernel is called and judged."""
    holds_nan: bool = False
    """NaN was put in, so NaN in the answer does not mean that the reference is undefined."""
    family: Family = ORDINARY

    def resized(self, **sizes: int) -> "Trial":
        return replace(self, sizes=self.sizes | sizes)

    @property
    def plain(self) -> "Trial":
        """The generator's own input at these sizes."""
        return Trial(self.sizes, draw=self.draw, family=self.family)

    @property
    def changes(self) -> list[str]:
        return [str(part) for part in (*self.edits, self.setting, self.wrapper) if part is not None]

    def __str__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.sizes.items()]
        parts += [f"draw {self.draw + 1}"] * bool(self.draw) + self.changes
        return ", ".join(parts) or "the generator's own input"
