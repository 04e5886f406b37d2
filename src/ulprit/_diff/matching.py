"""Which tensor of one file goes with which of the other."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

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
        slack=printed.slack[:, index],
        positions=printed.positions[:1],
        lengths=printed.lengths[:1],
        columns=(name,),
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
            # A column without a name that only numbers the rows is no part of `tensor`.
            first = int(tensor.shape[-1:] != table.shape[-1:] and not names[0])
            result += [_column(table, name, index) for index, name in enumerate(names) if index >= first]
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


def _stacked(rows: list[FileTensor], others: list[FileTensor]) -> list[FileTensor]:
    """The rows of one tensor, where they were printed one by one and the other side has just that tensor."""
    if len(others) != 1 or len(rows) < 2 or _one_heading(rows[1:]) not in ("", _one_heading(rows[:1]) or ""):
        return rows
    shape = (len(rows), *rows[0].shape)
    slacks = [row.printed.slack for row in rows if row.printed and row.printed.whole]
    if len(slacks) < len(rows) or math.prod(shape) != math.prod(others[0].shape):
        return rows
    loaded = [row.load() for row in rows]
    if (
        len(
            {(array.bits.shape, array.dtype_name, row.dtype) for array, row in zip(loaded, rows, strict=True)}
        )
        > 1
    ):
        return rows
    array = loaded[0]._replace(bits=np.stack([array.bits for array in loaded]))
    printed = model.Printed(slack=np.stack(slacks), positions=tuple(map(np.arange, shape)), lengths=shape)
    note = f"{len(rows):,} printed tensors were taken as the rows of one."
    return [
        replace(rows[0], shape=shape, load=lambda: array, printed=printed, notes=(note,), other_reading=None)
    ]


def match(a: list[FileTensor], b: list[FileTensor]) -> Matches:
    a, b = _by_columns(a, b), _by_columns(b, a)
    a, b = _stacked(a, b), _stacked(b, a)
    if len(a) == len(b) == 1:
        return Matches([(replace(a[0], name=a[0].name or b[0].name), b[0])], [], [])
    matches = _pair_by(_words, _pair_by(str, Matches([], a, b)))
    pairs, left, right, _ = matches
    headings = _one_heading(left), _one_heading(right)
    if len(left) == len(right) and None not in headings and ("" in headings or not pairs):
        return Matches(pairs + list(zip(left, right, strict=True)), [], [], by_order=True)
    if not (left or right):
        return matches
    # Where one side has more, a printed tensor with no name and another shape is more likely another tensor.
    guessed = [not x.name and bool(x.printed or y.printed) and x.shape != y.shape for x, y in pairs]
    parted = list(itertools.compress(pairs, guessed))
    kept = [pair for pair, is_guess in zip(pairs, guessed, strict=True) if not is_guess]
    return Matches(kept, [x for x, _ in parted] + left, [y for _, y in parted] + right)
