"""Families of values. Each is a change to the ordinary values that the user's generator made."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ulprit._values.editing import Floats
from ulprit.formats import Format

_HOSTILE_SCALE, _HOSTILE_OFFSET = 256.0, 16.0
# Past these a square leaves float32's range.
_HUGE, _MINUTE = 2.0**70, 2.0**-70


def size_of(x: Floats) -> float:
    """The power of two nearest to the root mean square."""
    finite = x[np.isfinite(x)]
    mean_square = float(np.mean(finite**2)) if finite.size else 0
    return float(2.0 ** round(math.log2(mean_square) / 2)) if 0 < mean_square < math.inf else 1.0


def _rows(x: Floats) -> Floats:
    return x.reshape(-1, x.shape[-1] if x.ndim else 1).copy()


def _outliers(x: Floats, amount: float, rng: np.random.Generator) -> Floats:
    rows = _rows(x)
    rows[np.arange(len(rows)), rng.integers(rows.shape[1], size=len(rows))] = amount * size_of(x)
    return rows


def _zero_rows(x: Floats, _: float, rng: np.random.Generator) -> Floats:
    rows = _rows(x)
    rows[1::3] = 0
    return rows if len(rows) > 1 else x * (rng.random(x.shape) < 0.5)


def _masked(x: Floats, where: float, rng: np.random.Generator) -> Floats:
    """Masks at random (0), the end of each row (1) or its start (-1), and leaves one element of each."""
    rows = _rows(x)
    places = np.arange(rows.shape[1]) if where else rng.permuted(np.indices(rows.shape)[1], axis=1)
    kept = rng.integers(1, rows.shape[1] + 1, size=(len(rows), 1))
    return np.where((places[::-1] if where < 0 else places) < kept, rows, -math.inf)


def _quantised(x: Floats, steps: float, _: np.random.Generator) -> Floats:
    step = size_of(x) / steps
    return np.round(x / step) * step


# kind: (family, how it reads, the change)
_KINDS: dict[str, tuple[str, str, Callable[[Floats, float, np.random.Generator], Floats]]] = {
    "scale": ("scales", "times {:.4g}", lambda x, a, _: x * a),
    "spread": ("scales", "spread over 2^+-{:.3g}", lambda x, a, rng: x * 2 ** rng.uniform(-a, a, x.shape)),
    "subnormal": ("subnormals", "of size {:.3g}", lambda x, a, _: x * (a / size_of(x))),
    "offset": ("offsets", "offset by {:.4g} times its size", lambda x, a, _: x + a * size_of(x)),
    "sign": ("signs", "all of sign {:+.0f}", lambda x, a, _: np.abs(x) * a),
    "sorted": ("signs", "sorted in direction {:+.0f}", lambda x, a, _: np.sort(np.atleast_1d(x) * a) * a),
    "constant": (
        "constants",
        "constant at {:.4g} times its size",
        lambda x, a, _: np.full_like(x, a * size_of(x)),
    ),
    "outlier": ("outliers", "with an outlier of {:.4g} times its size in each row", _outliers),
    "zero rows": ("zeros", "with rows of zeros", _zero_rows),
    "sparse": ("zeros", "with a share of {:.2g} zero", lambda x, a, rng: x * (rng.random(x.shape) > a)),
    "ties": ("ties", "in steps of 1/{:.0f} of its size", _quantised),
    "mask": ("masks", "partly -inf", _masked),
}


@dataclass(frozen=True)
class Change:
    kind: str
    amount: float
    targets: tuple[str, ...]

    @property
    def family(self) -> str:
        return _KINDS[self.kind][0]

    def __str__(self) -> str:
        return f"{' and '.join(self.targets)} {_KINDS[self.kind][1].format(self.amount)}"

    def apply(self, x: Floats, rng: np.random.Generator) -> Floats:
        """Infinities and NaNs that the generator put in, such as a mask's, stay."""
        changed = _KINDS[self.kind][2](np.where(np.isfinite(x), x, 0), self.amount, rng).reshape(x.shape)
        return np.where(np.isfinite(x), changed, x)


def changes(formats: dict[str, Format], masks: bool) -> Iterator[Change]:
    """From mild to extreme, for the first float argument alone and for all of them together."""
    first, everything = tuple(formats)[:1], tuple(formats)
    if not first:
        return
    format = formats[first[0]]
    alone = [
        *[("sign", 1), ("sign", -1), ("scale", 4), ("scale", 2**-4), ("offset", 8), ("offset", -8)],
        *[("ties", 2), ("sorted", 1), ("sorted", -1), ("sparse", 0.5), ("zero rows", 0), ("spread", 6)],
        *[
            ("scale", 32),
            ("scale", 2**-8),
            ("offset", 100),
            ("offset", -100),
            ("outlier", 100),
            ("outlier", -1000),
        ],
        *[
            ("constant", 1),
            ("constant", -0.7),
            ("scale", 256),
            ("scale", 2**-12),
            ("offset", 1000),
            ("offset", -1000),
        ],
        *[("scale", 2**13), ("outlier", 30000), ("subnormal", format.smallest_normal / 4)],
        *[("mask", where) for where in (0, 1, -1) if masks and format.has_infinity],
    ]
    if format.max > _HUGE:
        alone += [
            ("scale", 2**-20),
            ("scale", 2**20),
            ("offset", 2**14),
            ("scale", _HUGE),
            ("scale", _MINUTE),
        ]
    together: set[tuple[str, float]] = {
        ("sign", 1),
        ("offset", 8),
        ("offset", 100),
        ("constant", 1),
        ("ties", 2),
        ("zero rows", 0),
    }
    together |= {("scale", s) for s in (4, 32, 256, 2**-8, 2**-12, _MINUTE)}
    for kind, amount in alone:
        yield Change(kind, amount, first)
        if len(everything) > 1 and (kind, amount) in together:
            yield Change(kind, amount, everything)
    for name in everything[1:4]:
        for kind, amount in (
            ("offset", _HOSTILE_OFFSET),
            ("scale", _HOSTILE_SCALE),
            ("scale", 2**-12),
            ("zero rows", 0),
        ):
            yield Change(kind, amount, (name,))
