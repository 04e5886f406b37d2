"""Products of quantised operands, and fake quantisation."""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Rule


def _scaled_mm(a: Arguments) -> Tensor:
    if a["scale_a"].dtype != torch.float32 or a["scale_result"] is not None:
        raise NotImplementedError("only float32 scales for a tensor, a row or a column have a formula")
    product: Tensor = a["self"] @ a["mat2"] * a["scale_a"] * a["scale_b"]
    return product if a["bias"] is None else product + a["bias"]


def _fake_quantize(a: Arguments) -> tuple[Tensor, Tensor]:
    x, scale, zero = a["self"], a["scale"], a["zero_point"]
    if "axis" in a:
        if zero.is_floating_point():
            raise NotImplementedError
        scale, zero = (t.reshape(-1, *[1] * (x.ndim - 1 - a["axis"] % x.ndim)) for t in (scale, zero))
    codes = (x * (1 / scale)).round() + zero
    kept = codes.clamp(a["quant_min"], a["quant_max"])
    return (kept - zero) * scale, (codes >= a["quant_min"]) & (codes <= a["quant_max"])


RULES = [
    Rule("_scaled_mm", formula=_scaled_mm),
    Rule("_weight_int8pack_mm", formula=lambda a: a["self"] @ a["mat2"].float().T * a["scales"]),
    Rule(
        "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
        formula=_fake_quantize,
    ),
]
