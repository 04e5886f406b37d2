"""Drawing from a sampler at one set of parameters, and keeping count."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ulprit import formats
from ulprit._errors import UsageError
from ulprit._results.report import Diagnosis
from ulprit._results.verdict import Cause
from ulprit._samplers.categories import Categories
from ulprit._samplers.families import Parameters
from ulprit._samplers.frequencies import Cells, Floats
from ulprit._values import arrays
from ulprit.formats import Format

Sampler = Callable[[Any, int], Any]

# Two calls that agree are taken for a repeated stream if chance would do that less often than this.
_COINCIDENCE = 1e-18
# A constant is an acceptable stand-in only for a distribution that has this much of its mass on one value.
_NEARLY_CONSTANT = 0.9


class RepeatedDraws(Exception):
    """The sampler gave the same draws twice, so they are not a sample of anything."""


class Sampling:
    format: Format
    cells: Cells

    def __init__(self, case: Parameters, rate: float) -> None:
        self.case, self.rate = case, rate
        self.drawn = 0
        self.latest: Floats = np.empty(0)

    def advance(self, sample: Sampler, total: int) -> Diagnosis | None:
        """Draw until there are `total`, and test them all. An impossible draw ends it early."""
        while self.drawn < total:
            self._draw(sample, min(total - self.drawn, self.case.per_call))
            ordered = np.sort(self.latest)
            impossible = ordered[self.case.law.impossible(ordered, self.format)]
            if impossible.size:
                return self._outside_support(impossible)
            self.counts += self.cells.count(ordered)
        findings = self.cells.findings(self.counts, self.rate)
        return self._wrong_distribution(findings) if findings else None

    def accepts(self, draws: Floats) -> bool:
        """Whether these draws alone would pass at this trial's parameters."""
        ordered = np.sort(draws)
        if self.case.law.impossible(ordered, self.format).any():
            return False
        return not self.cells.findings(self.cells.count(ordered), self.rate)

    def is_blind(self) -> bool:
        """Whether rounding explains so much that a constant would have passed."""
        constant = np.zeros_like(self.counts)
        constant[self.cells.masses.argmax()] = self.drawn
        return self.cells.masses.max() < _NEARLY_CONSTANT and not self.cells.findings(constant, self.rate)

    def _draw(self, sample: Sampler, n: int) -> None:
        result = sample(self.case.distribution, n)
        if not arrays.is_array(result):
            raise UsageError(
                f"sample must return a PyTorch, NumPy or JAX array, not {type(result).__name__}."
            )
        array = arrays.as_array(result)
        if array.complex:
            raise UsageError(f"sample must return real numbers, not {array.dtype_name}.")
        values = array.values().ravel()
        if values.size != n:
            raise UsageError(f"sample was asked for {n:,} draws, but returned the shape {array.shape}.")
        if not self.drawn:
            self.format, self.cells = array.format, self.case.law.cells(array.format)
            self.counts = np.zeros(len(self.cells.masses), np.int64)
        elif array.format != self.format:
            raise UsageError(f"sample returned {self.format} at first, and then {array.format}.")
        shared = min(n, len(self.latest))
        if (
            shared * math.log(self.cells.masses.max()) < math.log(_COINCIDENCE)
            and np.array_equal(values[:shared], self.latest[:shared])
            and values.min() < values.max()
        ):
            raise RepeatedDraws
        self.latest = values
        self.drawn += n

    def _outside_support(self, impossible: Floats) -> Diagnosis:
        example, count = float(impossible[0]), len(impossible)
        amount = f"1 of {self.drawn:,} draws is" if count == 1 else f"{count:,} of {self.drawn:,} draws are"
        which = "" if len(np.unique(impossible)) == 1 else "impossible, such as "
        return Diagnosis(
            cause=Cause.OUTSIDE_SUPPORT,
            evidence=f"{amount} {which}{example:.9g}, which {self.case.name} never gives.",
            fix=self.case.law.advice(example, self.format),
        )

    def _wrong_distribution(self, findings: list[str]) -> Diagnosis:
        fix = "check the formula and how it uses the parameters. "
        if isinstance(self.case.law, Categories):
            fix += "Keep the noise and the scores in float32: fewer bits give ties and lose rare outcomes."
        else:
            fix += "Draw and transform in float32 or wider, and round to nearest once, at the end."
            for narrow in map(formats.get, ("bfloat16", "float16")):
                fits = self.format.is_float and self.format.bits > 16 and not self.case.law.discrete
                if fits and np.ptp(self.latest) > 0 and (narrow.round(self.latest) == self.latest).all():
                    fix = f"the draws are all {narrow} values. Keep more bits, or return them as {narrow}."
                    break
        return Diagnosis(
            cause=Cause.WRONG_DISTRIBUTION, evidence=" ".join(list(dict.fromkeys(findings))[:2]), fix=fix
        )
