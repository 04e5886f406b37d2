"""Recurrent layers and their fused cells."""

from ulprit._aten.rules import Rule

RULES = [
    Rule("mkldnn_rnn_layer _cudnn_rnn", defined=3),
]
