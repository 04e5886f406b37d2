"""The held-out set. Its score means something only while no rule is tuned on it."""

from . import fresh_pointwise, fresh_serving, fresh_training

CASES = fresh_serving.CASES + fresh_training.CASES + fresh_pointwise.CASES
