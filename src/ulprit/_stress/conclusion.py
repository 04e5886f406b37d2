"""What a search has covered, and its verdict if it found no failure."""

import collections
import contextlib
import dataclasses

from ulprit._errors import UsageError
from ulprit._results import text
from ulprit._results.report import Report, Search
from ulprit._results.verdict import Level, Verdict, loosest
from ulprit._stress.search import Explorer
from ulprit._values import arrays, editing, trees

# The report names this many different refusals; `Search.skipped` has all.
_MOST_NAMED = 3


def search_of(explorer: Explorer) -> Search:
    scope = explorer.scope
    listed, unaffordable = ({}, []) if scope is None else (scope.listed, scope.unaffordable)
    covered = [f"{family} ({count})" for family, count in explorer.judged.items() if family != "every-value"]
    covered += [f"{count:,} values of {name}" for name, count in listed.items()]
    skipped = [(str(trial), str(why)) for trial, why in explorer.skipped]
    skipped += [(str(trial), "it would take too much time or memory") for trial in unaffordable]
    seed = explorer.bench.standard.seed
    return Search(seed=seed, judged=explorer.judged.total(), covered=tuple(covered), skipped=tuple(skipped))


def refusal_notes(explorer: Explorer) -> list[str]:
    by_reason = collections.defaultdict(list)
    for trial, why in explorer.refusals:
        # Messages that differ only in their numbers are one refusal.
        by_reason[str(why).translate(dict.fromkeys(b"0123456789"))].append((trial, why))
    groups = sorted(by_reason.values(), key=len, reverse=True)
    notes = [
        f"Refused: {text.plural(len(group), 'input')}, such as {group[0][0]}; {str(group[0][1]).rstrip('.')}."
        for group in groups[:_MOST_NAMED]
    ]
    others = sum(map(len, groups[_MOST_NAMED:]))
    return notes + [f"Refused for other reasons: {text.plural(others, 'input')}."] * bool(others)


def _other_dtypes(explorer: Explorer, report: Report) -> str | None:
    """Says so if the dtype that was asked for is nowhere among the arguments and the outputs."""
    generator = explorer.bench.generator
    ran = {arrays.dtype_name(a.dtype) for a in editing.float_arguments(generator.ordinary).values()}
    stated = any(value is generator.dtype for _, value in trees.leaves(generator.ordinary))
    with contextlib.suppress(UsageError, TypeError):
        asked = arrays.dtype_name(generator.dtype)
        present = {
            arrays.dtype_name(v.dtype) for _, v in trees.leaves(generator.ordinary) if arrays.is_array(v)
        }
        if ran and not stated and asked not in present | {output.dtype for output in report.outputs}:
            return f"{asked} was asked for, but the generator gives {text.listed(sorted(ran))}"
    return None


def _most_common(explorer: Explorer) -> str:
    trial, why = max(explorer.lost, key=lambda lost: sum(str(w) == str(lost[1]) for _, w in explorer.lost))
    return f"The most common reason, as on {trial}: {str(why).rstrip('.')}."


def without_failure(explorer: Explorer, limit: str) -> Report:
    """`limit` words the limit that has stopped the search, if one has."""
    search, first = search_of(explorer), explorer.first_pass
    notes = refusal_notes(explorer) + [f"The search stopped at its limit of {limit}."] * bool(
        explorer.stopped_by
    )

    def inconclusive(summary: str, why: str) -> Report:
        return Report(verdict=Verdict.INCONCLUSIVE, summary=summary, notes=(why, *notes), search=search)

    if first is None:
        why = f"On the generator's own input: {search.skipped[0][1].rstrip('.')}."
        return inconclusive("no input could be judged", why)
    if other := _other_dtypes(explorer, first.report):
        return inconclusive(other, "Make the arguments in the dtype that `inputs` gets, or ask for theirs.")
    if len(explorer.lost) > search.judged:
        summary = f"only {search.judged} of {search.judged + len(explorer.lost)} inputs could be judged"
        notes.insert(0, "Keep the search to valid inputs with `domain`, `without` or the generator.")
        return inconclusive(summary, _most_common(explorer))
    level = loosest(explorer.levels)
    if level is Level.WORKING and first.report.level is not level:
        notes.insert(
            0,
            f"On some inputs, such as {explorer.levels[level]}, the errors are beyond the budget of the "
            "reference as written, and within that of working precision. Contract(strict=True) forbids them.",
        )
    return dataclasses.replace(
        first.report,
        summary=f"within the budget on all {search.judged} inputs that could be judged",
        level=level,
        notes=(*first.report.notes, f"These figures are from the input {first.trial}.", *notes),
        search=search,
    )
