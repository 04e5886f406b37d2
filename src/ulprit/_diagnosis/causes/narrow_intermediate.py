"""narrow-intermediate: a value other than a running sum is kept in too few bits."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection, options, roughness
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.injection import BFLOAT16, FLOAT32
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._diagnosis.reordering import order_of_terms, running_sums
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Node, Ref
from ulprit._values import editing
from ulprit.formats import Format

_FIX = "keep that value in the dtype that the reference gives it, and narrow once at the end."
_FP8, _TF32 = formats.get("float8_e4m3fn"), formats.get("tf32")
# Of two that fit alike, one value is likelier than all of them.
_SEVERAL = 0.01


def _narrowed(
    what: str, format: Format, result: Floats | None, location: str | None = None, penalty: float = 0.0
) -> Hypothesis:
    said = f"rounding {what} to {format}'s {format.precision} bits"
    return Hypothesis(Cause.NARROW_INTERMEDIATE, said, _FIX, result, location, penalty, of_rounding=True)


def _in_two_pieces(node: Node, arguments: Arguments) -> list[Tensor]:
    """Each operand is a sum of two bfloat16 values, and the product of the small ones is dropped."""
    narrow, names = injection.narrowing(BFLOAT16), ("self", "mat2")
    large = {name: narrow(arguments[name]) for name in names}
    small = {name: narrow(arguments[name] - large[name]) for name in names}
    both = node.call(arguments | {name: large[name] + small[name] for name in names})
    return [both[0] - node.call(arguments | small)[0]]


def products(failure: FailedOutput) -> Iterator[Hypothesis]:
    """What a backend's flag does to float32 products."""
    nodes = [node for node in injection.computing(failure) if node.rule.product]
    if not nodes or failure.allowance.format is not FLOAT32:
        return
    fix, location = options.tf32_fix(failure), nodes[0].location
    for site, direction in itertools.product(injection.together_and_apart(nodes), (0, -1)):
        what = "the operands of " + ("the products" if len(site) == len(nodes) else site[0].title)
        result = injection.on_operands(failure, site, injection.narrowing(_TF32, direction))
        found = _narrowed(what + " toward zero" * bool(direction), _TF32, result, site[0].location)
        yield dataclasses.replace(found, fix=fix)
    result = injection.on_operands(failure, nodes, injection.narrowing(BFLOAT16))
    yield _narrowed("the operands of the products", BFLOAT16, result, location)
    result = failure.replay([node for node in nodes if node.kind is Kind.MATMUL], _in_two_pieces)
    said = "making each product from three of bfloat16 (bf16x3)"
    yield Hypothesis(Cause.NARROW_INTERMEDIATE, said, fix, result, location, of_rounding=True)


def _top_of(failure: FailedOutput, total: Node) -> Tensor | None:
    """For the sum of exp(x - top): the top."""
    tape = failure.tape
    exp = tape.source(total, total.inputs[0]) if total.kind is Kind.SUM else None
    shift = tape.source(exp, exp.inputs[0]) if exp is not None and exp.rule.exponential else None
    top = tape.operand(shift, "other") if shift is not None and shift.rule.subtracts else None
    made = total.outputs[0].shape
    return top.reshape(made) if top is not None and top.numel() == math.prod(made) else None


def _by_logarithm(tops: dict[int, Tensor], format: Format, node: Node, arguments: Arguments) -> list[Tensor]:
    top = tops[node.index]
    return [(injection.narrowing(format)(node.call(arguments)[0].log() + top) - top).exp()]


def logsumexps(failure: FailedOutput) -> Iterator[Hypothesis]:
    """Fused softmaxes keep this, though their references have no such value."""
    nodes = injection.computing(failure)
    tops = {node.index: top for node in nodes if (top := _top_of(failure, node)) is not None}
    for site in injection.together_and_apart([node for node in nodes if node.index in tops]):
        for format in injection.suspects(failure):
            result = failure.replay(site, functools.partial(_by_logarithm, tops, format))
            yield _narrowed("the softmax's logsumexp", format, result, site[0].location)


