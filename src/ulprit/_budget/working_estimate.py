"""From noisy runs at working precision to the second level's budgets, in stages."""

import dataclasses
import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._budget import estimate
from ulprit._budget.allowance import DEVIATIONS, Allowance, Floats, Limits
from ulprit._budget.basis import Bluntness
from ulprit._budget.patterns import Patterns
from ulprit._budget.resemblance import SUSPICIOUS, WorkingBudget, in_units, sampled, whole_error
from ulprit._budget.spread import Spreads
from ulprit._error_model.program import Program
from ulprit._error_model.sums import FLOAT32_ROUNDOFF
from ulprit._tape import backend
from ulprit._tape.nodes import Node
from ulprit._values import arrays
from ulprit.formats import Format

Named = tuple[str, Floats]
# Runs by the end of each stage.
_STAGES = (12, 48)
# The noisy runs store all that an algorithm may store. Honest kernels come to between 0.3 and 0.9 of their
# errors, and a running sum that is rounded 32 times to 1.5.
_RMS, _RMS_DEVIATIONS = 1.1, 4.0
# Values that an algorithm stores lie within this factor of the inputs and outputs, so they may leave the
# working dtype's range that much sooner.
_BINADES = 16.0
# They may turn subnormal sooner too, which costs about this many of the smallest steps.
_SUBNORMAL_STEPS = 2.0
# Within this many such errors of zero, the parts of a value round to zero, which is no random error.
_RANDOM_FROM = 4.0
# Patterns more alike than this are one.
_SAME = 0.999
# The share by which tensor cores may shrink a sum: for each term, and for promoted fp8 in all.
_SHRINKS_BY_TERM, _SHRINKS_IN_FP8 = 2.0**-25, 2.0**-9


def working_format(program: Program) -> Format | None:
    """None where the second level does not apply."""
    if program.contract.strict:
        return None
    if program.contract.working_dtype is not None:
        return formats.get(program.contract.working_dtype)
    given = {ref.format for ref in program.arguments.values()} | program.input_formats
    given |= {arrays.describe(r.value.dtype)[0] for r in program.results if r.source is not None}
    floats = [format for format in given if format.is_float]
    wide = [format for format in floats if format.bits >= 16] or [formats.get("float32")] * bool(floats)
    narrowest = min(wide, key=lambda format: format.precision, default=None)
    return None if narrowest is None or narrowest.bits == 64 else narrowest


def bluntness(program: Program, working: Format | None) -> Bluntness:
    """An estimate without runs. A factor hides best behind the smallest tensor that may be rounded."""
    if working is None:
        return Bluntness()
    rounded = [
        n for n in program.nodes if n.kind not in (Kind.MOVE, Kind.CAST) and any(r.real for r in n.inputs)
    ]
    counts = [math.prod(ref.shape) for node in rounded for ref in node.outputs if ref.real]
    fewest = max(min(counts, default=1 << 62), 1)
    products = [node for node in rounded if node.rule.product]
    terms = max(
        (math.prod(node.inputs[1].shape) ** 0.5 + node.inputs[0].shape[-1] for node in products), default=0
    )
    fp8 = bool(products) and any(ref.real and ref.format.bits <= 8 for n in program.nodes for ref in n.inputs)
    chance = SUSPICIOUS * working.unit_roundoff / math.sqrt(fewest)
    return Bluntness(chance, fewest, _SHRINKS_BY_TERM * terms + _SHRINKS_IN_FP8 * fp8)


def _near_top(program: Program, working: Format, allowances: list[Allowance]) -> bool:
    slots = {ref.slot for node in program.nodes for ref in node.inputs if ref.real}
    given = [arrays.as_array(slot.initial).values() for slot in slots if slot.initial is not None]
    # The most negative value is a mask's filling, and no data.
    data = [x[x > working.min] for x in given] + [a.truth for a in allowances if a.format.is_float]
    return any(((np.abs(x) > working.max / _BINADES) & np.isfinite(x)).any() for x in data)


def _has_constant(node: Node) -> bool:
    """Whether it scales by a number that a kernel may fold into others, or take the reciprocal of."""
    factor = node.arguments.get("other")
    scales = node.rule.scales and isinstance(factor, (int, float)) and abs(math.frexp(factor)[0]) != 0.5
    return scales or node.rule.mean


def _unit(allowance: Allowance, runs: Floats) -> Floats:
    """From the runs' deviations, on the sampled elements."""
    part = allowance.part(sampled(len(allowance.truth)))
    squares = np.square(runs).mean(0)
    if part.discrete:
        # Most codes flip in no run, so each is given its share of all the flips.
        sigma = np.sqrt(squares + squares.mean()) if squares.any() else np.full_like(squares, math.inf)
        return np.asarray(sigma)
    return whole_error(dataclasses.replace(part, sigma=np.sqrt(squares)))


