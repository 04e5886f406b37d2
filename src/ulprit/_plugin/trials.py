"""An op's inputs at one size, with the budget that its providers share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ulprit._budget.oracle import Oracle
from ulprit._budget.running import call_guarded
from ulprit._calling.poison import Poison
from ulprit._check import Standard
from ulprit._errors import DeclinedError
from ulprit._plugin.inputs import OpInputs, Size
from ulprit._values import arrays, trees
from ulprit._values.arrays import same_bits
from ulprit._values.calls import arrays_of
from ulprit._values.copies import Inputs as Arguments
from ulprit._values.copies import StrayWrite, plain_copy


class PlainCall(NamedTuple):
    """One call of a function, with no budget."""

    result: Any
    arguments: dict[str, Any]
    """The arrays as it left them, by label."""
    changed: dict[str, Any]
    """Those among them that it changed, and that are not scratch."""
    strays: list[StrayWrite]


class SizedInput:
    def __init__(self, inputs: OpInputs, size: Size) -> None:
        self.inputs, self.size = inputs, size
        self.args = inputs.generate(size.values)

    @functools.cached_property
    def standard(self) -> Standard:
        inputs = self.inputs
        return Standard.of(
            inputs.native, (self.args, {}), contract=inputs.contract, seed=inputs.seed, **inputs.conventions
        )

    @functools.cached_property
    def oracle(self) -> Oracle:
        return self.standard.oracle((self.args, {}))

    @functools.cached_property
    def native_run(self) -> PlainCall:
        return self.run(self.inputs.native)

    def run(self, function: Callable[..., Any]) -> PlainCall:
        result, guarded = call_guarded(function, Arguments(self.args), Poison())
        before, after = arrays_of((self.args, {})), arrays_of(guarded.call)
        changed = {
            name: now
            for name, now in after.items()
            if not (self.standard.conventions.is_scratch(name) or same_bits(now, before[name]))
        }
        return PlainCall(result, after, changed, guarded.stray_writes())


def as_kernel(op: Any, impl: Any, trial: SizedInput) -> Callable[..., Any]:
    """The provider, made to decline what it does not support, and to put back what it may overwrite."""
    spare: set[str] = set()
    if getattr(impl, "inplace", False):
        allowed = getattr(op, "activation_indices", range(len(trial.args)))
        names = (trees.label("argument", path) for path, _ in trees.leaves(trial.args) if path[0] in allowed)
        spare = set(names) - set(trial.native_run.changed)

    def kernel(*args: Any) -> Any:
        if not impl.supports_args(*args):
            raise DeclinedError("supports_args is false")
        if not spare:
            return impl.impl_fn(*args)
        given, before = arrays_of((args, {})), arrays_of(Arguments(args).call)
        # A result may lie in an argument that is about to be put back.
        result = trees.transform(plain_copy, impl.impl_fn(*args))
        for name in spare & given.keys():
            if not same_bits(array := given[name], before[name]):
                (array.data if arrays.is_torch(array) else array)[...] = before[name]
        return result

    # The name lets a reproducer import the provider; one that works in place would fail there for that alone.
    return kernel if spare else functools.update_wrapper(kernel, impl.impl_fn, updated=())
