"""The narrowest partial sum: where `large + small - large` first loses the small term."""

import random
from collections.abc import Sequence

from ulprit import formats
from ulprit._probe.rig import TOP_EXPONENT, Rig, Triple, Unusable

# Lanes that no listed stride divides are met by chance: a random triple has two terms in one of L lanes
# with probability about 3 / L.
RANDOM_TRIPLES = 24
_NAMED = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32", "float64")


def _rotations(a: int, b: int, c: int) -> list[Triple]:
    """Two of three terms are added first. One rotation makes them the large and the small one."""
    return [Triple(a, b, c), Triple(b, c, a), Triple(c, a, b)]


def triples(length: int) -> list[Triple]:
    """Pairs at many distances from the start, middle and end, which meet in lanes, blocks and tails."""
    strides = [odd << shift for odd in (1, 15) for shift in range(length.bit_length())]
    last, middle = length - 1, length // 2
    places = [(0, stride, last) for stride in strides]
    places += [(last, last - stride, 0) for stride in strides]
    places += [(middle, middle + stride, middle - 1) for stride in (1, 8, 64, 512)]
    places += [(0, 1, 2), (last, last - 1, last - 2)]
    chance = random.Random(length)
    places += [(a, b, c) for a, b, c in (chance.sample(range(length), 3) for _ in range(RANDOM_TRIPLES))]
    valid = [p for p in dict.fromkeys(places) if len(set(p)) == 3 and min(p) >= 0 and max(p) < length]
    return [triple for place in valid for triple in _rotations(*place)]


def split_triples(length: int) -> list[Triple]:
    """The few that show narrow partial sums when a row is cut into parts."""
    return [Triple(0, 1, length - 1), Triple(length - 1, length - 2, 0)]


def narrowest(rig: Rig, suspects: Sequence[Triple], below: int) -> tuple[int, Triple | None]:
    """The fewest bits under `below` that a triple keeps, and that triple; else `below` and None."""
    bits, witness = below, None
    while True:
        lost = rig.loses([(triple, bits - 1) for triple in suspects])
        suspects = [triple for triple, is_lost in zip(suspects, lost, strict=True) if is_lost]
        if not suspects:
            return bits, witness
        witness = suspects[0]
        bits = min(bits - 1, rig.bits(witness))
        if bits < 2:
            terms = rig.terms(witness, rig.large / 2)
            listed = ", ".join(f"{term:g} at [{place}]" for place, term in sorted(terms.items()))
            raise Unusable(f"it is not a sum: {listed} gives {rig.sums([terms])[0]:g}")


def name(rig: Rig, bits: int, witness: Triple | None) -> str:
    named = [formats.get(known) for known in _NAMED]
    if witness is None:
        return next((format for format in named if format.precision >= bits), named[-1]).name
    format = next((format for format in reversed(named) if format.precision <= bits), named[0])
    # TF32 has the bits of float16 and the range of float32, so it can hold twice the large term.
    might_be_tf32 = bits == formats.get("tf32").precision and rig.large == 2.0**TOP_EXPONENT
    if might_be_tf32 and rig.sums([rig.terms(witness, rig.large)])[0] == rig.large:
        return "tf32"
    return format.name
