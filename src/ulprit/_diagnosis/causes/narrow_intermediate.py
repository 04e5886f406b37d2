"""narrow-intermediate: a value other than a running sum is kept in too few bits."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from torch import Tensor

from ulprit import formats
from ulprit._aten.ops import Kind
from ulprit._aten.schemas import Arguments
from ulprit._budget.allowance import Floats
from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.injection import BFLOAT16, FLOAT16, FLOAT32
from ulprit._diagnosis.ranking import Experiment, Rank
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


def products(failure: FailedOutput) -> Iterator[Hypothesis]:
    nodes = [node for node in injection.computing(failure) if node.rule.product]
    if nodes and failure.allowance.format is FLOAT32:
        for direction in (0, -1):
            result = injection.on_operands(failure, nodes, injection.narrowing(FLOAT16, direction))
            found = _narrowed("the operands of the products", _TF32, result, nodes[0].location)
            yield dataclasses.replace(found, contract="Contract(tf32=True)")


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


EXPERIMENTS = [
    Experiment(Rank.SLIP, products),
    Experiment(Rank.ROUNDING, arguments),
    Experiment(Rank.ROUNDING, values),
]
