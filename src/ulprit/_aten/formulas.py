"""The textbook formulas of fused ops, in float32.

A formula takes the op's arguments by name, and gives its result or a tuple of them. It raises
NotImplementedError for arguments that it does not cover.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.schemas import Arguments

Formula = Callable[[Arguments], Any]
FORMULAS: dict[str, Formula] = {}


def _formula(*names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names, function))
        return function

    return register


def _shifted(x: Tensor, dim: Any) -> tuple[Tensor, Tensor]:
    top = x.amax(dim, keepdim=True)
    return (x - top).exp(), top


@_formula("_softmax")
def _softmax(a: Arguments) -> Tensor:
    weights, _ = _shifted(a["self"], a["dim"])
    return weights / weights.sum(a["dim"], keepdim=True)


@_formula("_safe_softmax")
def _safe_softmax(a: Arguments) -> Tensor:
    return torch.where((a["self"] == -math.inf).all(a["dim"], keepdim=True), 0, _softmax(a))


@_formula("_log_softmax")
def _log_softmax(a: Arguments) -> Tensor:
    weights, top = _shifted(a["self"], a["dim"])
    result: Tensor = a["self"] - (top + weights.sum(a["dim"], keepdim=True).log())
    return result


def _square_size(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.is_complex() else x * x


@_formula("var_mean")
def _var_mean(a: Arguments) -> tuple[Tensor, Tensor]:
    x, dim, keepdim = a["self"], a["dim"] or None, a["keepdim"]
    mean = x.mean(dim, keepdim=True)
    count = x.numel() // max(mean.numel(), 1) - (1 if a["correction"] is None else a["correction"])
    variance = _square_size(x - mean).sum(dim, keepdim=keepdim) / max(count, 0)
    return variance, mean.reshape(variance.shape)


_formula("var")(lambda a: _var_mean(a)[0])
_formula("std")(lambda a: _var_mean(a)[0].sqrt())


@_formula("std_mean")
def _std_mean(a: Arguments) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(a)
    return variance.sqrt(), mean


@_formula("linalg_vector_norm")
def _vector_norm(a: Arguments) -> Tensor:
    x, order, where = a["self"], a["ord"], {"dim": a["dim"] or (), "keepdim": a["keepdim"]}
    if order == 2:
        return _square_size(x).sum(**where).sqrt()
    size: Tensor = x.abs()
    if math.isinf(order):
        return size.amax(**where) if order > 0 else size.amin(**where)
    if order in (0, 1):
        return (size if order else (size != 0).float()).sum(**where)
    return size.pow(order).sum(**where).pow(1 / order)


def _plus(a: Arguments, product: Tensor) -> Tensor:
    product = product if a["alpha"] == 1 else product * a["alpha"]
    if a["beta"] == 0:
        return product
    result: Tensor = product + (a["self"] if a["beta"] == 1 else a["self"] * a["beta"])
    return result


_formula("addmm")(lambda a: _plus(a, a["mat1"] @ a["mat2"]))
_formula("baddbmm")(lambda a: _plus(a, a["batch1"] @ a["batch2"]))
_formula("addbmm")(lambda a: _plus(a, (a["batch1"] @ a["batch2"]).sum(0)))
_formula("addmv")(lambda a: _plus(a, (a["mat"] @ a["vec"][:, None])[:, 0]))
_formula("mv")(lambda a: (a["self"] @ a["vec"][:, None])[:, 0])
_formula("dot")(lambda a: (a["self"] * a["tensor"]).sum())
_formula("vdot")(lambda a: (a["self"].conj() * a["other"]).sum())
_formula("nansum")(lambda a: torch.where(a["self"].isnan(), 0, a["self"]).sum(a["dim"], keepdim=a["keepdim"]))
_formula("leaky_relu")(lambda a: a["self"].clamp_min(0) + a["self"].clamp_max(0) * a["negative_slope"])
_formula("silu")(lambda a: a["self"] * a["self"].sigmoid())


@_formula("rrelu_with_noise")
def _rrelu(a: Arguments) -> Tensor:
    if a["training"]:
        raise NotImplementedError
    return torch.nn.functional.leaky_relu(a["self"], (a["lower"] + a["upper"]) / 2)


@_formula("logaddexp")
def _logaddexp(a: Arguments) -> Tensor:
    x, y = a["self"], a["other"]
    if x.is_complex():
        raise NotImplementedError
    return torch.maximum(x, y) + torch.where(x.isinf() & (x == y), 0, -(x - y).abs()).exp().log1p()


@_formula("gelu")
def _gelu(a: Arguments) -> Tensor:
    x: Tensor = a["self"]
    if a["approximate"] == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).tanh())
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@_formula("_scaled_mm")
def _scaled_mm(a: Arguments) -> Tensor:
    if a["scale_a"].dtype != torch.float32 or a["scale_result"] is not None:
        raise NotImplementedError("only float32 scales for a tensor, a row or a column have a formula")
    product: Tensor = a["self"] @ a["mat2"] * a["scale_a"] * a["scale_b"]
    return product if a["bias"] is None else product + a["bias"]


@_formula("_grouped_mm")
def _grouped_mm(a: Arguments) -> Tensor:
    x: Tensor = a["self"]
    y: Tensor = a["mat2"]
    if a["bias"] is not None:
        raise NotImplementedError
    if a["offs"] is None:
        return x @ y
    groups = [slice(*pair) for pair in itertools.pairwise([0, *map(int, a["offs"])])]
    if x.ndim == y.ndim:
        return torch.stack([x[:, group] @ y[group] for group in groups])
    # What lies past the last offset is never written.
    result = x.new_empty(x.shape[-2], y.shape[-1])
    for i, group in enumerate(groups):
        if y.ndim == 3:
            result[group] = x[group] @ y[i]
        else:
            result[:, group] = x[i] @ y[:, group]
    return result


_formula("_weight_int8pack_mm")(lambda a: a["self"] @ a["mat2"].float().T * a["scales"])


@_formula("fake_quantize_per_tensor_affine_cachemask", "fake_quantize_per_channel_affine_cachemask")
def _fake_quantize(a: Arguments) -> tuple[Tensor, Tensor]:
    x, scale, zero = a["self"], a["scale"], a["zero_point"]
    if "axis" in a:
        if zero.is_floating_point():
            raise NotImplementedError
        scale, zero = (t.reshape(-1, *[1] * (x.ndim - 1 - a["axis"] % x.ndim)) for t in (scale, zero))
    codes = (x * (1 / scale)).round() + zero
    kept = codes.clamp(a["quant_min"], a["quant_max"])
    return (kept - zero) * scale, (codes >= a["quant_min"]) & (codes <= a["quant_max"])


def _attention_scores(a: Arguments) -> tuple[Tensor, Tensor, Tensor, float]:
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


@_formula("_scaled_dot_product_flash_attention_for_cpu")
def _attention(a: Arguments) -> tuple[Tensor, Tensor]:
    scores, _, value, _ = _attention_scores(a)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights, top = _shifted(scores, -1)
    total = weights.sum(-1, keepdim=True)
    return torch.where(empty, 0, weights / total) @ value, torch.where(empty, 0, top + total.log())[..., 0]


@_formula("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    scores, key, value, scale = _attention_scores(a)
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


@_formula("ldexp")
def _ldexp(a: Arguments) -> Tensor:
    if not a["other"].is_floating_point():
        raise NotImplementedError
    result: Tensor = a["self"] * a["other"].exp2()
    return result


@_formula(
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "_batch_norm_no_update",
    "_batch_norm_with_update",
)
def _batch_norm(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """As x * scale + shift, which is how inference folds it, and errs more than (x - mean) * scale."""
    x, mean, variance = a["input"], a.get("running_mean"), a.get("running_var")
    if a["training"]:
        running = mean, variance
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // len(mean)
        for kept, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.copy_(kept * (1 - a["momentum"]) + new * a["momentum"])
    assert mean is not None and variance is not None
    inverse = (variance + a["eps"]).rsqrt()
    scale = inverse if a["weight"] is None else inverse * a["weight"]
    shift = -mean * scale if a["bias"] is None else a["bias"] - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + shift.reshape(shape), mean, inverse


@_formula("_embedding_bag", "_embedding_bag_forward_only")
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


@_formula("embedding_renorm")
def _embedding_renorm(a: Arguments) -> Tensor:
    indices = a["indices"].reshape(-1).long()
    rows = a["self"][indices]
    norms = torch.linalg.vector_norm(rows, a["norm_type"], -1, keepdim=True)
    # PyTorch's own guard against a division by zero.
    shrunk = rows * (a["max_norm"] / (norms + 1e-7))
    result: Tensor = a["self"].index_put((indices,), torch.where(norms > a["max_norm"], shrunk, rows))
    return result


@_formula("linalg_pinv")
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


def _cubic_taps(t: Tensor) -> dict[int, Tensor]:
    """Keys' cubic convolution kernel with a = -0.75, at the four pixels around a place `t` past pixel 0."""
    near = {offset: (1.25 * d - 2.25) * d * d + 1 for offset, d in ((0, t), (1, 1 - t))}
    return near | {offset: ((3.75 - 0.75 * d) * d - 6) * d + 3 for offset, d in ((-1, 1 + t), (2, 2 - t))}


