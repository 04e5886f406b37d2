"""narrow-accumulator: simulated in the usual orders, or seen from the order and the size of the errors."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit import _native, formats
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._budget.stages import GROSS
from ulprit._diagnosis import injection, options, roughness
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.effort import NODE_WORK
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._diagnosis.reordering import length_of, order_of_terms, running_sums
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape import rounding
from ulprit._tape.nodes import Node, Ref
from ulprit.formats import Format

_FIX = "accumulate in float32 and narrow once at the end."
# Of two that fit alike, one narrowed value is likelier than one of many orders.
_ONE_OF_MANY = 0.005
_LANES = (8, 1, 4, 32, 16, 2, 64, 128, 256)
_BLOCKS = (16, 32, 64, 128, 8, 4, 256, 512, 1024)
# A product or a scan is simulated in this many steps at most, each a pass over its result.
_STEPS, _STEP_WORK = 1024, 1 << 24


def _simulate(format: Format, lanes: int, block: int, node: Node, arguments: Arguments) -> list[Tensor]:
    x, shape = arguments["self"], node.outputs[0].shape
    narrow = functools.partial(rounding.quantize, format=format, limited=False)
    if node.kind is Kind.MATMUL:
        total = torch.zeros(shape, dtype=x.dtype)
        for left, right in zip(x.split(block, -1), arguments["mat2"].split(block, -2), strict=True):
            # Negative lanes stand for a tile that is rounded before it is added.
            total = narrow(total + (narrow(left @ right) if lanes < 0 else left @ right))
        return [total]
    if node.kind is Kind.SCAN:
        dim, parts = arguments["dim"], []
        carry = torch.zeros((), dtype=x.dtype)
        for part in x.split(block, dim):
            parts.append(carry + part.cumsum(dim))
            carry = narrow(parts[-1].narrow(dim, part.shape[dim] - 1, 1))
        return [torch.cat(parts, dim)]
    dims = sorted(d % x.ndim for d in arguments.get("dim") or range(x.ndim))
    terms = (
        x.movedim(dims, list(range(x.ndim - len(dims), x.ndim))).reshape(math.prod(shape), -1).contiguous()
    )
    sums = np.empty(len(terms))
    _native.core.narrow_sum(terms.numpy(), sums, format.eps, lanes, block)
    # The lanes have the format's range too. Their ends stand for all that they held on the way.
    ends = torch.nn.functional.pad(terms, (0, -terms.shape[1] % lanes)).unflatten(1, (-1, lanes)).sum(1)
    sums += (
        ends.where(ends.abs() > format.max, 0).mul(math.inf).nan_to_num(0, math.inf, -math.inf).sum(1).numpy()
    )
    return [torch.from_numpy(sums).reshape(shape) / (terms.shape[1] if node.rule.mean else 1)]


def _orders(node: Node) -> list[tuple[int, int]]:
    length = length_of(node)
    blocks = [block for block in _BLOCKS if block < length]
    if node.kind is Kind.SUM:
        return [(lanes, 1) for lanes in _LANES if lanes < length] + [(1, block) for block in blocks]
    steps = min(_STEPS, _STEP_WORK // max(math.prod(node.outputs[0].shape), 1))
    blocks = [block for block in (*blocks, 1) if 1 < length / block <= steps]
    return [(lanes, block) for block in blocks for lanes in ((1, -1) if node.kind is Kind.MATMUL else (1,))]


def _summed(failure: FailedOutput, node: Node, how: str, format: Format, result: Floats | None) -> Hypothesis:
    promised = formats.get(failure.program.contract.accumulator).precision
    said = (
        f"adding up {node.title} {how} in {format}, with {format.precision} bits where the contract "
        f"asks for {promised},"
    )
    return Hypothesis(
        Cause.NARROW_ACCUMULATOR, said, _FIX, result, node.location, _ONE_OF_MANY, of_rounding=True
    )


def simulated(failure: FailedOutput) -> Iterator[Hypothesis]:
    sites = [
        site
        for site in injection.sites(failure)
        if site[0].kind in (Kind.SUM, Kind.MATMUL, Kind.SCAN)
        and all(r.real and not r.dtype.is_complex and r.shape for n in site for r in n.inputs)
    ]
    sums = [node for site in sites for node in site if node.kind is Kind.SUM]
    for site in [*sites, sums] if len(sums) > 1 else sites:
        for format in injection.suspects(failure):
            for lanes, block in _orders(site[0]):
                how = (
                    f"in {lanes} lanes"
                    if lanes > 1
                    else f"{block} terms at a time"
                    if block > 1
                    else "one by one"
                )
                if site[0].kind is not Kind.SUM:
                    steps = len(site) * length_of(site[0]) / block
                    failure.effort.spend(steps * (NODE_WORK + 2 * math.prod(site[0].outputs[0].shape)))
                result = failure.replay(site, functools.partial(_simulate, format, lanes, block))
                yield _summed(failure, site[0], how, format, result)


def _scatter(format: Format, node: Node, arguments: Arguments) -> list[Tensor]:
    """A sum by index, term by term. The op's own derivative says where each term goes."""
    name = [name for name, ref in node.arguments.items() if isinstance(ref, Ref) and ref.real][-1]
    terms = arguments[name]
    with torch.enable_grad():
        zeros = torch.zeros_like(terms).requires_grad_()
        start = node.call(arguments | {name: zeros})[0]
        places = torch.arange(1, start.numel() + 1, dtype=start.dtype).reshape(start.shape)
        goal = torch.autograd.grad(start, zeros, places)[0].reshape(-1)
    if (goal != goal.round()).any() or goal.min() < 0 or goal.max() > start.numel():
        return node.call(arguments)
    goal, order = goal.long().sort(stable=True)
    turn = torch.arange(len(goal)) - torch.searchsorted(goal, goal)
    if (start.numel() + 1) * int(turn.max()) > _STEP_WORK:
        return node.call(arguments)
    # Row 0 takes the terms that go nowhere, and column 0 what the result starts with.
    table = torch.zeros(start.numel() + 1, int(turn.max()) + 2, dtype=start.dtype)
    table[1:, 0], table[goal, turn + 1] = start.detach().reshape(-1), terms.reshape(-1)[order]
    sums = np.empty(len(table))
    _native.core.narrow_sum(table.numpy(), sums, format.eps, 1, 1)
    return [torch.from_numpy(sums[1:]).reshape(start.shape)]


