"""The geometry of the heat map and the histogram."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Shade(NamedTuple):
    upto: float
    label: str
    colour: str


# Blue is within the budget and orange to red beyond it. Each side darkens, so no shade rests on hue alone.
SHADES = (
    Shade(0.25, "\N{LESS-THAN OR EQUAL TO} 0.25", "#e3eef8"),
    Shade(1, "\N{LESS-THAN OR EQUAL TO} 1", "#a9cbe8"),
    Shade(2, "> 1", "#fdb863"),
    Shade(10, "> 2", "#ef7b2b"),
    Shade(100, "> 10", "#c7341f"),
    Shade(math.inf, "> 100 or NaN", "#67001f"),
)


def _shade(ratio: float) -> Shade:
    return next((shade for shade in SHADES if ratio <= shade.upto), SHADES[-1])


def heat_paths(tiles: Sequence[Sequence[float]]) -> list[tuple[Shade, str]]:
    """One SVG path for each shade, with a tile as the unit square and runs of a shade joined."""
    runs: dict[Shade, list[str]] = {}
    for y, row in enumerate(tiles):
        x = 0
        for shade, run in itertools.groupby(row, _shade):
            width = len(list(run))
            runs.setdefault(shade, []).append(f"M{x} {y}h{width}v1h-{width}z")
            x += width
    return [(shade, "".join(parts)) for shade, parts in runs.items()]


def extent(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of an output, as the heat map sees it."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def bars(histogram: Sequence[tuple[str, int]]) -> list[tuple[str, int, float]]:
    """(label, count, length in percent), on a log scale: one wrong element in a million must show."""
    top = max((count for _, count in histogram), default=0)
    return [(label, count, count and 100 * math.log1p(count) / math.log1p(top)) for label, count in histogram]
