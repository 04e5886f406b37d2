"""Honest algorithms from serving and training engines, against references that are wide throughout."""

from . import shipped_layers, shipped_sequences

CASES = shipped_layers.CASES + shipped_sequences.CASES
