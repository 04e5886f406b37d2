"""Why an output can be called neither rounding nor a bug."""

from dataclasses import dataclass
from enum import Enum, auto


class DoubtKind(Enum):
    BLIND = auto()
    """The output is within its budget, but so would one be that ignores the inputs."""
    BLUNT = auto()
    """The output is within its budget, but the error that the caller asked about would be too."""
    FLOAT64 = auto()
    """The output is as precise as the truth."""
    ESTIMATED = auto()
    """The output narrowly misses a budget that rests on an op without a rule."""
    UNSTABLE = auto()
    """The output is outside its budget, but the reference as written is as far off."""
    RANGE = auto()
    """The output overflows where a stable algorithm in the working dtype may overflow too."""
    TIES = auto()
    """The output is outside its budget only where ties allow more outcomes than were tried."""
    UNFORESEEN = auto()
    """The output needs decisions that a stored budget does not hold."""


@dataclass(frozen=True)
class Doubt:
    kind: DoubtKind
    text: str
    """Whole sentences, for people. Code decides by `kind`."""


FLOAT64 = Doubt(
    DoubtKind.FLOAT64,
    "Float64 cannot be the truth for a float64 kernel. Check the kernel in a narrower dtype.",
)
UNSTABLE = Doubt(
    DoubtKind.UNSTABLE,
    "The reference, rounded just as its own dtypes allow, is as far off on these inputs: an intermediate "
    "overflows, underflows or cancels. Widen it there (.float()) to hold the kernel to the exact answer.",
)
UNFORESEEN = Doubt(
    DoubtKind.UNFORESEEN,
    "It differs only where a tie or a quantising step may go another way. A stored budget holds just the "
    "likeliest ways: judge it with ulprit.budget(...), which searches them, or choose inputs without ties.",
)
TIES = Doubt(
    DoubtKind.TIES,
    "It is outside the budget only where ties allow more outcomes than could be tried. Return the indices "
    "too, or choose inputs with fewer ties.",
)
UNEVEN = Doubt(
    DoubtKind.ESTIMATED,
    "Its errors differ too much from tile to tile to be judged in parts, and there is not enough memory to "
    "judge it whole. Use smaller inputs.",
)


def estimated(ops: list[str]) -> Doubt:
    return Doubt(
        DoubtKind.ESTIMATED, f"It is outside a budget that is only an estimate for {', '.join(ops)}."
    )


def blunt(reached: float, asked: float) -> Doubt:
    return Doubt(
        DoubtKind.BLUNT,
        f"It is within the budget, but so would be a relative error of up to {reached:.2g}, and "
        f"resolution={asked:g} asks for more. Use larger inputs, or a reference with wider intermediates.",
    )


def ill_conditioned(dtype: str) -> Doubt:
    return Doubt(
        DoubtKind.UNSTABLE,
        f"On these inputs, rounding to {dtype} can change the answer by all of "
        "itself, so it is not known whether "
        "that is what happened. Choose other inputs, or hold the kernel "
        "to the reference with Contract(strict=True).",
    )


def near_top(dtype: str) -> Doubt:
    return Doubt(
        DoubtKind.RANGE,
        f"Values are within a factor of 16 of {dtype}'s largest, where a "
        "partial sum that is stored in it may "
        "overflow before the answer does. Use smaller inputs, or forbid that with Contract(strict=True).",
    )
