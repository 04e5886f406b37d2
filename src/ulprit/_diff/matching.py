"""Which tensor of one file goes with which of the other."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ulprit._readers import FileTensor, model


class Matches(NamedTuple):
    pairs: list[tuple[FileTensor, FileTensor]]
    only_in_a: list[FileTensor]
    only_in_b: list[FileTensor]
    by_order: bool = False


def _column(table: FileTensor, name: str, index: int) -> FileTensor:
    assert table.printed is not None
    printed, array = table.printed, table.load()
    array = array._replace(bits=array.bits[:, index])
    printed = model.Printed(
        slack=printed.slack[:, index], positions=printed.positions[:1], lengths=printed.lengths[:1]
    )
    notes = () if index else table.notes
    return FileTensor(
        name=name, shape=table.shape[:1], dtype=None, load=lambda: array, printed=printed, notes=notes
    )


def _headers(tensor: FileTensor) -> tuple[str, ...]:
    return tensor.printed.columns if tensor.printed and len(tensor.shape) == 2 else ()


def _by_columns(tensors: list[FileTensor], others: list[FileTensor]) -> list[FileTensor]:
    """Named columns are tensors of their own where the other file knows those names too."""
    known = {
        _words(name) for other in others for name in (other.name, *_headers(other.other_reading or other))
    }
    known.discard("")
    result = []
    for tensor in tensors:
        table = tensor.other_reading or tensor
        names = _headers(table)
        if names and 2 * sum(_words(name) in known for name in names) > sum(map(bool, names)):
            result += [_column(table, name, index) for index, name in enumerate(names) if name]
        else:
            result.append(tensor)
    return model.numbered(result)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def _pair_by(key: Callable[[str], str], matches: Matches) -> Matches:
    left, right = (Counter(key(tensor.name) for tensor in side) for side in matches[1:3])
    shared = {name for name, times in left.items() if times == right[name] == 1}
    partners = {key(tensor.name): tensor for tensor in matches.only_in_b}
    return Matches(
        matches.pairs + [(t, partners[key(t.name)]) for t in matches.only_in_a if key(t.name) in shared],
        [t for t in matches.only_in_a if key(t.name) not in shared],
        [t for t in matches.only_in_b if key(t.name) not in shared],
    )


def _one_heading(tensors: list[FileTensor]) -> str | None:
    """The heading of printed tensors that are told apart by their order alone."""
    headings = {re.sub(r" ?#\d+$", "", tensor.name) for tensor in tensors}
    return headings.pop() if len(headings) == 1 and all(tensor.printed for tensor in tensors) else None


def match(a: list[FileTensor], b: list[FileTensor]) -> Matches:
    a, b = _by_columns(a, b), _by_columns(b, a)
    if len(a) == len(b) == 1:
        return Matches([(replace(a[0], name=a[0].name or b[0].name), b[0])], [], [])
    matches = _pair_by(_words, _pair_by(str, Matches([], a, b)))
    pairs, left, right, _ = matches
    headings = _one_heading(left), _one_heading(right)
    if len(left) == len(right) and None not in headings and ("" in headings or not pairs):
        return Matches(pairs + list(zip(left, right, strict=True)), [], [], by_order=True)
    return matches