def scattered(failure: FailedOutput) -> Iterator[Hypothesis]:
    for site in injection.sites(failure):
        node = site[0]
        by_index = any(not ref.real for ref in node.inputs) and not node.outputs[0].dtype.is_complex
        if node.kind is Kind.LINEAR and by_index and len(node.outputs) == 1:
            for format in injection.suspects(failure):
                result = failure.replay(site, functools.partial(_scatter, format))
                yield _summed(failure, node, "one by one", format, result)


def _found(evidence: str, node: Node) -> Diagnosis:
    evidence = f"the errors change at random with the last bits of the inputs, {evidence}."
    return Diagnosis(cause=Cause.NARROW_ACCUMULATOR, evidence=evidence, fix=_FIX, location=node.location)


def _fitting(failure: FailedOutput) -> str | None:
    """The narrow sum whose budget holds the errors."""
    if options.has_products(failure) and failure.passes_under(tensor_cores=True):
        return "the sums of tensor cores"
    fitting = (
        format for format in injection.suspects(failure) if failure.passes_under(accumulator=format.name)
    )
    return next((f"a {format} running sum" for format in fitting), None)


def by_order(failure: FailedOutput) -> Iterator[Diagnosis]:
    if not running_sums(failure) or not roughness.is_noisy(failure):
        return
    node = failure.once(order_of_terms).matters_in
    # What an online softmax stores depends on the maximum so far, and so on the order too.
    online = any(node.rule.maximum for node in failure.program.nodes)
    if node is None or (online and roughness.fitting_values(failure)):
        return
    what, evidence = _fitting(failure), f"and with the order of the terms of {node.title}"
    if what is not None:
        yield _found(f"{evidence}, and they fit the budget of {what}", node)
    elif failure.assessment.measure.worst < GROSS and failure.allowance.format.bits == 16:
        # A sum that stalls loses more than its budget has room for.
        yield _found(evidence, node)


def by_size(failure: FailedOutput) -> Iterator[Diagnosis]:
    """For sums whose order the arguments do not decide."""
    sums = running_sums(failure)
    if not sums or not roughness.is_noisy(failure) or failure.once(order_of_terms).matters_nowhere:
        return
    longest = max(sums, key=length_of)
    # A float16 kernel that stores a few partial sums in bfloat16 errs as much. A scan's are its results.
    stored = roughness.fitting_values(failure) or (
        longest.kind is not Kind.SCAN and failure.passes_under(strict=False, working_dtype="bfloat16")
    )
    if not stored and (what := _fitting(failure)):
        yield _found(
            f"are too large for a few roundings of stored values, and fit the budget of {what}", longest
        )


EXPERIMENTS = [
    Experiment(Rank.ROUNDING, simulated),
    Experiment(Rank.ROUNDING, scattered),
    Experiment(Rank.ORDER, by_order),
    Experiment(Rank.SUM_NOISE, by_size),
]