def _distinct(patterns: list[Named], unit: Floats) -> list[Named]:
    kept: list[Named] = []
    for name, pattern in patterns:
        row = in_units(pattern, unit, math.inf)
        row = np.nan_to_num(row / np.abs(row).max(initial=0))
        if row.any():
            row /= np.linalg.norm(row)
            if all(abs(row @ other) < _SAME for _, other in kept):
                kept.append((name, row))
    return kept


@dataclasses.dataclass
class _Evidence:
    """What is gathered on one output, for its sampled elements."""

    truth: Floats
    patterns: list[Named]
    drift: Floats
    bins: NDArray[np.uint8]
    constants: bool
    """Whether a kernel may have constants of its own, each rounded to float32."""
    runs: list[Floats] = dataclasses.field(default_factory=list)

    def budget(self, allowance: Allowance, working: Format, steps: bool, near_top: bool) -> WorkingBudget:
        runs, rng = np.array(self.runs), random.Random(0)
        floor = (
            _SUBNORMAL_STEPS * working.smallest_subnormal * (allowance.format.is_float and allowance.noisy)
        )
        unit = np.hypot(_unit(allowance, np.where(runs == self.truth, 0, runs - self.truth)), floor)
        # Values that round to zero whatever happens would only dilute the statistics.
        clear = (
            (runs != 0).any(0) if allowance.discrete else np.abs(runs).max(0) > unit + _RANDOM_FROM * floor
        )
        tells = np.isfinite(unit) & clear
        unit = np.where(
            tells | allowance.discrete, np.nan_to_num(unit, nan=math.inf, posinf=math.inf), math.inf
        )
        honest = np.array([estimate.rounded_at_random(allowance, run, rng) for run in runs])
        units = in_units(honest - self.truth, unit)
        sizes = np.sqrt(np.square(units).sum(1) / max(np.isfinite(unit).sum(), 1))
        lean = np.sign(self.truth) * np.nan_to_num(unit, posinf=0)
        general = {
            "a factor on the output": self.truth,
            "the output's sign": lean,
            "an offset": np.ones_like(unit),
        }
        patterns = _distinct([*general.items(), *self.patterns], unit)
        rows = np.array([row for _, row in patterns]).reshape(len(patterns), len(unit))
        weights = np.square(units @ rows.T).mean(0)
        typical = max(float(sizes.mean()), not allowance.discrete)
        return WorkingBudget(
            allowance=dataclasses.replace(
                allowance,
                sigma=np.hypot(allowance.sigma, floor),
                calibrated=Limits(math.inf, math.inf),
            ),
            dtype=working.name,
            unit=unit,
            rms=max(_RMS * typical + _RMS_DEVIATIONS * float(sizes.std()), 1e-9),
            patterns=rows,
            pattern_names=tuple(name for name, _ in patterns),
            scatter=np.sqrt(weights),
            share=weights / max(float(np.square(units).sum(1).mean()), 1e-300),
            drift=DEVIATIONS * np.abs(rows @ in_units(self.drift, unit))
            + np.abs(rows @ in_units(self.truth * (FLOAT32_ROUNDOFF * self.constants), unit)),
            bins=self.bins,
            steps=steps,
            near_top=near_top,
        )


def stages(program: Program, working: Format, first: list[Allowance]) -> Iterator[list[WorkingBudget]]:
    """`first` are the first level's allowances, for their truths."""
    simulation, spreads = program.at_working_precision(working), Spreads(program)
    places, near_top = [sampled(len(a.truth)) for a in first], _near_top(program, working, first)
    with np.errstate(all="ignore"):
        found = Patterns(program, first)
        slips, constants = list(found.of_slips()), any(map(_has_constant, program.nodes))
        evidence = [
            _Evidence(a.truth[at], [(name, rows[i]) for name, rows in slips], drift, bins, constants)
            for i, (a, at, drift, bins) in enumerate(
                zip(first, places, found.of_tensor_cores(simulation), found.bins(working), strict=True)
            )
        ]
    steps, done = simulation.steps, 0

    def samples(number: int, runs: list[Tensor]) -> list[Floats]:
        # Each element needs the rare flips, and the statistics need them as rare as they are.
        if steps:
            runs = spreads.flat(next(simulation.runs(range(number, number + 1), stretched=False)))
        return [backend.to_host(run[at]).numpy().copy() for run, at in zip(runs, places, strict=True)]

    for goal in _STAGES:
        for row in spreads.add(simulation, range(done, goal), samples):
            for one, sample in zip(evidence, row, strict=True):
                one.runs.append(sample)
        done = goal
        with np.errstate(all="ignore"):
            pairs = zip(spreads.each, evidence, strict=True)
            stage = [
                one.budget(spread.allowance(done, pool=goal < _STAGES[-1]), working, steps, near_top)
                for spread, one in pairs
            ]
        yield stage
