"""Optimizers, losses and the other ops of a training loop."""

from ulprit._aten.rules import Rule

RULES = [
    Rule("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", optimizer=True, update=True),
    Rule("_amp_foreach_non_finite_check_and_unscale", loss_scaler=True),
    Rule("_foreach_norm", item="linalg_vector_norm", reduces=True),
    Rule("_foreach_max _foreach_powsum", reduces=True),
    Rule("_foreach_zero", item="zeros_like"),
    Rule("_ctc_loss", defined=1),
]
