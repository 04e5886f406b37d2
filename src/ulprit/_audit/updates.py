"""Updates that are absorbed: a sum that stalls, or a weight that its optimizer cannot move."""

import torch
from torch import Tensor

from ulprit._aten import watch
from ulprit._aten.sites import CallSite, SourceLine
from ulprit._audit import scans
from ulprit._audit.ledger import Group, Harm, Ledger, Story
from ulprit._audit.step import Execution, format_of
from ulprit._audit.zeros import EPS_LIMIT
from ulprit._results.verdict import Cause

# A value that one line has added to this often is a running sum, and no longer one long formula.
_RUNNING = 4
# Any addition rounds some of its terms away. Where nothing shows that a sum is kept, nearly all must be lost,
# and in enough elements that it is no accident.
_MOST, _NEARLY_ALL, _ENOUGH = 0.5, 0.9, 8
# An update this much smaller than those that the line did apply is convergence or noise. In bfloat16 the
# harmonic series stalls at 2^-6 of its first term; a float32 descent that has converged, below 2^-17.
_CONVERGED = 2.0**-10
# Masks as mild as -1e4 are meant to absorb the scores that are added to them.
_MILD_MASK = -9e3
# A factor this near 1 is a decay, which is to say an update.
_DECAY = 0.01


class Updates:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._chains: watch.ByStorage[tuple[SourceLine | None, int]] = watch.ByStorage()
        self._applied: dict[object, float] = {}
        """For each line and op, the largest mean size of the change that one call made."""
        self._absorbed: dict[Group, float] = {}

    def _length(self, site: CallSite, tensor: Tensor) -> int:
        line, length = self._chains.get(tensor) or (None, 0)
        return length if line == site.line else 0

    def follow(self, site: CallSite, step: Execution, read: list[Tensor], judge: bool, outside: bool) -> None:
        """`outside`: no module is being called, as in an optimizer or a training loop."""
        output, in_place = step.outputs[0], bool(step.op.written) and not step.op.outs
        other = step.operands[1]
        decays = in_place and isinstance(other, float) and 0 < abs(other - 1) <= _DECAY
        if output.dtype not in (torch.float32, torch.float16, torch.bfloat16) or (
            step.rule.scales and not decays
        ):
            return
        lying = {id(value): tensor for value, tensor in zip(step.inputs, read, strict=True)}
        longest = 0
        commutes = step.rule.addition and not step.rule.subtracts
        for name in list(step.arguments)[: 2 if commutes and not in_place else 1]:
            kept = step.arguments[name]
            if id(kept) in lying and kept.shape == output.shape and kept.dtype == output.dtype:
                length = self._length(site, lying[id(kept)])
                longest = max(longest, length)
                share = (
                    self._share(site, step, lying[id(kept)], length >= _RUNNING, outside) if judge else None
                )
                if share is not None:
                    self._judge(site, step, name, share)
        self._chains.set(output, (site.line, longest + 1))

    def _share(
        self, site: CallSite, step: Execution, kept: Tensor, running: bool, outside: bool
    ) -> float | None:
        """What share of the updates must be lost for a finding; None if the op is no update."""
        in_place = bool(step.op.written) and not step.op.outs
        node = watch.running_backward() if site.backward else None
        if node is not None and node.leaf is not None:
            return _MOST
        # The gradients of a float32 tensor's several uses differ in size as they will.
        if site.backward and not (running and kept.itemsize < 4):
            return None
        if running or (in_place and isinstance(kept, torch.nn.Parameter)):
            return _MOST
        terms = step.operands[:2]
        scalar = step.rule.addition and not all(isinstance(v, Tensor) and v.ndim for v in terms)
        # An eps is there for the small elements alone, and `1 + x` is a formula.
        if scalar and (not in_place or 0 < float(terms[1]) <= EPS_LIMIT):
            return None
        if in_place and outside:
            return _MOST if kept.numel() >= _ENOUGH else None
        return _NEARLY_ALL if kept.numel() >= _ENOUGH and (kept.itemsize < 4 or outside) else None

    def _judge(self, site: CallSite, step: Execution, name: str, share: float) -> None:
        output, key = step.outputs[0], (site.line, step.op.title)
        change = output - step.arguments[name]
        changed = int(change.count_nonzero())
        if changed and share == _MOST:
            size = float(change.abs_().mean(dtype=torch.float32))
            self._applied[key] = max(self._applied.get(key, 0.0), size if size < torch.inf else 0.0)
        if changed >= (1 - share) * output.numel():
            return
        lost, total, example = 0, 0.0, None
        for part in step.parts(scans.PART):
            got, exact, before = (
                scans.values(part.outputs[0]),
                part.exact()[0],
                scans.values(part.arguments[name]),
            )
            # An update to zero that is lost is an underflow, and is reported as that.
            absorbed = (got == before) & (exact != before) & (before != 0) & before.isfinite()
            absorbed &= (before > _MILD_MASK) | (share == _MOST)
            if count := int(absorbed.sum()):
                lost, total = lost + count, total + float((exact - before)[absorbed].abs().sum())
                example = example or part.example(scans.first(absorbed), got, exact)
        if example is None or lost <= share * (lost + changed) or (lost < _ENOUGH and share != _MOST):
            return
        format, wider = format_of(output), "float32" if output.itemsize < 4 else "float64"
        which = (
            "The update changes"
            if not changed
            else f"In {lost:,} of {lost + changed:,} elements the update changes"
        )
        story = Story(
            f"{which} nothing: it is under half a step of the {format} value that it is added to.",
            example,
            f"keep the running value (the sum, the weights or the optimizer's state) in {wider}, "
            "or use compensated summation.",
        )
        group = self._ledger.group(site, step, Harm.ABSORBED, Cause.NARROW_ACCUMULATOR, lambda: story)
        group.add(lost)
        self._absorbed[group] = max(self._absorbed.get(group, 0.0), total / lost)
        group.stands = lambda: self._absorbed[group] >= _CONVERGED * self._applied.get(key, 0.0)
