"""Fused attention: the CPU's, FlashAttention, the memory-efficient kernel, cuDNN's, XPU's and MPS's."""

import functools
import math

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ulprit._aten.rules import Arguments, Axes, Rule
from ulprit._aten.table.softmaxes import shifted

_UNCOVERED = "its formula covers neither dropout nor fp8 inputs"


@functools.cache
def _flash_masks_from_the_end() -> bool:
    """With fewer queries than keys, FlashAttention 2 gives the last query the last key. Not all builds do."""
    if not (torch.cuda.is_available() or torch.xpu.is_available()):
        return True
    with _disable_current_modes(), torch.no_grad():
        device = "cuda" if torch.cuda.is_available() else "xpu"
        value = torch.zeros(1, 1, 3, 64, dtype=torch.float16, device=device)
        value[..., 1, :] = 1
        query, key = torch.zeros_like(value[..., :2, :]), torch.zeros_like(value)
        out = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0]
        return bool(out[0, 0, 0, 0] > 0)


def attention_scores(a: Arguments) -> tuple[Tensor, Tensor, Tensor, float]:
    """The masked scores, the keys and values for every query head, and the scale."""
    if a["dropout_p"] or "q_descale" in a or a.get("dropout_mask") is not None:
        raise NotImplementedError
    query, groups = a["query"], a["query"].shape[-3] // a["key"].shape[-3]
    key, value = (
        a[name].repeat_interleave(groups, -3) if groups > 1 else a[name] for name in ("key", "value")
    )
    scale = query.shape[-1] ** -0.5 if a["scale"] is None else a["scale"]
    scores, mask = query @ key.mT * scale, a.get("attn_mask", a.get("attn_bias"))
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if a["is_causal"]:
        # FlashAttention is the one that takes no mask.
        flash = "attn_mask" not in a and "attn_bias" not in a
        surplus = key.shape[-2] - query.shape[-2]
        shift = surplus if flash and surplus and _flash_masks_from_the_end() else 0
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1 + shift), -math.inf)
    return scores, key, value, scale


def _forward(a: Arguments) -> tuple[Tensor, Tensor]:
    scores, _, value, _ = attention_scores(a)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights, top = shifted(scores, -1)
    total = weights.sum(-1, keepdim=True)
    return torch.where(empty, 0, weights / total) @ value, torch.where(empty, 0, top + total.log())[..., 0]


def _backward(a: Arguments) -> tuple[Tensor, ...]:
    scores, key, value, scale = attention_scores(a)
    # cuDNN gives the logarithms a further axis, and the memory-efficient kernel pads their rows.
    logarithms = a["logsumexp"].reshape(*scores.shape[:-2], -1)[..., : scores.shape[-2], None]
    weights, grad = (scores - logarithms).exp(), a["grad_out" if "grad_out" in a else "grad_out_"]
    grad_scores = weights * (grad @ value.mT - (grad * a["out"]).sum(-1, keepdim=True))

    def per_key_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, -3, (a["key"].shape[-3], -1)).sum(-3)

    grads = (
        grad_scores @ key * scale,
        per_key_head(grad_scores.mT @ a["query"] * scale),
        per_key_head(weights.mT @ grad),
    )
    if a.get("attn_bias") is not None and a.get("grad_input_mask", [False])[-1]:
        return *grads, grad_scores.sum_to_size(a["attn_bias"].shape)
    return grads


def _by_batch_and_head(a: Arguments, rank: int) -> Axes:
    if rank != 4:
        return {}
    heads = 1 if a["query"].shape[1] == a["key"].shape[1] else None
    # The tensors of lower rank hold a generator's state.
    tensors = {name: value for name, value in a.items() if isinstance(value, Tensor) and value.ndim > 1}
    return {
        name: (0, heads, None, None)[: t.ndim if name == "logsumexp" else 4] for name, t in tensors.items()
    }


_on_device = functools.partial(
    Rule, axes=_by_batch_and_head, result_dtype=lambda a: a["query"].dtype, device_only=_UNCOVERED
)
_forward_on_device = functools.partial(_on_device, defined=1, absorbs=True, attention=True)

RULES = [
    Rule(
        "_scaled_dot_product_flash_attention_for_cpu",
        formula=_forward,
        axes=_by_batch_and_head,
        absorbs=True,
        attention=True,
        rough_statistics=True,
    ),
    Rule("_scaled_dot_product_flash_attention_for_cpu_backward", formula=_backward, axes=_by_batch_and_head),
    _forward_on_device(
        """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
        _scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable""",
        formula=_forward,
    ),
    _forward_on_device("_scaled_dot_product_attention_math_for_mps", formula=lambda a: _forward(a)[0]),
    _on_device(
        """_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention_backward
        _scaled_dot_product_fused_attention_overrideable_backward""",
        formula=_backward,
    ),
]
