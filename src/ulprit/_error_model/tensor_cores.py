"""The error of a sum of products on tensor cores.

A core aligns a block of products and the running sum to the largest of them, cuts each toward zero, adds them
exactly, and cuts the result. So a term that has bits to lose loses half a step on average, against its own
sign: terms of mixed sign err at random, and only the excess of one sign adds up. The widths are those of the
MMA-Sim models.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class TensorCore(NamedTuple):
    eps: float
    """The step to which terms are cut, where the largest is 1."""
    product_eps: float
    """The last bit of a product of size 1. A product that ends above the step loses nothing."""
    loss: float
    """The steps that the cuts of the running sum lose, for each term."""
    span: float = math.inf
    """The terms after which the sum moves to a float32 accumulator."""


# Ampere's are the coarsest from there to Blackwell. They keep one bit more than float32, and drop it after
# each 8 terms, or 4 in TF32.
HALF = TensorCore(2.0**-24, 0.0, 0.5 / 8)
TF32 = HALF._replace(loss=0.5 / 4)
# Ada's and Hopper's, for e4m3. Their sums have no bit to drop; Blackwell's are as precise as for 16 bits.
FP8 = TensorCore(2.0**-13, 2.0**-7, 0.0)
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
    spans, term = count / count.clamp_max(core.span), norm / count.sqrt()
    step = torch.hypot(size / spans, norm / spans.sqrt()) * (_BINADE * _GROWN * core.eps)
    cut = (step / (step + core.product_eps * term)).nan_to_num(0) * count
    # The mean of the terms over their root mean square: 1 if they are all alike.
    lean = (total / (term * count)).nan_to_num(0).clamp_max(1)
    random, drift = step * (cut / 3).sqrt(), step * (cut * lean / 2 + count * (core.loss * _KEEPS_SIGN))
    # Even a sum with no bit to drop loses one each time that it grows past a power of two. In MMA-Sim, that
    # shrinks it by up to the size of its random error.
    return random, drift if core.loss else drift + random
