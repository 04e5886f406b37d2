"""An op's inputs at one size, with the budget that its providers share."""

import functools
from collections.abc import Callable
from typing import Any

from ulprit._budget.oracle import Oracle
from ulprit._check import Standard
from ulprit._errors import DeclinedError
from ulprit._plugin.inputs import OpInputs, Size
from ulprit._values import arrays, trees
from ulprit._values.arrays import same_bits
from ulprit._values.calls import arrays_of
from ulprit._values.copies import Inputs as Arguments


def run_on_copies(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """The function's result, and the arguments that it changed, by name."""
    call = Arguments(args).call
    result, before = function(*call[0]), arrays_of((args, {}))
    return result, {name: now for name, now in arrays_of(call).items() if not same_bits(now, before[name])}


class Trial:
    def __init__(self, inputs: OpInputs, size: Size) -> None:
        self.inputs, self.size = inputs, size
        self.args = inputs.generate(size.values)

    @functools.cached_property
    def standard(self) -> Standard:
        inputs = self.inputs
        return Standard.of(inputs.native, (self.args, {}), contract=inputs.contract, seed=inputs.seed)

    @functools.cached_property
    def oracle(self) -> Oracle:
        return self.standard.oracle((self.args, {}))

    @functools.cached_property
    def native_run(self) -> tuple[Any, dict[str, Any]]:
        return run_on_copies(self.inputs.native, self.args)


def as_kernel(op: Any, impl: Any, trial: Trial) -> Callable[..., Any]:
    """The provider, made to decline what it does not support, and to overwrite only copies of what it may."""
    spare: set[str] = set()
    if getattr(impl, "inplace", False):
        allowed = getattr(op, "activation_indices", range(len(trial.args)))
        names = (trees.label("argument", path) for path, _ in trees.leaves(trial.args) if path[0] in allowed)
        spare = set(names) - set(trial.native_run[1])

    def kernel(*args: Any) -> Any:
        if not impl.supports_args(*args):
            raise DeclinedError("supports_args is false")
        if not spare:
            return impl.impl_fn(*args)
        call = Arguments(args).call
        result, copies = impl.impl_fn(*call[0]), arrays_of(call)
        for name, given in arrays_of((args, {})).items():
            if name not in spare and not same_bits(given, copies[name]):
                (given.data if arrays.is_torch(given) else given)[...] = copies[name]
        return result

    # The name lets a reproducer import the provider; one that works in place would fail there for that alone.
    return kernel if spare else functools.update_wrapper(kernel, impl.impl_fn, updated=())
