"""Values that underflow to zero, and eps terms that are lost.

Most such losses do no harm. So each is remembered, element by element, and followed through later ops
for as long as it leaves zeros behind. If one of those is then divided by or logged, its origin is known.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulprit._aten.rules import Rule
from ulprit._aten.schemas import each, substitute
from ulprit._aten.sites import CallSite
from ulprit._aten.watch import ByStorage
from ulprit._audit import scans
from ulprit._audit.ledger import Group, Harm, Ledger, Story
from ulprit._audit.step import Execution, format_of, widen
from ulprit._results.verdict import Cause

# Stands in for a flushed value: below every float32, and its fifth power is still a float64.
_TINY = 1e-60
# The largest eps in common use is batch normalisation's, in Keras.
EPS_LIMIT = 1e-3
# Following a loss takes one more float64 run of each op, uncut; this bounds that run to about 400 MB.
_FOLLOW_LIMIT = 1 << 25
# A float16 softmax over 2^18 classes loses at most 2^18 * 2^-25, under 1%, of its mass. Far more is no tail.
_TAIL_MASS = 0.05


class Lost(NamedTuple):
    """Elements of a storage whose exact value is greater by `amount`."""

    group: Group
    mask: Tensor | None
    """One flag for each element of the storage; None for all."""
    itemsize: int
    amount: float

    def of(self, tensor: Tensor) -> Tensor | bool:
        if self.mask is None:
            return True
        return self.mask.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and not value.ndim and value.is_floating_point():
        return float(value)
    return value if isinstance(value, float) else None


def _eps_of(value: float | None) -> float | None:
    """How far a constant is from 0 or 1, if it is near enough for that to be an eps."""
    eps = 0.0 if value is None or not abs(value) < 1.5 else value - round(value)
    return eps if 0 < abs(eps) <= EPS_LIMIT else None


def _flushed(got: Tensor, exact: Tensor, normal: float) -> Tensor:
    return (got == 0) & (exact != 0) & (exact.abs() < normal)


class Zeros:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lost: ByStorage[Lost] = ByStorage()
        self._tails: ByStorage[bool] = ByStorage()

    def is_idle(self, rule: Rule, args: tuple[Any, ...]) -> bool:
        """Whether there is nothing to follow in an op whose result has no zeros."""
        strided = (t for t in each(Tensor, args) if t.layout is torch.strided)
        if rule.tail or (self._tails and any(map(self._tails.get, strided))):
            return False
        return not (rule.clamps or rule.addition) or all(
            _eps_of(_number(value)) is None for value in args[1:3]
        )

    def restored(self, step: Execution, read: list[Tensor]) -> tuple[Group, Execution] | None:
        """The step as it would be had its inputs not lost anything. `read` are the inputs where they lie."""
        if not self._lost or step.size > _FOLLOW_LIMIT:
            return None
        groups, changed = [], {}
        for value, tensor in zip(step.inputs, read, strict=True):
            lost = self._lost.get(tensor)
            fits = lost and lost.itemsize == tensor.itemsize and not tensor.is_complex()
            if lost and fits and (lost.mask is None or len(lost.mask) == _elements(tensor)):
                wide, where = widen(value), lost.of(tensor)
                changed[id(value)] = torch.where(torch.as_tensor(where), wide + lost.amount, wide)
                groups.append(lost.group)
        if not groups:
            return None
        arguments = {k: substitute(lambda v: changed.get(id(v), v), v) for k, v in step.arguments.items()}
        return groups[0], dataclasses.replace(step, arguments=arguments)

    def remember(self, tensor: Tensor, group: Group, mask: Tensor | None, amount: float = _TINY) -> None:
        if mask is None or _elements(tensor) <= _FOLLOW_LIMIT:
            flags = None if mask is None else torch.zeros(_elements(tensor), dtype=torch.bool, device="cpu")
            lost = Lost(group, flags, tensor.itemsize, amount)
            if mask is not None and isinstance(view := lost.of(tensor), Tensor):
                view.copy_(mask)
            self._lost.set(tensor, lost)

    def forget(self, tensor: Tensor) -> None:
        """The tensor has been overwritten."""
        lost = self._lost.get(tensor) if self._lost else None
        if lost is None:
            return
        if lost.mask is None or len(lost.mask) != _elements(tensor) or tensor.numel() >= len(lost.mask):
            self._lost.set(tensor, None)
        elif isinstance(view := lost.of(tensor), Tensor):
            view.fill_(False)

    def follow(
        self,
        site: CallSite,
        step: Execution,
        read: list[Tensor],
        zeros: int,
        seen: dict[int, scans.Tally],
    ) -> None:
        """`zeros` is how many the first output has. `seen` has the outputs that were screened."""
        output = step.outputs[0]
        spreads = step.pointwise or step.rule.keeps_tails
        tail = step.rule.tail or (spreads and bool(self._tails) and any(map(self._tails.get, read)))
        if tail or step.op.written:
            self._tails.set(output, tail or None)
        for number, tally in seen.items():
            if number and tally.flushed and not step.outputs[number].is_complex():
                self.remember(step.outputs[number], *self._underflow(site, step, number, tally, tail))
        if output.is_complex():
            return
        origin = mask = None
        if zeros and (restored := self.restored(step, read)):
            mask = (scans.values(output) == 0) & (restored[1].exact()[0] != 0)
            origin, mask = (restored[0], mask) if mask.any() else (None, None)
        if step.op.written:
            self.forget(output)
        if self._eps(site, step, origin, mask):
            return
        if 0 in seen and seen[0].flushed:
            group, own = self._underflow(site, step, 0, seen[0], tail)
            origin, mask = origin or group, own if mask is None else mask | own
        if origin is not None and mask is not None:
            self.remember(output, origin, mask)

    def _underflow(
        self, site: CallSite, step: Execution, number: int, seen: scans.Tally, tail: bool
    ) -> tuple[Group, Tensor]:
        output, format = step.outputs[number], format_of(step.outputs[number])
        # With float32's range, a sparse tensor whose few values have decayed away is no loss.
        among = seen.nonzero if format.exponent_bits < 8 else output.numel()
        most = 2 * seen.flushed > among and (not tail or seen.lost > _TAIL_MASS * seen.mass)
        mask = torch.zeros(output.shape, dtype=torch.bool, device="cpu")
        example = None
        for part in step.parts(scans.PART):
            got, exact = scans.values(part.outputs[number]), part.exact()[number]
            flushed = _flushed(got, exact, format.smallest_normal)
            mask[tuple(slice(a, a + n) for a, n in zip(part.corner, got.shape, strict=False))] = flushed
            if example is None and flushed.any():
                example = part.example(scans.first(flushed), got, exact)
        assert example is not None
        if site.backward and format.exponent_bits < 8:
            fix = "scale the loss (torch.amp.GradScaler), or use bfloat16."
        elif step.rule.cast:
            fix = "scale the values before the cast, or keep them nonzero with ulprit.safe.cast_no_underflow."
        elif format.exponent_bits < 8:
            fix = "keep this value in float32 or bfloat16; give an optimizer float32 weights and state."
        else:
            fix = "work with logarithms (log_softmax, logsumexp), or rescale the values."
        what = f"Output {number}" if len(step.outputs) > 1 else "The result"
        share = f" in {seen.flushed:,} of {seen.nonzero:,} nonzero elements" * (seen.flushed < seen.nonzero)
        summary = (
            f"{what} underflows to zero{share}: {format} has nothing below {format.smallest_subnormal:.2g}."
        )
        group = self._ledger.group(
            site,
            step,
            Harm.FLUSHED if most else Harm.LATENT,
            Cause.UNDERFLOW,
            lambda: Story(summary, example, fix),
        )
        group.add(seen.flushed * most, most)
        return group, mask

    def _eps(self, site: CallSite, step: Execution, origin: Group | None, inherited: Tensor | None) -> bool:
        """Looks for an eps that the op loses, and says whether that is what its zeros are now put down to."""
        clamps, output = step.rule.clamps, step.outputs[0]
        if not (clamps or step.rule.addition) or output.dtype == torch.float64:
            return False
        format = format_of(output)
        for value in map(_number, step.operands[1 : 3 if clamps else 2]):
            eps = _eps_of(value)
            if value is None or eps is None:
                continue
            stored = float(format.round(value))
            if stored == 0:
                if self._dead_eps(site, step, value, origin, inherited):
                    return True
            elif origin is None and (
                stored == round(value) or (not clamps and abs(eps) < format.unit_roundoff)
            ):
                self._absorbed_eps(site, step, eps, stored if clamps else None)
        return False

    def _dead_eps(
        self, site: CallSite, step: Execution, eps: float, origin: Group | None, inherited: Tensor | None
    ) -> bool:
        output, format = step.outputs[0], format_of(step.outputs[0])
        mask = scans.values(output) == 0
        met = int(mask.sum())
        if not met and not site.direct:
            return False

        def tell() -> Story:
            got, smallest = scans.values(output), format.smallest_subnormal
            outcome = "so it leaves a zero that it was to prevent" if met else "so it guards against nothing"
            return Story(
                f"The eps {abs(eps):.3g} is zero in {format}, {outcome}.",
                step.example(
                    scans.first(got.abs() == got.abs().nan_to_num(torch.inf).min()), got, step.exact()[0]
                ),
                f"do this step in float32, or use an eps of at least {format.smallest_normal:.2g}; "
                f"{format} has nothing below {smallest:.2g}.",
            )

        origin = origin if inherited is not None and (inherited & mask).any() else None
        group = self._ledger.group(
            site, step, Harm.ABSORBED if met else Harm.LATENT, Cause.UNDERFLOW, tell, origin
        )
        group.add(met or output.numel())
        if met:
            self.remember(output, group, mask)
        return bool(met)

    def _absorbed_eps(self, site: CallSite, step: Execution, eps: float, bound: float | None) -> None:
        """An eps beside 1, as in `1 + eps - p`: harmless unless the next op cancels the rest."""
        output, format = step.outputs[0], format_of(step.outputs[0])

        def tell() -> Story:
            got, exact = scans.values(output), step.exact()[0]
            return Story(
                f"The eps {abs(eps):.3g} is absorbed: next to 1, {format} has steps of {format.eps:.2g}.",
                step.example(scans.first((got.abs() == 1) & (got != exact)), got, exact),
                f"add the eps after the subtraction, or use one of at least {format.eps:.2g}.",
            )

        mask = None if bound is None else scans.values(output) == bound
        if mask is None or mask.any():
            group = self._ledger.group(site, step, Harm.LATENT, Cause.NARROW_INTERMEDIATE, tell)
            self.remember(output, group, mask, -eps if step.rule.subtracts else eps)
