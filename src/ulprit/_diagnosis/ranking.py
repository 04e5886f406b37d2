"""The order of the experiments: those that leave the least room for doubt come first."""

from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._results.report import Diagnosis


class Rank(IntEnum):
    # These predict the kernel's output, by a replay of the reference with one fault put in. They need no
    # kernel. They compete by how well they fit, and their order only says who is tried first.
    SLIP = auto()
    """A named slip. There are few, and they have the most to say."""
    EDIT = auto()
    """A range limited, elements reordered or an op left out: no parameter is free."""
    FITTED = auto()
    """A factor or a constant is fitted to the output, so it must fit better to win."""
    ROUNDING = auto()
    """One value rounded in another way. There are many, and each costs a replay."""

    # These run the kernel on other inputs, and infer. The first that finds something decides.
    STRIDES = auto()
    """The same values in other memory pass, which nothing but the layout can explain."""
    SPECIAL = auto()
    """It passes without its special values. Scaling would remove some of those too, so this comes first."""
    OFFSET = auto()
    """It passes without an offset that the answer does not depend on. Scaling can hide such an offset."""
    RANGE = auto()
    """It passes on the inputs times a power of two, which changes no bit of precision."""
    EMPTY = auto()
    """It fails only on empty rows, and no scaling has helped."""
    FACTORS = auto()
    """A factor for each row or column fits. So it does when a row's statistic is wrong for a reason above."""
    MISPLACED = auto()
    """It reads a part of an input for other outputs. It then ignores it too, so this comes first."""
    TERM = auto()
    """It ignores an input all along an axis, which is more than a region."""
    DEPENDENCY = auto()
    """It ignores a part of an input."""
    REGION = auto()
    """The bad elements keep their places whatever the values."""
    PERMUTED = auto()
    """It takes one slice of an input for another. That takes a long search, so it comes late."""
    ORDER = auto()
    """Its errors are as random as rounding, and change with the order of a sum's terms."""
    LEAK = auto()
    """An input moves outputs that do not depend on it. A shared maximum does that too, but faintly."""
    SUM_NOISE = auto()
    """Its errors are as random as rounding, and of a size that only a narrow sum gives."""
    SMALL_ANSWER = auto()
    """Its errors matter only where the answer is small. So do some of every rank above."""
    VALUE_NOISE = auto()
    """Its errors are as random as rounding, and no sum makes them. Nor does one make a cancellation's."""
    SMOOTH = auto()
    """Its errors follow the inputs smoothly, so it computes another function of them."""

    @property
    def infers(self) -> bool:
        return self >= Rank.STRIDES

    @property
    def needs_kernel(self) -> bool:
        return self.infers and self is not Rank.FACTORS


class Experiment(NamedTuple):
    rank: Rank
    run: Callable[[FailedOutput], Iterable[Hypothesis | Diagnosis]]
    """Yields predictions of the output, to be put to the test, or a diagnosis that it has shown."""
