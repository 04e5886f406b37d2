"""The algorithms of production kernels, and such kernels with one subtle fault."""

from . import production_faulty, production_honest

CASES = production_honest.CASES + production_faulty.CASES
