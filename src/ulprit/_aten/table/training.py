"""Optimizers, losses and the other ops of a training loop."""

from ulprit._aten.rules import Rule

RULES = [
    Rule("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", update=True),
]
