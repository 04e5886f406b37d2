"""One input of a search: how it is made from the user's generator, and what came of it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulprit._errors import UsageError
from ulprit._runtime.seeding import seeded
from ulprit._stress import layouts
from ulprit._stress.values import Change
from ulprit._values import editing
from ulprit._values.calls import Call, arrays_of, as_call

Sizes = dict[str, int]
Range = tuple[float, float]


class SkipError(Exception):
    """This input cannot be judged. The message says why."""


@dataclass(frozen=True)
class Trial:
    sizes: Sizes
    family: str = "ordinary"
    change: Change | None = None
    layout: str | None = None
    listed: tuple[str, editing.Floats] | None = None
    """An argument, and the very values to fill it with."""

    def resized(self, **sizes: int) -> "Trial":
        return replace(self, sizes=self.sizes | sizes)

    def __str__(self) -> str:
        parts = [f"{name}={size}" for name, size in self.sizes.items()]
        if self.listed is not None:
            name, values = self.listed
            parts.append(
                f"{name} " + (f"= {values[0]:.8g}" if len(values) == 1 else f"taking {len(values):,} values")
            )
        parts += [str(detail) for detail in (self.change, self.layout) if detail is not None]
        return ", ".join(parts) or "the generator's own input"


class Generator:
    """The user's `inputs(dtype, **sizes)`, and the domain that its values must stay in."""

    def __init__(self, function: Callable[..., Any], dtype: Any, seed: int, domain: object) -> None:
        self._function, self._dtype, self._seed = function, dtype, seed
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.defaults: Sizes = {
            p.name: p.default for p in parameters if type(p.default) is int and p.default > 0
        }
        self._ordinary = self._generate(self.defaults)
        self._domains = _domains(domain, list(editing.float_arguments(self._ordinary)))
        floats = {name: editing.values_of(a) for name, a in editing.float_arguments(self._ordinary).items()}
        _, *others = floats or [None]
        # Beside the data come scales, which are positive, and masks and switches, which have two values.
        self._positive = {name for name in others if name and (floats[name] > 0).all()}
        self.varied = [name for name, x in floats.items() if name not in others or len(np.unique(x)) > 2]

    def _generate(self, sizes: Sizes) -> Call:
        with seeded(self._seed):
            args = self._function(self._dtype, **sizes)
        if not isinstance(args, (tuple, list)):
            raise UsageError(
                f"inputs must return a tuple of arguments, not {type(args).__name__}: write `return (x,)`."
            )
        return as_call(args, None)

    def within_domain(self, name: str, x: editing.Floats) -> editing.Floats:
        return np.clip(x, *self._domains[name]) if name in self._domains else x

    def make(self, trial: Trial) -> Call:
        try:
            call = self._ordinary if trial.sizes == self.defaults else self._generate(trial.sizes)
        except Exception as error:
            raise SkipError(f"the generator refuses it: {error!r}") from error
        rng, made = np.random.default_rng(self._seed), {}
        with np.errstate(all="ignore"):
            for name, array in editing.float_arguments(call).items():
                x = before = editing.values_of(array)
                if trial.change is not None and name in trial.change.targets:
                    x = trial.change.apply(x, rng)
                    x = np.where(x == 0, before, np.abs(x)) if name in self._positive else x
                if trial.listed is not None and trial.listed[0] == name:
                    x = np.resize(trial.listed[1], x.shape)
                if (x := self.within_domain(name, x)) is not before:
                    made[name] = editing.with_values(array, x)
        call = editing.replaced(call, made)
        if trial.layout is not None:
            views = {
                name: layouts.laid_out(a, trial.layout) for name, a in editing.float_arguments(call).items()
            }
            call = editing.replaced(call, {name: view for name, view in views.items() if view is not None})
        return call

    def has_layout(self, layout: str) -> bool:
        return any(
            layouts.laid_out(a, layout) is not None for a in editing.float_arguments(self._ordinary).values()
        )

    @property
    def arrays(self) -> dict[str, Any]:
        return arrays_of(self._ordinary)


def _domains(domain: object, names: list[str]) -> dict[str, Range]:
    if domain is None:
        return {}
    given: dict[str, Any] = (
        {f"argument {key}": value for key, value in domain.items()}
        if isinstance(domain, dict)
        else dict.fromkeys(names, domain)
    )
    for name, value in given.items():
        if name not in names:
            raise UsageError(f"domain names {name}, but the float arguments are: {', '.join(names)}.")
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
