"""Infinities and NaN: where each first appears, what it comes from, and whether the program meant it.

One that the program discards unused, as `torch.where(x > 0, x.log(), 0)` does, is taken back.
"""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._aten.sites import CallSite
from ulprit._aten.watch import ByStorage
from ulprit._audit import scans
from ulprit._audit.ledger import Group, Harm, Ledger, Story
from ulprit._audit.results import Example
from ulprit._audit.scans import Census
from ulprit._audit.step import Execution, format_of
from ulprit._audit.zeros import Zeros
from ulprit._results.verdict import Cause

# A mask's filling stays one when divided by a temperature, down to 1e-3.
_MASK_GROWTH = 1e3
# A tensor remembers this many of the events that its special values come from, the oldest first.
_EVENTS = 8
_OUTSIDE = "an input holds a NaN that no audited op computed"


@dataclass(eq=False)
class _Event:
    """Special values that one call made. It is counted in its group while it is open."""

    group: Group | None
    elements: int = 0
    exact: bool = False
    """Whether float64 gives them too. Only then does an op undo them by giving them a meaning."""
    open: bool = False
    carrier: object = None
    """The record of the last tensor that they reached."""

    def set_open(self, value: bool) -> None:
        if self.group is not None and value != self.open:
            self.open, sign = value, 1 if value else -1
            self.group.add(sign * self.elements, sign)


class _Record(NamedTuple):
    events: tuple[_Event, ...]
    token: object


@dataclass
class _Hit:
    elements: int
    example: Example


def _is_mask(part: Execution, where: Tensor, exact: Tensor) -> Tensor:
    """Which of the overflows are a mask's filling that has become -inf, as it was meant to act."""
    masks = torch.zeros_like(where)
    if not part.pointwise or part.outputs[0].is_complex():
        return masks
    for operand in part.operands[part.first_read :]:
        if isinstance(operand, Tensor) and operand.is_floating_point():
            size, floor = -scans.values(operand), scans.mask_floor(format_of(operand))
        elif isinstance(operand, (int, float)):
            size = torch.tensor(abs(operand), dtype=torch.float64, device="cpu")
            floor = scans.mask_floor(format_of(part.outputs[0]))
            floor = floor if operand < 0 else scans.mask_floor(scans.FLOAT32)
        else:
            continue
        masks |= (size >= -floor) & (exact < 0) & (-exact <= _MASK_GROWTH * size)
    return masks & where


def _exact(part: Execution, number: int) -> Tensor:
    """An op with no float64 form stands for itself. A custom op is never run a second time."""
    with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
        if part.op.builtin:
            return scans.values(part.exact()[number])
    return scans.values(part.outputs[number])


