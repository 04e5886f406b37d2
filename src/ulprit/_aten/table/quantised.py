"""Products with integer weights, and fake quantisation."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ulprit._aten.rules import Arguments, Rule, widened

# So many rows of the identity are multiplied at a time.
_ROWS = 1024


def _int4_codes(op: Any, a: Arguments) -> Tensor:
    """The weights from -8 to 7, with the summed axis first.

    Their layout differs between CUDA, ROCm, MPS and each CPU's vector width. So the op itself unpacks them:
    its product with the identity, under scales of 1 and zeros of 0, is exact.
    """
    x, size = a["self"], a["self"].shape[1]
    with _disable_current_modes():
        neutral = torch.zeros_like(a["qScaleAndZeros"])
        neutral[..., 0] = 1
        places = torch.arange(size, device=x.device)
        rows = ((part[:, None] == places).to(x.dtype) for part in places.split(_ROWS))
        codes = torch.cat([op(identity, a["mat2"], a["qGroupSize"], neutral) for identity in rows])
        codes = codes.to(torch.int8)
    # This makes them a constant of the recording.
    lifted: Tensor = torch.ops.aten.lift_fresh(codes)
    return lifted


def _int4_mm(op: Any, a: Arguments) -> Tensor:
    scales, zeros = widened(a["qScaleAndZeros"]).repeat_interleave(a["qGroupSize"], 0).unbind(-1)
    product: Tensor = widened(a["self"]) @ (_int4_codes(op, a) * scales + zeros)
    return product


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
    Rule(
        "_weight_int4pack_mm",
        formula=functools.partial(_int4_mm, torch.ops.aten._weight_int4pack_mm),
        stored=True,
        device_only="its packed layout is private to the device",
    ),
    Rule(
        "_weight_int4pack_mm_for_cpu",
        formula=functools.partial(_int4_mm, torch.ops.aten._weight_int4pack_mm_for_cpu),
        stored=True,
    ),
    Rule("_weight_int8pack_mm", formula=lambda a: a["self"] @ a["mat2"].float().T * a["scales"]),
    Rule(
        "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
        formula=_fake_quantize,
    ),
]
