"""Integer codes that are read with another sign or zero point."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ulprit._diagnosis import injection
from ulprit._diagnosis.candidates import Hypothesis
from ulprit._diagnosis.failure import FailedOutput
from ulprit._diagnosis.ranking import Experiment, Rank
from ulprit._results.verdict import Cause
from ulprit._tape.nodes import Ref

# Fewer distinct values are a mask or a sign, and no codes.
_DISTINCT = 4


def _width(codes: Tensor) -> int | None:
    """4 or 8, for whole numbers that so many bits hold, with or without a zero point taken off."""
    if codes.is_complex() or codes.numel() < _DISTINCT or codes.dtype == torch.bool:
        return None
    codes = codes.double()
    size = float(codes.abs().max())
    if not size < 256 or (codes != codes.round()).any():
        return None
    distinct = len(codes.unique())
    # Positions are whole numbers too, but do not repeat.
    return None if not _DISTINCT <= distinct < codes.numel() else 4 if size < 16 else 8


def _in_every_other(half: int, first: int, codes: Tensor) -> Tensor:
    return codes.where((codes != -half) | (torch.arange(codes.shape[-1]) % 2 != first), half)


def _readings(codes: Tensor, bits: int) -> Iterator[tuple[str, str, injection.Change]]:
    whole, half, low, high = 1 << bits, 1 << bits - 1, float(codes.min()), float(codes.max())
    fix = "unpack the codes with the reference's sign and offset."
    if -half <= low < 0 and high < half:
        yield f"sign extension is missing: reading the {bits}-bit codes as unsigned", fix, lambda c: c % whole
        said = f"two's complement and an offset of {half} are mixed up: flipping the codes' top bit"
        yield said, fix, lambda c: c % whole - half
        yield f"the zero point of {half} is not taken off: adding it to the codes", fix, lambda c: c + half
        said = f"sign extension is off by one: reading the code -{half} as {half}"
        yield said, fix, lambda c: c.where(c != -half, half)
        for which, first in (("first", 0), ("second", 1)):
            yield f"{said} in the {which} of each pair", fix, functools.partial(_in_every_other, half, first)
    elif low >= 0 and half <= high:
        said = f"the sign is extended: reading the unsigned {bits}-bit codes as signed"
        yield said, fix, lambda c: (c + half) % whole - half
    fix = "use the reference's zero point; some formats store it less one."
    yield "the zero point is off by one: adding 1 to the codes", fix, lambda c: c + 1
    yield "the zero point is off by one: taking 1 from the codes", fix, lambda c: c - 1


def _widened(change: injection.Change, codes: Tensor) -> Tensor:
    return change(codes if codes.is_floating_point() else codes.int())


def readings(failure: FailedOutput) -> Iterator[Hypothesis]:
    """Codes are changed where they are scaled, or where a zero point is taken off them."""
    nodes = [n for n in injection.computing(failure) if n.rule.scales or n.rule.product or n.rule.subtracts]
    for site in injection.by_line(nodes):
        for name, _, codes in failure.tape.operands(site[0]):
            bits = _width(codes)
            if bits is None or not all(isinstance(node.arguments.get(name), Ref) for node in site):
                continue
            for said, fix, change in _readings(codes, bits):
                result = injection.on_operand(failure, site, name, functools.partial(_widened, change))
                yield Hypothesis(Cause.WRONG_FORMULA, said, fix, result, site[0].location)


def writings(failure: FailedOutput) -> Iterator[Hypothesis]:
    """A quantiser adds its zero point before it clamps, so the rounded values are moved."""
    nodes = [node for node in injection.computing(failure) if node.rule.rounds_to_nearest]
    for site, step in itertools.product(injection.together_and_apart(nodes), (1, -1)):
        said = f"the zero point is off by one: adding {step} to the rounded values"
        result = injection.on_results(failure, site, functools.partial(torch.add, other=step))
        yield Hypothesis(
            Cause.WRONG_FORMULA, said, "use the reference's zero point.", result, site[0].location
        )


EXPERIMENTS = [Experiment(Rank.SLIP, readings), Experiment(Rank.SLIP, writings)]
