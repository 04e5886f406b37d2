"""An exact oracle for `compare` in fractions, and seeded cases for it. Nothing here uses ulprit.

A case repeats a small pool of pairs in a large array, so that the oracle's cost does not grow with the size.
"""

import cmath
import functools
import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

SMALL_FLOATS = [
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]
FLOATS = ["float64", "float32", "float16", *SMALL_FLOATS]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)]
COMPLEX = ["complex64", "complex128"]
DTYPES = [*FLOATS, *INTEGERS, "bool", *COMPLEX]
ATOLS = [0, 0, 1e-5, 1e-3, 0.1, 0.25, 1, 3, 2.5, 1e-42, 5e-324, 1e30, 1e300, math.inf]
RTOLS = [0, 0, 1.3e-6, 1e-3, 1.6e-2, 0.1, 0.125, 0.5, 1, 2.0**-53, 1e-50, 1e60, math.inf]
BIN_TOPS = [1, 2, 4, 16, 256, 65536]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, None) or name)


def exact(value):
    """A stored element as a Python int, float or complex."""
    name = value.dtype.name
    return complex(value) if name in COMPLEX else float(value) if name in FLOATS else int(value)


def finite(x):
    return isinstance(x, int) or cmath.isfinite(x)


def square(x, y=0):
    return (Fraction(x.real) - Fraction(y.real)) ** 2 + (Fraction(x.imag) - Fraction(y.imag)) ** 2


def root(x):
    """Exact for the square of a binary fraction, and otherwise good to 200 more bits than it has."""
    return Fraction(math.isqrt(x.numerator * x.denominator << 400), x.denominator << 200)


@functools.lru_cache(maxsize=256)
def size(x, y=0):
    return root(square(x, y)) if x.imag or y.imag else abs(Fraction(x.real) - Fraction(y.real))


@functools.lru_cache(maxsize=256, typed=True)
def is_close(a, e, atol, rtol, equal_nan=False):
    if not (finite(a) and finite(e)):
        return a == e or (equal_nan and a != a and e != e)
    if atol == math.inf or (rtol == math.inf and e != 0):
        return True
    return size(a, e) <= Fraction(atol) + (Fraction(rtol) * size(e) if e != 0 else 0)


def to_float(x):
    return float(x) if x < Fraction(2) ** 1024 - Fraction(2) ** 970 else math.inf


def ulp(e, names):
    infos = [ml_dtypes.finfo(dtype_of(name)) for name in names if name in FLOATS + COMPLEX]
    if not infos:
        return 1
    info = min(infos, key=lambda info: (info.nmant, -info.minexp))
    exponent = math.frexp(min(to_float(size(e)), 1e308))[1] - 1 if e != 0 else info.minexp
    return Fraction(2) ** (max(exponent, info.minexp) - info.nmant)


def cast(values, name):
    if name in INTEGERS or name == "bool":
        low, high = (
            (0, 1)
            if name == "bool"
            else (int(getattr(ml_dtypes.iinfo(dtype_of(name)), end)) for end in ("min", "max"))
        )
        whole = [min(max(int(x.real), low), high) if finite(x) else 0 for x in values]
        return np.array(whole, np.int64 if low else np.uint64).astype(dtype_of(name))
    with np.errstate(all="ignore"):
        wide = np.array([complex(x) for x in values])
        return (wide if name in COMPLEX else wide.real).astype(dtype_of(name))


def random_values(rng, name, count, wild):
    if not wild:
        values = rng.normal(size=count) * 10.0 ** rng.integers(-2, 3)
        values = np.round(values * 8) / 8 if rng.random() < 0.3 else values
        return cast((values + (1j * np.roll(values, 1) if name in COMPLEX else 0)).tolist(), name)
    dtype = dtype_of(name)
    codes = rng.integers(0, 256, count * dtype.itemsize, np.uint8)
    values = (
        codes & {"4": 15, "6": 63, "l": 1}.get(name.split("_")[0][-1], 255) if dtype.itemsize == 1 else codes
    ).view(dtype)
    ends = [0.0, -0.0, math.inf, -math.inf, math.nan, 2**63, -(2**63), 2**64, 2**53 + 1, 2**30]
    if name in FLOATS + COMPLEX:
        info = ml_dtypes.finfo(dtype)
        ends += [float(x) for x in (info.max, info.min, info.smallest_subnormal, info.smallest_normal)]
    return np.where(
        rng.random(count) < 0.3, cast([ends[i] for i in rng.integers(len(ends), size=count)], name), values
    )


