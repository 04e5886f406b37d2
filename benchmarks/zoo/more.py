"""The second tuning set: further ops that language and vision engines ship."""

from . import more_elementwise, more_layers, more_quantised, more_reductions

CASES = more_reductions.CASES + more_layers.CASES + more_elementwise.CASES + more_quantised.CASES
