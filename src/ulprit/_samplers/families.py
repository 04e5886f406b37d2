"""Reading a distribution, and choosing harder parameters of its family.

Harder parameters are powers of two or small integers, so that a sampler which narrows them changes nothing.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from ulprit import formats
from ulprit._errors import UnsupportedTypeError, UsageError
from ulprit._samplers.categories import Categories
from ulprit._samplers.frequencies import Floats
from ulprit._samplers.numeric import Numeric
from ulprit._values import arrays

# Enough to see a fault of 1 in a million, and a quantile that is off by 0.2%.
_DRAWS = 1 << 22
_HARDER_DRAWS = 1 << 21
_CATEGORICAL_DRAWS = 1 << 20
# A categorical sampler may do work for every category of every draw: this many of those, in all and per call.
_WORK = 1 << 25
_WORK_PER_CALL = 1 << 22
_DRAWS_PER_CALL = 1 << 20
FEWEST_DRAWS = 1 << 10
# Exponential noise narrows to zero in float16 once in 2^25. Eight of those are missed once in 3,000 checks.
_MASKED_WORK = 8 << 25
_VOCABULARY, _UNMASKED = 151_936, 2048
# Gumbel noise narrowed to bfloat16 ties in 1% of draws from 64 equal categories, which 2^21 draws show
# at 8.6 standard errors; 6.1 are needed. More categories tie more often, but by less than they cost.
_EQUAL = 64
# Halving this often reaches float16's smallest normal, far below what 8 bits of noise can lift to the top.
_HALVINGS = 14
_HALVING_DRAWS = 64 << _HALVINGS
# At this scale float16 is subnormal for 6% of an exponential distribution, and zero for 3e-5 of it.
_SMALL = 2.0**-10
# (loc, scale). No uniform is far from zero: there even float32's low + u * (high - low) reaches the top.
_HARDER = {
    "expon": [(0.0, _SMALL)],
    "uniform": [(0.0, _SMALL), (-1.0, 2.0)],
    "norm": [(0.0, _SMALL), (16.0, 4.0)],
    "gumbel_r": [(0.0, _SMALL), (16.0, 4.0)],
}
# Below the grid of a 16-bit uniform number, and the two that allow one outcome only.
_HARDER_BERNOULLI = (2.0**-14, 0.0, 1.0)
_TORCH_FAMILIES = {"Exponential": "expon", "Uniform": "uniform", "Normal": "norm", "Gumbel": "gumbel_r"}
_FLOAT64 = formats.get("float64")


class Parameters(NamedTuple):
    """One set of parameters."""

    name: str
    distribution: Any
    """What the sampler is given."""
    law: Numeric | Categories
    draws: int
    per_call: int = _DRAWS_PER_CALL


def cases(distribution: Any) -> Iterator[Parameters]:
    """The given distribution, then harder ones."""
    torch = sys.modules.get("torch")
    if torch is not None:
        if isinstance(distribution, (torch.distributions.Categorical, torch.distributions.Bernoulli)):
            return _torch_categories(distribution)
        for name in _TORCH_FAMILIES:
            if isinstance(distribution, getattr(torch.distributions, name)):
                return _torch_numeric(distribution, name)
    if isinstance(getattr(distribution, "dist", None), (stats.rv_continuous, stats.rv_discrete)):
        return _scipy(distribution)
    raise UnsupportedTypeError(
        "distribution must be an Exponential, Uniform, Normal, Gumbel, Bernoulli or Categorical of "
        "torch.distributions, or a frozen SciPy distribution such as scipy.stats.gamma(2), "
        f"not {type(distribution).__name__}."
    )


def _name(family: str, parameters: dict[str, float]) -> str:
    return f"{family}({', '.join(f'{key}={value:.7g}' for key, value in parameters.items())})"


def _require_single(size: int) -> None:
    if size != 1:
        raise UsageError(f"This is a batch of {size} distributions. Check them one at a time.")


def _numeric(name: str, truth: Any, loc: float, scale: float, parameters: formats.Format) -> Numeric:
    if not (math.isfinite(loc) and 0 < scale < math.inf) or np.isnan(truth.support()).any():
        raise UsageError(f"The parameters of {name} are not valid.")
    discrete, family = isinstance(truth.dist, stats.rv_discrete), truth.dist.name
    return Numeric(
        truth, loc, scale, parameters, discrete, family == "expon" and loc == 0, family == "uniform"
    )


def _scipy(given: Any) -> Iterator[Parameters]:
    family = given.dist
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    stated = dict(zip(names, given.args, strict=False)) | given.kwds
    _require_single(math.prod(np.size(value) for value in stated.values()))
    parameters = {key: float(np.asarray(value).item()) for key, value in stated.items()}

    def case(values: dict[str, float], distribution: Any, draws: int) -> Parameters:
        name = _name(family.name, values)
        law = _numeric(name, family(**values), values.get("loc", 0.0), values.get("scale", 1.0), _FLOAT64)
        return Parameters(name, distribution, law, draws)

    yield case(parameters, given, _DRAWS)
    if isinstance(family, stats.rv_continuous):
        changes = [{"loc": loc, "scale": scale} for loc, scale in _HARDER.get(family.name, [(0.0, _SMALL)])]
    else:
        changes = [{"p": p} for p in _HARDER_BERNOULLI if family.name == "bernoulli"]
    for change in changes:
        # Each parameter stays by position or by name, wherever the sampler looks for it.
        values = stated | change
        positional = [values.pop(key) for key in names[: len(given.args)]]
        harder = family(*positional, **values)
        harder.random_state = given.random_state
        yield case(parameters | change, harder, _HARDER_DRAWS)


def _torch_numeric(given: Any, family: str) -> Iterator[Parameters]:
    _require_single(given.batch_shape.numel())
    keys = {"Exponential": ["rate"], "Uniform": ["low", "high"]}.get(family, ["loc", "scale"])
    like, scipy_family = getattr(given, keys[0]), _TORCH_FAMILIES[family]
    # Uniform(0, 1) of integer tensors is possible, though PyTorch cannot sample it.
    like = like if like.is_floating_point() else like.float()

    def case(distribution: Any, draws: int) -> Parameters:
        values = [float(getattr(distribution, key).item()) for key in keys]
        name = _name(family, dict(zip(keys, values, strict=True)))
        if family == "Exponential":
            loc, scale = 0.0, 1 / values[0] if values[0] else math.inf
        else:
            loc, scale = values[0], values[1] - (values[0] if family == "Uniform" else 0)
        truth = getattr(stats, scipy_family)(loc, scale)
        return Parameters(
            name, distribution, _numeric(name, truth, loc, scale, formats.get(like.dtype)), draws
        )

    yield case(given, _DRAWS)
    for loc, scale in _HARDER[scipy_family]:
        values = {"Exponential": [1 / scale], "Uniform": [loc, loc + scale]}.get(family, [loc, scale])
        build = getattr(sys.modules["torch"].distributions, family)
        yield case(build(*(like.new_full(like.shape, value) for value in values)), _HARDER_DRAWS)


def _torch_categories(given: Any) -> Iterator[Parameters]:
    torch = sys.modules["torch"]
    _require_single(given.batch_shape.numel())
    binary = isinstance(given, torch.distributions.Bernoulli)
    # Once both forms are cached, only this attribute tells which was given.
    stated = given._param
    from_logits = stated is vars(given).get("logits")
    format = formats.get(stated.dtype)

    def case(name: str, distribution: Any, law: Categories, draws: int) -> Parameters:
        per_call = max(1, min(_DRAWS_PER_CALL, _WORK_PER_CALL // len(law.masses)))
        return Parameters(name, distribution, law, draws, per_call)

    law = _categories(arrays.as_array(stated).values().ravel(), from_logits, binary, format)
    name = (
        _name("Bernoulli", {"probs": law.masses[1]})
        if binary
        else f"Categorical({len(law.masses):,} categories)"
    )
    draws = max(FEWEST_DRAWS, min(_CATEGORICAL_DRAWS, _WORK // len(law.masses)))
    yield case(name, given, law, _DRAWS if binary else draws)

    def harder(name: str, probs: Floats, draws: int) -> Parameters:
        wide = torch.from_numpy(probs).reshape(given.batch_shape + (() if binary else (-1,)))
        build = torch.distributions.Bernoulli if binary else torch.distributions.Categorical
        distribution = build(probs=wide.to(stated))
        # PyTorch's own conversion clamps, which would give a masked category a finite logit.
        distribution.logits = (wide.logit() if binary else wide.log()).to(stated)
        return case(name, distribution, _categories(probs, False, binary, format), draws)

    if binary:
        for p in _HARDER_BERNOULLI:
            yield harder(_name("Bernoulli", {"probs": p}), np.array([p]), _HARDER_DRAWS)
        return
    halving = 2.0 ** -np.append(np.arange(1, _HALVINGS + 1), _HALVINGS)
    yield harder(f"Categorical(1/2, 1/4 and so on to 2^-{_HALVINGS})", halving, _HALVING_DRAWS)
    # bfloat16 probabilities are allowed a part of the tilt that this looks for, so the rest needs more draws.
    draws = _HARDER_DRAWS * (2 if format.name == "bfloat16" else 1)
    yield harder(f"Categorical({_EQUAL} equal categories)", np.full(_EQUAL, 1 / _EQUAL), draws)
    masked = np.zeros(_VOCABULARY)
    masked[1 + np.random.default_rng(0).choice(_VOCABULARY - 2, _UNMASKED, replace=False)] = 1 / _UNMASKED
    name = f"Categorical({_VOCABULARY:,} categories, all but {_UNMASKED:,} masked)"
    yield harder(name, masked, _MASKED_WORK // (_VOCABULARY - _UNMASKED))


def _categories(values: Floats, from_logits: bool, binary: bool, format: formats.Format) -> Categories:
    def masses(x: Floats, logits: bool) -> Floats:
        if binary:
            return np.asarray(special.expit([-x[0], x[0]]) if logits else [1 - x[0], x[0]])
        return np.asarray(special.softmax(x) if logits else x / x.sum())

    with np.errstate(all="ignore"):
        given = masses(values, from_logits)
        if not (given.size and (given >= 0).all()):
            raise UsageError("The probabilities are negative, NaN or all zero.")
        if from_logits:
            other = given[1:] if binary else given
            possible = np.array([values[0] < np.inf, values[0] > -np.inf]) if binary else values > -np.inf
        else:
            other, possible = special.logit(values) if binary else np.log(values), given > 0
        return Categories(given, masses(format.round(other), not from_logits), possible, format)
