"""What an honest kernel may do beyond the default."""

from dataclasses import dataclass, fields

from ulprit import formats
from ulprit._errors import UsageError


@dataclass(frozen=True, kw_only=True, repr=False)
class Contract:
    """Widens the default contract on purpose and by name.

    By default a kernel may round each intermediate to the dtype that it has in the reference, add in any
    order in float32, round the operands of a matrix product to the inputs' dtype, be a few ULPs off in
    float32 library functions, and use the textbook formula of a fused op.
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

    def __post_init__(self) -> None:
        accumulator = formats.get(self.accumulator)
        if not accumulator.is_float or not accumulator.signed:
            raise UsageError(f"An accumulator is a signed float format, not {accumulator}.")
        object.__setattr__(self, "accumulator", accumulator.name)
        for option in fields(self)[1:]:
            if not isinstance(getattr(self, option.name), bool):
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
