"""`audit`: judges each op of a running program on its actual inputs, and names the lines at fault."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

from ulprit import _contract
from ulprit._aten import watch
from ulprit._audit.auditor import AuditOptions, Auditor
from ulprit._audit.results import AuditResult, Finding, Headroom, ScriptEnd, Unjudged
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.text import listed, plural
from ulprit._results.verdict import Level, Verdict

# More places than this make a note that nobody reads.
_LISTED = 8


class Audit:
    """An audit, as `ulprit.audit` gives it. Its results can be read at any time, also after an exception."""

    def __init__(self, options: AuditOptions) -> None:
        self._options = options
        self._auditor: Auditor | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._auditor is not None:
            raise UsageError("An audit can be entered only once. Call ulprit.audit() again for another.")
        self._auditor = Auditor(self._options)
        self._stack.enter_context(watch.watching(self._auditor, self._auditor.unseen))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The most harmful first; an origin comes before what it led to."""
        return self._started.ledger.findings()

    @property
    def unjudged(self) -> tuple[Unjudged, ...]:
        return self._started.ledger.unjudged()

    @property
    def headroom(self) -> tuple[Headroom, ...]:
        """For each module, forward and backward; the least room first."""
        return self._started.ledger.headroom()

    @property
    def verdict(self) -> Verdict:
        return self._result().verdict

    @property
    def level(self) -> Level | None:
        """For a pass: the loosest level of rounding that any op needed. None with `ranges_only`."""
        return self._result().level

    @property
    def ok(self) -> bool:
        return self._result().ok

    def __bool__(self) -> bool:
        """`assert audit` must be able to fail."""
        return self.ok

    def __str__(self) -> str:
        return str(self._result())

    def __repr__(self) -> str:
        if self._auditor is None:
            return "<Audit, not started>"
        return f"<Audit {self._result()._headline()}>"

    def to_dict(self) -> dict[str, Any]:
        return self._result().to_dict()

    def to_json(self) -> str:
        return self._result().to_json()

    @property
    def _started(self) -> Auditor:
        if self._auditor is None:
            raise UsageError("This audit has not run. Use it as `with ulprit.audit() as a:`.")
        return self._auditor

    def _result(self, script: ScriptEnd | None = None) -> AuditResult:
        unfinished = script is not None and script.status != 0
        auditor, findings, unjudged = self._started, self.findings, self.unjudged
        seen, missed = auditor.judged + auditor.range_checked, sum(item.count for item in unjudged)
        notes = []
        if self._options.ranges_only:
            notes.append(
                "Only ranges were checked: no op was held to its budget, and no update was followed."
            )
        elif auditor.range_checked:
            sampled = plural(auditor.range_checked, "repeated call")
            notes.append(f"Only the ranges of {sampled} were checked.")
        if auditor.left_out:
            notes.append(f"The filters left out {plural(auditor.left_out, 'op')}.")
        if wider := list(auditor.ledger.at_working_precision):
            notes.append(f"Within the budget of working precision only: {listed(wider, _LISTED)}.")
        if findings:
            verdict = Verdict.BUG
            counts = f"{plural(len(findings), 'finding')} in {plural(seen, 'op')}"
            summary = f"{counts}, the worst at {findings[0].place}"
        elif seen:
            verdict = Verdict.INCONCLUSIVE if missed or unfinished else Verdict.ROUNDING
            summary = f"no findings in {plural(seen, 'op')}"
        else:
            verdict = Verdict.INCONCLUSIVE
            summary = (
                "no op matched the filters" if auditor.left_out and not missed else "no float op was judged"
            )
        summary += f"; {plural(missed, 'op')} could not be judged" * bool(missed)
        level = Level.WORKING if wider else Level.AS_WRITTEN
        return AuditResult(
            verdict=verdict,
            summary=f"{summary}; {script}" if unfinished else summary,
            findings=findings,
            judged=auditor.judged,
            unjudged=unjudged,
            headroom=self.headroom,
            notes=tuple(notes),
            ranges_only=self._options.ranges_only,
            script=script,
            level=level if verdict == Verdict.ROUNDING and not self._options.ranges_only else None,
        )


def _patterns(name: str, given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise UsageError(
            f"{name} must be a name or a list of names, in which * matches anything, not {given!r}."
        )
    return patterns


def audit(
    *,
    modules: str | Sequence[str] | None = None,
    ops: str | Sequence[str] | None = None,
    every: int = 1,
    ranges_only: bool = False,
    contract: Contract | None = None,
) -> Audit:
    """A context manager that judges each PyTorch op in its block, forward and backward, against float64.

    `modules` and `ops` limit it to those names, with `*` as a wildcard; a module includes its children.
    With `every`, only the first call of each op at each line and every `every`-th after it is held to its
    budget, and the others have their ranges checked. `ranges_only` checks the ranges alone.
    """
    if not isinstance(every, int) or isinstance(every, bool) or every < 1:
        raise UsageError(f"every must be a whole number from 1 up, not {every!r}.")
    if not isinstance(ranges_only, bool):
        raise UsageError(f"ranges_only is True or False, not {ranges_only!r}.")
    options = AuditOptions(
        contract=_contract.resolve(contract),
        modules=_patterns("modules", modules),
        ops=_patterns("ops", ops),
        every=every,
        ranges_only=ranges_only,
    )
    return Audit(options)
