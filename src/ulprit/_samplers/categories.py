"""Distributions over categories: Categorical and Bernoulli."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ulprit import formats
from ulprit._samplers import frequencies
from ulprit._samplers.frequencies import Cells, Floats, Indices, Runs
from ulprit.formats import Format

# The relative error of a probability computed in float32: exp(x) magnifies an ULP of x by |x|, at most 16 for
# any category that is ever drawn.
_FLOAT32_ERROR = 16 * formats.get("float32").eps
# When scores are rounded to a format, the best two tie with probability 0.72 of its unit roundoff (the mean
# half-gap of a binade). Giving ties to the first moves the mean quantile by a sixth of that.
_TILT_PER_ROUNDOFF = 0.72 / 6


@dataclass(frozen=True)
class Categories:
    """Probabilities that sum to 1. A sampler may read them as probabilities or as logits."""

    masses: Floats
    """From the form that was given."""
    converted: Floats
    """From the other form, which was rounded to the parameters' format."""
    possible: NDArray[np.bool_]
    parameters: Format

    def impossible(self, ordered: Floats, format: Format) -> NDArray[np.bool_]:
        valid = (ordered >= 0) & (ordered < len(self.masses)) & (ordered == np.floor(ordered))
        return np.asarray(~(valid & self.possible[np.where(valid, ordered, 0).astype(np.int64)]))

    def advice(self, value: float, format: Format) -> str:
        if value not in range(len(self.masses)):
            return "return a whole number below the number of categories, in a type that holds it exactly."
        if len(self.masses) == 2:
            return "compare with uniform < p, with a uniform number in [0, 1) of float32 or wider."
        return (
            "draw the noise in float32, or use ulprit.safe.multinomial: noise that narrows to zero gives "
            "0 / 0, which wins an argmax. A mask must be -inf or 0, not merely small."
        )

    def cells(self, format: Format) -> Cells:
        labels = np.flatnonzero(self.possible)
        masses, converted = self.masses[labels], self.converted[labels]
        # Scores may be rounded to the parameters' format, as `multinomial` rounds both noise and quotient.
        # That moves the odds of a category, so a probability near 1 moves little.
        play = (self.parameters.eps + _FLOAT32_ERROR) * masses * (1 - masses)
        least, most = np.minimum(masses, converted) - play, np.maximum(masses, converted) + play

        def runs(order: Indices | None) -> Runs:
            chosen = slice(None) if order is None else order
            below, above = (np.concatenate([[0], np.cumsum(bound[chosen])]) for bound in (least, most))

            def describe(start: int, stop: int) -> str:
                group = labels[chosen][start:stop]
                if len(group) == 1:
                    return f"on {group[0]}, of probability {self.masses[group[0]]:.4g}"
                if order is None:
                    return f"on the categories {group[0]:,} to {group[-1]:,}"
                rarest, commonest = self.masses[group[[0, -1]]]
                return f"on {len(group):,} categories of probability {rarest:.3g} to {commonest:.3g}"

            return frequencies.runs(
                masses[chosen], lambda a, b: (below[b] - below[a], above[b] - above[a]), describe, order
            )

        tests: list[Runs | frequencies.Trend] = [runs(None)]
        if len(labels) > 2:
            scores = np.cumsum(masses) - masses / 2
            conversion = abs(float(((converted - masses) * scores).sum()))
            ties = _TILT_PER_ROUNDOFF * self.parameters.unit_roundoff
            tests.insert(0, frequencies.Trend(masses, conversion + ties + _FLOAT32_ERROR))
            if masses.min() < masses.max():
                tests.append(runs(np.argsort(masses, kind="stable")))
        return Cells(labels[:-1].astype(np.float64), masses, tuple(tests))
