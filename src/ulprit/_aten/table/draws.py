"""Ops that draw random numbers."""

from torch import Tensor

from ulprit._aten.rules import Arguments, Draw, Rule


def _dropout(a: Arguments, outputs: list[Tensor]) -> list[Tensor]:
    mask, kept = outputs[1], 1 - a["p"] * (a["train"] is not False)
    return [a["input"] * mask.to(a["input"].device) / (kept or 1), mask]


RULES = [
    Rule("randint randperm random", draw=Draw.INTEGER),
    Rule("randint_like", draw=Draw.INTEGER, shape_only=True),
    Rule("uniform rand", draw=Draw.UNIFORM),
    Rule("rand_like", draw=Draw.UNIFORM, shape_only=True),
    Rule("normal normal_functional randn cauchy", draw=Draw.REAL),
    Rule("randn_like", draw=Draw.REAL, shape_only=True),
    Rule("exponential", draw=Draw.EXPONENTIAL),
    Rule("log_normal _standard_gamma", draw=Draw.POSITIVE),
    Rule("_sample_dirichlet", draw=Draw.SHARE),
    Rule("geometric", draw=Draw.TRIALS),
    Rule("poisson binomial", draw=Draw.COUNT),
    Rule("bernoulli", draw=Draw.BIT),
    Rule("multinomial", draw=Draw.CATEGORY),
    Rule("_masked_scale", formula=lambda a: a["self"] * a["mask"] * a["scale"]),
    Rule("native_dropout", given_draws=_dropout),
]
