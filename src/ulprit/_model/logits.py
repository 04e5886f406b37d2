"""What rounding does to a language model's answer: the noise of its log-probabilities, and its near ties.

The noise comes from runs of the whole model in its own dtypes, each with other rounding errors. No verdict
rests on it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ulprit._error_model.sums import FLOAT32_ROUNDOFF, ONE_ROUNDING, RANDOM_WALK
from ulprit._model.cuts import Cut, Cuts, NativeRun, stretch_to
from ulprit._model.graph import Buffer, Graph, Role, Step
from ulprit._results import text
from ulprit._results.model import Token
from ulprit._values import arrays

# A position's noise is pooled over this many runs, and over so many of its likeliest tokens.
_RUNS, _LIKELY = 3, 32
# In standard errors. The tokens of one position share much of their error, so the estimate has heavy tails.
_BAND = 4.0
_SHOWN = 32


def find(graph: Graph, cuts: list[Cut]) -> Cut | None:
    """The result that has a value for each row of an embedding table, or that is called logits."""
    results = {place.view.buffer: place for place in graph.results}
    for cut in reversed(cuts):
        place, view = results.get(cut.buffer), cut.view
        if place is None or not view.dtype.is_floating_point or not view.shape or view.shape[-1] < 2:
            continue
        embeds = any(p.role is Role.OUTPUT and p.view.shape == view.shape for p in graph.places[:2])
        if view.shape[-1] == place.view.shape[-1] and (
            place.name == "logits" or (view.shape[-1] in graph.tables and not embeds)
        ):
            return cut
    return None


def _terms(step: Step) -> int:
    """About how many products it adds up for one result; 0 unless it applies a matrix of weights."""
    shapes = [view.shape for view in step.reads if view.buffer.is_parameter and len(view.shape) > 1]
    return max((shape[-2] for shape in shapes), default=int(step.is_module))


def _noisy(cut: Cut, generator: torch.Generator, roundoff: float) -> Tensor:
    """One more rounding of what comes from weights changes all later roundings too."""
    run, steps = NativeRun(Cuts()), stretch_to([cut.place], Cuts()).steps

    def shake(buffer: Buffer) -> None:
        step = buffer.step
        if step is None or step.copies or not (terms := _terms(step)):
            return
        made = run.base(buffer)
        if made.is_floating_point() and made.itemsize > 1 and made.numel():
            x = made.float()
            size = x.square().mean(-1, keepdim=True).sqrt() if x.ndim else x.abs()
            own = max(roundoff, arrays.describe(made.dtype)[0].unit_roundoff)
            sigma = torch.hypot(
                x * (ONE_ROUNDING * own), size * (RANDOM_WALK * FLOAT32_ROUNDOFF * terms**0.5)
            )
            noise = torch.randn(x.shape, generator=generator, device="cpu").to(x.device)
            run.replace(buffer, x.addcmul(sigma.nan_to_num(0, 0), noise))

    run.through(steps, [cut.buffer], shake)
    return run.made(cut.view)


def _log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    """Of these tokens in each row. Rows are widened one by one, since a vocabulary is large."""
    rows = logits.reshape(-1, logits.shape[-1]).cpu()
    return torch.stack([row.double().log_softmax(0)[at] for row, at in zip(rows, tokens, strict=True)])


def tokens(cut: Cut, own: Tensor, seed: int, roundoff: float) -> list[Token]:
    """`own` are the model's logits, and `roundoff` is that of the port's dtype if the contract states one."""
    got, generator = cut.values().cpu(), torch.Generator().manual_seed(seed)
    chosen = got.reshape(-1, got.shape[-1]).float().argmax(-1, keepdim=True)
    rows = own.reshape(-1, own.shape[-1]).cpu().float()
    likely = rows.topk(min(_LIKELY, own.shape[-1])).indices
    # Of equal logits, both sides pick the first.
    likely[:, 0] = rows.argmax(-1)
    asked = torch.cat([likely, chosen], 1)
    exact, moved = _log_probabilities(own, asked), _log_probabilities(got, asked)
    runs = torch.stack([_log_probabilities(_noisy(cut, generator, roundoff), likely) for _ in range(_RUNS)])
    bands = _BAND * (runs - exact[:, :-1]).nan_to_num(0, 0, 0).square().mean((0, 2)).sqrt()
    positions = np.ndindex(*(n for n in own.shape[:-1] if n > 1))
    return [
        Token(
            position=", ".join(map(str, position)) or "0",
            token=int(asked[row, 0]),
            log_probability=float(exact[row, 0]),
            band=float(bands[row]),
            moved=float(moved[row, 0] - exact[row, 0]),
            chosen=int(chosen[row]),
            gap=(gap := float(exact[row, 0] - exact[row, -1])),
            near_tie=gap <= math.sqrt(2) * float(bands[row]),
        )
        for row, position in enumerate(positions)
    ]


def notes(found: list[Token]) -> list[str]:
    beyond = [token.position for token in found if not abs(token.moved) <= token.band]
    bands = text.listed([f"{token.band:.2g}" for token in found], _SHOWN)
    where = f"beyond it at {text.plural(len(beyond), 'position')}: {text.listed(beyond, 8)}"
    lines = [
        f"The honest noise band of a log-probability, position by position: +-{bands}.",
        f"The port's value for the model's likeliest token is {where if beyond else 'within it everywhere'}.",
    ]
    differing = sorted((t for t in found if t.chosen != t.token), key=lambda token: token.near_tie)
    ties = sum(token.near_tie for token in differing)
    if not differing:
        return [*lines, "The argmax is the same at every position."]
    lines.append(
        f"The argmax differs at {len(differing):,} of {len(found):,} positions; near ties: {ties:,}."
    )
    return lines + [
        f"At position {t.position} the port picks token {t.chosen}, which the model has {t.gap:.2g} behind "
        f"token {t.token}: {'a near tie' if t.near_tie else 'more than rounding explains'}."
        for t in differing[:4]
    ]
