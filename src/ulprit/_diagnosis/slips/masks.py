"""A mask or a window with an edge in another place."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node

_FIX = "check whether each bound of the mask is inclusive, and whether the window counts the token itself."
# Added masks use -inf, the format's lowest value or, as the first BERT did, -10,000.
_HIDDEN = -1e4


class _Masking(NamedTuple):
    node: Node
    name: str
    """The operand that is the mask."""
    shown: Tensor
    values: tuple[Tensor, Tensor]
    """What the operand holds where it shows, and where it hides."""


def _is_uniform(values: Tensor) -> bool:
    return bool(values.min() == values.max())


def _shown(node: Node, mask: Tensor, result: Tensor) -> Tensor | None:
    if mask.dtype == torch.bool and not node.rule.scales:
        if not (node.rule.replaces and node.rule.elementwise) or _is_uniform(mask):
            return None
        spread = mask.expand(result.shape)
        blank = [_is_uniform(result[side]) for side in (spread, ~spread)]
        # Where both sides are uniform, a mask is only being made.
        return None if blank[0] == blank[1] else ~mask if blank[0] else mask
    if node.rule.addition and ((mask == 0) | (mask <= _HIDDEN)).all():
        return mask == 0
    return mask != 0 if node.rule.scales and ((mask == 0) | (mask == 1)).all() else None


def _maskings(failure: FailedOutput) -> Iterator[_Masking]:
    for node in failure.program.nodes:
        result = failure.tape.result(node)
        if result is None or not result.is_floating_point() or not result.numel():
            continue
        for name, _, mask in failure.tape.operands(node):
            shown = _shown(node, mask, result) if mask.numel() > 1 else None
            if shown is not None and not _is_uniform(shown):
                yield _Masking(node, name, shown, (mask[shown][0], mask[~shown][0]))


def _moved(shown: Tensor, places: int) -> Tensor:
    return torch.nn.functional.pad(shown, (places, -places))


def _narrower(shown: Tensor) -> Tensor:
    """Only rows that fill the window lose their oldest position."""
    counts = shown.sum(-1, keepdim=True)
    return shown.where(counts < counts.max(), shown & _moved(shown, 1)) if not shown[..., 0].all() else shown


def _realigned(shown: Tensor) -> Tensor:
    if shown.ndim < 2:
        return shown
    whole = torch.ones_like(shown)
    corners = whole.tril(), whole.tril(shown.shape[-1] - shown.shape[-2])
    return next((new for old, new in (corners, corners[::-1]) if torch.equal(shown, old)), shown)


_EDITS: dict[str, injection.Change] = {
    "the mask is off by one: showing each row one more position at its end": lambda s: s | _moved(s, 1),
    "the mask is off by one: hiding the last position that each row sees": lambda s: s & _moved(s, -1),
    "the mask's window is off by one: making it one position wider": lambda s: s | _moved(s, -1),
    "the mask's window is off by one: making it one position narrower": _narrower,
    "the mask's window is ignored: showing all earlier positions": lambda s: (
        s.flip(-1).cumsum(-1).flip(-1) > 0
    ),
    "the causal mask is aligned to the other corner: aligning it so": _realigned,
    "the mask is not applied: showing every position": torch.ones_like,
}


def _edited(masking: _Masking, edit: injection.Change) -> Tensor:
    """A mask's positions run along its last axis that is not broadcast."""
    axis = max(axis for axis, length in enumerate(masking.shown.shape) if length > 1)
    return edit(masking.shown.movedim(axis, -1)).movedim(-1, axis)


def _masked(masks: dict[int, dict[str, Tensor]], node: Node, arguments: Arguments) -> list[Tensor]:
    return node.call(arguments | masks[node.index])


def edges(failure: FailedOutput) -> Iterator[Hypothesis]:
    maskings = {masking.node.index: masking for masking in _maskings(failure)}
    for site in injection.together_and_apart([masking.node for masking in maskings.values()]):
        for said, edit in _EDITS.items():
            edited = [(m, _edited(m, edit)) for m in (maskings[node.index] for node in site)]
            if not all(torch.equal(m.shown, shown) for m, shown in edited):
                masks = {m.node.index: {m.name: torch.where(shown, *m.values)} for m, shown in edited}
                result = failure.replay(site, functools.partial(_masked, masks))
                yield Hypothesis(Cause.WRONG_REGION, said, _FIX, result, site[0].location)


def diagonals(failure: FailedOutput) -> Iterator[Hypothesis]:
    """For a reference that blanks a triangle of the values themselves."""
    for node in failure.program.nodes:
        if node.rule.masks_region and "diagonal" in node.arguments and node.outputs[0].real:
            for diagonal in (node.arguments["diagonal"] + 1, node.arguments["diagonal"] - 1):
                said = f"the mask is off by one: giving {node.name} the diagonal {diagonal}"
                result = injection.on_scalar(failure, [node], "diagonal", diagonal)
                yield Hypothesis(Cause.WRONG_REGION, said, _FIX, result, node.location)


EXPERIMENTS = [Experiment(Rank.SLIP, edges), Experiment(Rank.SLIP, diagonals)]