def _resize_backward(cubic: bool, a: Arguments) -> Tensor:
    """Axis by axis. The float32 coordinates make most of the error."""
    grad: Tensor = a["grad_output"]
    scales = [value for key, value in a.items() if key.startswith("scales")]
    sizes = zip(a["input_size"][2:], a["output_size"], scales, strict=True)
    for axis, (before, after, scale) in enumerate(sizes, 2):
        if before == after and scale not in (None, 1):
            # Some of PyTorch's kernels ignore such a scale, and some do not.
            raise NotImplementedError
        places = torch.arange(after, dtype=grad.dtype, device=grad.device)
        if a["align_corners"]:
            places = places * ((before - 1) / max(after - 1, 1))
        else:
            places = (places + 0.5) * (1 / scale if scale else before / after) - 0.5
        pixels = places.floor()
        past, rows = places - pixels, grad.movedim(axis, -1)
        taps = _cubic_taps(past) if cubic else {0: 1 - past, 1: past}
        targets = torch.cat([(pixels.long() + offset).clamp(0, before - 1) for offset in taps])
        terms = torch.cat([rows * weights for weights in taps.values()], -1)
        grad = rows.new_zeros(*rows.shape[:-1], before).index_add(-1, targets, terms).movedim(-1, axis)
    return grad


_formula("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_trilinear3d_backward")(
    functools.partial(_resize_backward, False)
)
_formula("upsample_bicubic2d_backward")(functools.partial(_resize_backward, True))
