"""The op table: the rules of every family, by name."""

import functools

from ulprit._aten.rules import Arguments, Kind, Rule, Table, base_name
from ulprit._aten.table import (
    attention,
    decisions,
    embeddings,
    factorisations,
    moves,
    norms,
    pointwise,
    products,
    quantised,
    resampling,
    softmaxes,
    sums,
    training,
)

__all__ = ["AMBIGUOUS", "CAST", "CONVOLUTIONS", "TABLE", "Kind", "Rule", "base_name", "classify", "rule"]

TABLE = Table(
    [
        *attention.RULES,
        *decisions.RULES,
        *embeddings.RULES,
        *factorisations.RULES,
        *moves.RULES,
        *norms.RULES,
        *pointwise.RULES,
        *products.RULES,
        *quantised.RULES,
        *resampling.RULES,
        *softmaxes.RULES,
        *sums.RULES,
        *training.RULES,
    ]
)


@functools.cache
def rule(name: str) -> Rule:
    """An op that the table does not list has a rule with no kind and no facts."""
    return TABLE.get(name) or Rule(name)


def classify(name: str, arguments: Arguments, complex_input: bool) -> Kind | None:
    return rule(name).classify(arguments, complex_input)


CAST = next(rule for rule in TABLE if rule.cast)
AMBIGUOUS = frozenset(rule.name for rule in TABLE if rule.ambiguous)
CONVOLUTIONS = frozenset(rule.name for rule in TABLE if rule.convolution)
