"""With `gradients`: the gradient that flows into the outputs, by its values and its layout."""

from collections.abc import Iterator

from torch import Tensor

from ulprit._stress import wrappers
from ulprit._stress.scope import Scope
from ulprit._stress.trial import Family, Raising, Stage, Trial, Wrapper

# A regression test gets the source of these, so each must stand alone.


def transposed(g: Tensor) -> Tensor:
    return g.mT.contiguous().mT if g.ndim > 1 else g


def at_every_other_element(g: Tensor) -> Tensor:
    return g[..., None].repeat_interleave(2, -1)[..., 0]


def of_a_sum(g: Tensor) -> Tensor:
    return g.new_ones(()).expand(g.shape)


def all_positive(g: Tensor) -> Tensor:
    return g.abs().to(g.dtype)


def times_1024(g: Tensor) -> Tensor:
    return g * 1024


def over_4096(g: Tensor) -> Tensor:
    return g / 4096


def with_zeros_in_its_first_half(g: Tensor) -> Tensor:
    g = g.flatten().clone().view(g.shape)
    g.view(-1)[: g.numel() // 2] = 0
    return g


_LAYOUTS = (transposed, at_every_other_element, of_a_sum)
_VALUES = (all_positive, with_zeros_in_its_first_half, times_1024, over_4096)


def _trials(scope: Scope) -> Iterator[Trial]:
    if scope.bench.standard.gradients:
        for change in (*(_LAYOUTS if "layouts" in scope.families else ()), *_VALUES):
            text = f"a cotangent {change.__name__.replace('_', ' ')}"
            yield scope.trial(wrapper=Wrapper(text, wrappers.with_cotangent, (change,), reference_too=True))


FAMILIES = [Family("cotangents", Stage.ARGUMENTS, _trials, Raising.REFUSAL, tentative=True)]
