"""The op registry, with the names and meanings of vLLM's IR."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._registry import names, settings
from ulprit._registry.op import Op
from ulprit._registry.settings import Sizes

OPS: dict[str, Op] = {}


@overload
def register_op(
    native: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[object] | None = None,
    sizes: Iterable[Sizes] | None = None,
    contract: Contract | None = None,
    stress: Mapping[str, Any] | None = None,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
    diagnose: bool = True,
) -> Op: ...


@overload
def register_op(
    *,
    name: str | None = None,
    dtypes: Iterable[object] | None = None,
    sizes: Iterable[Sizes] | None = None,
    contract: Contract | None = None,
    stress: Mapping[str, Any] | None = None,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
    diagnose: bool = True,
) -> Callable[[Callable[..., Any]], Op]: ...


def register_op(
    native: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[object] | None = None,
    sizes: Iterable[Sizes] | None = None,
    contract: Contract | None = None,
    stress: Mapping[str, Any] | None = None,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
    diagnose: bool = True,
) -> Op | Callable[[Callable[..., Any]], Op]:
    """Make a plain PyTorch function an op, as its provider "native".

    Under pytest each provider is tested in each of `dtypes` (float16, bfloat16 and float32 by default),
    on the input generator's arguments in `sizes` (by default a few, chosen from its signature).
    `stress` holds the `domain`, `without`, `also`, `trials` and `seconds` that `--ulprit-stress` passes on.
    The other options are those of `check`.
    """

    def register(function: Callable[..., Any]) -> Op:
        if not callable(function):
            example = function if isinstance(function, str) else "my_op"
            raise UsageError(
                f"register_op takes the native function, not {function!r}. To name the op, write:\n\n"
                f"    @ulprit.register_op(name={example!r})"
            )
        chosen = getattr(function, "__name__", None) if name is None else name
        chosen = names.checked(chosen, '@ulprit.register_op(name="my_op")')
        op = Op(chosen, function, dtypes=dtypes, sizes=sizes, contract=contract, stress=stress)
        vars(op).update(settings.check_options(function, overwrites, check_dtype, resolution, diagnose))
        earlier = OPS.get(op.name)
        if earlier is not None and earlier._origin.clashes_with(op._origin):
            raise UsageError(
                f"The op {op.name!r} is already registered, at {earlier._origin.place}. Give this one "
                f"another name:\n\n    @ulprit.register_op(name={op.name + '_2'!r})"
            )
        OPS[op.name] = op
        return op

    return register if native is None else register(native)
