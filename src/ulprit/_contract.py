"""What an honest kernel may do beyond the default."""

from dataclasses import dataclass, fields

from ulprit import formats
from ulprit._errors import UsageError

# 1,024 times float32's smallest normal value: x * sigmoid(x) is 2^-121 where exp(-x) overflows.
NEAR_BOTTOM = 2.0**-116


def _float_format(role: str, given: object) -> str:
    format = formats.get(given)
    if not format.is_float or not format.signed:
        raise UsageError(f"{role} is a signed float format, not {format}.")
    return format.name


@dataclass(frozen=True, kw_only=True, repr=False)
class Contract:
    """Widens the default contract on purpose and by name.

    By default a kernel may round each intermediate to the dtype that it has in the reference, add in any
    order in float32, round the operands of a matrix product to the inputs' dtype, be a few ULPs off in
    float32 library functions, and use the textbook formula of a fused op. It may also use another stable
    algorithm that keeps its values in the working dtype, unless the contract is `strict`.
    """

    accumulator: str = "float32"
    """The narrowest format of a running sum. A dtype is taken too, and stored as its name."""
    tf32: bool = False
    """The operands of float32 matrix products and convolutions may be cut to TF32's 11 bits."""
    flush_subnormals: bool = False
    """Any subnormal input, intermediate or result may become zero."""
    stochastic_rounding: bool = False
    """A value may be rounded to either neighbour, without bias."""
    tensor_cores: bool = False
    """Matrix products may truncate their running sums: to 24 bits, and to 14 for fp8 operands."""

    strict: bool = False
    """Only the first level counts as rounding: the errors of the reference as it is written."""
    working_dtype: str | None = None
    """The format in which the kernel keeps its values; by default the narrowest float of 16 bits or more
    among the inputs and outputs. A dtype is taken too, and stored as its name."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "accumulator", _float_format("An accumulator", self.accumulator))
        if self.working_dtype is not None:
            object.__setattr__(self, "working_dtype", _float_format("working_dtype", self.working_dtype))
        for option in fields(self):
            if option.type is bool and not isinstance(getattr(self, option.name), bool):
                raise UsageError(f"{option.name} is True or False, not {getattr(self, option.name)!r}.")

    def __repr__(self) -> str:
        changed = [f for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Contract({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"


def resolve(contract: object) -> Contract:
    if contract is None:
        return Contract()
    if not isinstance(contract, Contract):
        raise UsageError(f"contract must be a ulprit.Contract or None, not {contract!r}.")
    return contract
