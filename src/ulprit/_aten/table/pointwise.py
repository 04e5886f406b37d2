"""Arithmetic, library functions and activations."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ulprit._aten.rules import Arguments, Formula, Kind, Rule


def _rrelu(a: Arguments) -> Tensor:
    if a["training"]:
        raise NotImplementedError
    return torch.nn.functional.leaky_relu(a["self"], (a["lower"] + a["upper"]) / 2)


def _gelu(a: Arguments) -> Tensor:
    x: Tensor = a["self"]
    if a["approximate"] == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).tanh())
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


def _ldexp(a: Arguments) -> Tensor:
    if not a["other"].is_floating_point():
        raise NotImplementedError
    result: Tensor = a["self"] * a["other"].exp2()
    return result


def _has_alpha(a: Arguments) -> bool:
    return bool(a["alpha"] != 1)


def _small_power(a: Arguments) -> Kind | None:
    exponent = a.get("exponent")
    return Kind.ARITHMETIC if isinstance(exponent, (int, float)) and exponent in (0, 1, 2) else None


def _base_is_two(a: Arguments) -> bool:
    return isinstance(a["self"], (int, float)) and a["self"] == 2


def _leaky_relu(a: Arguments) -> Tensor:
    result: Tensor = a["self"].clamp_min(0) + a["self"].clamp_max(0) * a["negative_slope"]
    return result


def _multiplied_out(a: Arguments) -> Any:
    if a["exponent"] not in (1, 2, 3, 4):
        raise NotImplementedError
    return math.prod([a["self"]] * int(a["exponent"]))


def _addition(name: str, formula: Formula, **facts: Any) -> Rule:
    return Rule(
        name, Kind.ARITHMETIC, formula=formula, opens=_has_alpha, loop=formula, addition=True, **facts
    )


_sensitive = functools.partial(Rule, kind=Kind.LIBRARY, sensitive=True)

RULES = [
    _addition("add", lambda a: a["self"] + a["other"] * a["alpha"], grows=True, update=True),
    _addition("sub", lambda a: a["self"] + a["other"] * -a["alpha"], subtracts=True, grows=True, update=True),
    _addition("rsub", lambda a: a["other"] + a["self"] * -a["alpha"]),
    Rule("mul", Kind.ARITHMETIC, loop=lambda a: a["self"] * a["other"], scales=True, grows=True, update=True),
    Rule(
        "div",
        Kind.LIBRARY,
        refine=lambda a: Kind.JUMP if a.get("rounding_mode") else None,
        loop=lambda a: a["self"] / a["other"],
        scales=True,
        divides=True,
    ),
    Rule("addcmul addcdiv lerp", update=True),
    Rule("arange", Kind.ARITHMETIC),
    Rule("ldexp", Kind.ARITHMETIC, formula=_ldexp, grows=True),
    Rule("reciprocal", Kind.LIBRARY, loop=lambda a: 1 / a["self"]),
    Rule("sqrt", Kind.LIBRARY, loop=lambda a: a["self"].sqrt()),
    Rule("rsqrt", Kind.LIBRARY, loop=lambda a: 1 / a["self"].sqrt()),
    Rule("log log2 log10 log1p asin acos atan atan2 asinh acosh atanh hypot angle", Kind.LIBRARY),
    Rule("sin cos", Kind.LIBRARY, bounded=True, periodic=True),
    Rule("tan", Kind.LIBRARY, periodic=True),
    # The usual erf (Abramowitz and Stegun 7.1.26) is off by up to 1.5e-7 before its own roundings, oneDNN's
    # by 6.5e-7 near 2.3, and tanh as 2 sigmoid(2x) - 1 by a rounding or two at 1.
    Rule("erf", Kind.LIBRARY, bounded=True, absolute_error=1.3e-7),
    Rule("tanh", Kind.LIBRARY, loop=lambda a: a["self"].tanh(), bounded=True, absolute_error=5e-8),
    _sensitive("exp", loop=lambda a: a["self"].exp(), exponential=True, absorbs=True, grows=True, tail=True),
    _sensitive("exp2", power_of_two=lambda _: True, absorbs=True, grows=True, tail=True),
    _sensitive("expm1 sinh cosh", grows=True),
    _sensitive("sigmoid", loop=lambda a: a["self"].sigmoid(), bounded=True, absorbs=True, tail=True),
    _sensitive("erfc", bounded=True, tail=True),
    _sensitive("pow", refine=_small_power, loop=_multiplied_out, power=True, power_of_two=_base_is_two),
    _sensitive("erfinv lgamma digamma polygamma igamma igammac i0"),
    _sensitive("polar sinc", periodic=True),
    Rule("leaky_relu", formula=_leaky_relu),
    Rule("rrelu_with_noise", formula=_rrelu, changes=lambda a: {"noise": a["training"]}),
    Rule("silu", formula=lambda a: a["self"] * a["self"].sigmoid(), tail=True),
    Rule("gelu", formula=_gelu, tail=True),
    Rule(
        """softplus mish glu log_sigmoid_forward sigmoid_backward tanh_backward gelu_backward silu_backward
        mish_backward softplus_backward log_sigmoid_backward""",
        tail=True,
    ),
]
