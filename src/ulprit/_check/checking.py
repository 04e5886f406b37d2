"""`check` and `budget`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ulprit import _contract, _diagnosis
from ulprit._budget import Budget, conventions
from ulprit._budget.conventions import Conventions
from ulprit._budget.derivation import derive
from ulprit._budget.oracle import Oracle
from ulprit._budget.running import report_of_death, run_kernel
from ulprit._check import saved_inputs
from ulprit._check.gradients import with_gradients
from ulprit._contract import Contract
from ulprit._error_model.program import Program
from ulprit._errors import DeviceDiedError, UsageError
from ulprit._results.report import Report, deliver
from ulprit._values.calls import Call, as_call
from ulprit._values.copies import Inputs

Function = Callable[..., Any]


def require_callable(**functions: object) -> None:
    for role, function in functions.items():
        if not callable(function):
            raise UsageError(f"{role} must be a function or a module, not {type(function).__name__}.")


def require_seed(seed: object) -> None:
    if not isinstance(seed, int) or seed < 0:
        raise UsageError(f"seed must be a whole number from 0 up, not {seed!r}.")


@dataclass(frozen=True)
class Standard:
    """All that kernels are held to, on any inputs."""

    reference: Function
    contract: Contract
    conventions: Conventions
    seed: int = 0
    gradients: bool = False

    @classmethod
    def of(
        cls,
        reference: Function,
        call: Call,
        *,
        kernel: Function | None = None,
        contract: object = None,
        seed: int = 0,
        gradients: bool = False,
        **options: Any,
    ) -> "Standard":
        """From a user's options, which it checks. `options` are those of the calling convention."""
        require_callable(reference=reference)
        require_seed(seed)
        stated = conventions.resolve([reference] if kernel is None else [reference, kernel], call, **options)
        return cls(reference, _contract.resolve(contract), stated, seed, gradients)

    def judged_form(self, function: Function, role: str = "kernel") -> Function:
        """The function as it is run: with `gradients`, it gives those too."""
        return with_gradients(function, self.seed, role, self.reference) if self.gradients else function

    def program(self, call: Call, seed: int | None = None) -> Program:
        reference = self.judged_form(self.reference, "reference")
        seed = self.seed if seed is None else seed
        return Program(reference, Inputs(*call), self.contract, seed, self.conventions.is_scratch)

    def oracle(self, call: Call) -> Oracle:
        return derive(self.program(call), self.conventions)

    def check(self, kernel: Function, oracle: Oracle, diagnose: bool = True) -> Report:
        """Run the kernel on copies of the oracle's arguments, and judge it. Raises for no verdict."""
        function = self.judged_form(kernel)
        try:
            judgement = run_kernel(function, oracle)
        except DeviceDiedError as error:
            return report_of_death(error)
        return _diagnosis.diagnosed(function, oracle, judgement) if diagnose else judgement.report


def budget(
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    contract: Contract | None = None,
    seed: int = 0,
    gradients: bool = False,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
) -> Budget:
    """Derive how far an honest kernel can be from each element of `reference(*args, **kwargs)`."""
    call, options = as_call(args, kwargs), {"contract": contract, "seed": seed, "gradients": gradients}
    stated = {"overwrites": overwrites, "check_dtype": check_dtype, "resolution": resolution}
    standard = Standard.of(reference, call, **options, **stated)  # type: ignore[arg-type]
    program = standard.program(call)
    inputs = functools.partial(saved_inputs.of, program, reference, seed if gradients else None)
    return Budget(derive(program, standard.conventions), inputs)


def check(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    contract: Contract | None = None,
    seed: int = 0,
    gradients: bool = False,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
    diagnose: bool = True,
    raise_exception: bool = True,
) -> Report:
    """Say whether `kernel` differs from the exact value of `reference` by more than rounding.

    The reference is plain PyTorch code; the kernel is a black box. Both get copies of the arguments.
    With `gradients`, the gradients for a random cotangent are judged too, a module's parameters' among them.
    `overwrites` names the arguments that either side may use as scratch. Without `check_dtype`, an output
    may have another dtype than the reference's. A pass that could not have seen the relative error
    `resolution` is inconclusive. Without `diagnose`, a bug comes sooner, and without a cause.

    Unless the verdict is "rounding", raises `CheckError`, or with `raise_exception=False` returns the
    report all the same.
    """
    __tracebackhide__ = True
    require_callable(kernel=kernel)
    conventions.require_flag("diagnose", diagnose)
    call = as_call(args, kwargs)
    standard = Standard.of(
        reference,
        call,
        kernel=kernel,
        contract=contract,
        seed=seed,
        gradients=gradients,
        overwrites=overwrites,
        check_dtype=check_dtype,
        resolution=resolution,
    )
    return deliver(standard.check(kernel, standard.oracle(call), diagnose), raise_exception)
