"""One rule: all that two inputs hold is paired for judging, or is shown to be equal, or leaves a doubt."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from ulprit import _readers
from ulprit._diff import matching
from ulprit._diff.noise import Bound
from ulprit._errors import UsageError
from ulprit._readers import Contents, FileTensor, Hints, model
from ulprit._results import text

TensorPair = tuple[FileTensor, FileTensor]
Aside = tuple[TensorPair, str]
"""Numbers that may be results or not, so that their difference is no more than a doubt; and their place."""

# Other files of a folder are compared by their bytes, since a short binary one can pass for text.
_TEXT_SUFFIXES = (".txt", ".log", ".out", ".err", ".csv", ".tsv", ".json", ".jsonl")
# Beyond this a JSON file in a folder is a vocabulary, whose every entry would be judged as a tensor.
_LARGEST_JSON_IN_FOLDER = 1 << 20
_LISTED = 5


@dataclass
class Inventory:
    pairs: list[TensorPair] = field(default_factory=list)
    asides: list[Aside] = field(default_factory=list)
    only_in: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    doubts: list[str] = field(default_factory=list)
    """Clauses, each of which says what was not compared and where."""
    notes: list[str] = field(default_factory=list)


def _is_field(tensor: FileTensor) -> bool:
    """A named number or column in JSON or a table."""
    printed = tensor.printed
    return bool(printed and not tensor.dtype and (not tensor.shape or printed.columns == (tensor.name,)))


class _InventoryBuilder:
    def __init__(self, hints: tuple[Hints, Hints], near: Bound) -> None:
        self.found, self.hints, self.near = Inventory(), hints, near

    def contents(self, sides: tuple[Contents, Contents], paths: tuple[Path, Path], prefix: str = "") -> None:
        def within(pair: TensorPair) -> TensorPair:
            return replace(pair[0], name=(prefix + pair[0].name).rstrip("/")), pair[1]

        found, matches = self.found, matching.match(sides[0].tensors, sides[1].tensors)
        pairs, asides = self._results_among(matches.pairs) if sides[0].is_text else (matches.pairs, [])
        asides += self._leftovers(sides, paths)
        found.pairs += map(within, pairs)
        found.asides += [(within(pair), place) for pair, place in asides]
        for side, unmatched in enumerate((matches.only_in_a, matches.only_in_b)):
            found.only_in[side].extend((prefix + tensor.name).rstrip("/") for tensor in unmatched)
            found.notes += [f"{paths[side]}: {note}" for note in sides[side].notes]
        if matches.by_order:
            found.notes.append("Tensors whose headings differ were matched by their order.")
        self._skipped(sides, paths, prefix)

    def _results_among(self, pairs: list[TensorPair]) -> tuple[list[TensorPair], list[Aside]]:
        from ulprit._readers.text import stamps

        results, clocks, others = [], [], []
        for pair in pairs:
            is_field, name = len(pairs) > 1 and _is_field(pair[0]), pair[0].name
            if is_field and stamps.names_no_result(name):
                others.append(name)
            elif is_field and stamps.may_name_a_clock(name):
                clocks.append((pair, f"line {pair[0].printed and pair[0].printed.line}"))
            else:
                results.append(pair)
        if others:
            self.found.notes.append(
                f"Times, process ids and ranks were left out: {text.listed(others, _LISTED)}."
            )
        return results, clocks

    def _leftovers(self, sides: tuple[Contents, Contents], paths: tuple[Path, Path]) -> list[Aside]:
        first, second = ([unread.text for unread in side.unread] for side in sides)
        # Two checkpoints rarely get further, and compiling the patterns would add a tenth to their time.
        if first == second or not any(re.search(r"(?i)\d|nan|inf", line) for line in (*first, *second)):
            return []
        from ulprit._diff import leftovers

        found = leftovers.compare(*sides, (str(paths[0]), str(paths[1])), self.near)
        self.found.doubts += found.doubts
        for path, places in zip(paths, found.unmatched_places, strict=True):
            if places:
                self.found.notes.append(
                    f"{path}: Numbers outside any tensor were not compared ({text.listed(places, _LISTED)}), "
                    "since the other side is not a text of this kind."
                )
        return found.pairs

    def _skipped(self, sides: tuple[Contents, Contents], paths: tuple[Path, Path], prefix: str) -> None:
        entries = [{entry.name: entry for entry in side.skipped} for side in sides]
        for side, other in ((0, 1), (1, 0)):
            lone = [entry for name, entry in entries[side].items() if name not in entries[other]]
            expected = {e.name for e in lone if e.is_tensor or (e.path and sides[other].is_folder)}
            self.found.only_in[side].extend(prefix + entry.name for entry in lone if entry.name in expected)
            if names := [entry.name for entry in lone if entry.name not in expected]:
                self.found.notes.append(
                    f"{paths[side]}: These are no tensors, and were skipped: {text.listed(names, _LISTED)}."
                )
        same, only_text = [], not (sides[0].tensors or sides[1].tensors)
        for a, b in ((entry, entries[1][name]) for name, entry in entries[0].items() if name in entries[1]):
            equal = _equal(a, b)
            if a.path and b.path and (only_text or not equal) and self._as_text((a.path, b.path), a.name):
                continue
            if equal:
                same.append(prefix + a.name)
            else:
                state = "differs, and was skipped" if a.digest and b.digest else "was skipped"
                self.found.doubts.append(f"{prefix}{a.name} {state}: {a.reason.rstrip('.')}")
        if same:
            self.found.notes.append(
                f"{text.plural(len(same), 'item')} with no readable tensor had the same bytes on both sides: "
                f"{text.listed(same, _LISTED)}."
            )

    def _as_text(self, paths: tuple[Path, Path], name: str) -> bool:
        """Adds two files of a folder, if they are text that can be read."""
        from ulprit._diff import leftovers

        for path in paths:
            vocabulary = path.suffix == ".json" and path.stat().st_size > _LARGEST_JSON_IN_FOLDER
            if vocabulary or path.suffix.lower() not in _TEXT_SUFFIXES:
                return False
        try:
            a, b = (_readers.read_all(path, hints) for path, hints in zip(paths, self.hints, strict=True))
        except UsageError as error:
            self.found.notes.append(str(error))
            return False
        self.contents((a, b), paths, f"{name}/")
        # The user named a file because of its tensors. In a folder it may as well be a configuration.
        if place := leftovers.first_changed_word(a, b):
            self.found.doubts.append(f"{name} differs in its words, first at {place}")
        return True


def _equal(a: model.Skipped, b: model.Skipped) -> bool:
    if a.path and b.path and a.path.stat().st_size != b.path.stat().st_size:
        return False
    return a.digest is not None and b.digest is not None and a.digest() == b.digest()


def take(paths: tuple[Path, Path], hints: tuple[Hints, Hints], near: Bound) -> Inventory:
    """`near` is what a fraction outside any tensor may differ by."""
    sides = _readers.read_all(paths[0], hints[0]), _readers.read_all(paths[1], hints[1])
    builder = _InventoryBuilder(hints, near)
    # Two folders may hold their tensors as text, which is read only as it is compared.
    if folders := all(side.is_folder and (side.tensors or side.skipped) for side in sides):
        builder.contents(sides, paths)
    if not (folders and (builder.found.pairs or builder.found.doubts or any(builder.found.only_in))):
        for path, side in zip(paths, sides, strict=True):
            _readers.require_tensors(path, side)
    if not folders:
        builder.contents(sides, paths)
    return builder.found
