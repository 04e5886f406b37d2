"""From a failure to a small one, and to the edge where it starts."""

from collections.abc import Iterator

from ulprit._stress.bench import FAINT, Bench, Outcome
from ulprit._stress.trial import Trial

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256)


def _least(bench: Bench, outcome: Outcome, name: str, high: int) -> Outcome:
    """The failure at the smallest size that doubling and then bisection find."""
    low, size, best = 0, 1, outcome
    # A faint failure has no sharp edge to find, and each of its trials needs the whole budget.
    while high - low > (1 if outcome.severity > FAINT else max(1, high // 2)):
        if found := bench.fails(outcome.trial.resized(**{name: size}), outcome):
            best, high = found, size
        else:
            low = size
        size = 2 * size if best is outcome and 2 * size < high else (low + high) // 2
    return best


def smaller(bench: Bench, outcome: Outcome) -> Iterator[Outcome]:
    """Ever smaller failures."""
    if outcome.trial.family.shrink is not None:
        yield (outcome := outcome.trial.family.shrink(bench, outcome))
    for name, size in outcome.trial.sizes.items():
        yield (outcome := _least(bench, outcome, name, size))


def period(bench: Bench, trial: Trial) -> tuple[str, int] | None:
    """A size, and the width whose multiples pass while the sizes beside them fail."""
    for name, size in trial.sizes.items():
        for width in _WIDTHS:
            if size % width == 0 or size == bench.generator.defaults[name]:
                continue
            first = (size // width | 1) * width
            multiples = [first, first + 2 * width]
            if all(bench.passes(trial.resized(**{name: n})) for n in multiples):
                beside = [n + step for n in multiples for step in (1, width - 1)]
                if all(bench.fails(trial.resized(**{name: n})) for n in dict.fromkeys(beside)):
                    return name, width
                break
    return None


def cliff(bench: Bench, first: Outcome, small: Outcome) -> str | None:
    trial = first.trial
    if trial.family.cliff is not None:
        return trial.family.cliff(bench, first, small)
    clear = trial.family.tentative and trial.changes and first.severity > FAINT and bench.passes(trial.plain)
    return f"fails with {' and '.join(trial.changes)}, and passes without" if clear else None
