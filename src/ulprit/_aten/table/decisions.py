"""Ops that compare, clamp, round or pick by rank."""

import functools

from ulprit._aten.rules import Arguments, Kind, Ranking, Rule


def _along_a_dimension(a: Arguments) -> Kind | None:
    return Kind.SELECT if "dim" in a else None


def _always(a: Arguments) -> bool:
    return True


def _clears_low_bits(a: Arguments) -> bool:
    return isinstance(a["other"], int) and a["other"] % 2 == 0


def _largest(a: Arguments) -> Ranking:
    return Ranking(a["dim"], largest=True)


def _smallest(a: Arguments) -> Ranking:
    return Ranking(a["dim"], largest=False, nan_wins=True)


_clamp = functools.partial(
    Rule,
    kind=Kind.KINK,
    loop=lambda a: a["self"].clamp(a.get("min"), a.get("max")),
    clamps=True,
    absorbs=True,
)

RULES = [
    Rule("relu", Kind.KINK, loop=lambda a: a["self"].clamp(0)),
    Rule("hardtanh", Kind.KINK, loop=lambda a: a["self"].clamp(a["min_val"], a["max_val"])),
    _clamp("clamp", saturates=True),
    _clamp("clamp_min clamp_max"),
    _clamp("maximum", loop=lambda a: a["self"].clamp(a["other"])),
    _clamp("minimum", loop=lambda a: a["self"].clamp(None, a["other"])),
    Rule("fmax fmin", Kind.KINK, absorbs=True),
    Rule("amax", Kind.KINK, maximum=True, found_again=True, absorbs=True),
    Rule(
        "max",
        Kind.KINK,
        refine=_along_a_dimension,
        ranking=_largest,
        maximum=True,
        found_again=True,
        absorbs=True,
    ),
    Rule("amin", Kind.KINK, found_again=True, absorbs=True),
    Rule("min", Kind.KINK, refine=_along_a_dimension, ranking=_smallest, found_again=True, absorbs=True),
    Rule("nanmedian", Kind.KINK, refine=_along_a_dimension, found_again=True, absorbs=True),
    Rule("median", Kind.KINK, refine=_along_a_dimension, found_again=True),
    Rule("aminmax", Kind.KINK, found_again=True),
    Rule("eq ne", Kind.JUMP, found_again=True),
    Rule("round", Kind.JUMP, rounds_to_nearest=True, staircase=_always),
    Rule("floor ceil trunc lt le gt ge bucketize searchsorted", Kind.JUMP, staircase=_always),
    Rule("bitwise_right_shift __rshift__ __irshift__", staircase=_always),
    Rule("bitwise_and", staircase=_clears_low_bits),
    Rule("sgn", Kind.JUMP, complex_kind=Kind.LIBRARY),
    Rule("nextafter", Kind.JUMP, of_the_format=True),
    Rule("_local_scalar_dense", Kind.JUMP, idle=True, known_as="item"),
    Rule("equal allclose", compares=True),
    Rule(
        """frac sign heaviside remainder fmod floor_divide threshold hardshrink isnan isinf isposinf isneginf
        signbit logical_and logical_or logical_xor logical_not all any isin count_nonzero threshold_backward
        hardtanh_backward frexp histc""",
        Kind.JUMP,
    ),
    Rule("_unique _unique2 unique_dim unique_consecutive", Kind.JUMP, shaped_by_data=True),
    Rule("nonzero unique_dim_consecutive bincount repeat_interleave", shaped_by_data=True),
    Rule(
        "topk",
        Kind.SELECT,
        ranking=lambda a: Ranking(a["dim"], a["largest"], a["sorted"]),
        absorbs=True,
        keeps_tails=True,
    ),
    Rule("sort", Kind.SELECT, ranking=lambda a: Ranking(a["dim"], a["descending"]), keeps_tails=True),
    Rule("argmax", Kind.SELECT, ranking=_largest),
    Rule("argmin", Kind.SELECT, ranking=_smallest),
    Rule("mode", Kind.SELECT, by_frequency=True),
    Rule("kthvalue cummax cummin", Kind.SELECT),
]