class Specials:
    def __init__(self, ledger: Ledger, zeros: Zeros) -> None:
        self._ledger, self._zeros = ledger, zeros
        self._records: ByStorage[_Record] = ByStorage()
        self._unscaled: dict[Group, tuple[int, int]] = {}
        """What each backward group had counted when the loss scaler last looked."""

    @property
    def is_idle(self) -> bool:
        return not self._records

    def carried(self, read: list[Tensor]) -> list[_Event]:
        records = [self._records.get(tensor) for tensor in read] if self._records else []
        return list(dict.fromkeys(event for record in records if record for event in record.events))

    def tainted(self, read: list[Tensor]) -> bool:
        return any(event.open or event.group is None for event in self.carried(read))

    def follow(
        self,
        site: CallSite,
        step: Execution,
        read: list[Tensor],
        counts: dict[int, Census],
        computes: bool,
        beyond: bool,
    ) -> bool:
        """Says whether the op made new special values. `beyond` is whether it is known to have overflowed."""
        special = [number for number, census in counts.items() if census.special]
        events = self.carried(read)
        if events and not any(counts[number].nans or counts[number].above for number in special):
            self._take_back(step, read, every=not special)
        made = []
        if computes and (special or beyond):
            made = self._explain(site, step, read, counts, special[0] if special else min(counts), beyond)
        for number in counts:
            output = step.outputs[number]
            if number in special:
                self._carry(output, [*events, *made])
            elif step.op.written and output.nbytes >= output.untyped_storage().nbytes():
                self._records.set(output, None)
        return any(event.group for event in made)

    def pass_on(self, step: Execution, read: list[Tensor]) -> None:
        """For an op that writes into a tensor which is too large to look through each time."""
        if events := self.carried(read):
            self._carry(step.outputs[0], events)

    def loss_scaler_looked(self, found: bool) -> None:
        """A loss scaler overflows on purpose, to find its scale, and then skips that step."""
        for group, (count, elements) in self._unscaled.items():
            if found:
                group.count, group.elements = count, elements
            self._unscaled[group] = group.count, group.elements

    def _carry(self, output: Tensor, events: list[_Event]) -> None:
        partial = output.nbytes < output.untyped_storage().nbytes()
        events = list(dict.fromkeys([*(self.carried([output]) if partial else ()), *events]))
        record = _Record(tuple(events[: _EVENTS - 1] + events[_EVENTS - 1 :][-1:]), object())
        for event in record.events:
            event.carrier = record.token
            event.set_open(True)
        self._records.set(output, record if events else None)

    def _take_back(self, step: Execution, read: list[Tensor], every: bool) -> None:
        """If a mask's -inf is left in the result, only NaN and +inf are known to be gone."""
        for tensor in read:
            record = self._records.get(tensor)
            if record is not None and (every or not scans.census(tensor).below):
                for event in record.events:
                    # If they have also gone another way since, they are still at large.
                    undoes = step.rule.replaces or (event.exact and step.rule.absorbs)
                    if event.carrier is record.token and undoes:
                        event.set_open(False)

    def _explain(
        self,
        site: CallSite,
        step: Execution,
        read: list[Tensor],
        counts: dict[int, Census],
        number: int,
        beyond: bool,
    ) -> list[_Event]:
        census, held = counts[number], [scans.census(tensor) for tensor in step.inputs]
        scalars = [v for v in step.operands if isinstance(v, float) and not math.isfinite(v)]
        scalars *= step.pointwise
        events = self.carried([tensor for tensor, c in zip(read, held, strict=True) if c.special])
        if any(c.nans for c in held) or any(map(math.isnan, scalars)):
            if events or scalars:
                return []
            self._ledger.cannot_judge(site, step.op.title, _OUTSIDE)
            return [_Event(None)]
        given = sum(c.special / c.size for c in held) + len(scalars)
        if not beyond and not census.nans and census.special / census.size <= given:
            return []
        hits = self._sort(step, number, bool(given))
        made = []
        if "overflow" in hits:
            made.append(self._overflow(site, step, hits["overflow"]))
        if "inside" in hits:
            made.append(self._inside(site, step, hits["inside"], held))
        if "pole" in hits:
            made.append(self._pole(site, step, read, number, hits["pole"]))
        if "clash" in hits:
            made.append(self._clash(site, step, hits["clash"], events))
        return made

    def _sort(self, step: Execution, number: int, given: bool) -> dict[str, _Hit]:
        """Sorts the special values of one output by how they arose. `given`: the inputs hold infinities."""
        hits: dict[str, _Hit] = {}
        limit = scans.overflow_limit(format_of(step.outputs[number]))
        for part in step.parts(scans.PART):
            got, exact = scans.values(part.outputs[number]), _exact(part, number)
            special, real = ~got.isfinite(), exact.isfinite()
            inherited = torch.full_like(special, given)
            if given and part.pointwise and not part.outputs[0].is_complex():
                inherited = torch.full_like(
                    special, any(v in (math.inf, -math.inf) for v in part.operands if isinstance(v, float))
                )
                for tensor in part.inputs:
                    inherited |= scans.values(tensor).isinf()
            fresh = special & ~real & ~inherited
            grows = step.rule.grows or (step.rule.power and not (scans.values(part.inputs[0]) == 0).any())
            overflow = (real & (exact.abs() >= limit) & (got != exact)) | (fresh & exact.isinf() & grows)
            kinds = {
                "overflow": overflow & ~_is_mask(part, overflow, exact),
                "inside": special & real & ~overflow,
                # Later outputs are notes for the backward pass, where log(0) has its place.
                "pole": fresh & ~overflow & (got.isnan() | (number == 0)),
                "clash": got.isnan() & ~real & inherited,
            }
            for kind, where in kinds.items():
                if count := int(where.sum()):
                    hit = hits.get(kind) or _Hit(0, part.example(scans.first(where), got, exact))
                    hits[kind], hit.elements = hit, hit.elements + count
        return hits

    def _event(
        self,
        site: CallSite,
        step: Execution,
        hit: _Hit,
        cause: Cause | None,
        words: tuple[str, str],
        origin: Group | None = None,
        exact: bool = False,
    ) -> _Event:
        story = Story(words[0], hit.example, words[1])
        group = self._ledger.group(site, step, Harm.NOT_FINITE, cause, lambda: story, origin)
        if site.backward:
            self._unscaled.setdefault(group, (0, 0))
        event = _Event(group, hit.elements, exact)
        event.set_open(True)
        return event

    def _overflow(self, site: CallSite, step: Execution, hit: _Hit) -> _Event:
        format = format_of(step.outputs[0])
        outcome = "saturates" if math.isfinite(hit.example.got) else "overflows"
        if format.exponent_bits >= 8:
            fix = "rescale first: subtract the maximum before an exponential, or work with logarithms."
        elif format.bits <= 8:
            fix = f"divide by a scale first, so that the largest value is at most {format.max:g}."
        elif site.backward:
            fix = "lower the loss scale, or use bfloat16."
        else:
            fix = "compute this in float32 and narrow once the values are small again, or use bfloat16."
        summary = f"The result {outcome} from finite inputs: {format} ends at {format.max:.5g}."
        return self._event(site, step, hit, Cause.OVERFLOW, (summary, fix))

    def _inside(self, site: CallSite, step: Execution, hit: _Hit, held: list[Census]) -> _Event:
        format = format_of(step.outputs[0])
        large = any(c.largest**2 * c.size > format.max for c in held)
        overflows = math.isinf(hit.example.got) or large
        what = "an intermediate inside the op overflows" if overflows else "the op gives NaN"
        wider = "float32" if format.bits < 32 else "float64"
        words = (
            f"The exact result fits {format}, but {what}.",
            f"give this op {wider} inputs, and narrow its result.",
        )
        return self._event(site, step, hit, Cause.OVERFLOW if overflows else Cause.SPECIAL_VALUES, words)

    def _pole(self, site: CallSite, step: Execution, read: list[Tensor], number: int, hit: _Hit) -> _Event:
        what = "NaN" if math.isnan(hit.example.got) else "an infinity"
        if not step.op.builtin:
            hit.example = dataclasses.replace(hit.example, exact=None)
            words = (
                f"It makes {what} from finite inputs.",
                "test this kernel on these inputs with ulprit.check.",
            )
            return self._event(site, step, hit, Cause.SPECIAL_VALUES, words, exact=True)
        if restored := self._zeros.restored(step, read):
            origin, got = restored[0], scans.values(step.outputs[number])
            cured = ~got.isfinite() & _exact(restored[1], number).isfinite()
            if cured.any():
                example = step.example(scans.first(cured), got, None)
                what = "NaN" if math.isnan(example.got) else "an infinity"
                summary = f"It makes {what} of a zero that is not zero in exact arithmetic."
                cause = Cause.UNDERFLOW if origin.harm is Harm.IMPOSSIBLE_DRAW else origin.finding.cause
                words = summary, origin.finding.fix
                return self._event(site, step, _Hit(int(cured.sum()), example), cause, words, origin)
        words = (
            f"It makes {what} from finite inputs, as float64 would: they are outside the op's domain.",
            "keep the inputs inside the domain: clamp them, or add an eps that the dtype can hold.",
        )
        return self._event(site, step, hit, Cause.SPECIAL_VALUES, words, exact=True)

    def _clash(self, site: CallSite, step: Execution, hit: _Hit, events: list[_Event]) -> _Event:
        source = next((event for event in events if event.group is not None), None)
        if source is None or source.group is None:
            words = (
                "It makes NaN of an infinity that it was given, as in a row that is masked whole.",
                "leave one element of each row unmasked, or mask with masked_fill and a finite value.",
            )
            return self._event(site, step, hit, Cause.SPECIAL_VALUES, words, exact=True)
        origin = source.group.finding
        words = "It makes NaN of an earlier infinity.", origin.fix
        return self._event(site, step, hit, origin.cause, words, source.group, source.exact)
