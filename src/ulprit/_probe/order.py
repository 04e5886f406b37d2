"""Lanes and blocks, from the order in which terms meet.

At the greatest depth, `large + small - large` keeps the small term only if the two large terms cancel
before it meets either, or if they all meet in a sum too wide to measure.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ulprit._probe.rig import Rig, Triple, first_true

# Every lane count up to this is tried, and beyond it 1, 3 and 5 times a power of two.
ALL_LANES_UP_TO = 32
# Any tree adds pairs, so only a third term in a row shows a running sum.
SHORTEST_RUN = 3
# An unrolled loop may add this many terms to each other before it adds them to a running sum.
LARGEST_GROUP = 4
# Past the end of any such group.
VERIFIED_STEPS = 2 * LARGEST_GROUP

_Loses = Callable[[Sequence[Triple]], list[bool]]


class Order(NamedTuple):
    lanes: int | None = None
    blocks: int | None = None
    block_length: int | None = None
    run: tuple[int, ...] = ()
    """The places of the first terms of one running sum."""


def _sooner(loses: _Loses, pairs: Sequence[tuple[int, int]]) -> list[bool]:
    """For each (a, b), whether term a joins term 0 before term b does."""
    lost = loses([triple for a, b in pairs for triple in (Triple(0, a, b), Triple(0, b, a))])
    return [first and not second for first, second in zip(lost[::2], lost[1::2], strict=True)]


def _partner(loses: _Loses, length: int, group: set[int]) -> int | None:
    """The nearest of the terms that join term 0 first, after those in `group`."""
    far = {odd << shift for odd in (1, 3, 5) for shift in range(length.bit_length())}
    sooner = sorted(place for place in far.union(range(ALL_LANES_UP_TO)) - group if place < length)
    best = None
    while sooner:
        best, *rivals = sooner
        sooner = list(itertools.compress(rivals, _sooner(loses, [(rival, best) for rival in rivals])))
    return best


def _run_length(loses: _Loses, length: int, stride: int, width: int) -> int:
    """How many terms, `stride` apart, join term 0 one by one."""

    def outside(steps: list[int]) -> list[bool]:
        # A term of a later block cancels its neighbour in that block before either meets term 0.
        pairs = [
            (step, near) for step in steps for near in (step - 1, step + 1) if 0 < near * stride < length
        ]
        lost = loses([Triple(step * stride, 0, near * stride) for step, near in pairs])
        apart = {step for (step, _), is_lost in zip(pairs, lost, strict=True) if not is_lost}
        return [step in apart for step in steps]

    run = first_true(outside, 1, -(-length // stride), max(1, width // 2))
    # The search took a running sum for granted. In one, each term joins before the next.
    steps = sorted({*range(1, VERIFIED_STEPS), run // 2, run - 2} & set(range(1, run - 1)))
    return run if all(_sooner(loses, [(step * stride, (step + 1) * stride) for step in steps])) else 0


def _running_sums(loses: _Loses, places: range, width: int) -> Order | None:
    length = len(places)
    group = {0}
    while len(group) <= LARGEST_GROUP and (stride := _partner(loses, length, group)):
        run = _run_length(loses, length, stride, width)
        if run >= SHORTEST_RUN:
            block = min(length, run * stride)
            lanes = stride // sum(place < stride for place in group)
            return Order(lanes, _blocks(length, block, stride), block, tuple(places[:block:stride]))
        group |= {place + stride for place in group}
    return None


def _wide_block(rig: Rig, bits: int) -> int | None:
    """The length of a first block that is added in more than `bits` bits, and then rounded to that many."""

    def beyond(places: Sequence[int]) -> list[bool]:
        return rig.loses([(Triple(0, 1, place), min(bits + 1, rig.depth)) for place in places])

    end = first_true(beyond, 2, rig.length, rig.rows)
    if not SHORTEST_RUN < end < rig.length:
        return None
    # Narrow lanes also give an edge, but the places around it do not fall on two sides.
    around = [place for place in (2, end // 2, end + 1, end + 2, rig.length - 1) if place < rig.length]
    return end if beyond(around) == [place >= end for place in around] else None


def _blocks(length: int, block: int, stride: int) -> int:
    whole, rest = divmod(length, block)
    # Each block may leave a tail that is shorter than its stride.
    return whole + (rest >= whole * stride)


def measure(rig: Rig, bits: int) -> Order:
    """Where blocks are nested, those whose sums are rounded to `bits` are given, or else the innermost."""
    places = range(rig.length)

    def forwards(triples: Sequence[Triple]) -> list[bool]:
        return rig.loses([(triple, rig.depth) for triple in triples])

    def backwards(triples: Sequence[Triple]) -> list[bool]:
        return forwards([Triple(*(places[-1 - place] for place in triple)) for triple in triples])

    found = _running_sums(forwards, places, rig.rows) or _running_sums(backwards, places[::-1], rig.rows)
    found = found or Order()
    if found.run and rig.loses([(Triple(*found.run[:3]), min(bits, rig.depth))])[0]:
        return found
    wide = _wide_block(rig, bits)
    return found if wide is None else found._replace(blocks=_blocks(rig.length, wide, 1), block_length=wide)
