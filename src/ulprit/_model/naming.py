"""Which place of the model a name stands for."""

import collections
import difflib
import re
from collections.abc import Iterable, Mapping

from ulprit._errors import UsageError
from ulprit._model.dumps import Dump, Dumped
from ulprit._model.graph import Graph, Place, Role
from ulprit._results import text

# What people append to a module's path.
_ENDINGS = re.compile(r"[./:_-](?:outputs?(?:[._]0)?|out)$|\[0\]$")
_SEPARATORS = re.compile(r"[./_-]+")
_FIRST_NUMBER = re.compile(r"[0-9]{1,9}")


def nearest(name: str, candidates: Iterable[str]) -> str:
    """A sentence; empty if there is no candidate."""
    found = difflib.get_close_matches(name, list(dict.fromkeys(filter(None, candidates))), 3, 0)
    return f"The nearest: {text.listed(found)}." if found else ""


def numbered(name: str) -> tuple[tuple[str, str], int] | None:
    """What stands around the first number in a name, which as a rule is the layer's, and that number."""
    found = _FIRST_NUMBER.search(name)
    return found and ((name[: found.start()], name[found.end() :]), int(found[0]))


def _words(name: str) -> tuple[str, ...]:
    return tuple(filter(None, _SEPARATORS.split(name)))


class Names:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        places = [place for place in graph.places if place.role is not Role.INTERMEDIATE]
        # A module's output has the first claim to its name.
        self._exact = {place.name: place for place in sorted(places, key=lambda p: -p.role.value)}
        if results := graph.results:
            self._exact = dict.fromkeys(("", "output"), results[0]) | self._exact
        self._endings: dict[tuple[str, ...], list[Place]] = collections.defaultdict(list)
        for name, place in self._exact.items():
            words = _words(name)
            for start in range(len(words)):
                self._endings[words[start:]].append(place)
        self._whole = {_words(name): place for name, place in self._exact.items()}

    def exact(self, name: str) -> Place | None:
        return self._exact.get(name)

    def loose(self, name: str) -> Place | None:
        """With other separators, a common ending, or a wrapper's prefix more or less."""
        for words in dict.fromkeys((_words(name), _words(_ENDINGS.sub("", name)))):
            if words and words in self._whole:
                return self._whole[words]
            if len(self._endings.get(words, ())) == 1 and not words[0].isdecimal():
                return self._endings[words][0]
            # Only a prefix that is no layer's number may go.
            if len(words) > 1 and words[1:] in self._whole and not words[1].isdecimal():
                return self._whole[words[1:]]
        return None

    def hidden_in(self, name: str) -> str | None:
        """The module that is judged as a whole, and has this one inside it."""
        closed = (step.call.path for step in self._graph.steps if step.is_module)
        path = name.partition(" #")[0].partition("[")[0].removesuffix(".input")
        inside = (outer for outer in closed if path.startswith(f"{outer}.") or not outer)
        return next(inside, None) if path in self._graph.paths else None

    def stated(self, dump: Dump, names: object) -> dict[Dumped, Place | None]:
        """Checks a user's `names`. None stands for a module that is hidden in another."""
        if names is None:
            return {}
        if not isinstance(names, Mapping) or not all(
            isinstance(x, str) for pair in names.items() for x in pair
        ):
            raise UsageError(
                f"names maps the dump's names to module paths, both as strings, not {names!r:.80}."
            )
        tensors, found = {tensor.name: tensor for tensor in dump.tensors}, {}
        for name, path in names.items():
            if name not in tensors and name not in dump.unread:
                raise UsageError(
                    f"names has {name!r}, but the dump has no such tensor. {nearest(name, tensors)}"
                )
            place = self.exact(path)
            if place is None and self.hidden_in(path) is None:
                called = path in self._graph.paths
                why = "is not called, or gives no tensor" if called else "is no module of the model"
                raise UsageError(f"names maps {name!r} to {path!r}, which {why}. {self.nearest(path)}")
            if name in tensors:
                found[tensors[name]] = place
        return found

    def nearest(self, name: str) -> str:
        return nearest(name, (key for key, place in self._exact.items() if place.role is not Role.INPUT))
