"""Which families a search takes, and the order of their trials."""

import collections
import importlib
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ulprit._errors import UsageError
from ulprit._stress import families
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Stage, Trial

FAMILIES: dict[str, Family] = {
    family.name: family
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    for family in importlib.import_module(module.name).FAMILIES
}


def _names(option: str, given: object) -> frozenset[str]:
    if given is not None and not isinstance(given, Iterable):
        raise UsageError(f"{option} is a list of families, not {given!r}.")
    names = [given] if isinstance(given, str) else list(given or ())
    if unknown := [repr(name) for name in names if not (isinstance(name, str) and name in FAMILIES)]:
        raise UsageError(
            f"{option} names no family: {', '.join(unknown)}. The families are {', '.join(sorted(FAMILIES))}."
        )
    return frozenset(names)


def chosen(without: object, also: object) -> frozenset[str]:
    left_out, added = _names("without", without), _names("also", also)
    if both := sorted(left_out & added):
        raise UsageError(f"{both[0]!r} is in both without and also.")
    return frozenset(name for name, family in FAMILIES.items() if family.default) - left_out | added


def trials(scope: Scope) -> Iterator[Trial]:
    waiting: dict[Stage, list[Trial]] = collections.defaultdict(list)
    for stage in Stage:
        yield from waiting.pop(stage, [])
        for family in FAMILIES.values():
            if family.stage is not stage or family.name not in scope.families:
                continue
            for proposed in family.trials(scope):
                trial = replace(proposed, family=family)
                if trial.stage is not None and trial.stage > stage:
                    waiting[trial.stage].append(trial)
                else:
                    yield trial
