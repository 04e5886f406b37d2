"""Kernels that do not lose their answer to a narrow format: reductions, a cast and two samplers."""

from ulprit.safe._cast import cast_no_underflow
from ulprit.safe._random import exponential_, multinomial
from ulprit.safe._reduce import max, mean, min, sum, var

__all__ = ["cast_no_underflow", "exponential_", "max", "mean", "min", "multinomial", "sum", "var"]
