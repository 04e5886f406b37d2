"""Fused attention."""

import math

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Axes, Rule
from ulprit._aten.table.softmaxes import shifted


def attention_scores(a: Arguments) -> tuple[Tensor, Tensor, Tensor, float]:
    """The masked scores, the keys and values for every query head, and the scale."""
    query, groups = a["query"], a["query"].shape[-3] // a["key"].shape[-3]
    key, value = (
        a[name].repeat_interleave(groups, -3) if groups > 1 else a[name] for name in ("key", "value")
    )
    scale = query.shape[-1] ** -0.5 if a["scale"] is None else a["scale"]
    scores = query @ key.mT * scale
    if a["attn_mask"] is not None:
        scores = scores + a["attn_mask"]
    if a["is_causal"]:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores, key, value, scale


def _attention(a: Arguments) -> tuple[Tensor, Tensor]:
    scores, _, value, _ = attention_scores(a)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights, top = shifted(scores, -1)
    total = weights.sum(-1, keepdim=True)
    return torch.where(empty, 0, weights / total) @ value, torch.where(empty, 0, top + total.log())[..., 0]


def _attention_backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    scores, key, value, scale = attention_scores(a)
    weights = (scores - a["logsumexp"][..., None]).exp()
    grad = a["grad_out"]
    grad_scores = weights * (grad @ value.mT - (grad * a["out"]).sum(-1, keepdim=True))

    def per_key_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, -3, (a["key"].shape[-3], -1)).sum(-3)

    return (
        grad_scores @ key * scale,
        per_key_head(grad_scores.mT @ a["query"] * scale),
        per_key_head(weights.mT @ grad),
    )


def _by_batch_and_head(a: Arguments, rank: int) -> Axes:
    if rank != 4:
        return {}
    heads = 1 if a["query"].shape[1] == a["key"].shape[1] else None
    tensors = [name for name, value in a.items() if isinstance(value, Tensor)]
    return {name: (0, heads, None, None)[: 3 if name == "logsumexp" else 4] for name in tensors}


RULES = [
    Rule(
        """_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
        _scaled_dot_product_cudnn_attention""",
        defined=1,
    ),
    Rule(
        "_scaled_dot_product_flash_attention_for_cpu",
        formula=_attention,
        axes=_by_batch_and_head,
        absorbs=True,
        attention=True,
        rough_statistics=True,
    ),
    Rule(
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        formula=_attention_backward,
        axes=_by_batch_and_head,
    ),
]
