"""truncation: rounding that is biased."""

from collections.abc import Iterator

import numpy as np
import torch

from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape import rounding

_FIX = "round to nearest, ties to even. A shift, a mask or a C cast to an integer cuts the bits off."
_WAYS = {-1: "toward zero", 1: "away from zero"}
_TO_WHOLE: dict[str, injection.Change] = {
    "toward zero": torch.trunc,
    "down": torch.floor,
    "up": torch.ceil,
    "with ties away from zero": lambda x: (x + x.sign() / 2).trunc(),
    "with ties up": lambda x: (x + 0.5).floor(),
}
# Of two places that fit alike, the output's own rounding is the likelier.
_INNER = 0.02


def last(failure: FailedOutput) -> Iterator[Hypothesis]:
    format, truth = failure.allowance.format, failure.unchanged
    if failure.allowance.discrete:
        return
    exact = torch.from_numpy(truth)
    cut = {way: rounding.quantize(exact, format, direction=d).numpy() for d, way in _WAYS.items()}
    low, high = np.minimum(*cut.values()), np.maximum(*cut.values())
    for way, rounded in (cut | {"down": low, "up": high}).items():
        said = f"rounding {failure.named()} {way}"
        yield Hypothesis(Cause.TRUNCATION, said, _FIX, rounded)
        # Behind other noise only the average shift is left to see.
        yield Hypothesis(Cause.TRUNCATION, said, _FIX, truth + rounded - (low + high) / 2)


def to_whole_numbers(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = [node for node in injection.computing(failure) if node.rule.rounds_to_nearest]
    for site in injection.together_and_apart(nodes):
        for way, change in _TO_WHOLE.items():
            result = injection.instead(failure, site, change)
            yield Hypothesis(
                Cause.TRUNCATION, f"rounding to a whole number {way}", _FIX, result, site[0].location
            )


def inner(failure: FailedOutput) -> Iterator[Hypothesis]:
    for site in injection.sites(failure):
        node, own = site[0], site[0].outputs[0].format
        for format in [own] if own.bits < 32 else injection.suspects(failure):
            said = f"rounding the result of {node.title} to {format} toward zero"
            result = injection.on_results(failure, site, injection.narrowing(format, -1))
            yield Hypothesis(Cause.TRUNCATION, said, _FIX, result, node.location, _INNER)


EXPERIMENTS = [
    Experiment(Rank.EDIT, last),
    Experiment(Rank.EDIT, to_whole_numbers),
    Experiment(Rank.ROUNDING, inner),
]
