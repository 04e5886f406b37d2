"""Hypotheses about bits: narrow-intermediate and truncation."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._diagnosis import injection
from ulprit._diagnosis.case import Case
from ulprit._diagnosis.hypotheses import Hypothesis
from ulprit._diagnosis.injection import FLOAT16, FLOAT32
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape import rounding
from ulprit._tape.nodes import Node
from ulprit.formats import Format

_FP8 = formats.get("float8_e4m3fn")
_WAYS = {-1: "toward zero", 1: "away from zero"}
_TO_WHOLE: dict[str, injection.Change] = {
    "toward zero": torch.trunc,
    "down": torch.floor,
    "up": torch.ceil,
    "ties away from zero": lambda x: (x + x.sign() / 2).trunc(),
    "ties up": lambda x: (x + 0.5).floor(),
}


def narrowed(what: str, format: Format, location: str | None, contract: str | None = None) -> Diagnosis:
    return Diagnosis(
        cause=Cause.NARROW_INTERMEDIATE,
        evidence=f"rounding {what} to {format}'s {format.precision} bits reproduces the kernel's errors.",
        fix="keep that value in the dtype that the reference gives it, and narrow once at the end.",
        location=location,
        contract=contract,
    )


def _narrow(format: Format, direction: int = 0) -> injection.Change:
    return functools.partial(rounding.quantize, format=format, direction=direction, limited=format.bits == 8)


def narrow_intermediate(case: Case) -> Iterator[Hypothesis]:
    sites, suspects = injection.sites(case), injection.suspects(case)
    everything = [node for site in sites for node in site]
    products = [n for n in everything if n.rule.product]
    if products and case.allowance.format is FLOAT32:
        cut = narrowed(
            "the operands of the products", formats.get("tf32"), products[0].location, "Contract(tf32=True)"
        )
        for direction in (0, -1):
            yield Hypothesis(cut, injection.on_operands(case, products, _narrow(FLOAT16, direction)))
    for format in suspects:
        yield Hypothesis(
            narrowed("every intermediate", format, None),
            injection.on_results(case, everything, _narrow(format)),
            0.01,
        )
    # Positions and tables are narrowed to bfloat16 or fp8 in kernels of other dtypes too.
    for format in dict.fromkeys([*suspects, injection.BFLOAT16, _FP8]):
        for site in sites:
            node = site[0]
            if node.outputs[0].format.precision <= format.precision:
                continue
            result = injection.on_results(case, site, _narrow(format))
            yield Hypothesis(narrowed(f"the result of {node.title}", format, node.location), result)
            if (
                node.kind is not Kind.CAST
                and any(ref.slot.initial is not None or not ref.real for ref in node.inputs)
            ) or node in products:
                result = injection.on_operands(case, site, _narrow(format))
                yield Hypothesis(narrowed(f"the operands of {node.title}", format, node.location), result)
            for name, value in injection.scalars(node).items():
                if format in suspects and 0 != (near := float(format.round(value))) != value:
                    result = injection.on_scalar(case, site, name, near)
                    yield Hypothesis(narrowed(f"the constant {value:.6g}", format, node.location), result)


def _truncated(what: str, way: str, location: str | None = None) -> Diagnosis:
    return Diagnosis(
        cause=Cause.TRUNCATION,
        evidence=f"rounding {what} {way} reproduces the kernel's errors.",
        fix="round to nearest, ties to even. A shift, a mask or a C cast to an integer cuts the bits off.",
        location=location,
    )


def _rounding_by(change: injection.Change, node: Node, arguments: Arguments) -> list[Tensor]:
    return [change(arguments["self"])]


def last_truncation(case: Case) -> Iterator[Hypothesis]:
    format, truth = case.allowance.format, case.truth
    if not case.allowance.discrete:
        cut = {
            way: rounding.quantize(torch.from_numpy(truth), format, direction=d).numpy()
            for d, way in _WAYS.items()
        }
        low, high = np.minimum(*cut.values()), np.maximum(*cut.values())
        for way, exact in (cut | {"down": low, "up": high}).items():
            yield Hypothesis(_truncated(case.expected.name, way), exact)
            # Behind other noise only the average shift is left to see.
            yield Hypothesis(_truncated(case.expected.name, way), truth + exact - (low + high) / 2)
    for site in injection.sites(case):
        if site[0].rule.rounds_to_nearest:
            for way, change in _TO_WHOLE.items():
                result = injection.replace(case, site, functools.partial(_rounding_by, change))
                yield Hypothesis(_truncated("to a whole number", way, site[0].location), result)


def inner_truncation(case: Case) -> Iterator[Hypothesis]:
    for site in injection.sites(case):
        node, own = site[0], site[0].outputs[0].format
        for format in [own] if own.bits < 32 else injection.suspects(case):
            diagnosis = _truncated(f"the result of {node.title} to {format}", _WAYS[-1], node.location)
            yield Hypothesis(diagnosis, injection.on_results(case, site, _narrow(format, -1)), 0.02)
