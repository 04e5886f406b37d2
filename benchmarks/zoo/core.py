"""The first tuning set: the commonest ops, and real library operations."""

from . import kernels, libraries

CASES = kernels.CASES + libraries.CASES
