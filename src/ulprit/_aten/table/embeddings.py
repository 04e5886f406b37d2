"""Embedding tables."""

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Kind, Rule


def _embedding_bag(a: Arguments) -> Tensor:
    mean, largest = a["mode"] == 1, a["mode"] == 2
    if largest:
        raise NotImplementedError
    indices, offsets, weights = a["indices"], a["offsets"], a["per_sample_weights"]
    bags = torch.searchsorted(offsets, torch.arange(len(indices), device=indices.device), right=True) - 1
    count, kept = len(offsets) - a["include_last_offset"], (indices != a["padding_idx"])[:, None]
    rows = a["weight"][indices] if weights is None else a["weight"][indices] * weights[:, None]
    # The last row takes what lies past a final offset.
    total: Tensor = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, torch.where(kept, rows, 0))
    if mean:
        total = total / bags.new_zeros(count + 1, 1).index_add(0, bags, kept.to(bags.dtype)).clamp_min(1)
    return total[:count]


def _embedding_renorm(a: Arguments) -> Tensor:
    indices = a["indices"].reshape(-1).long()
    rows = a["self"][indices]
    norms = torch.linalg.vector_norm(rows, a["norm_type"], -1, keepdim=True)
    # PyTorch's own guard against a division by zero.
    shrunk = rows * (a["max_norm"] / (norms + 1e-7))
    result: Tensor = a["self"].index_put((indices,), torch.where(norms > a["max_norm"], shrunk, rows))
    return result


RULES = [
    Rule("embedding", Kind.MOVE, gathers="weight"),
    Rule(
        "embedding_dense_backward",
        Kind.LINEAR,
        axes=lambda *_: {"grad_output": (1,)},
        across_batch=True,
        table_gradient=True,
    ),
    Rule("_embedding_bag _embedding_bag_forward_only", formula=_embedding_bag, defined=1),
    Rule("embedding_renorm", formula=_embedding_renorm),
]
