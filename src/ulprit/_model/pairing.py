"""The model in the port's dtype, with the port's tensors at their places in it and its own values there."""

import collections
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from ulprit._budget.allowance import Floats
from ulprit._model import logits, precision, sizes
from ulprit._model.cuts import Cut, Cuts, NativeRun, stretch_to
from ulprit._model.dumps import Dump
from ulprit._model.graph import Buffer, Graph
from ulprit._model.judging import distinct
from ulprit._model.matching import Matching, match
from ulprit._model.tracing import trace
from ulprit._values import arrays
from ulprit._values.calls import Call


@dataclass
class Paired:
    graph: Graph
    matching: Matching
    targets: list[Cut]
    """The cuts to judge, without their twins."""
    cuts: Cuts
    own: dict[Cut, Floats | None]
    """A sample of the model's own run at each target."""
    logits: tuple[Cut, Tensor] | None
    """The port's, and the model's own."""
    narrowed_to: torch.dtype | None


def _paired(model: Module, call: Call, dump: Dump, names: object, narrowed_to: torch.dtype | None) -> Paired:
    if narrowed_to is not None:
        model, call = precision.narrowed(model, narrowed_to), precision.call_in(call, narrowed_to)
    graph = trace(model, call)
    matching = match(graph, dump, names)
    targets, cuts = distinct(matching.cuts)
    paired = Paired(graph, matching, targets, cuts, {}, None, narrowed_to)
    waiting, answer, run = collections.defaultdict(list), logits.find(graph, targets), NativeRun(Cuts())
    for cut in targets:
        waiting[cut.buffer].append(cut)

    def keep(buffer: Buffer) -> None:
        for cut in waiting.pop(buffer, ()):
            paired.own[cut] = sizes.sample(arrays.as_array(run.made(cut.view)))
            if cut is answer:
                paired.logits = cut, run.made(cut.view)

    run.through(stretch_to([cut.place for cut in targets], Cuts()).steps, after=keep)
    return paired


def pair(model: Module, call: Call, dump: Dump, names: object) -> Paired:
    stated = None if dump.module is None else precision.dtype_of(dump.module)
    if precision.is_coarser(stated, precision.dtype_of(model)):
        return _paired(model, call, dump, names, stated)
    paired = _paired(model, call, dump, names, None)
    samples = ((cut.array(), cut.view.format, sample) for cut, sample in paired.own.items())
    shown = precision.dtype_shown(samples)
    return paired if shown is None else _paired(model, call, dump, names, shown)
