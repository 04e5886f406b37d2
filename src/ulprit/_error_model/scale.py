"""Whether a tape is replayed whole or in tiles, where, and the memory that this takes."""

import math

import torch

from ulprit._aten.ops import Kind
from ulprit._error_model import choices
from ulprit._error_model.survey import decides_path
from ulprit._errors import UnfollowableError
from ulprit._runtime import capacity
from ulprit._tape import backend, sweeping
from ulprit._tape.cutting import Tape
from ulprit._tape.nodes import Node, Slot
from ulprit._tape.tiling import Tiling, weights

# With less work than this, a check of the whole takes about as long as to plan and to judge a few parts.
LARGE = 1 << 21
# With less work than this, a device spends its time launching ops.
WORTH_A_DEVICE = 1 << 21
# Parts cannot be held to one reading of a decision that they share, and nearly all of them are suspect. So a
# tape with decisions is cut only to bound its memory.
_LARGE_IF_DECIDING = 1 << 25
# Each part costs a few milliseconds for each node, however small. So much work for each node repays that.
_FOR_EACH_NODE = 1 << 14
# The smallest part must have at most this share of the work.
_SHRINKS_TO = 1 / 4
# Float64 arrays that are alive at once. Of the tape's busiest moment: what all runs share, and one run. Of
# each result: the truth, a noisy run, the squares and a standard error.
_OF_THE_TAPE, _OF_A_RESULT = 2, 4
# Of each result of a sweep: the truth, and a standard error.
_OF_A_SWEPT_RESULT = 2
# On a device, of the busiest moment: there each step of a rounding makes an array of its own.
_ON_A_DEVICE = 8


def _has_fixed_path(nodes: list[Node]) -> bool:
    """Whether no rounding can reach a value that decides which ops run."""
    rounded: set[Slot] = set()
    for node in nodes:
        inherits = any(ref.slot in rounded for ref in node.inputs)
        errs = node.rounds or node.kind in (Kind.SELECT, Kind.JUMP)
        if inherits and decides_path(node):
            return False
        if inherits or (errs and any(ref.real for ref in (*node.inputs, *node.outputs))):
            rounded.update(ref.slot for ref in node.outputs)
    return True


def _decides(tape: Tape) -> bool:
    return bool(choices.selections(*tape) or choices.scales(tape.nodes) or choices.inner_quantizers(*tape))


def _most_work(tape: Tape) -> int:
    """A bound that is quick to find."""
    slots = {ref.slot for node in tape.nodes for ref in node.inputs + node.outputs}
    return sum(slot.size for slot in slots.union(ref.slot for ref in tape.results))


def tiling_of(tape: Tape) -> Tiling | None:
    """None for a tape that is best replayed whole, or cannot be cut."""
    least = max(LARGE, _FOR_EACH_NODE * len(tape.nodes))
    if not tape.results or _most_work(tape) <= least or (work := sum(weights(tape).values())) <= least:
        return None
    if work <= _LARGE_IF_DECIDING and _decides(tape):
        return None
    if any(node.rule.ambiguous for node in tape.nodes) or not _has_fixed_path(tape.nodes):
        return None
    tiling = Tiling(tape)
    return tiling if tiling.axes and tiling.work([1] * len(tiling.axes)) <= _SHRINKS_TO * work else None


def _busiest(tape: Tape) -> float:
    """The most work that a run holds at one time."""
    sizes, alive, most = weights(tape), set[Slot](), 0.0
    held = 0.0
    for node in reversed(tape.nodes):
        held += sum(sizes[slot] for slot in {ref.slot for ref in (*node.inputs, *node.outputs)} - alive)
        alive.update(ref.slot for ref in (*node.inputs, *node.outputs))
        most, made = max(most, held), {ref.slot for ref in node.outputs if not ref.slot.mutable}
        held -= sum(sizes[slot] for slot in made)
        alive -= made
    return most


def _results(tape: Tape) -> int:
    return sum(math.prod(ref.shape) for ref in tape.results)


def shortage(tape: Tape) -> str | None:
    """What is lacking to derive a budget from the whole tape at once."""
    if not capacity.shortage(8 * (_OF_THE_TAPE + _OF_A_RESULT) * _most_work(tape)):
        return None
    return capacity.shortage(8 * (_OF_THE_TAPE * _busiest(tape) + _OF_A_RESULT * _results(tape)))


def _makes_integers(node: Node) -> bool:
    return node.kind in (Kind.CAST, Kind.BITS) and node.inputs[0].real and not node.outputs[0].real


def device_for(tape: Tape, own: torch.device, swept: bool = False) -> torch.device:
    """`own` is where the reference ran.

    Decisions are fitted on the host. So is an integer made from a float: as an index that is out of range
    in one run, it would leave a device unusable.
    """
    if own == backend.HOST or (work := sum(weights(tape).values())) < WORTH_A_DEVICE:
        return backend.HOST
    deciding = not swept and (_decides(tape) or any(map(choices.is_quantizer, tape.nodes)))
    if deciding or any(map(_makes_integers, tape.nodes)):
        return backend.HOST
    held = _ON_A_DEVICE * (min(work, sweeping.ON_A_DEVICE) if swept else _busiest(tape))
    return backend.offered(own, 8 * (held + _OF_A_RESULT * _results(tape)))


def require_room(tape: Tape, swept: bool = False) -> None:
    lacking = capacity.shortage(8 * _OF_A_SWEPT_RESULT * _results(tape)) if swept else shortage(tape)
    if lacking:
        raise UnfollowableError(f"is too large: its budget needs {lacking}. Use smaller inputs")
