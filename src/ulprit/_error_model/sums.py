"""The standard error of each kind of sum, added in any order in the contract's accumulator."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._error_model import tensor_cores
from ulprit._error_model.tensor_cores import TensorCore
from ulprit._tape import rounding
from ulprit._tape.nodes import Node

# The root mean square error of one rounding, as a share of u |value|.
ONE_ROUNDING = 0.43
# One addition errs by 0.43 u |partial sum| (root mean square), and a partial sum of unrelated terms is
# 0.7 ||terms|| on average. So n additions one by one, the worst usual order, err by 0.3 u sqrt(n) ||terms||.
RANDOM_WALK = 0.3
# The root mean square of the partial sums, as a share of their peak.
_PEAK = 0.7
# The measured drift assumes the largest grid throughout; a growing sum is on it for about half of the way.
_DRIFT = 0.5
# n equal terms all err one way, by about this times n u |sum|.
_EQUAL_TERMS = 0.15
# Terms of one sign in arithmetic progression, such as a ramp times a short period, err nearly as equal ones
# do: up to 0.23 n u |sum| was measured, which this puts at 5 standard errors. So many entries show a period.
_IN_STEP, _PATTERN = 0.3, 64
# How far a core shrinks a sum is known to a factor of 2 or so, and the limit of the mean error lies 6 times
# its scatter out. So only this share of that drift is left to chance.
_UNCERTAIN = 1 / 3
# A sum of fewer terms cannot lose enough of them to matter: n u |sum| is within 8 standard errors.
_FEW = 32
# Kernels add in up to this many lanes. For unrelated terms, the lanes' sizes add up to 4.5 +- 0.6 times the
# norm.
_LANES, _UNRELATED_LANES = 32, 7.0
# A matrix product's partial sums are looked at in this many places; a prime, to miss periodic data.
_STOPS = 13
_SAMPLE = 509
# Each look at the partial sums of these ops costs a whole run of the op; the places avoid simple fractions.
_PREFIXES = (0.11, 0.37, 0.59, 0.83)
_TERMS = ("grad_output", "source", "src", "values")
# Neighbouring results of a scan share most of their error.
_SCAN_SHARED = 0.7
FLOAT32_ROUNDOFF = 2.0**-24
# Terms with a norm of this many of the smallest steps lose less to them than to their other roundings.
_CLEAR = 2.0**40


class Terms(NamedTuple):
    """What each element of a result is the sum of."""

    size: Tensor
    """About how large the running sum gets."""
    norm: Tensor
    number: Tensor | float


class Spread(NamedTuple):
    sigma: Tensor
    shared: float = 0.0
    """The share of it that moves all results the same way."""
    terms: Terms | None = None


def _combine(random: Tensor, drift: Tensor, terms: Terms | None = None) -> Spread:
    sigma = torch.hypot(random, drift)
    share = float((drift / sigma).nan_to_num(0).square().mean().sqrt()) if sigma.numel() else 0.0
    return Spread(sigma, min(share, 1.0), terms)


def widened(spread: Spread, random: Tensor, drift: Tensor | None = None) -> Spread:
    """With a further, independent error."""
    own_random, own_drift = spread.sigma * math.sqrt(1 - spread.shared**2), spread.sigma * spread.shared
    return _combine(
        torch.hypot(own_random, random),
        own_drift if drift is None else torch.hypot(own_drift, drift),
        spread.terms,
    )


def on_tensor_cores(core: TensorCore, spread: Spread, result: Tensor) -> Spread:
    if spread.terms is None:
        return spread
    random, drift = tensor_cores.errors(core, result.abs(), *spread.terms)
    return widened(spread, torch.hypot(random, drift * math.sqrt(1 - _UNCERTAIN**2)), drift * _UNCERTAIN)


def _walk(u: float, count: Tensor | float, size: Tensor, norm: Tensor) -> Tensor:
    return (size + norm).mul_(RANDOM_WALK * u * count**0.5)


def _measure(terms: Tensor, accumulator: formats.Format) -> tuple[Tensor, ...]:
    if not terms.is_complex():
        return rounding.measure_terms(terms.double(), accumulator)
    parts = (rounding.measure_terms(part, accumulator) for part in (terms.real, terms.imag))
    return tuple(torch.maximum(*pair) for pair in zip(*parts, strict=True))


def _sum(node: Node, arguments: Arguments, result: Tensor, accumulator: formats.Format) -> Spread:
    x = torch.atleast_1d(arguments["self"])
    dims = sorted(d % x.ndim for d in arguments.get("dim") or range(x.ndim))
    terms = x.movedim(dims, list(range(x.ndim - len(dims), x.ndim))).flatten(x.ndim - len(dims))
    count, norm, peak, drift = (figure.reshape(result.shape) for figure in _measure(terms, accumulator))
    scale = 1 / max(terms.shape[-1], 1) if node.rule.mean else 1
    size = torch.maximum(result.abs(), _PEAK * scale * peak)
    # One term is no sum, but a mean still divides it.
    count = count * (count > 1) + node.rule.mean
    random = _walk(accumulator.unit_roundoff, count, size, norm * scale)
    return _combine(random, _DRIFT * scale * drift, Terms(size, norm * scale, count))


def _scan(arguments: Arguments, result: Tensor, accumulator: formats.Format) -> Spread:
    x, dim = torch.atleast_1d(arguments["self"]).to(result.dtype), arguments["dim"]
    count, size = (x != 0).cumsum(dim).double(), torch.atleast_1d(result).abs()
    total, _, peak, drift = (
        f.unsqueeze(-1).movedim(-1, dim) for f in _measure(x.movedim(dim, -1), accumulator)
    )
    size = torch.maximum(size, _PEAK * size.cummax(dim).values)
    norm = x.abs().square().cumsum(dim).sqrt()
    random = _walk(accumulator.unit_roundoff, count * (count > 1), size, norm)
    drift = (_DRIFT * drift * (size / peak) * (count / total)).nan_to_num(0)
    sigma, shared, _ = _combine(random, drift)
    terms = Terms(*(figure.reshape(result.shape) for figure in (size, norm, count)))
    return Spread(sigma.reshape(result.shape), max(shared, _SCAN_SHARED), terms)


def _repetition(x: Tensor) -> float:
    """The chance that two nonzero elements are of one size, to within float32's reach in a long sum."""
    picks = (
        torch.arange(min(_SAMPLE, x.numel()))
        * (1 if x.numel() <= _SAMPLE else 2654435761)
        % max(x.numel(), 1)
    )
    sample = torch.take(x, picks).abs()
    sample = sample[sample != 0].float()
    if len(sample) < 2:
        return 0.0
    counts = (sample.view(torch.int32) >> 8).unique(return_counts=True)[1].double()
    return float((counts * (counts - 1)).sum() / (len(sample) * (len(sample) - 1)))


