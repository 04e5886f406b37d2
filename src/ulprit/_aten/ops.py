"""The op table: the `RULES` of every file in `table`, by name."""

import functools
import importlib
import pkgutil

from ulprit._aten import table
from ulprit._aten.rules import Kind, Rule, RuleTable, base_name

__all__ = ["CAST", "FOREACH", "TABLE", "Kind", "Rule", "base_name", "rule"]

FOREACH = "_foreach_"
TABLE = RuleTable(
    rule
    for family in pkgutil.iter_modules(table.__path__, f"{table.__name__}.")
    for rule in importlib.import_module(family.name).RULES
)


@functools.cache
def rule(name: str) -> Rule:
    """An op that the table does not list has a rule with no kind and no facts."""
    return TABLE.get(name) or Rule(name)


CAST = next(rule for rule in TABLE if rule.cast and not rule.overwrites)
