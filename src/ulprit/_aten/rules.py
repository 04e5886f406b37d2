"""The record that says all that is known of an ATen op, and the table that holds one for each op.

Schemas and tags do not say how an op rounds, so the records in `table` do. An op that has no kind is opened
into its formula, or into PyTorch's own decomposition (see `fused`), or else is OPAQUE.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

Arguments = dict[str, Any]
"""An op's arguments, by the names in its schema."""
Formula = Callable[[Arguments], Any]
"""Gives an op's result, or a tuple of them, from float32 arguments, or raises NotImplementedError."""
Axes = dict[str, tuple[int | None, ...]]
"""For each argument that can be cut, the axis of the result that each of its own axes follows, or None."""

# The releases that have every op in the table. Older ones lack some, and later ones may drop some.
_COMPLETE = re.compile(r"2\.13\.\d+(\+.*)?")


class Kind(Enum):
    MOVE = auto()  # copies values
    CAST = auto()
    BITS = auto()  # reads a storage as another dtype
    EMPTY = auto()  # gives memory that was never written
    ESCAPE = auto()  # hands a value to Python
    ARITHMETIC = auto()  # correctly rounded
    LIBRARY = auto()  # a few ULPs off in float32
    KINK = auto()  # continuous, but flat on one side
    JUMP = auto()  # a small change of input can change the result by a whole step
    SELECT = auto()  # picks elements by rank, and gives their indices
    SUM = auto()
    SCAN = auto()
    PRODUCT = auto()
    MATMUL = auto()
    LINEAR = auto()  # other sums, linear in each float argument
    FFT = auto()
    OPAQUE = auto()


class Draw(Enum):
    """What a random op can give."""

    INTEGER = auto()
    UNIFORM = auto()
    REAL = auto()
    POSITIVE = auto()
    EXPONENTIAL = auto()
    SHARE = auto()  # above 0, and at most 1
    COUNT = auto()  # from 0 up
    TRIALS = auto()  # from 1 up
    BIT = auto()
    CATEGORY = auto()


class Ambiguity(NamedTuple):
    """Which parts of a factorisation may be chosen otherwise."""

    columns: int | None = None
    """The result whose columns may each be turned by a sign or a phase."""
    rows: int | None = None
    """The result whose rows then turn back."""
    order: bool = False
    """Whether the results may come in any order along their last axis."""


