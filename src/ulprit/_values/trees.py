"""The one walker of nested arguments and outputs.

It opens sequences, mappings, dataclasses, the nodes that PyTorch's and JAX's pytrees register, tensor
subclasses that are made of other tensors, and plain objects.
"""

import copy
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from ulprit._errors import UsageError
from ulprit._values import arrays

Path = tuple[Any, ...]
# Deeper than any real container, and well inside Python's recursion limit.
_MAX_DEPTH = 64
RUNS = (bytes, bytearray, memoryview, range)
"""Sequences that can hold only whole numbers, and are leaves."""
_ATOMS = (*RUNS, str, int, float, complex, enum.Enum, type(None))


class Form(enum.Enum):
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    RECORD = enum.auto()


class Container(NamedTuple):
    form: Form
    items: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    """Makes a container like it, with other items."""


def _sequence_like(value: Any, items: dict[Any, Any]) -> Any:
    make: Any = getattr(type(value), "_make", type(value))
    return make(list(items.values()))


def _mapping_like(value: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(value, dict):
        # A shallow copy of another mapping may share its store with the original.
        return items
    result: MutableMapping[Any, Any] = copy.copy(value)
    for key, item in items.items():
        result[key] = item
    return result


def _filled(record: Any, items: dict[Any, Any]) -> Any:
    for key, item in items.items():
        object.__setattr__(record, key, item)
    return record


def _record(value: Any, names: list[str]) -> Container:
    items = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return Container(Form.RECORD, items, lambda new: _filled(copy.copy(value), new))


def _pytree_node(value: Any) -> Container | None:
    torch, jax = sys.modules.get("torch.utils._pytree"), sys.modules.get("jax.tree_util")
    if torch is not None and (node := torch.SUPPORTED_NODES.get(type(value))):
        children, context = node.flatten_fn(value)
        unflatten = lambda items: node.unflatten_fn(list(items.values()), context)  # noqa: E731
    elif jax is not None and not jax.all_leaves([value]):
        children, structure = jax.tree_flatten(value, is_leaf=lambda child: child is not value)
        unflatten = lambda items: structure.unflatten(items.values())  # noqa: E731
    else:
        return None
    return Container(Form.SEQUENCE, dict(enumerate(children)), unflatten)


def _plain_object(value: Any) -> Container | None:
    """A module or a function is code, and the standard library's objects (loggers, files) hold no data."""
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if callable(value) or (standard and not isinstance(value, SimpleNamespace)):
        return None
    # The members of a class with __slots__, under their mangled names.
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if type(member).__name__ == "member_descriptor"
    ]
    names = [*getattr(value, "__dict__", ()), *slots]
    return _record(value, names) if names else None


def _tensor_parts(tensor: Any) -> Container:
    """A subclass such as torchao's is made of plain tensors, which it gives by name."""
    names, context = tensor.__tensor_flatten__()

    def rebuild(parts: dict[Any, Any]) -> Any:
        made = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
        own = {key: value for key, value in vars(tensor).items() if key not in vars(made)}
        vars(made).update(own)
        return made.requires_grad_(tensor.requires_grad) if made.is_leaf else made

    return Container(Form.RECORD, {name: getattr(tensor, name) for name in names}, rebuild)


def _with_attributes(container: Container, value: Any) -> Container:
    """Adds the arrays that are set on a container beside its items."""
    own = getattr(value, "__dict__", {})
    held = set(map(id, container.items.values())) if own else set()
    extra = {k: v for k, v in own.items() if arrays.is_array(v) and id(v) not in held}
    if not extra or extra.keys() & container.items.keys():
        return container

    def rebuild(items: dict[Any, Any]) -> Any:
        made = container.rebuild({key: items[key] for key in container.items})
        return _filled(made, {key: items[key] for key in extra})

    return Container(container.form, container.items | extra, rebuild)


def opened(value: Any, objects: bool = True) -> Container | None:
    """None for a leaf. Without `objects`, only tuples, lists, mappings and dataclasses are opened."""
    container = _opened(value, objects)
    if (
        container is not None
        and objects
        and (isinstance(value, (tuple, list, dict)) or dataclasses.is_dataclass(value))
    ):
        return _with_attributes(container, value)
    return container


def _opened(value: Any, objects: bool) -> Container | None:
    if isinstance(value, arrays.Array):
        return None
    if isinstance(value, (tuple, list)):
        return Container(Form.SEQUENCE, dict(enumerate(value)), functools.partial(_sequence_like, value))
    if objects and arrays.is_torch(value) and hasattr(value, "__tensor_flatten__") and not value.is_nested:
        return _tensor_parts(value)
    if isinstance(value, _ATOMS) or arrays.is_array(value):
        return None
    if isinstance(value, Mapping):
        return Container(Form.MAPPING, dict(value), functools.partial(_mapping_like, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _record(value, [field.name for field in dataclasses.fields(value)])
    if not objects:
        return None
    if node := _pytree_node(value):
        return node
    if isinstance(value, Sequence):
        return Container(Form.SEQUENCE, dict(enumerate(value)), functools.partial(_sequence_like, value))
    return _plain_object(value)


def _descend(value: Any, enclosing: tuple[Any, ...], objects: bool = True) -> Container | None:
    if len(enclosing) > _MAX_DEPTH:
        raise UsageError(f"A container holds itself, or is nested more than {_MAX_DEPTH} deep.")
    return opened(value, objects)


def _links_back(value: Any, enclosing: tuple[Any, ...]) -> bool:
    """An object's link to its owner leads to nothing new. A list that holds itself is an error."""
    return any(value is outer for outer in enclosing) and opened(value, objects=False) is None


def _leaves(value: Any, path: Path, enclosing: tuple[Any, ...], objects: bool) -> Iterator[tuple[Path, Any]]:
    container = _descend(value, enclosing, objects)
    if container is None:
        yield path, value
    elif not _links_back(value, enclosing):
        for key, child in container.items.items():
            yield from _leaves(child, (*path, key), (*enclosing, value), objects)


def leaves(value: Any, objects: bool = True) -> Iterator[tuple[Path, Any]]:
    return _leaves(value, (), (), objects)


class _Transformation:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function, self._changes = function, 0
        self._linked: dict[int, Any] = {}
        """The copies of the objects that their own parts link back to."""

    def of(self, value: Any, enclosing: tuple[Any, ...]) -> Any:
        container, before = _descend(value, enclosing), self._changes
        if container is None:
            result = self._function(value)
            self._changes += result is not value
            return result
        if _links_back(value, enclosing):
            return self._linked.setdefault(id(value), copy.copy(value))
        items = {key: self.of(child, (*enclosing, value)) for key, child in container.items.items()}
        changed = self._changes > before
        if id(value) in self._linked and container.form is Form.RECORD:
            return _filled(self._linked.pop(id(value)), items) if changed else value
        return container.rebuild(items) if changed or opened(value, objects=False) else value


def transform(function: Callable[[Any], Any], value: Any) -> Any:
    """The same containers, of the same types, with `function` applied to each leaf in order.

    An object in which nothing changes, such as a configuration, stays the very same object.
    """
    return _Transformation(function).of(value, ())


class Name(str):
    """A key that is the whole label of its value."""


def label(word: str, path: Path) -> str:
    """For example "output 0" or "argument cache[1]"."""
    first, *rest = path or (0,)
    return (first if isinstance(first, Name) else f"{word} {first}") + "".join(f"[{key!r}]" for key in rest)