def _patterned(x: Tensor) -> Tensor:
    """For each row, whether most of its first entries repeat in size."""
    sizes = x[..., :_PATTERN].abs().contiguous().sort().values
    repeats = (sizes[..., 1:] == sizes[..., :-1]) & (sizes[..., 1:] != 0)
    return 2 * repeats.sum(-1) >= sizes.shape[-1]


def _of_products(
    result: Tensor,
    size: Tensor,
    norm: Tensor,
    count: Tensor | float,
    repetition: float,
    u: float,
    patterned: Tensor | None = None,
    lost: Tensor | float = 0.0,
) -> Spread:
    """For sums whose terms cannot be listed. `lost` is the sum of those that a running sum may not notice."""
    total = result.abs()
    # |sum|^2 = n ||terms||^2 only if all terms are equal. They err alike while they differ by under a step.
    scatter = (count * (norm / total).square() - 1).clamp_min(0).sqrt()
    alike = (2 * u * count / scatter).nan_to_num(0).clamp(math.sqrt(repetition), 1)
    if patterned is not None:
        alike = torch.maximum(alike, (_IN_STEP * patterned / (1 + scatter.square())).nan_to_num(0))
    drift = alike * total * (_EQUAL_TERMS * u * count) + _DRIFT * lost
    return _combine(_walk(u, count, size, norm), drift, Terms(size, norm, count))


def _parts_in_lanes(x: Tensor, squares: Tensor) -> bool:
    """Whether some row's signs have a period, so that its lanes grow where the whole sum does not."""
    whole = x.shape[-1] // _LANES * _LANES
    if x.stride(-1) <= x.stride(-2):
        lanes = x[..., :whole].unflatten(-1, (-1, _LANES)).sum(-2)
    else:
        # The same sums, in the order of memory.
        lanes = x.mT[..., :whole, :].unflatten(-2, (-1, _LANES)).sum(-3).mT
    excess = lanes.abs().sum(-1) - lanes.sum(-1).abs()
    return bool((excess > _UNRELATED_LANES * squares.sum(-1).sqrt()).any())


