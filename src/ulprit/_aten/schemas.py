"""What an op reads, changes and returns. This is the one reading of a schema."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulprit._aten import ops
from ulprit._aten.rules import Arguments, Rule

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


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
            if isinstance(item, kind):
                yield item
            elif isinstance(item, (list, tuple)):
                yield from each(kind, item)


@functools.cache
def _parameters(op: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The positional ones, and those that go by keyword."""
    schema = op._schema.arguments
    return tuple(a.name for a in schema if not a.kwarg_only), tuple(a.name for a in schema if a.kwarg_only)


def invoke(op: Any, arguments: Arguments) -> Any:
    positional, keywords = _parameters(op)
    return op(*[arguments[name] for name in positional], **{name: arguments[name] for name in keywords})


@functools.cache
def _new_results(op: Any) -> tuple[bool, ...]:
    return tuple(not _is_written(result) for result in op._schema.returns)


def returned(op: Any, result: Any) -> list[Any]:
    """The op's results, one item for each in its schema, less those that are arguments it changed."""
    new = _new_results(op)
    if len(new) == 1:
        return [result] if new[0] else []
    return [item for item, is_new in zip(result or (), new, strict=True) if is_new]


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


class Schema(NamedTuple):
    """`name` is shared with the op's in-place form; `title` is as people know it."""

    overload: Any
    name: str
    title: str
    rule: Rule
    defaults: Arguments
    written: tuple[str, ...] = ()
    """The arguments that the schema marks as written. `changes` has those that really are."""
    outs: tuple[str, ...] = ()
    """The written arguments that are not read."""
    higher_order: bool = False
    builtin: bool = False
    view: bool = False
    """It touches no values: a view, a change of shape in place, or a query."""
    pointwise: bool = False
    seeded: bool = False
    expandable: bool = False
    """It has an expansion into other ops."""
    composite: bool = False
    """It has no kernel but that expansion."""
    on_host: bool = False
    """The CPU has a kernel for it."""

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """By the schema's names, in its order."""
        named = self.defaults | kwargs
        named.update(zip(self.defaults, args, strict=False))
        return named

    def changes(self, arguments: Arguments) -> tuple[str, ...]:
        if not (self.written or self.rule.changes):
            return ()
        misstated = self.rule.changes(arguments) if self.rule.changes else {}
        names = [*(n for n in misstated if misstated[n]), *(n for n in self.written if n not in misstated)]
        return tuple(name for name in names if arguments.get(name) is not None)

    def results(self, arguments: Arguments) -> list[Tensor]:
        """The op's results on arguments that are left unchanged."""
        arguments = arguments | {n: substitute(torch.clone, arguments[n]) for n in self.changes(arguments)}
        return self.outputs(arguments, invoke(self.overload, arguments))

    def outputs(self, arguments: Arguments, result: Any) -> list[Tensor]:
        if isinstance(result, Tensor):
            return [result]
        return list(each(Tensor, [arguments[n] for n in self.written] if result is None else result))


@functools.cache
def describe(overload: Any) -> Schema:
    if not isinstance(overload, torch._ops.OpOverload):
        name = overload.name()
        return Schema(overload, name, name, Rule(name), {}, higher_order=True)
    arguments, tags, builtin = overload._schema.arguments, overload.tags, overload.namespace == "aten"
    title = overload._opname if builtin else overload._schema.name
    # The op's own method also counts the compiler's Python kernels, which cannot be expanded.
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    dispatched = torch._C._dispatch_has_kernel(overload.name())
    expandable = dispatched and has("CompositeImplicitAutograd")
    return Schema(
        overload,
        ops.base_name(title),
        title,
        ops.rule(ops.base_name(title)),
        {a.name: a.default_value for a in arguments},
        written=tuple(a.name for a in arguments if _is_written(a)),
        outs=tuple(a.name for a in arguments if a.is_out),
        builtin=builtin,
        view=overload.is_view or torch.Tag.inplace_view in tags or overload.namespace in ("profiler", "prim"),
        pointwise=torch.Tag.pointwise in tags,
        seeded=torch.Tag.nondeterministic_seeded in tags,
        expandable=expandable,
        composite=expandable and not any(map(has, _OWN_KERNELS)),
        on_host=not dispatched
        or torch._C._dispatch_has_computed_kernel_for_dispatch_key(overload.name(), "CPU"),
    )
