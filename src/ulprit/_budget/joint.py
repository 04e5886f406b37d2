"""The readings of a kernel's outputs: the reference with its decisions taken as the kernel took them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ulprit._budget.allowance import SIGMAS, Floats
from ulprit._budget.basis import Mask
from ulprit._budget.fitting import Fitting
from ulprit._budget.spread import Spreads, flat_tensor
from ulprit._error_model import choices
from ulprit._error_model.alternatives import Reach
from ulprit._error_model.choices import Choices, Key, key, site
from ulprit._error_model.program import Program
from ulprit._values.arrays import Array
from ulprit.formats import Format

Tolerances = tuple[dict[Key, Reach], list[Floats]]
# Rounding stays within 1.7 standard errors, and this many runs give less than 1.7 / 8 of one once in 3e5.
_RUNS = 8
# With more quantising casts than this, those of one line are made or left out together.
_ONE_BY_ONE = 8


class Decisions:
    """Of one program, in which nothing is taken as decided."""

    def __init__(self, program: Program) -> None:
        self._program, nodes, facts = program, program.recorded, program.as_written.survey.facts
        candidates = [*choices.selections(nodes, program.refs), *choices.scales(nodes)]
        held = [node for node in candidates if program.live or facts[node.index].noisy]
        casts = [node for node in nodes if choices.is_quantizer(node)]
        self._natural = Choices(
            # Stochastic rounding is right on average, so its truth is the value before it.
            sharp=not program.contract.stochastic_rounding,
            outermost=frozenset(site(node) for node in casts if node.last and program.live),
            held=frozenset(key(n) for n in held if not (program.contract.stochastic_rounding and n in casts)),
        )
        self._inner = list(filter(self._natural.settles, choices.inner_quantizers(nodes, program.refs)))
        self.exist = bool(self._natural.held) or any(map(self._natural.settles, casts))
        self._tolerances: dict[Format | None, Tolerances] = {}

    @cached_property
    def _held(self) -> Program:
        return self._program.given(self._natural)

    def program(self, given: Choices) -> Program:
        return self._program.given(given) if given.made or given.wide else self._held

    def _tolerances_at(self, working: Format | None) -> Tolerances:
        if working in self._tolerances:
            return self._tolerances[working]
        simulation = self._held.as_written if working is None else self._held.at_working_precision(working)
        spreads, squares = Spreads(self._held).each, dict[Key, Tensor]()
        for run in range(0 if simulation.exact or not self._natural.held else _RUNS):
            deviations: dict[Key, Tensor] = {}
            for spread, value in zip(spreads, simulation.noisy(run, deviations=deviations), strict=True):
                spread.add(flat_tensor(value, spread.format))
            squares |= {at: one.square() + squares.get(at, 0) for at, one in deviations.items()}
        exact = {
            key(f.node): f.anchors["self"] for f in simulation.survey.facts.values() if "self" in f.anchors
        }
        reaches = {
            at: Reach(exact[at].double(), total.sqrt() * (SIGMAS / math.sqrt(_RUNS)))
            for at, total in squares.items()
        }
        self._tolerances[working] = reaches, [spread.allowance(_RUNS, pool=False).sigma for spread in spreads]
        return self._tolerances[working]

    def _groups_of_casts(self) -> list[frozenset[Key]]:
        one_by_one = len(self._inner) <= _ONE_BY_ONE and not self._program.live
        names = list(dict.fromkeys(map(key if one_by_one else site, self._inner)))
        return list(dict.fromkeys(frozenset(group) for group in (names, *zip(names)) if group))

    def fitting(
        self, gots: list[Array], working: Format | None = None, any_casts: bool = True
    ) -> Iterator[tuple[Choices, list[Mask]]]:
        """The best choices, with the elements that others may explain. `working` is for the second level."""
        reaches, sigmas = self._tolerances_at(working)
        with np.errstate(all="ignore"):
            fitting = Fitting(self._program, self._natural, reaches, sigmas, gots)
            fitting.choose_casts(self._groups_of_casts() * any_casts)
            found = fitting.fit()
        yield found
        if found[0].wide:
            # Behind enough noise, a kernel that quantises is nearer to the wide run than to any other.
            yield from self.fitting(gots, working, any_casts=False)

    def foreseen(self, owns: list[Array], working: Format | None) -> Iterator[tuple[Choices, list[Mask]]]:
        """The likeliest choices, for when no search can be made, with the elements that others may change."""
        groups = self._groups_of_casts()
        for wide in (frozenset[Key](), *groups[:1]):
            given = replace(self._natural, wide=wide)
            with np.errstate(all="ignore"):
                fine, coarse = (
                    Fitting(self._program, given, *self._tolerances_at(format), owns)
                    for format in (None, working)
                )
                likely, masks = fine.likely(), zip(fine.contested(), coarse.contested(), strict=True)
                # Of several casts a kernel may leave out any, which can change every element.
                contested = [a | b | (len(groups) > 1) for a, b in masks]
            yield from ((choices, contested) for choices in likely)


def same(a: Choices, b: Choices) -> bool:
    return (
        a.wide == b.wide
        and a.made.keys() == b.made.keys()
        and all(torch.equal(made.chosen, b.made[at].chosen) for at, made in a.made.items())
    )