def _lane_size(a: Tensor, b: Tensor, norm: Tensor) -> Tensor:
    """The largest running sum if the lanes that agree in sign are one."""
    lanes = sum((a[..., lane::_LANES] @ b[..., lane::_LANES, :]).abs() for lane in range(_LANES))
    return (lanes - _UNRELATED_LANES * norm) / 2


def _unnoticed(a: Tensor, b: Tensor, squares: list[Tensor], step: Tensor, walk: Tensor) -> Tensor | float:
    """The sum of the terms below a `step` of the running sum, where `a` makes them so small.

    Beside a few large terms, as in softmax's gradient, many such terms of one sign are all lost.
    """
    others, steps = squares[1].mean(-1).unsqueeze(-2), step.square().mean(-1, keepdim=True)
    # Most data have next to no such terms. Two bounds on what is lost, the cheaper first, skip the product.
    count = (squares[0] < steps / others.amin(-1, keepdim=True)).sum(-1, dtype=torch.int32)
    if not (count * steps.squeeze(-1).sqrt() > walk.mean(-1)).any():
        return 0.0
    terms = squares[0] * others
    small = terms < steps
    if not (terms.mul_(small).sum(-1).mul_(small.sum(-1)).sqrt_() > walk.mean(-1)).any():
        return 0.0
    return ((a * small) @ b).abs()


def _matmul(arguments: Arguments, result: Tensor, u: float) -> Spread:
    a, b = arguments["self"], arguments["mat2"]
    count, size = a.shape[-1], result.abs()
    if count > 4 * _STOPS:
        partial = torch.zeros_like(result)
        add = partial.addmm_ if a.ndim == 2 else partial.baddbmm_
        for left, right in list(zip(a.tensor_split(_STOPS, -1), b.tensor_split(_STOPS, -2), strict=True))[
            :-1
        ]:
            torch.maximum(size, add(left, right, alpha=_PEAK).abs(), out=size)
    squares = [x.abs().square() if x.is_complex() else x * x for x in (a, b)]
    norm = (squares[0] @ squares[1]).sqrt_()
    rows, columns = _patterned(a), _patterned(b.mT)
    patterned = rows[..., None] | columns[..., None, :] if rows.any() or columns.any() else None
    lost: Tensor | float = 0.0
    if count > _FEW:
        if _parts_in_lanes(a, squares[0]) or _parts_in_lanes(b.mT, squares[1].mT):
            size = torch.maximum(size, _PEAK * _lane_size(a, b, norm))
        step, walk = 2 * u * torch.maximum(size, norm), _walk(u, count, size, norm)
        by_columns = _unnoticed(b.mT, a.mT, [square.mT for square in squares[::-1]], step.mT, walk.mT)
        lost = _unnoticed(a, b, squares, step, walk) + (
            by_columns.mT if isinstance(by_columns, Tensor) else 0.0
        )
    return _of_products(result, size, norm, count, _repetition(a) * _repetition(b), u, patterned, lost)


def _sizes(node: Node, arguments: Arguments, results: list[Tensor]) -> list[Tensor]:
    """How large each running sum gets: terms may agree within a sample, and cancel across the batch."""
    sizes = [result.abs() for result in results]
    name = next((name for name in _TERMS if isinstance(arguments.get(name), Tensor)), None)
    if name is None or not node.rule.across_batch:
        return sizes
    terms = arguments[name]
    for share in _PREFIXES:
        prefix = terms.clone(memory_format=torch.contiguous_format)
        prefix.view(-1)[int(share * terms.numel()) :] = 0
        partials = node.call(arguments | {name: prefix})
        sizes = [torch.maximum(size, _PEAK * p.abs()) for size, p in zip(sizes, partials, strict=True)]
    return sizes


