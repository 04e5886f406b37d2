"""Other sizes: odd ones, tiny ones, and long ones."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from ulprit._stress.bench import Bench, Outcome
from ulprit._stress.changes import CONSTANT, OFFSET, Change, varied
from ulprit._stress.scope import MOST_WORK, USUAL_WORK, Scope
from ulprit._stress.trial import Family, Raising, Sizes, SkipError, Stage, Trial
from ulprit._values.calls import arrays_of

# Odd sizes on both sides of the usual vector and tile widths, and those below any width.
_ODD, _TINY = (17, 31, 33, 65, 129), (7, 3, 2, 1)
# A sum of ones stalls at 256 in bfloat16 and 2,048 in float16, later in lanes, and overflows
# float16 past 65,504.
_LENGTHS = (257, 515, 2049, 8195, 70001)
# What the other sizes shrink to beside a long one: enough rows to tell a pattern from chance.
_BESIDE_LONG = 4
# The widest block that a kernel may demand a multiple of.
_WIDEST = 128
# How many trials change all the sizes at once, each by a factor of at most this.
_TOGETHER, _FACTOR = 4, 2.2


def _explodes(scope: Scope, name: str) -> bool:
    """Whether a size is an exponent, such as the log of a length: one more doubles the arguments."""
    counts: list[int] = []
    for step in range(3):
        try:
            call = scope.generator.make(Trial(scope.sizes | {name: scope.sizes[name] + step}))
        except SkipError:
            return False
        counts.append(max((math.prod(a.shape) for a in arrays_of(call).values()), default=0))
        if step and not counts[-1] >= 2 * counts[-2] > 0:
            return False
    return counts[1] ** 2 <= counts[0] * counts[2]


def _block(size: int) -> int:
    """What the generator's own size shows a kernel to take: multiples of its largest power of two."""
    return min(size & -size, _WIDEST)


def _reach(scope: Scope, sizes: Sizes, name: str, goal: int, work: float) -> Generator[Trial, None, int]:
    """Trials up to that size, or if it is refused to a multiple beside it. Gives the size that ran."""
    block = _block(scope.generator.defaults[name])
    for size in dict.fromkeys((goal, -(-goal // block) * block)):
        if size in scope.bench.costs.rungs(sizes, name):
            return size
        reached = False
        for step in scope.bench.costs.way_to(sizes, name, size, work):
            yield Trial(sizes | {name: step})
            reached = step == size
        if not reached:
            scope.unaffordable.append(Trial(sizes | {name: size}))
            return 0
        if size in scope.bench.costs.rungs(sizes, name):
            return size
    return 0


def _usual_trial(scope: Scope) -> Iterator[Trial]:
    if any(n not in scope.bench.costs.rungs(scope.sizes, name) for name, n in scope.sizes.items()):
        yield scope.trial()


def _together(scope: Scope, free: list[str]) -> Iterator[Trial]:
    """Tiles meet in ways that no one size shows. One size shrinks as another grows, so the cost stays."""
    rng, sizes = np.random.default_rng(scope.bench.standard.seed), scope.sizes
    yield Trial(sizes | {name: sizes[name] + 1 for name in free})
    for turn in range(_TOGETHER):
        powers = rng.permutation(np.linspace(-1, 1, len(free)))
        block = {name: max(1, _block(sizes[name]) // 4) if turn % 2 else 1 for name in free}
        wanted = {name: sizes[name] * _FACTOR**power for name, power in zip(free, powers, strict=True)}
        yield Trial(
            sizes | {name: max(1, round(n / block[name])) * block[name] for name, n in wanted.items()}
        )


def _sizes(scope: Scope) -> Iterator[Trial]:
    yield from _usual_trial(scope)
    sizes, free = scope.sizes, [name for name in scope.sizes if not _explodes(scope, name)]
    for name, size in sizes.items():
        smaller = [n for n in dict.fromkeys((size - 1, *_ODD[::-1], *_TINY)) if 0 < n < size]
        yield Trial(sizes | {name: size + 1})
        refused = scope.last_skip is not None
        for n in smaller:
            yield Trial(sizes | {name: n}, stage=Stage.FEW if n < min(8, size) else None)
        if refused and size > 2:
            yield from (Trial(sizes | {name: n}) for n in (size // 2, size // 2 * 3) if name in free)
        for n in sorted({*_TINY, *_ODD}):
            if name in free and n > size + 1:
                mark = len(scope.unaffordable)
                yield from _reach(scope, sizes, name, n, 3 * max(scope.work, USUAL_WORK))
                # With smaller other sizes, `lengths` goes on from here.
                del scope.unaffordable[mark:]
    if len(free) > 1:
        yield from _together(scope, free)
        few = (sizes | {name: min(n, sizes[name] + 1) for name in free} for n in (5, 1))
        yield from (Trial(small, stage=Stage.FEW) for small in few)


def _start(scope: Scope, name: str) -> Generator[Trial, None, Sizes]:
    """The other sizes as small as they are taken, and this one as large as it has been."""
    sizes, costs = scope.sizes, scope.bench.costs
    reached = max(n for n in (sizes[name], *costs.rungs(sizes, name)) if n < _LENGTHS[0] or n == sizes[name])
    for least in (_BESIDE_LONG, 8 * _BESIDE_LONG):
        small = {other: min(size, least) for other, size in sizes.items()} | {name: reached}
        if reached not in costs.rungs(small, name):
            yield Trial(small)
        if reached in costs.rungs(small, name):
            return small
    return sizes


def _lengths(scope: Scope) -> Iterator[Trial]:
    yield from _usual_trial(scope)
    names = varied(scope)
    for name in scope.sizes:
        if _explodes(scope, name):
            scope.unaffordable.append(Trial(scope.sizes | {name: _LENGTHS[0]}))
            continue
        start = yield from _start(scope, name)
        longest = biased = 0
        for length in _LENGTHS:
            size = yield from _reach(scope, start, name, length, MOST_WORK)
            longest = size or longest
            if longest > biased and names and length in _LENGTHS[2::2]:
                biased = longest
                for way, amount in (OFFSET, 2), (CONSTANT, 1):
                    yield Trial(start | {name: longest}, (Change(way, amount, names),))


def _from_length(bench: Bench, first: Outcome, small: Outcome) -> str | None:
    grown = [name for name, size in first.trial.sizes.items() if size > bench.generator.defaults[name]]
    size = small.trial.sizes[grown[0]] if grown else 0
    return f"fails from about {grown[0]} = {size}" if size > 1 else None


FAMILIES = [
    Family("sizes", Stage.SHAPES, _sizes, Raising.REFUSAL),
    Family("lengths", Stage.LONG, _lengths, Raising.REFUSAL, cliff=_from_length),
]
