"""The user's generator of inputs, and the domain that their values must stay in."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._runtime.seeding import seeded
from ulprit._stress.trial import InvalidError, Sizes, Trial
from ulprit._values import arrays, editing
from ulprit._values.calls import Call, arrays_of, as_call

Range = tuple[float, float]
# The seeds of a generator's draws lie this far apart, so that searches with nearby seeds share none.
_DRAW_STEP = 1_000_003
# Most trials start from one of the last few inputs.
_KEPT = 3


class Generator:
    def __init__(self, function: Callable[..., Any], dtype: Any, seed: int, domain: object) -> None:
        self._function, self.dtype, self._seed = function, dtype, seed
        self._made: dict[tuple[int, ...], Call] = {}
        self.defaults = _default_sizes(function)
        try:
            self.ordinary = self._generate(self.defaults, 0)
        except (TypeError, RuntimeError):
            # NumPy takes a dtype by its name, and PyTorch does not.
            if not isinstance(dtype, str):
                raise
            self.dtype = arrays.torch_dtype(dtype)
            self.ordinary = self._generate(self.defaults, 0)
        self.domains = _domains(domain, self.ordinary)

    def _generate(self, sizes: Sizes, draw: int) -> Call:
        key = (draw, *sizes.values())
        call = self._made.pop(key, None)
        if call is None:
            with seeded(self._seed + _DRAW_STEP * draw):
                args = self._function(self.dtype, **sizes)
            if not isinstance(args, (tuple, list)):
                raise UsageError(
                    f"inputs must return a tuple of arguments, not {type(args).__name__}: "
                    "write `return (x,)`."
                )
            call = as_call(args, None)
        self._made = dict([*self._made.items(), (key, call)][-_KEPT:])
        return call

    def within_domain(self, name: str, x: editing.Floats) -> editing.Floats:
        return np.clip(x, *self.domains[name]) if name in self.domains else x

    def _bounded(self, call: Call) -> Call:
        floats = {name: a for name, a in editing.float_arguments(call).items() if name in self.domains}
        values = {name: editing.values_of(array) for name, array in floats.items()}
        made = {
            name: editing.with_values(floats[name], bounded)
            for name, x in values.items()
            if not np.array_equal(bounded := self.within_domain(name, x), x, equal_nan=True)
        }
        return editing.replaced(call, made) if made else call

    def make(self, trial: Trial) -> Call:
        try:
            call = self._bounded(self._generate(trial.sizes, trial.draw))
        except Exception as error:
            raise InvalidError(f"the generator refuses it: {error!r}") from error
        rng = np.random.default_rng(self._seed)
        with np.errstate(all="ignore"):
            for edit in trial.edits:
                call = edit(call, rng)
        return call if trial.same_answer else self._bounded(call)


def _default_sizes(function: Callable[..., Any]) -> Sizes:
    try:
        signature = inspect.signature(function)
    except ValueError:
        return {}
    try:
        signature.bind(None)
    except TypeError:
        raise UsageError(
            f"inputs takes {signature}, but is called with a dtype and, by keyword, its sizes. "
            "Write `def inputs(dtype, m=8, n=512)`, with a default for each size."
        ) from None
    parameters = list(signature.parameters.values())[1:]
    return {p.name: p.default for p in parameters if type(p.default) is int and p.default > 0}


def _domains(domain: object, call: Call) -> dict[str, Range]:
    if domain is None:
        return {}
    given: dict[str, Any] = (
        {f"argument {key}": value for key, value in domain.items()}
        if isinstance(domain, dict)
        else dict.fromkeys(editing.float_arguments(call), domain)
    )
    for name, value in given.items():
        if name not in arrays_of(call):
            raise UsageError(f"domain names {name}, but the arrays are: {', '.join(arrays_of(call))}.")
        numbers = (
            isinstance(value, (tuple, list))
            and len(value) == 2
            and all(isinstance(v, (int, float)) for v in value)
        )
        if not (numbers and value[0] < value[1]):
            raise UsageError(
                f"A domain is (low, high) with low < high, or a dict of those by position, not {value!r}."
            )
    return given
