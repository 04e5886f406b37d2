"""What `check_model` finds beside the verdicts, and its text for people."""

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from ulprit._results import text
from ulprit._results.verdict import Verdict

if TYPE_CHECKING:
    from ulprit._results.report import Diagnosis, Output

T = TypeVar("T")
# More lines of one kind than this fill a screen, so those that differ only in a layer's number become one.
_SCREEN = 40
FAULTS_TOLD = 4
_LAYER_NUMBER = re.compile(r"(?<![A-Za-z0-9[])[0-9]+|(?<=[A-Za-z])[0-9]+(?=[._/-])")


@dataclass(frozen=True, kw_only=True)
class Depth:
    """One judged tensor. Errors are root mean squares, with each row taken relative to its own size."""

    place: str
    output: "Output"
    added: float | None
    """The port's error against the exact result of its own earlier tensors."""
    inherited: float | None
    """How far that exact result is from the model's own run."""
    budget: float | None
    """The most that `added` may be."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    layer: str
    output: "Output"
    sources: tuple[str, ...]
    """The port's tensors that it was computed from."""
    others: tuple[str, ...]
    """Modules outside `layer` that may hold the fault too, since nothing of theirs was dumped."""
    diagnoses: tuple["Diagnosis", ...] = ()
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Token:
    """The model's likeliest token at one position. All figures are natural logarithms of probabilities."""

    position: str
    token: int
    log_probability: float
    band: float
    """How far two honest runs may be apart, for any likely token at this position."""
    moved: float
    """The port's value, less the model's."""
    chosen: int
    """The port's likeliest token."""
    gap: float
    """How far behind the model has that one."""
    near_tie: bool


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    depths: tuple[Depth, ...]
    faults: tuple[Fault, ...]
    tokens: tuple[Token, ...] = ()


def kind_of(name: str) -> str:
    """The name without its layer's number."""
    return _LAYER_NUMBER.sub("*", name, count=1)


def layer_number(name: str) -> str | None:
    return found[0] if (found := _LAYER_NUMBER.search(name)) else None


def folded(items: Sequence[T], kind: Callable[[T], object]) -> list[list[T]]:
    """Each item alone if they are few, else in groups of one kind."""
    groups = collections.defaultdict(list)
    for number, item in enumerate(items):
        groups[kind(item) if len(items) > _SCREEN else number].append(item)
    return list(groups.values())


def layer_title(path: str) -> str:
    return path or "the model"


def told(faults: Sequence[Fault]) -> list[Fault]:
    """Those that are set out in full."""
    return [fault for number, fault in enumerate(faults) if fault.diagnoses or number < FAULTS_TOLD]


def untold_lines(faults: Sequence[Fault]) -> list[str]:
    shown = {fault.layer for fault in told(faults)}
    rest = list(dict.fromkeys(fault.layer for fault in faults if fault.layer not in shown))
    return [f"Also at fault: {text.listed(rest, _SCREEN)}."] * bool(rest)


def without_asides(output: "Output") -> "Output":
    """For a fault: without the lines that matter only to a pass."""
    own = None if output.reference_verdict == Verdict.ROUNDING else output.reference_verdict
    return replace(output, resolution=None, reference_verdict=own)


def fault_lines(fault: Fault) -> list[str]:
    start = f"the port's own {text.listed(fault.sources, 4)}" if fault.sources else "the model's arguments"
    lines = [f"{text.title(fault.output)} was judged from {start}."]
    if fault.others:
        lines.append(f"The fault may also be in {text.listed(fault.others, 4)}: dump that too, to tell.")
    return [*lines, *fault.remarks]


def _resolution_line(depths: list[Depth]) -> str:
    bluntest = max(depths, key=lambda depth: depth.output.resolution or 0)
    if len(depths) == 1:
        return f"{bluntest.place}: {bluntest.output.resolution:.2g}"
    return f"{kind_of(bluntest.place)}: at most {bluntest.output.resolution:.2g}, in {bluntest.place}"


def resolution_lines(depths: Iterable[Depth]) -> list[str]:
    passed = [d for d in depths if d.output.verdict == Verdict.ROUNDING and d.output.resolution is not None]
    lines = [f"  {_resolution_line(group)}" for group in folded(passed, lambda d: kind_of(d.place))]
    return ["The smallest relative error that this check could have seen:", *lines] * bool(lines)


def doubt_lines(depths: Iterable[Depth]) -> list[str]:
    names = collections.defaultdict(list)
    for depth in depths:
        if depth.output.verdict == Verdict.INCONCLUSIVE:
            names[depth.output.reasons[0]].append(depth.output.name)
    return [f"Inconclusive: {text.listed(found, 4)}. {reason}" for reason, found in names.items()]
