"""Whether a made-up input is a fair test: one on which the reference means what it computes."""

import torch
from torch import Tensor

from ulprit._aten.ops import Kind
from ulprit._aten.rules import Arguments
from ulprit._aten.schemas import each
from ulprit._error_model.choices import is_quantizer
from ulprit._error_model.program import Program
from ulprit._errors import UnfollowableError
from ulprit._stress.uses import indices_of
from ulprit._tape.nodes import Node

# Within 256 times of float32's largest value, honest kernels overflow by merely reordering a product.
NEAR_TOP = 2.0**120
# The mildest number that references put in the place of -inf.
_MASKED = -9000.0
UNDEFINED = "the reference is undefined on it"


def has_nan(truth: Tensor) -> bool:
    return bool(truth.isnan().any())


def _casts_beyond_range(node: Node, arguments: Arguments) -> bool:
    target = node.outputs[0] if node.rule.cast else None
    if target is None or target.real or target.format.bits == 1 or not node.inputs[0].real:
        return False
    x, format = arguments["self"].real, target.format
    return not ((x > format.min - 1.0) & (x < format.max + 1.0)).all()


def _accident(node: Node, arguments: Arguments, results: list[Tensor]) -> str | None:
    """What gives an answer though the mathematics has none."""
    if node.rule.softmax and 0 in node.inputs[0].shape[arguments["dim"] :][:1]:
        return "takes a softmax of nothing"
    if node.rule.maximum and results[0].is_floating_point():
        top = results[0]
        if ((top < _MASKED) & top.isfinite()).any():
            return "takes a softmax of a row that is masked by a finite number"
    rounds = node.kind is Kind.JUMP and bool(node.outputs) and node.outputs[0].real
    if (rounds or is_quantizer(node)) and has_nan(results[0]):
        return "makes a code of NaN"
    if node.rule.divides and (torch.as_tensor(arguments["other"]) == 0).any():
        return "divides by zero"
    if any((index < 0).any() for index in each(Tensor, indices_of(arguments)) if index.is_signed()):
        return "takes a negative index"
    return None


def objections(program: Program, accidents: bool) -> list[str]:
    """Costs a replay, so it is asked only of failures. `accidents` also looks for answers by accident."""
    found: list[str] = []

    def inspect(node: Node, arguments: Arguments) -> list[Tensor]:
        results = node.call(arguments)
        if _casts_beyond_range(node, arguments):
            found.append(f"{UNDEFINED}: it casts a value that the integer cannot hold")
        if not node.rule.fills and any(
            r.is_floating_point() and r.numel() and r.nan_to_num(0, 0, 0).max() > NEAR_TOP for r in results
        ):
            found.append("the reference comes to the end of float32's range on it")
        if accidents and (accident := _accident(node, arguments, results)):
            found.append(f"{UNDEFINED}: it {accident}")
        return results

    try:
        program.replay(inspect)
    except UnfollowableError as error:
        return [f"the reference {error}"]
    return list(dict.fromkeys(found))