def arguments(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A cache or a copy of one, two or all of the arguments in a narrower format."""
    floats = editing.float_arguments(failure.call)
    for format in injection.suspects(failure):
        wide = [name for name, a in floats.items() if editing.format_of(a).precision > format.precision]
        groups = (itertools.combinations(wide, count) for count in sorted({1, 2, len(wide)} - {0}))
        for names in itertools.chain(*groups):
            result = failure.truth_on(failure.edit(format.round, list(names)))
            yield _narrowed(failure.named(*names), format, result)


def _by_reciprocal(narrow: injection.Change, node: Node, arguments: Arguments) -> list[Tensor]:
    return node.call(arguments | {"other": 1 / narrow(1 / arguments["other"])})


def _at(failure: FailedOutput, site: list[Node], format: Format) -> Iterator[Hypothesis]:
    node, narrow = site[0], injection.narrowing(format)
    yield _narrowed(
        f"the result of {node.title}", format, injection.on_results(failure, site, narrow), node.location
    )
    given = any(ref.slot.initial is not None or not ref.real for ref in node.inputs)
    if (given and node.kind is not Kind.CAST) or node.rule.product:
        result = injection.on_operands(failure, site, narrow)
        yield _narrowed(f"the operands of {node.title}", format, result, node.location)
    if format not in injection.suspects(failure):
        return
    if node.rule.divides and all(
        isinstance(n.arguments["other"], Ref) and n.kind is Kind.LIBRARY for n in site
    ):
        result = failure.replay(site, functools.partial(_by_reciprocal, narrow))
        yield _narrowed(f"the reciprocal of the divisor of {node.title}", format, result, node.location)
    for name, value in injection.scalars(node).items():
        if 0 != (near := float(format.round(value))) != value:
            result = injection.on_scalar(failure, site, name, near)
            yield _narrowed(f"the constant {value:.6g}", format, result, node.location)


def values(failure: FailedOutput) -> Iterator[Hypothesis]:
    suspects = injection.suspects(failure)
    for format in suspects:
        result = injection.on_results(failure, injection.computing(failure), injection.narrowing(format))
        yield _narrowed("every intermediate", format, result, None, _SEVERAL)
    # Positions and tables are narrowed to bfloat16 or fp8 in kernels of other dtypes too.
    for format in dict.fromkeys([*suspects, BFLOAT16, _FP8]):
        for site in injection.sites(failure):
            if site[0].outputs[0].format.precision > format.precision:
                yield from _at(failure, site, format)


def by_elimination(failure: FailedOutput) -> Iterator[Diagnosis]:
    """Unbiased noise that no running sum makes."""
    measure = failure.assessment.measure
    if roughness.is_smooth(failure) or not roughness.is_noisy(failure) or abs(measure.bias) > measure.rms / 2:
        return
    evidence = "the errors change at random with the last bits of the inputs"
    if running_sums(failure):
        if failure.once(order_of_terms).matters_nowhere:
            evidence += ", and not with the order of any sum's terms."
            cut = options.may_be_tf32(failure) and failure.passes_under(tf32=True)
            fix = f"{_FIX} If the products cut their operands, {options.tf32_fix(failure)}" if cut else _FIX
            yield Diagnosis(cause=Cause.NARROW_INTERMEDIATE, evidence=evidence, fix=fix)
    elif format := roughness.fitting_values(failure):
        evidence += f", and fit the budget of values that are kept in {format}."
        yield Diagnosis(cause=Cause.NARROW_INTERMEDIATE, evidence=evidence, fix=_FIX)


EXPERIMENTS = [
    Experiment(Rank.SLIP, products),
    Experiment(Rank.ROUNDING, arguments),
    Experiment(Rank.ROUNDING, logsumexps),
    Experiment(Rank.ROUNDING, values),
    Experiment(Rank.VALUE_NOISE, by_elimination),
]
