"""The error of a sum of products on tensor cores.

A core aligns a block of products and the running sum to the largest of them, cuts each toward zero, adds them
exactly, and cuts the result. So each term loses half a step on average, against its own sign: terms of mixed
sign err at random, and only the excess of one sign adds up. The widths are those of the MMA-Sim models.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class TensorCore(NamedTuple):
    term_eps: float
    """The step to which terms are cut, where the largest is 1."""
    sum_eps: float
    block: int
    """The terms between two cuts of the running sum."""
    span: float = math.inf
    """The terms after which the sum moves to a float32 accumulator."""


# Ampere's, the coarsest from there to Blackwell. TF32 comes in blocks of 4, and 16 bits in blocks of 8.
WIDE = TensorCore(2.0**-24, 2.0**-23, 4)
# Ada's; Hopper's blocks are twice as long, and Blackwell is as precise as for 16 bits.
FP8 = TensorCore(2.0**-13, 2.0**-13, 16)
PROMOTED_FP8 = FP8._replace(span=128)

# A step is eps times the power of two below a value, which on average is this share of the value.
_BINADE = 0.72
# A sum is this share of its final size, on average over its terms.
_GROWN = 0.55
# For terms of mixed sign the running sum wanders, and its cuts add up only while it keeps its sign.
_KEEPS_SIGN = 0.7


def errors(
    core: TensorCore, total: Tensor, size: Tensor, norm: Tensor, count: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The random part, and the part that shrinks the sum. `size` is the running sum's, `norm` the terms'."""
    count = torch.as_tensor(count, dtype=norm.dtype).clamp_min(1)
    length = count.clamp_max(core.span)
    spans = count / length
    # The mean of the terms over their root mean square: 1 if they are all alike.
    lean = (total / (norm * count.sqrt())).nan_to_num(0).clamp_max(1)
    largest = torch.hypot(size / spans, norm / spans.sqrt()) * (_BINADE * _GROWN)
    by_terms, by_sums = (
        largest * core.term_eps,
        largest * (core.sum_eps * _KEEPS_SIGN * length / core.block / 2),
    )
    random = torch.hypot(by_terms * (count / 3).sqrt(), by_sums * (spans - 1).sqrt())
    spans_alike = (lean * length.sqrt()).clamp_max(1) * (spans - 1) + 1
    return random, by_terms * (count * lean / 2) + by_sums * spans_alike
