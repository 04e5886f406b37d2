"""Recurrent layers and their fused cells."""

import functools

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Rule, widened

_WHOLE_LAYER = "it is a whole layer with a private workspace. Set torch.backends.cudnn.enabled = False"


def _gates(a: Arguments, side: str) -> Tensor:
    gates: Tensor = a[f"{side}_gates"]
    return gates if a[f"{side}_bias"] is None else gates + a[f"{side}_bias"]


def _lstm_cell(a: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The workspace holds the four gates, for the backward pass."""
    i, f, g, o = (_gates(a, "input") + _gates(a, "hidden")).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * a["cx"] + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _bias_gradient(a: Arguments, gates: Tensor) -> Tensor | None:
    """It is summed from the gates' gradients as they were stored."""
    return widened(gates.to(a["workspace"].dtype)).sum(0) if a["has_bias"] else None


def _lstm_cell_backward(a: Arguments) -> tuple[Tensor | None, ...]:
    i, f, g, o = widened(a["workspace"]).chunk(4, 1)
    grad_h, grad_c = (torch.zeros_like(i) if a[k] is None else widened(a[k]) for k in ("grad_hy", "grad_cy"))
    squashed = widened(a["cy"]).tanh()
    grad_c = grad_h * o * (1 - squashed * squashed) + grad_c
    gates = torch.cat(
        [
            grad_c * g * (1 - i) * i,
            grad_c * widened(a["cx"]) * (1 - f) * f,
            grad_c * i * (1 - g * g),
            grad_h * squashed * (1 - o) * o,
        ],
        1,
    )
    return gates, grad_c * f, _bias_gradient(a, gates)


def _gru_cell(a: Arguments) -> tuple[Tensor, Tensor]:
    """The workspace holds the three gates, the old state, and the state's share of the third gate."""
    given, hidden = _gates(a, "input").chunk(3, 1), _gates(a, "hidden").chunk(3, 1)
    reset, keep = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    new = (given[2] + reset * hidden[2]).tanh()
    return new + keep * (a["hx"] - new), torch.cat([reset, keep, new, a["hx"], hidden[2]], 1)


def _gru_cell_backward(a: Arguments) -> tuple[Tensor | None, ...]:
    (reset, keep, new, old, hidden), grad = widened(a["workspace"]).chunk(5, 1), widened(a["grad_hy"])
    grad_new = grad * (1 - keep) * (1 - new * new)
    shared = grad_new * hidden * (1 - reset) * reset, grad * (old - new) * (1 - keep) * keep
    gates = torch.cat([*shared, grad_new], 1), torch.cat([*shared, grad_new * reset], 1)
    return *gates, grad * keep, *(_bias_gradient(a, side) for side in gates)


_forward = functools.partial(Rule, result_dtype=lambda a: a["input_gates"].dtype)
_backward = functools.partial(Rule, stored=True, result_dtype=lambda a: a["workspace"].dtype)

RULES = [
    _forward("_thnn_fused_lstm_cell", formula=_lstm_cell),
    _backward("_thnn_fused_lstm_cell_backward_impl", formula=_lstm_cell_backward),
    _forward("_thnn_fused_gru_cell", formula=_gru_cell),
    _backward("_thnn_fused_gru_cell_backward", formula=_gru_cell_backward),
    Rule("mkldnn_rnn_layer", defined=3),
    Rule("_cudnn_rnn miopen_rnn", defined=3, device_only=_WHOLE_LAYER),
    Rule("_cudnn_rnn_backward miopen_rnn_backward", device_only=_WHOLE_LAYER),
]