class Ranking(NamedTuple):
    """How a selection picks its winners."""

    dim: int | None
    """None for among all elements."""
    largest: bool
    ordered: bool = True
    """Whether the winners must come by rank."""
    nan_wins: bool = False
    """Otherwise NaN counts as the largest value."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """One op and its in-place form. In `table`, `name` may list several ops that are alike in every field."""

    name: str
    kind: Kind | None = None
    _: dataclasses.KW_ONLY

    # How it is recorded.
    refine: Callable[[Arguments], Kind | None] | None = None
    """Gives another kind for some arguments."""
    complex_kind: Kind | None = None
    """Its kind on complex input, if that is another."""
    formula: Formula | None = None
    opens: Callable[[Arguments], bool] | None = None
    """Whether these arguments need the formula; all do by default."""
    stored: bool = False
    """Its formula takes the arguments in their own dtypes, and widens them itself."""
    result_dtype: Callable[[Arguments], torch.dtype] | None = None
    """With this, the formula also stands in for the op where the host has no kernel."""
    device_only: str | None = None
    """For an op that only a device has: why it cannot be followed, where no formula applies."""
    defaults: Callable[[Arguments], Arguments] | None = None
    """The defaults that depend on the dtype, spelled out so that float64 keeps them."""
    of_the_format: bool = False
    """It speaks of the format itself, so float64 would give another answer."""
    shaped_by_data: bool = False
    """The shape of its result depends on the values."""
    takes_masks: bool = False
    """The same, if one of its indices is a boolean mask."""
    lifts: bool = False
    """It brings in a tensor that was made from Python numbers."""
    stand_in: Callable[..., Any] | None = None
    """What a recording runs in its place."""

    # What it reads, writes and gives, where its schema does not say.
    changes: Callable[[Arguments], dict[str, bool]] | None = None
    """For the arguments that its schema is wrong about: whether each is changed."""
    overwrites: bool = False
    """In place, it does not read the tensor that it writes."""
    shape_only: bool = False
    """It takes only the shape of its tensor."""
    defined: int | None = None
    """How many of its results have defined values; the rest is workspace."""
    idle: bool = False
    """It hands on memory, or fills it with bits that mean nothing yet."""
    detaches: bool = False
    reaches_out: bool = False
    """It reaches beyond its arguments, so a recording from a file may not have it run."""
    shy_argument: int | None = None
    """Under any dispatch mode, PyTorch takes this argument's gradient by another formula, with other bits."""
    axes: Callable[[Arguments, int], Axes] | None = None
    """How it can be cut into parts that stand alone, given its result's rank."""
    along_dim: bool = False
    """It works along its `dim`, and apart on each place of the other axes, as all sums and scans do."""
    trailing: Callable[[Arguments], int] | None = None
    """It works on so many last axes, and apart on each place of the others."""
    gathers: str | None = None
    """The argument of which it copies only the elements that its indices name."""
    item: str | None = None
    """For a foreach op: the op on each item, if that has another name."""
    known_as: str | None = None
    """The name that users call it by, if that is another."""

    # What it computes.
    loop: Callable[[Arguments], Any] | None = None
    """Each element of its result, by what a `Term` offers. The native core can then chain it with others."""
    cast: bool = False
    constant: bool = False
    """It gives one value in every element."""
    duplicates: bool = False
    compares: bool = False
    """It tells Python whether two tensors agree."""
    power: bool = False
    addition: bool = False
    """It adds or subtracts two operands."""
    subtracts: bool = False
    """It takes `other` from `self`."""
    scales: bool = False
    """It multiplies or divides `self` by `other`."""
    divides: bool = False
    product: bool = False
    """It sums products of two operands: a matrix product or a convolution."""
    convolution: bool = False
    reduces: bool = False
    """Each element of its input is a term of one result."""
    mean: bool = False
    window_mean: bool = False
    """It is average pooling, or its backward pass."""
    maximum: bool = False
    """It finds the largest element, as a softmax does first."""
    exponential: bool = False
    softmax: bool = False
    bounded: bool = False
    """It is a function whose results lie within +-2, which kernels store or tabulate in few bits."""
    periodic: bool = False
    logarithmic: bool = False
    """It gives the logarithm of a softmax."""
    layer_norm: bool = False
    attention: bool = False
    clamps: bool = False
    """It bounds `self` by its other operands."""
    saturates: bool = False
    """It can bound both sides, as a quantiser does before it casts."""
    rounds_to_nearest: bool = False
    ranking: Callable[[Arguments], Ranking] | None = None
    staircase: Callable[[Arguments], bool] | None = None
    """Whether its result goes one way in steps as `self` grows, and is flat between them."""
    masks_region: bool = False
    """It blanks a part of `self`."""
    fills: bool = False
    """It can bring in a constant that is meant to be huge, such as a mask's filling."""
    elementwise: bool = False
    """Each result comes from the elements in its own place, though PyTorch may not tag it as pointwise."""
    by_frequency: bool = False
    """It selects by how often a value occurs, and not by rank."""
    vector_index: bool = False
    """Its index is a vector, whatever `dim` is."""
    table_gradient: bool = False
    """It gathers the gradient of an embedding table."""
    optimizer: bool = False
    """It makes a whole step for each tensor of its lists."""
    loss_scaler: bool = False
    """It looks for the gradients' overflows, so that the step can be skipped."""
    draw: Draw | None = None
    given_draws: Callable[[Arguments, list[torch.Tensor]], list[torch.Tensor]] | None = None
    """For a random op that also gives its draws: its exact results, from its arguments and its results."""

    # How it errs.
    sensitive: bool = False
    """It is computed through an exponential or a series, which costs an ULP of the argument."""
    absolute_error: float = 0.0
    """The error of its usual approximation, which shows once 1 is added to the result."""
    power_of_two: Callable[[Arguments], bool] | None = None
    """Whether it gives 2^x, which is exact for whole x."""
    ambiguous: Ambiguity | None = None
    """Its results are defined only up to a sign, a phase or an order."""
    no_truth: Callable[[Arguments], str | None] | None = None
    """Says why float64 is no guide for these arguments, if it is none."""
    rough_statistics: bool = False
    """In 16 bits, the float32 results that it keeps for its backward op are only as precise as its first."""
    found_again: bool = False
    """It is a part of `x == x.amax()`, by which a backward pass finds an extreme element again."""
    across_batch: bool = False
    """It sums over the batch, so a partial sum may be far larger than the result."""

    # What it does to zeros, infinities and NaN.
    replaces: bool = False
    """It chooses other values in place of some, which makes any special value there harmless."""
    absorbs: bool = False
    """It gives a meaning to an exact infinity or NaN, such as log(0) in a mask."""
    grows: bool = False
    """An infinity from it is an overflow and no pole, even where float64 overflows too."""
    tail: bool = False
    """Its small results are the tail of a distribution or a gate, which is meant to vanish."""
    keeps_tails: bool = False
    """It is not pointwise, but a tail stays a tail in its result."""
    update: bool = False
    """It can apply an update to a running sum or a weight."""

    @property
    def backward(self) -> bool:
        return "backward" in self.name

    def classify(self, arguments: Arguments, complex_input: bool = False) -> Kind | None:
        refined = self.refine(arguments) if self.refine else None
        return refined or (self.complex_kind if complex_input else None) or self.kind


def widened(value: Any) -> Any:
    """A float tensor or dtype of under 32 bits as float32, and anything else as it is."""
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if (
        not isinstance(dtype, torch.dtype)
        or not is_real(dtype)
        or dtype.itemsize >= 4 * (1 + dtype.is_complex)
    ):
        return value
    target = torch.complex64 if dtype.is_complex else torch.float32
    return value.to(target) if isinstance(value, torch.Tensor) else target


@functools.cache
def is_real(dtype: torch.dtype) -> bool:
    """Whether values of this dtype get a float64 shadow. Packed fp4 has no arithmetic, so it stays bytes."""
    return dtype.is_complex or (dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2)


def _exists(name: str) -> bool:
    """Some ops have only an in-place form."""
    return any(torch._C._jit_get_schemas_for_operator(f"aten::{name}{end}") for end in ("", "_"))


class RuleTable:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[str, Rule] = {}
        complete = _COMPLETE.fullmatch(torch.__version__) is not None
        for rule in rules:
            for name in rule.name.split():
                if name in self._rules:
                    raise ValueError(f"The op {name} has two rules. Put all its facts in one.")
                if name != base_name(name):
                    raise ValueError(f"The op {name} shares the rule of {base_name(name)}. Use that name.")
                if complete and not _exists(name):
                    raise ValueError(f"There is a rule for {name}, but ATen has no such op.")
                self._rules[name] = dataclasses.replace(rule, name=name)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())

    def get(self, name: str) -> Rule | None:
        return self._rules.get(name)


def base_name(name: str) -> str:
    """The name that an op shares with its in-place form."""
    return name if name.endswith("__") else name.removesuffix("_")
