"""narrow-accumulator: simulated in the usual orders, or seen from the size and kind of the errors."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit import _native, formats
from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._budget.allowance import as_bits
from ulprit._diagnosis import injection
from ulprit._diagnosis.case import Case
from ulprit._diagnosis.hypotheses import Hypothesis
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape import rounding
from ulprit._tape.nodes import Node
from ulprit.formats import Format

_SUMS = (Kind.SUM, Kind.SCAN, Kind.MATMUL, Kind.LINEAR, Kind.PRODUCT, Kind.FFT)
_LANES = (8, 1, 4, 32, 16, 2, 64, 128, 256)
_BLOCKS = (16, 32, 64, 128, 8, 4, 256, 512, 1024)
# A product or a scan is simulated in this many steps at most, each a pass over its result.
_STEPS, _STEP_WORK = 1024, 1 << 24


def _diagnosis(evidence: str, format: Format, node: Node) -> Diagnosis:
    return Diagnosis(
        cause=Cause.NARROW_ACCUMULATOR,
        evidence=evidence,
        fix="accumulate in float32 and narrow once at the end.",
        location=node.location,
        contract=f'Contract(accumulator="{format}")',
    )


def _length(node: Node) -> int:
    shape, results = node.inputs[0].shape or (1,), max(math.prod(node.outputs[0].shape), 1)
    if node.kind is Kind.SCAN:
        return int(shape[node.arguments["dim"]])
    return shape[-1] if node.kind is Kind.MATMUL else math.prod(shape) // results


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
    return [torch.from_numpy(sums).reshape(shape) / (terms.shape[1] if node.rule.mean else 1)]


def _orders(node: Node) -> list[tuple[int, int]]:
    length = _length(node)
    blocks = [block for block in _BLOCKS if block < length]
    if node.kind is Kind.SUM:
        return [(lanes, 1) for lanes in _LANES if lanes < length] + [(1, block) for block in blocks]
    steps = min(_STEPS, _STEP_WORK // max(math.prod(node.outputs[0].shape), 1))
    blocks = [block for block in (*blocks, 1) if 1 < length / block <= steps]
    return [(lanes, block) for block in blocks for lanes in ((1, -1) if node.kind is Kind.MATMUL else (1,))]


def simulated(case: Case) -> Iterator[Hypothesis]:
    sites = [site for site in injection.sites(case) if site[0].kind in (Kind.SUM, Kind.MATMUL, Kind.SCAN)]
    sites = [
        site
        for site in sites
        if all(r.real and not r.dtype.is_complex and r.shape for n in site for r in n.inputs)
    ]
    sums = [node for site in sites for node in site if node.kind is Kind.SUM]
    for site in [*sites, sums] if len(sums) > 1 else sites:
        for format in injection.suspects(case):
            for lanes, block in _orders(site[0]):
                how = (
                    f"in {lanes} lanes"
                    if lanes > 1
                    else f"{block} terms at a time"
                    if block > 1
                    else "one by one"
                )
                evidence = (
                    f"adding up {site[0].title} {how} in {format} reproduces the "
                    "kernel's errors, so the running "
                    f"sum has {format.precision} bits; the contract asks for {_promised(case)}."
                )
                result = injection.replace(case, site, functools.partial(_simulate, format, lanes, block))
                yield Hypothesis(_diagnosis(evidence, format, site[0]), result, 0.005)


def _promised(case: Case) -> int:
    return formats.get(case.program.contract.accumulator).precision


def by_contract(case: Case) -> Diagnosis | None:
    """For errors that behave like noise: whether a narrow accumulator in some order could make them."""
    sums = [n for n in case.program.nodes if n.kind in _SUMS and n.outputs[0].real]
    sums = [n for n in sums if n.kind not in (Kind.SUM, Kind.MATMUL, Kind.SCAN) or _length(n) > 2]
    for format in injection.suspects(case) if sums else ():
        wider = case.rerun(case.call, accumulator=format.name)
        # The budget of a long narrow sum may be too wide to be a pass, and still hold the errors.
        if wider is not None and wider.allowance.admits(wider.allowance.measure(as_bits(wider.got))):
            evidence = (
                "the errors change at random with the last bits of the inputs, no single narrowed value "
                f"reproduces them, and they fit the budget of a {format} running sum."
            )
            return _diagnosis(evidence, format, max(sums, key=_length))
    return None
