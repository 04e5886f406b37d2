"""Values that left PyTorch. They come back as arguments and branches, by ways that no recording shows."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulprit._drift.runs import NotKeptError, RecordedOp, Run, Value
from ulprit._drift.sizes import distance, flat, relative

# A square or a product of a few values has up to this many times their relative difference.
_GAIN = 4.0
# Beyond this a likeness in the size of two differences may well be chance.
_SLIGHT = 1e-3
# A number of so few digits was typed by someone. A computed one has 15 or more.
_TYPED_DIGITS = 6
# What leaves this way does not come back as a number or a branch.
_FINAL = ("print", "save")


class ArgumentChange(NamedTuple):
    name: str
    a: Any
    b: Any

    def __str__(self) -> str:
        return f"{self.name} is {_shown(self.a)} in A and {_shown(self.b)} in B."

    @property
    def typed(self) -> bool:
        both = self.a, self.b
        return all(isinstance(x, float) and float(f"{x:.{_TYPED_DIGITS}g}") == x for x in both)


def _shown(argument: Any) -> str:
    if isinstance(argument, list):
        return f"[{', '.join(map(_shown, argument))}]"
    if isinstance(argument, dict):
        return "a tensor" if "tensor" in argument else " ".join(map(str, argument.values()))
    return repr(argument)


def _outline(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_outline(item) for item in argument]
    if isinstance(argument, dict) and "tensor" in argument:
        return "a tensor"
    return "nan" if argument != argument else argument


def changed_arguments(a: RecordedOp, b: RecordedOp) -> Iterator[ArgumentChange]:
    first, second = a.options, b.options
    for name in first | second:
        if _outline(first.get(name)) != _outline(second.get(name)):
            yield ArgumentChange(name, first.get(name), second.get(name))


class Escapes:
    def __init__(self, a: Run, b: Run) -> None:
        self._runs = a, b
        self._gaps: list[float] = []
        self.drift = 0.0
        """The largest relative difference of floats that Python could compute with."""
        self.result: tuple[float, RecordedOp] | None = None
        """The largest relative difference of floats that left PyTorch in any way."""
        self.fork: str | None = None
        """Why the runs may have taken different paths since."""
        differing = [
            name for name in a.generators if b.generators.get(name, a.generators[name]) != a.generators[name]
        ]
        self.unseeded = " and ".join(differing)
        if differing:
            self.fork = f"The runs drew different numbers from {self.unseeded}, which may be why."

    def add(self, step: RecordedOp, a: Value, b: Value) -> None:
        """Note an input that differs, of a step that gives its result to Python."""
        size = math.inf
        if a.is_float and b.is_float and a.shape == b.shape and not step.rule.compares:
            try:
                first, second = flat(self._runs[0].array(a)), flat(self._runs[1].array(b))
            except NotKeptError:
                self.drift = size
                return
            gap = distance(first, second)
            size = relative(gap, first) if np.isfinite(gap).all() else size
            if self.result is None or size > self.result[0]:
                self.result = size, step
            if step.name not in _FINAL:
                self.drift = max(self.drift, size)
                self._gaps += gap.tolist() if gap.size == 1 else []
        elif step.name not in _FINAL:
            self.fork = (
                self.fork or f"A decision went to Python differently at {step.location}, which may be why."
            )

    def explains(self, change: ArgumentChange) -> bool:
        """Whether an argument differs just as a value did that went to Python."""
        if not all(isinstance(x, float) and math.isfinite(x) for x in change[1:]):
            return False
        gap = abs(change.b - change.a)
        if any(math.isclose(gap, abs(other), rel_tol=1e-6) for other in self._gaps):
            return True
        return not change.typed and gap <= min(_GAIN * self.drift, _SLIGHT) * abs(change.a)

    def doubt(self, changes: list[ArgumentChange], same_lines: bool) -> str | None:
        """Why a difference in what the runs compute may be inherited through Python, or None."""
        if any(change.typed for change in changes):
            return None
        numbers = bool(changes) and all(isinstance(x, (int, float)) for change in changes for x in change[1:])
        if self.fork is None and self.drift and (numbers or (same_lines and not changes)):
            return "Values that differ went to Python before, which may be why."
        return self.fork