def near_the_bound(rng, expected, name, atol, rtol):
    """Values at the allowance from `expected`, or a step to either side of it."""
    targets = []
    for e in map(exact, expected):
        allowed = atol + rtol * math.hypot(e.real, e.imag) if e != 0 else atol
        if isinstance(e, int) and finite(allowed) and name in INTEGERS:
            targets.append(e + int(rng.choice([-1, 1])) * (int(allowed) + int(rng.integers(-1, 2))))
        else:
            targets.append(
                e + complex(rng.choice([1, -1, 0.6 + 0.8j] if name in COMPLEX else [1, -1])) * allowed
            )
    values = cast(targets, name)
    if name in FLOATS:
        codes = values.view(f"u{values.itemsize}")
        codes ^= rng.choice([0, 0, 1, 3], len(codes)).astype(codes.dtype)
    return values


class Case(NamedTuple):
    actual: np.ndarray
    expected: np.ndarray
    options: dict
    pairs: list
    """The pool, as exact numbers."""
    picks: np.ndarray
    """The pool's index for each element."""

    @property
    def close(self):
        rule = [self.options[name] for name in ("atol", "rtol", "equal_nan")]
        return np.array([is_close(a, e, *rule) for a, e in self.pairs])

    def totals(self):
        """(mismatches, flushed, max_abs, max_ulp)"""
        counts = np.bincount(self.picks.ravel(), minlength=len(self.pairs))
        used = [
            (*pair, n) for pair, n in zip(self.pairs, counts, strict=True) if n and all(map(finite, pair))
        ]
        names = self.actual.dtype.name, self.expected.dtype.name
        return (
            counts[~self.close].sum(),
            sum(n for a, e, n in used if a == 0 and e != 0),
            max((to_float(size(a, e)) for a, e, _ in used), default=0),
            max((to_float(size(a, e) / ulp(e, names)) for a, e, _ in used), default=0),
        )


def scatter(rng, array):
    """The same values in another order in memory: permuted, with gaps, reversed, swapped or unaligned."""
    if rng.random() < 0.35:
        return array
    order = rng.permutation(array.ndim) if rng.random() < 0.6 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, -1, 2, -3] if array.size < 20_000 else [1, 1, 1, -1], array.ndim)
    margins = rng.choice([0, 0, 3], array.ndim)
    lengths = [array.shape[axis] for axis in order]
    outer = [n * abs(step) + margin for n, step, margin in zip(lengths, steps, margins, strict=True)]
    dtype = (
        array.dtype.newbyteorder()
        if array.dtype.kind in "fiuc" and array.itemsize > 1 and rng.random() < 0.2
        else array.dtype
    )
    skew = int(rng.random() < 0.2)
    # Whatever lies between the elements must not be read as one: 0x7f makes huge numbers and NaNs.
    memory = (
        np.full(math.prod(outer) * dtype.itemsize + skew, 0x7F, np.uint8)[skew:].view(dtype).reshape(outer)
    )
    view = memory[(..., *(slice(None, None, step) for step in steps))][(..., *map(slice, lengths))]
    view = view.transpose(np.argsort(order))
    view[...] = array
    return view


def random_shape(rng):
    """Lengths on both sides of the borders of vectors, tiles and panels."""
    small, borders = [1, 1, 2, 3, 5, 8], [7, 15, 16, 17, 31, 33, 255, 257, 300, 2047, 2048, 2049, 4100]
    shape = [*rng.choice(small, rng.integers(0, 3)), *rng.choice(borders, rng.integers(0, 3))]
    return tuple(map(int, rng.permutation(shape))) if math.prod(shape) < 100_000 else (259, 261)


def make_case(seed, actual_name, expected_name, shape=None):
    rng = np.random.default_rng([seed, DTYPES.index(actual_name), DTYPES.index(expected_name)])
    atol, rtol = (choices[rng.integers(len(choices))] for choices in (ATOLS, RTOLS))
    options = {"atol": atol, "rtol": rtol, "equal_nan": bool(rng.integers(2)), "check_dtype": False}
    wild = rng.random() < 0.4
    expected = random_values(rng, expected_name, 24, wild)
    actual = near_the_bound(rng, expected, actual_name, atol, rtol)
    actual[:5] = cast([exact(e) for e in expected[:5]], actual_name)
    actual[5:9] = random_values(rng, actual_name, 4, wild)
    pairs = [(exact(a), exact(e)) for a, e in zip(actual, expected, strict=True)]
    shape = random_shape(rng) if shape is None else shape
    picks = np.array(rng.integers(len(pairs), size=shape))
    # Mostly close pairs and a few of any kind, so that one missed element changes the verdict.
    good = np.flatnonzero([is_close(a, e, atol, rtol, options["equal_nan"]) for a, e in pairs])
    if len(good) and picks.size and rng.random() < 0.7:
        picks[...] = rng.choice(rng.choice(good, rng.integers(1, 12)), shape)
        spots = [0, picks.size - 1, *rng.integers(picks.size, size=4)]
        picks.flat[rng.choice(spots, rng.integers(4))] = rng.integers(len(pairs))
    return Case(
        *(scatter(rng, np.asarray(side[picks])) for side in (actual, expected)), options, pairs, picks
    )
