"""What an op reads, changes and returns."""

from collections.abc import Callable, Iterator
from typing import Any

from ulprit._aten.rules import Arguments as Arguments

_STATISTICS = ("running_mean", "running_var")


def substitute(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to an op's argument, or to each item of a list."""
    if isinstance(value, (list, tuple)):
        return [substitute(function, item) for item in value]
    return function(value)


def each(kind: type | tuple[type, ...], value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from each(kind, item)


def invoke(op: Any, arguments: Arguments) -> Any:
    schema = op._schema.arguments
    positional = [arguments[a.name] for a in schema if not a.kwarg_only]
    return op(*positional, **{a.name: arguments[a.name] for a in schema if a.kwarg_only})


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    schema = op._schema.arguments
    return {
        a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value)
        for i, a in enumerate(schema)
    }


def written_names(op: Any, arguments: Arguments) -> tuple[str, ...]:
    names = [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if "momentum" in arguments or "exponential_average_factor" in arguments:
        # The batch norms' schemas are no guide: some hide the update, and some claim one that is not made.
        updated = _STATISTICS if arguments.get("training", "_no_" not in op._opname) else ()
        names = [
            *(name for name in updated if name in arguments),
            *(n for n in names if n not in _STATISTICS),
        ]
    if not arguments.get("training", True) and "noise" in names:
        names.remove("noise")
    return tuple(name for name in names if arguments[name] is not None)


def returned(op: Any, result: Any) -> list[Any]:
    """The op's results, one item for each in its schema, less those that are arguments it changed."""
    returns = op._schema.returns
    results = [result] if len(returns) == 1 else result or ()
    return [
        item
        for item, r in zip(results, returns, strict=True)
        if r.alias_info is None or not r.alias_info.is_write
    ]
