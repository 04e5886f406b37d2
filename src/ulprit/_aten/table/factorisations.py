"""Matrix factorisations, and the solvers that rest on them."""

import torch
from torch import Tensor

from ulprit._aten.rules import Ambiguity, Arguments, Rule


def _pseudo_inverse(a: Arguments) -> Tensor:
    """Its default cut-off depends on the dtype."""
    x, atol, rtol = a["self"], a["atol"], a["rtol"]
    if a["hermitian"]:
        x = x.tril(-1) + x.tril().mH
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    atol = values.new_zeros(()) if atol is None else atol
    rtol = (atol <= 0) * (torch.finfo(x.dtype).eps * max(x.shape[-2:])) if rtol is None else rtol
    kept = values > torch.maximum(atol, rtol * values[..., 0])[..., None]
    result: Tensor = (right.mH * torch.where(kept, 1 / values, 0)[..., None, :]) @ left.mH
    return result


def _least_squares_cutoff(a: Arguments) -> Arguments:
    return {"rcond": torch.finfo(a["self"].dtype).eps * max(a["self"].shape[-2:])}


RULES = [
    Rule("_linalg_svd", ambiguous=Ambiguity(columns=0, rows=2)),
    Rule("linalg_qr", ambiguous=Ambiguity(columns=0, rows=1)),
    Rule("geqrf", ambiguous=Ambiguity(columns=0)),
    Rule("_linalg_eigh", ambiguous=Ambiguity(columns=1)),
    Rule("linalg_eig", ambiguous=Ambiguity(columns=1, order=True)),
    Rule("_linalg_eigvals linalg_eigvals", ambiguous=Ambiguity(order=True)),
    Rule("linalg_pinv", formula=_pseudo_inverse),
    Rule("linalg_lstsq", defaults=_least_squares_cutoff),
]
