"""The algorithms of production kernels, and such kernels with one subtle fault."""

from . import production_addressing, production_arithmetic, production_honest

CASES = production_honest.CASES + production_addressing.CASES + production_arithmetic.CASES
