"""Signatures of providers, held against native's."""

import inspect
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from ulprit._errors import UsageError

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def of(function: Callable[..., Any]) -> Signature | None:
    """Without annotations. None where it says nothing, as for C functions and `*args` wrappers."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    if parameters and all(parameter.kind in VARIADIC for parameter in parameters):
        return None
    return Signature([parameter.replace(annotation=Parameter.empty) for parameter in parameters])


def _essence(signature: Signature) -> list[tuple[str, bool, str]]:
    # A default may be an array, whose == gives no bool.
    return [
        (p.name, p.kind is Parameter.KEYWORD_ONLY, repr(p.default)) for p in signature.parameters.values()
    ]


def require_same(native: Callable[..., Any], function: Callable[..., Any], what: str) -> None:
    expected, found = of(native), of(function)
    if expected is None or found is None or _essence(expected) == _essence(found):
        return
    name = getattr(function, "__name__", "")
    line = f"def {name}{expected}:" if name.isidentifier() else f"lambda {str(expected)[1:-1]}: ..."
    raise UsageError(f"{what} takes {found}, but native takes {expected}. Write:\n\n    {line}")


def require_callable_alike(native: Callable[..., Any], predicate: object, what: str) -> None:
    expected = of(native)
    line = f"supports_args=lambda {'*args' if expected is None else str(expected)[1:-1]}: ..."
    if not callable(predicate):
        raise UsageError(f"{what} must be a function of the op's arguments. Write:\n\n    {line}")
    found = of(predicate)
    if expected is None or found is None:
        return
    try:
        found.bind(*[p for p in expected.parameters.values() if p.kind <= Parameter.POSITIONAL_OR_KEYWORD])
    except TypeError:
        raise UsageError(f"{what} takes {found}, but native takes {expected}. Write:\n\n    {line}") from None
