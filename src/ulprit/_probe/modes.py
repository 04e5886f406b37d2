"""The rounding mode, compensation, and what becomes of subnormals."""

import math
from collections.abc import Sequence

import numpy as np

from ulprit._probe.rig import Rig, Triple

# In ULPs of the large term: below a tie, a tie above an even value, above it, and a tie above an odd value.
_STEPS = (0.25, 0.5, 0.75, 1.5)
_EVEN, _AWAY, _INWARD, _OUTWARD, _ODD = (0, 0, 1, 2), (0, 1, 1, 2), (0, 0, 0, 1), (1, 1, 1, 2), (1, 1, 1, 1)
# The ULPs that the steps add to a positive sum, then to a negative one.
_MODES = {
    _EVEN + _EVEN: "nearest-even",
    _AWAY + _AWAY: "nearest-away",
    _INWARD + _INWARD: "toward-zero",
    _OUTWARD + _OUTWARD: "away-from-zero",
    _OUTWARD + _INWARD: "up",
    _INWARD + _OUTWARD: "down",
    _ODD + _ODD: "odd",
}
# Stochastic rounding repeats itself this often on the four ties with probability 2^-28.
REPEATS = 8


def rounding(rig: Rig, bits: int, witness: Triple) -> str | None:
    if bits + 1 > rig.depth:
        return None
    ulp = math.ldexp(rig.large, 1 - bits)
    rows = [rig.terms(witness, step * ulp, sign) for sign in (1, -1) for step in _STEPS]
    added = np.abs(rig.sums(rows * REPEATS)).reshape(REPEATS, -1) / ulp
    if (added == added[0]).all():
        return _MODES.get(tuple(added[0].tolist()))
    return "stochastic" if (np.abs(added - _STEPS * 2) < 1).all() else None


def compensated(rig: Rig, bits: int, run: Sequence[int]) -> bool:
    """Whether four quarter-ULPs, each lost when alone, always add up in a running sum."""
    if len(run) < 6 or bits + 1 > rig.depth:
        return False
    quarter = math.ldexp(rig.large, -1 - bits)
    row = {run[0]: rig.large, **dict.fromkeys(run[1:5], quarter), run[5]: -rig.large}
    # Stochastic rounding adds exactly one ULP 42% of the time, so 32 times running with probability 2^-39.
    return bool((rig.sums([row] * 32) == 4 * quarter).all())


def flushed(rig: Rig) -> set[str] | None:
    """Which of "inputs" and "results" become zero when subnormal; None if small normal values do too."""
    normal = rig.format.smallest_normal
    # Made and compared as bits, since the process itself may be flushing float64 subnormals.
    half = float(np.uint64(1 << 51).view(np.float64)) if rig.format.bits == 64 else normal / 2
    last = rig.length - 1
    pairs = [(0, 1), (1, 0), (0, last), (last, 0), (last - 1, last), (last // 2, 0)]
    rows = [
        row
        for a, b in pairs
        for row in ({a: normal, b: 2 * normal}, {a: half, b: normal}, {a: 1.5 * normal, b: -normal})
    ]
    control, inputs, results = rig.sums(rows).reshape(-1, 3).T
    if (control != 3 * normal).any():
        return None
    lost = {"inputs": (inputs != 1.5 * normal).any(), "results": (np.abs(results).view(np.uint64) == 0).any()}
    return {kind for kind, is_lost in lost.items() if is_lost}
