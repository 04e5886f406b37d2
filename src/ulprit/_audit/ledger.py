"""Groups what an audit sees. It grows with the program's lines and modules, never with its steps."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ulprit import formats
from ulprit._aten.sites import CallSite
from ulprit._audit.results import Example, Finding, Headroom, Unjudged
from ulprit._audit.scans import Census
from ulprit._audit.step import Execution, format_of
from ulprit._results.verdict import Cause

_NARROW = ("float16", "float8_e4m3fn", "float8_e5m2")


class Harm(IntEnum):
    """The worst first."""

    NOT_FINITE = 0
    OUTSIDE_BUDGET = 1
    IMPOSSIBLE_DRAW = 2
    FLUSHED = 3
    ABSORBED = 4
    SLIGHT = 5
    """Outside the budget, but by about as much as a few more roundings."""
    LATENT = 6


class Story(NamedTuple):
    summary: str
    example: Example
    fix: str


@dataclass(eq=False)
class Group:
    """A finding in the making. It is reported if its count is above zero, or if it led to one that is."""

    harm: Harm
    finding: Finding
    origin: "Group | None"
    count: int = 0
    elements: int = 0
    stands: Callable[[], bool] | None = None
    """Asked at the end, where only the whole run can tell whether it matters."""

    def add(self, elements: int, calls: int = 1) -> None:
        self.count += calls
        self.elements += elements

    def chain(self) -> list["Group"]:
        """From the first origin to this group. An origin is older than its group, so there is no cycle."""
        return [*(self.origin.chain() if self.origin else ()), self]


def where(site: CallSite) -> str:
    return str(site.line or "(no Python line)")


class Ledger:
    def __init__(self) -> None:
        self._groups: dict[object, Group] = {}
        self._unjudged: dict[tuple[str, str], tuple[CallSite, list[int]]] = {}
        self.at_working_precision: dict[str, None] = {}
        """The ops, with their places, that passed only at the second level."""
        self._ranges: dict[tuple[str | None, bool], list[float]] = {}

    def group(
        self,
        site: CallSite,
        step: Execution,
        harm: Harm,
        cause: Cause | None,
        tell: Callable[[], Story],
        origin: Group | None = None,
    ) -> Group:
        """The group of this event."""
        dtype = format_of(step.outputs[0]).name
        root = origin and origin.chain()[0]
        key = (
            site.line,
            site.module,
            site.backward,
            step.op.title,
            dtype,
            Harm.OUTSIDE_BUDGET if harm is Harm.SLIGHT else harm,
            cause,
            root and root.finding.place,
        )
        # A group is told by its first event of the worst kind.
        if key not in self._groups or harm < self._groups[key].harm:
            summary, example, fix = tell()
            finding = Finding(
                cause=cause,
                op=step.op.title,
                location=where(site),
                caller=str(site.caller) if site.caller not in (None, site.line) else None,
                module=site.module,
                backward=site.backward,
                dtype=dtype,
                summary=summary,
                count=0,
                elements=0,
                example=example,
                fix=fix,
            )
            group = self._groups.setdefault(key, Group(harm, finding, origin))
            group.harm, group.finding = harm, finding
        return self._groups[key]

    def cannot_judge(self, site: CallSite, op: str, reason: str) -> None:
        self._unjudged.setdefault((op, reason), (site, [0]))[1][0] += 1

    def needs_working_precision(self, site: CallSite, op: str) -> None:
        self.at_working_precision[f"{op} at {where(site)}{', backward' * site.backward}"] = None

    def note_range(self, site: CallSite, census: Census) -> None:
        figures = self._ranges.setdefault((site.module, site.backward), [0.0, 0, 0, 0])
        figures[0] = max(figures[0], census.largest)
        figures[1] += census.size - census.zeros
        figures[2] += census.lost_in_float16
        figures[3] += census.lost_in_fp8

    def findings(self) -> tuple[Finding, ...]:
        """An origin is followed by what it led to, and ranks by the worst of that; then the first leads."""
        counted = [g for g in self._groups.values() if g.count > 0 and (g.stands is None or g.stands())]
        harms: dict[Group, Harm] = {}
        led_to: dict[Group, Group] = {}
        for group in counted:
            root = group.chain()[0]
            harms[root] = min(harms.get(root, group.harm), group.harm)
            led_to |= dict.fromkeys(group.chain(), group)
        made: dict[Group, Finding] = {}
        for group in self._groups.values():
            if group in led_to:
                # A loss that is harmless alone is counted as often as it did harm.
                tally = group if group.count > 0 else led_to[group]
                origin = made[group.origin] if group.origin else None
                made[group] = dataclasses.replace(
                    group.finding, count=tally.count, elements=tally.elements, origin=origin
                )
        age = {group: number for number, group in enumerate(made)}
        ranked = sorted(made, key=lambda g: (harms[g.chain()[0]], [age[link] for link in g.chain()]))
        return tuple(made[group] for group in ranked)

    def unjudged(self) -> tuple[Unjudged, ...]:
        return tuple(
            Unjudged(op=op, reason=reason, count=count, location=where(site), module=site.module)
            for (op, reason), (site, (count,)) in self._unjudged.items()
        )

    def headroom(self) -> tuple[Headroom, ...]:
        rows = [
            Headroom(
                module=module,
                backward=backward,
                largest=largest,
                **{name: formats.get(name).max / largest if largest else math.inf for name in _NARROW},
                flushed_float16=in_float16 / max(nonzero, 1),
                flushed_float8_e4m3fn=in_fp8 / max(nonzero, 1),
            )
            for (module, backward), (largest, nonzero, in_float16, in_fp8) in self._ranges.items()
        ]
        return tuple(sorted(rows, key=lambda row: -row.largest))
