"""Ops that compare, clamp, round or pick by rank."""

from ulprit._aten.rules import Arguments, Kind, Rule


def _along_a_dimension(a: Arguments) -> Kind | None:
    return Kind.SELECT if "dim" in a else None


RULES = [
    Rule("relu hardtanh", Kind.KINK),
    Rule("clamp", Kind.KINK, clamps=True, saturates=True, absorbs=True),
    Rule("clamp_min clamp_max maximum minimum", Kind.KINK, clamps=True, absorbs=True),
    Rule("fmax fmin", Kind.KINK, absorbs=True),
    Rule("amax", Kind.KINK, maximum=True, found_again=True, absorbs=True),
    Rule("max", Kind.KINK, refine=_along_a_dimension, maximum=True, found_again=True, absorbs=True),
    Rule("amin", Kind.KINK, found_again=True, absorbs=True),
    Rule("min nanmedian", Kind.KINK, refine=_along_a_dimension, found_again=True, absorbs=True),
    Rule("median", Kind.KINK, refine=_along_a_dimension, found_again=True),
    Rule("aminmax", Kind.KINK, found_again=True),
    Rule("eq ne", Kind.JUMP, found_again=True),
    Rule("round", Kind.JUMP, rounds_to_nearest=True),
    Rule("sgn", Kind.JUMP, complex_kind=Kind.LIBRARY),
    Rule("nextafter", Kind.JUMP, of_the_format=True),
    Rule("_local_scalar_dense", Kind.JUMP, idle=True, known_as="item"),
    Rule("equal allclose", compares=True),
    Rule(
        """floor ceil trunc frac sign heaviside remainder fmod floor_divide threshold hardshrink lt le gt ge
        isnan isinf isposinf isneginf signbit logical_and logical_or logical_xor logical_not all any bucketize
        searchsorted isin count_nonzero threshold_backward hardtanh_backward frexp histc""",
        Kind.JUMP,
    ),
    Rule("_unique _unique2 unique_dim unique_consecutive", Kind.JUMP, shaped_by_data=True),
    Rule("nonzero unique_dim_consecutive bincount repeat_interleave", shaped_by_data=True),
    Rule("topk", Kind.SELECT, absorbs=True, keeps_tails=True),
    Rule("sort", Kind.SELECT, keeps_tails=True),
    Rule("mode", Kind.SELECT, by_frequency=True),
    Rule("argmax argmin kthvalue cummax cummin", Kind.SELECT),
]