def _linear(node: Node, arguments: Arguments, results: list[Tensor], u: float) -> list[Spread]:
    floats = {
        k: v
        for k, v in arguments.items()
        if isinstance(v, Tensor) and (v.is_floating_point() or v.is_complex())
    }
    averages = node.rule.window_mean or arguments.get("reduce") == "mean"
    scalars = {
        key: arguments[key] for key in ("alpha", "value") if isinstance(arguments.get(key), (int, float))
    }

    def on(power: int) -> list[Tensor]:
        changed = {k: ((v != 0) * v.abs() ** power).to(v.dtype) for k, v in floats.items()}
        return [
            r.abs() for r in node.call(arguments | changed | {k: abs(v) ** power for k, v in scalars.items()})
        ]

    multiplies = node.rule.product
    repetitions = [_repetition(v) for k, v in floats.items() if k != "bias"]
    repetition = math.prod(sorted(repetitions)[-2:]) if multiplies else max(repetitions, default=0.0)
    spreads = []
    sizes = _sizes(node, arguments, results)
    for result, size, squares, count in zip(results, sizes, on(2), on(0), strict=True):
        if averages:
            # The weights of an average hide its count, which then is bounded from the sizes.
            window = math.prod(arguments.get("kernel_size") or [1]) ** (
                1 if len(arguments.get("kernel_size") or ()) > 1 else 3
            )
            count = count * max(window, max(v.numel() for v in floats.values()) / max(result.numel(), 1))
        elif not multiplies:
            count = count * (count > 1)
        spreads.append(_of_products(result, size, squares.sqrt(), count, repetition, u))
    return spreads


def near_the_bottom(spread: Spread, step: float) -> Spread:
    """With the error of products that are rounded to multiples of `step`, however small they are."""
    terms = spread.terms
    if terms is None or not bool(((terms.norm > 0) & (terms.norm < step * _CLEAR)).any()):
        return spread
    most = torch.minimum(terms.norm * terms.number**0.5, torch.as_tensor(terms.number * step / 2))
    return widened(spread, most / torch.as_tensor(3 * terms.number).clamp_min(1).sqrt(), most * _EQUAL_TERMS)


def spreads(
    node: Node, arguments: Arguments, results: list[Tensor], accumulator: formats.Format
) -> list[Spread]:
    """One for each result, or none if the op adds nothing up."""
    found = _relative(node, arguments, results, accumulator)
    return [near_the_bottom(s, accumulator.smallest_subnormal) for s in found] if node.rule.product else found


def _relative(
    node: Node, arguments: Arguments, results: list[Tensor], accumulator: formats.Format
) -> list[Spread]:
    result, u = results[0], accumulator.unit_roundoff
    if not any(r.numel() for r in results):
        return []
    if node.kind is Kind.SUM:
        return [_sum(node, arguments, result, accumulator)]
    if node.kind is Kind.SCAN:
        return [_scan(arguments, result, accumulator)]
    if node.kind is Kind.MATMUL:
        return [_matmul(arguments, result, u)]
    if node.kind is Kind.LINEAR:
        return _linear(node, arguments, results, u)
    if node.kind is Kind.PRODUCT:
        x = torch.atleast_1d(arguments.get("index", arguments["self"]))
        along = "dim" in arguments and not node.rule.vector_index
        count = x.shape[arguments["dim"]] if along else x.numel()
        return [Spread(_walk(u, count, result.abs(), result.abs()), _SCAN_SHARED)]
    if node.kind is Kind.FFT:
        # Every input is a term of every output, with a twiddle factor that is itself a few ULPs off.
        dims, size = arguments["dim"], result.abs()
        count = math.prod(max(result.shape[d], arguments["self"].shape[d]) for d in dims)
        norm = size.square().mean(dims, keepdim=True).sqrt()
        sigma = _walk(u, count, size, norm) + 2 * FLOAT32_ROUNDOFF * (size + norm)
        return [Spread(sigma, terms=Terms(size, norm, count))]
    if node.kind is Kind.OPAQUE:
        return [_opaque(arguments, r, u) for r in results]
    return []


def _opaque(arguments: Arguments, result: Tensor, u: float) -> Spread:
    """With no formula, assume a sum along the longest axis, of terms as large as the results."""
    count = max((n for v in arguments.values() if isinstance(v, Tensor) for n in v.shape), default=1)
    size = result.abs().double() if result.is_floating_point() or result.is_complex() else torch.zeros(())
    norm = size.nan_to_num(0, 0).square().mean().sqrt()
    return Spread(_walk(u, count + 16, size, norm), _SCAN_SHARED)
