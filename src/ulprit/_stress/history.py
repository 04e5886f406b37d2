"""Whether a failure comes from its input at all, or from earlier calls, or from chance."""

from typing import NamedTuple

from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._stress import wrappers
from ulprit._stress.bench import FAINT, Bench, Outcome
from ulprit._stress.trial import ORDINARY, SkipError, Trial
from ulprit._values import arrays

# A fault that shows in nine calls of ten is told from a steady one in more than half of all searches, and
# one that shows in half of them in all but 1 of 256.
_CALLS = 8
_STALE_FIX = (
    "clear every workspace and accumulator at the start of a call, and key a cache by all that it depends "
    "on. An address or a shape says nothing about values."
)
_CHANCE_FIX = "look for a missing barrier or synchronisation, or for two threads that write one place."


class Unsteady(NamedTuple):
    """How a failure depends on more than its input."""

    diagnosis: Diagnosis | None
    earlier: tuple[Trial, ...] = ()
    """The calls that bring it about."""
    by_chance: bool = False


def _stale(evidence: str, *earlier: Trial) -> Unsteady:
    return Unsteady(Diagnosis(cause=Cause.STALE_STATE, evidence=evidence, fix=_STALE_FIX), earlier)


def _same_output(a: Outcome, b: Outcome) -> bool:
    first, second = a.judgement.assessments, b.judgement.assessments
    return len(first) == len(second) and all(
        arrays.same_bits(x.got, y.got) for x, y in zip(first, second, strict=True)
    )


def _in_same_buffers(bench: Bench, failure: Outcome) -> Unsteady | None:
    trial = failure.trial
    if trial.wrapper is None or trial.wrapper.function is not wrappers.after_other_values:
        return None
    if not all(bench.passes(trial.plain) and bench.again(failure).failed for _ in range(2)):
        return None
    return _stale(
        "the input passes in new buffers, and fails in buffers that a call has had with other values."
    )


def _follows_last_call(bench: Bench, failure: Outcome, own: Trial) -> Unsteady | None:
    """In the order A, B, B, A, which no state that merely alternates can follow."""
    sizes = {name: max(size, own.sizes[name]) for name, size in failure.trial.sizes.items()}
    for size in dict.fromkeys(tuple(s.values()) for s in (own.sizes, sizes)):
        trials = [Trial(dict(zip(sizes, size, strict=True)), draw=draw) for draw in (2, 3)]
        try:
            earlier = [bench.run(trial, judge_fairness=False) for trial in trials]
        except SkipError:
            continue
        outputs = []
        for turn in (0, 1, 1, 0):
            bench.again(earlier[turn])
            outputs.append(bench.again(failure))
        a, b, b_again, a_again = outputs
        if _same_output(a, a_again) and _same_output(b, b_again) and not _same_output(a, b):
            evidence = (
                "the output follows the call before: on one input, it is the same each time after one "
                "earlier input, and another each time after a second."
            )
            return _stale(evidence, trials[0])
    return None


def _first_call_counts(bench: Bench, failure: Outcome, own: Trial) -> Unsteady | None:
    """A cache by shape: whichever draw comes first at some sizes passes, and the next one fails."""
    if failure.trial.changes or not failure.trial.draw:
        return None
    for name, size in failure.trial.sizes.items():
        unused = failure.trial.resized(**{name: size + (size & -size)})
        if bench.passes(unused) and bench.fails(Trial(unused.sizes)) and bench.passes(unused):
            evidence = "at any one shape, the first values that the kernel gets pass, and later ones fail."
            return _stale(evidence, Trial(failure.trial.sizes))
    try:
        same = _same_output(bench.run(Trial(failure.trial.sizes), judge_fairness=False), failure)
    except SkipError:
        return None
    evidence = "the kernel gives, bit for bit, the right answer to an earlier input."
    return _stale(evidence, own) if same and bench.passes(Trial(failure.trial.sizes)) else None


def unsteadiness(bench: Bench, failure: Outcome, passed: Outcome | None) -> Unsteady | None:
    """`passed` is the first input that passed. None if the failure comes from its input alone."""
    own = Trial(bench.generator.defaults) if passed is None else passed.trial
    with bench.fresh_addresses():
        if found := _in_same_buffers(bench, failure):
            return found
        repeats = [bench.again(failure) for _ in range(_CALLS)]
        if passed is not None and all(bench.again(passed).failed for _ in range(_CALLS)):
            evidence = f"an input that passed ({own}) now fails on each of {_CALLS} calls."
            return _stale(evidence, own, *[failure.trial] * (failure.trial.family is not ORDINARY))
        if found := _follows_last_call(bench, failure, own) or _first_call_counts(bench, failure, own):
            return found
    passes = sum(not repeat.failed for repeat in repeats)
    if not passes:
        return None
    evidence = f"the same input failed, and then passed in {passes} of {_CALLS} more calls."
    # Errors near the end of the budget pass at times whatever their cause.
    clear = failure.severity > FAINT
    diagnosis = Diagnosis(cause=Cause.NONDETERMINISTIC, evidence=evidence, fix=_CHANCE_FIX)
    return Unsteady(diagnosis if clear else None, by_chance=True)
