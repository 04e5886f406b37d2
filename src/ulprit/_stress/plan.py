"""Which inputs a search tries, and in what order: mild ones first, since their failures are the clearest."""

import math
from collections.abc import Iterator

from ulprit._aten.ops import Kind
from ulprit._error_model.program import Program
from ulprit._stress import layouts, values
from ulprit._stress.bench import Bench, work_of
from ulprit._stress.trial import Sizes, SkipError, Trial
from ulprit._stress.values import Change
from ulprit._values import editing
from ulprit._values.calls import arrays_of

FAMILIES = (
    "scales", "offsets", "signs", "constants", "outliers", "zeros", "subnormals", "ties", "masks", "sizes",
    "lengths", "layouts", "every-value",
)  # fmt: skip
# In elements computed by one run of the reference: a trial of the usual kind, and the largest of all.
_USUAL_WORK, _MOST_WORK = 1 << 20, 1 << 23
# Odd sizes on both sides of the usual vector and tile widths, then those below any width.
_SIZES = (129, 65, 63, 33, 31, 17, 7, 3, 2, 1)
# A sum of ones stalls at 256 in bfloat16 and 2,048 in float16, later in lanes, and overflows
# float16 past 65,504.
_LENGTHS = (257, 515, 2049, 8195, 70001)
# What the other sizes shrink to beside a long one: enough rows to tell a pattern from chance.
_BESIDE_LONG = 4
_LEAST_USUAL = 32


def usual_sizes(bench: Bench, program: Program) -> Sizes:
    """The generator's own sizes, halved where that saves the most, until a trial is cheap."""
    sizes, work = dict(bench.generator.defaults), work_of(program)
    while work > _USUAL_WORK:
        # The larger size wins a tie.
        halved = [
            sizes | {n: sizes[n] // 2}
            for n in sorted(sizes, key=lambda n: -sizes[n])
            if sizes[n] > _LEAST_USUAL
        ]
        costs = [_work(bench, smaller) or work for smaller in halved]
        if not costs or min(costs) > 0.8 * work:
            break
        sizes, work = halved[costs.index(min(costs))], min(costs)
    return sizes


def _changes(bench: Bench, program: Program) -> list[Change]:
    arrays = bench.generator.arrays
    formats = {name: editing.format_of(arrays[name]) for name in bench.generator.varied}
    return list(
        values.changes(
            formats, masks=any(node.rule.maximum or node.kind is Kind.SELECT for node in program.nodes)
        )
    )


def fixed_trials(bench: Bench, program: Program, sizes: Sizes) -> list[Trial]:
    trials = [
        Trial(sizes, "layouts", layout=name) for name in layouts.LAYOUTS if bench.generator.has_layout(name)
    ]
    work = _work(bench, sizes)
    for name, size in sizes.items():
        # Growing a size may cost as much as its square.
        most = 0 if _explodes(bench, sizes, name) else _MOST_WORK
        near = [n for n in dict.fromkeys((size + 1, size - 1, *_SIZES)) if 0 < n != size]
        trials += [
            Trial(sizes | {name: n}, "sizes") for n in near if n <= size + 1 or work * (n / size) ** 2 <= most
        ]
    if len(sizes) > 1:
        trials += [Trial(dict.fromkeys(sizes, n), "sizes") for n in (5, 1)]
    # A failure on a few elements says little about its cause, so those sizes come last.
    few = [trial for trial in trials if any(n < min(8, sizes[name]) for name, n in trial.sizes.items())]
    changed = [Trial(sizes, change.family, change) for change in _changes(bench, program)]
    return [trial for trial in trials if trial not in few] + changed + few


def long_trials(bench: Bench, sizes: Sizes) -> Iterator[tuple[Trial, bool]]:
    """Each size in turn grows as far as its measured cost allows. The flag says whether it does."""
    varied = tuple(bench.generator.varied)
    for name in sizes:
        if _explodes(bench, sizes, name):
            yield Trial(sizes | {name: _LENGTHS[0]}, "lengths"), False
            continue
        small = {other: min(size, _BESIDE_LONG) for other, size in sizes.items()}
        start = next((s for s in (small, sizes) if _work(bench, s | {name: _LENGTHS[0] // 2})), sizes)
        before, work, power = _LENGTHS[0] // 2, bench.last_work, 2.0
        for length in _LENGTHS:
            trial = Trial(start | {name: length}, "lengths")
            affordable = work * (length / before) ** power <= _MOST_WORK
            yield trial, affordable
            if not affordable:
                continue
            if bench.last_work > work:
                # A term that is still small may be the square one, so the exponent is rounded up.
                power = max(1, math.ceil(math.log(bench.last_work / work, length / before) - 0.02))
                before, work = length, bench.last_work
            if varied and length in _LENGTHS[2::2]:
                for kind, amount in ("offset", 2), ("constant", 1):
                    yield Trial(trial.sizes, "lengths", Change(kind, amount, varied)), True


def _explodes(bench: Bench, sizes: Sizes, name: str) -> bool:
    """Whether a size is an exponent, such as the log of a length: one more doubles the arguments."""
    try:
        calls = [bench.generator.make(Trial(sizes | {name: sizes[name] + step})) for step in (0, 1, 2)]
    except SkipError:
        return False
    counts = [max((math.prod(a.shape) for a in arrays_of(call).values()), default=0) for call in calls]
    return 0 < 4 * counts[0] <= 2 * counts[1] <= counts[2] and counts[1] ** 2 <= counts[0] * counts[2]


def _work(bench: Bench, sizes: Sizes) -> int:
    try:
        return work_of(bench.program(bench.generator.make(Trial(sizes))))
    except Exception:
        return 0
