"""Kernels that decide: routers and quantisers as engines ship them, honest and faulty."""

from . import deciding_quantisers, deciding_routers

CASES = deciding_routers.CASES + deciding_quantisers.CASES
