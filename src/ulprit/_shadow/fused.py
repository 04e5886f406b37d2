"""The textbook formulas of fused ops, in float32. PyTorch's own decompositions serve for the rest.

A formula takes the op's arguments by name, and gives its results in order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from ulprit._shadow import ops
from ulprit._shadow.tape import Arguments, invoke

Formula = Callable[[Arguments], Any]
_FORMULAS: dict[str, Formula] = {}
# These update running statistics without saying so in their schemas, so the formula runs in their place.
REPLACED = frozenset({"native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"})


def _formula(*names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(names, function))
        return function

    return register


def find(op: Any, name: str, arguments: Arguments) -> Formula | None:
    if name in ("add", "sub", "rsub"):
        return functools.partial(_scaled_add, name) if arguments["alpha"] != 1 else None
    if name.startswith("_foreach_"):
        return functools.partial(_for_each, op, name.removeprefix("_foreach_"))
    if name in _FORMULAS:
        return _FORMULAS[name]
    if ops.classify(name, arguments, False) is not None:
        return None
    pure = _without_mutation(op, name) if op._schema.is_mutable and name not in REPLACED else op
    decomposition = decomposition_table.get(pure)
    if decomposition is None:
        return None
    return lambda arguments: invoke(_Decomposed(pure._schema, decomposition), arguments)


class _Decomposed:
    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        self._schema, self._function = schema, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **{key: value for key, value in kwargs.items() if value is not None})


def _without_mutation(op: Any, name: str) -> Any:
    def signature(candidate: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in candidate._schema.arguments if not a.is_out]

    packet = getattr(torch.ops.aten, name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((c for c in candidates if not c._schema.is_mutable and signature(c) == signature(op)), None)


def _scaled_add(name: str, a: Arguments) -> Any:
    first, second = (a["other"], a["self"]) if name == "rsub" else (a["self"], a["other"])
    return first + second * (a["alpha"] if name == "add" else -a["alpha"])


def _for_each(op: Any, name: str, a: Arguments) -> list[list[Tensor]]:
    """The plain op on each tensor of the lists."""
    schema = op._schema.arguments
    plain = {"norm": "linalg_vector_norm", "zero": "zeros_like"}.get(name, name)
    function = getattr(torch.ops.aten, plain, None)
    if function is None or op._overloadname.endswith("out"):
        raise NotImplementedError
    keywords = {s.name: a[s.name] for s in schema if s.kwarg_only and a[s.name] != s.default_value}
    if name in ("addcmul", "addcdiv"):
        return [[function(x, y, z, value=value) for x, y, z, value in _rows([a[s.name] for s in schema])]]
    return [[function(*row, **keywords) for row in _rows([a[s.name] for s in schema if not s.kwarg_only])]]


def _rows(columns: list[Any]) -> list[list[Any]]:
    count = max(len(column) for column in columns if isinstance(column, list))
    return [[column[i] if isinstance(column, list) else column for column in columns] for i in range(count)]


@_formula("ldexp")
def _ldexp(a: Arguments) -> Tensor:
    if not a["other"].is_floating_point():
        raise NotImplementedError
    result: Tensor = a["self"] * a["other"].exp2()
    return result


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


def _attention_weights(a: Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
    """The weights, their log-sum-exp, the keys and values for every query head, and the scale."""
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
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights, top = _shifted(scores, -1)
    total = weights.sum(-1, keepdim=True)
    return torch.where(empty, 0, weights / total), torch.where(empty, 0, top + total.log()), key, value, scale


@_formula("_scaled_dot_product_flash_attention_for_cpu")
def _attention(a: Arguments) -> tuple[Tensor, Tensor]:
    weights, log_total, _, value, _ = _attention_weights(a)
    return weights @ value, log_total[..., 0]


@_formula("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    weights, _, key, value, scale = _attention_weights(a)
    grad = a["grad_out"]
    grad_scores = weights * (grad @ value.mT - (grad * a["out"]).sum(-1, keepdim=True))

    def per_key_head(x: Tensor) -> Tensor:
        return x.unflatten(-3, (a["key"].shape[-3], -1)).sum(-3)

    return (
        grad_scores @ key * scale,
        per_key_head(grad_scores.mT @ a["query"] * scale),
        per_key_head(weights.mT @ grad),
    )
