"""`check` and `budget`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ulprit import _contract
from ulprit._budget import Budget
from ulprit._budget.running import run_kernel
from ulprit._check.gradients import with_gradients
from ulprit._contract import Contract
from ulprit._diagnosis import diagnosed
from ulprit._error_model.program import Program
from ulprit._errors import UsageError
from ulprit._results.report import Report, deliver
from ulprit._values.calls import Inputs


def require_callable(**functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise UsageError(f"{role} must be a function or a module, not {type(function).__name__}.")


def require_seed(seed: object) -> None:
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}.")


def budget(
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    contract: Contract | None = None,
    seed: int = 0,
    gradients: bool = False,
) -> Budget:
    """Derive how far an honest kernel can be from each element of `reference(*args, **kwargs)`."""
    require_callable(reference=reference)
    require_seed(seed)
    function = with_gradients(reference, seed, "reference") if gradients else reference
    derived = Budget._derive(Program(function, Inputs(args, kwargs), _contract.resolve(contract), seed))
    derived._gradients = seed if gradients else None
    return derived


def check_against(kernel: Callable[..., Any], budget: Budget) -> Report:
    """Run the kernel on copies of the budget's arguments, and judge it. Raises for no verdict."""
    function = kernel if budget._gradients is None else with_gradients(kernel, budget._gradients, "kernel")
    return diagnosed(function, budget, run_kernel(function, budget))


def check(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    contract: Contract | None = None,
    seed: int = 0,
    gradients: bool = False,
    raise_exception: bool = True,
) -> Report:
    """Say whether `kernel` differs from the exact value of `reference` by more than rounding.

    The reference is plain PyTorch code; the kernel is a black box. Both get copies of the arguments.
    With `gradients`, the gradients for a random cotangent are judged too. Unless the verdict is
    "rounding", raises `CheckError`, or with `raise_exception=False` returns the report all the same.
    """
    __tracebackhide__ = True
    require_callable(kernel=kernel)
    derived = budget(reference, args, kwargs, contract=contract, seed=seed, gradients=gradients)
    return deliver(check_against(kernel, derived), raise_exception)
