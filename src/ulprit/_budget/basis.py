"""What the oracle knows of a reference on given inputs. It is derived from a program, or read from a file."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ulprit._budget.allowance import Allowance
from ulprit._budget.doubts import Doubt
from ulprit._budget.expected import Expected
from ulprit._budget.resemblance import WorkingBudget, noise_share
from ulprit._budget.stages import AllowanceStages, Measured, Stages
from ulprit._contract import Contract
from ulprit._results.verdict import Level, Verdict
from ulprit._values.arrays import Array

Mask = NDArray[np.bool_]
# Where this many roundings are independent, a factor is seen once it is most of the error: at twice the noise
# before the last rounding. The first level's resolution is 0.27 of the whole standard error.
_MANY, _ALONE = 32, 2 / 0.27


class OwnRun(NamedTuple):
    """How one output of the reference's own run, in its real dtypes, fares against the budget."""

    verdict: Verdict
    outside: int


class Bluntness(NamedTuple):
    """What the second level takes from the resolution of the first, as relative errors."""

    chance: float = 0.0
    """A factor this near 1 can come from roundings that many elements share."""
    roundings: int = 0
    """How many of those there are, at least."""
    drift: float = 0.0
    """And this one from tensor cores."""

    def resolution(self, first: Allowance) -> float | None:
        if (sharpest := first.resolution) is None:
            return None
        alone = _ALONE * sharpest * noise_share(first) if self.roundings >= _MANY else self.chance
        return max(sharpest, min(self.chance, alone)) + self.drift


class Decided(NamedTuple):
    """A reference with its decisions taken in one of the ways that are open to an honest kernel."""

    basis: "Basis"
    level: Level
    """The first level whose errors can take them so."""
    unsettled: list[Mask]
    """For each output, the elements that a way which was not tried may explain."""
    searched: bool = True
    """False for one that was chosen before the outputs were known."""


class Basis(Protocol):
    """The lists have one item for each numeric output. With an `obstacle`, only `expected` is of use."""

    contract: Contract
    expected: list[Expected]
    obstacle: str | None
    """Why the reference cannot be followed. It completes "The reference"."""

    @property
    def as_written(self) -> AllowanceStages: ...

    @property
    def working(self) -> Stages[WorkingBudget] | None:
        """None where only the first level applies."""

    @property
    def bluntness(self) -> Bluntness: ...

    @property
    def own_runs(self) -> list[OwnRun]: ...

    @property
    def blind_spots(self) -> list[Doubt | None]: ...

    @property
    def estimated_ops(self) -> list[str]:
        """The ops that have no rule."""

    def unstable_elements(self, index: int, allowance: Allowance) -> Mask | None:
        """Where the reference, rounded as written, is outside the budget. None if it passes."""

    def require_visible_work(self) -> None:
        """Raises `UnfollowableError` if the reference does work that its recording lacks."""

    def readings(self, gots: list[Array]) -> Iterator[Decided]:
        """Those that fit these outputs, the best first. None where the budget mixes all outcomes."""

    def has_narrowed_scale(self, index: int, first: Measured, got: Array, exact: list[int]) -> bool:
        """Whether these codes are those of a narrower scale than the one among the `exact` outputs."""

    def foreseen(self) -> Iterator[Decided]:
        """The likeliest readings, for a file to hold in place of the search."""
