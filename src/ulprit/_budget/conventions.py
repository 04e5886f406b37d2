"""How a kernel is called, and what is asked of a pass, as distinct from the arithmetic of the contract."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ulprit._errors import UsageError
from ulprit._values import trees

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Arguments go by their labels, such as "argument 0" and "argument cache[1]"."""

    overwrites: tuple[str, ...] = ()
    check_dtype: bool = True
    resolution: float | None = None
    parameters: tuple[str, ...] = ()
    """What the reference calls its positional arguments."""

    def is_scratch(self, label: str) -> bool:
        return label.partition("[")[0] in self.overwrites

    def parameter(self, label: str) -> str | None:
        """The name of the positional argument that a label, or a gradient's label, ends in."""
        _, word, place = label.partition("[")[0].rpartition("argument ")
        known = word and place.isdecimal() and int(place) < len(self.parameters)
        return self.parameters[int(place)] if known else None

    def named(self, label: str) -> str:
        """For people: "argument 0 (q)"."""
        return f"{label} ({name})" if (name := self.parameter(label)) else label

    def overwrites_option(self, label: str) -> str:
        """The option that would make this argument scratch, as source text."""
        key = label.partition("[")[0].removeprefix("argument ")
        return f"overwrites=[{self.parameter(label) or (int(key) if key.isdecimal() else key)!r}]"


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return ()
    return tuple(p.name for p in signature.parameters.values() if p.kind in _POSITIONAL)


def _scratch_label(key: object, count: int, keywords: Iterable[str], names: list[tuple[str, ...]]) -> str:
    places = {name: place for found in reversed(names) for place, name in enumerate(found[:count])}
    known: dict[str, int | str] = {**places, **{name: name for name in keywords}}
    if isinstance(key, numbers.Integral) and not isinstance(key, bool) and -count <= int(key) < count:
        return trees.label("argument", (int(key) % count,))
    if not isinstance(key, str) or key not in known:
        choices = [*map(repr, known), *([f"a position below {count}"] * bool(count))]
        raise UsageError(f"overwrites names no argument: {key!r}. Write {' or '.join(choices) or 'nothing'}.")
    return trees.label("argument", (known[key],))


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} is True or False, not {value!r}.")
    return value


def listed(overwrites: object) -> tuple[object, ...]:
    """One name or position stands for a list of one."""
    if isinstance(overwrites, Iterable) and not isinstance(overwrites, str):
        return tuple(overwrites)
    return () if overwrites is None else (overwrites,)


def resolve(
    functions: list[Callable[..., Any]],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    *,
    overwrites: object = (),
    check_dtype: object = True,
    resolution: object = None,
) -> Conventions:
    """Checks a user's options. `functions` name the arguments: the reference, then the kernel if known."""
    number = isinstance(resolution, numbers.Real) and not isinstance(resolution, bool)
    if resolution is not None and not (number and 0 <= resolution < math.inf):  # type: ignore[operator]
        raise UsageError(f"resolution is a relative error from 0 up, such as 0.01, not {resolution!r}.")
    names = [_parameters(function) for function in functions]
    return Conventions(
        overwrites=tuple(_scratch_label(key, len(call[0]), call[1], names) for key in listed(overwrites)),
        check_dtype=require_flag("check_dtype", check_dtype),
        resolution=float(resolution) if isinstance(resolution, numbers.Real) else None,
        parameters=next(filter(None, names), ()),
    )
