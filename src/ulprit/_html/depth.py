"""The geometry of the plot of a model's errors against depth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ulprit._results.model import Depth, layer_number
from ulprit._results.verdict import Verdict

WIDTH, HEIGHT = 1000, 300
LEFT, TOP, BOTTOM = 44, 8, HEIGHT - 24
# Errors are cut off here: beyond 10 nothing is left of a tensor, and no format rounds as finely as 1e-9.
_LOWEST, _HIGHEST = -9, 1
_LABELS = 16


class Mark(NamedTuple):
    depth: Depth
    x: float
    added: float
    budget: float


class Plot(NamedTuple):
    marks: list[Mark]
    """Those that fail come last, and so lie on top."""
    step: float
    inherited: str
    """The points of a polyline."""
    decades: list[tuple[float, str]]
    labels: list[tuple[float, str]]


def _decade(value: float | None) -> float:
    return min(max(math.log10(value), _LOWEST), _HIGHEST) if value else -math.inf


def _labels(depths: Sequence[Depth], step: float) -> list[tuple[float, str]]:
    """Where each layer starts; without numbered layers, each tensor's place in the order."""
    numbers = [layer_number(depth.place) for depth in depths]
    numbers = numbers if any(numbers) else [str(n) for n in range(len(depths))]
    starts = [(i, n) for i, n in enumerate(numbers) if n is not None and (not i or n != numbers[i - 1])]
    return [(round(LEFT + i * step, 1), n) for i, n in starts[:: -(-len(starts) // _LABELS) or 1]]


def plot(all_depths: Sequence[Depth]) -> Plot | None:
    depths = [depth for depth in all_depths if depth.added is not None]
    figures = [_decade(value) for d in depths for value in (d.added, d.inherited, d.budget) if value]
    if not figures:
        return None
    low, step = math.floor(min(figures) - 0.1), (WIDTH - LEFT) / len(depths)
    high = max(math.ceil(max(figures)), low + 2)

    def y(decade: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (max(decade, low) - low) / (high - low), 1)

    marks = [
        Mark(depth, round(LEFT + (i + 0.5) * step, 1), y(_decade(depth.added)), y(_decade(depth.budget)))
        for i, depth in enumerate(depths)
    ]
    known = (mark for mark in marks if mark.depth.inherited is not None)
    return Plot(
        marks=sorted(marks, key=lambda mark: mark.depth.output.verdict != Verdict.ROUNDING),
        step=round(step, 2),
        inherited=" ".join(f"{mark.x},{y(_decade(mark.depth.inherited))}" for mark in known),
        decades=[(y(decade), f"1e{decade}" if decade else "1") for decade in range(low, high + 1)],
        labels=_labels(depths, step),
    )
