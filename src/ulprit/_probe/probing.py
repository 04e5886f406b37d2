"""`probe`: measuring the arithmetic of a black-box sum."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ulprit import formats
from ulprit._errors import UsageError
from ulprit._probe import modes, order, width
from ulprit._probe.result import Arithmetic, Measurement
from ulprit._probe.rig import Rig, Triple, Unusable
from ulprit._runtime import terminal

# Less than one vector; a few vectors; vectors and a tail; a hidden size; and two of the 32,768-element
# grains in which PyTorch hands work to threads.
LENGTHS = (7, 64, 1027, 4096, 65536)


class _Probed(NamedTuple):
    rig: Rig
    bits: int
    witness: Triple | None
    order: order.Order

    def measurement(self) -> Measurement:
        return Measurement(
            length=self.rig.length,
            precision=self.bits,
            at_least=self.witness is None,
            lanes=self.order.lanes,
            blocks=self.order.blocks,
            block_length=self.order.block_length,
            single_row=self.rig.rows == 1,
        )


def probe(reduce: Callable[[Any], object], dtype: object, *, lengths: Iterable[int] = LENGTHS) -> Arithmetic:
    """Measure a sum's accumulator, rounding mode, lanes and blocks, and whether it flushes subnormals.

    `reduce` takes a contiguous (rows, n) array on the CPU and gives the sum or mean of each row. It gets
    NumPy arrays for a NumPy, ml_dtypes or JAX `dtype`, and PyTorch tensors for a PyTorch dtype or a name.
    """
    sizes = _validate(reduce, dtype, lengths)
    findings: list[_Probed] = []
    refusals: dict[int, Unusable] = {}
    with terminal.progress("probe", sum(sizes)) as advance:
        for length in sizes:
            try:
                rig = Rig(reduce, dtype, length)
                bits, witness = width.narrowest(rig, width.triples(length), rig.depth + 1)
                findings.append(_Probed(rig, bits, witness, order.measure(rig, bits)))
            except Unusable as refusal:
                refusals[length] = refusal
            advance(length)
    if not findings:
        length, first = next(iter(refusals.items()))
        raise UsageError(
            f"reduce could not be measured at any length. At n = {length:,}, {first}. It must give the sum "
            "or mean of each row of a (rows, n) array. If it takes only some n, pass them as lengths=[...]."
        ) from first.__cause__
    notes = [f"Not measured at n = {length:,}: {refusal}." for length, refusal in refusals.items()]
    try:
        findings += _single_row(findings[-1])
    except Unusable as refusal:
        notes.append(f"Not measured with one row to a call: {refusal}.")
    try:
        return _conclude(findings, notes)
    except Unusable as refusal:
        raise UsageError(f"reduce took some rows and then refused others: {refusal}.") from refusal.__cause__


def _validate(reduce: object, dtype: object, lengths: Iterable[int]) -> list[int]:
    if not callable(reduce):
        raise UsageError(f"reduce must be a function from (rows, n) to (rows,), not {type(reduce).__name__}.")
    format = formats.get(dtype)
    if not (format.is_float and format.signed and format.bits == 8 * format.itemsize):
        raise UsageError(f"probe needs a signed float dtype of 8, 16, 32 or 64 bits, not {format}.")
    sizes = list(lengths) if isinstance(lengths, Iterable) else []
    if not sizes or not all(isinstance(size, int) and size >= 3 for size in sizes):
        raise UsageError(f"lengths must be a list of integers of at least 3, not {lengths!r}.")
    return sorted(set(sizes))


def _single_row(longest: _Probed) -> list[_Probed]:
    """With too few rows to share out, a kernel may cut the row, and keep the parts in its output dtype."""
    rig = longest.rig.one_row_at_a_time()
    bits, witness = width.narrowest(rig, width.split_triples(rig.length), longest.bits)
    return [] if witness is None else [_Probed(rig, bits, witness, order.measure(rig, bits))]


def _conclude(findings: list[_Probed], notes: list[str]) -> Arithmetic:
    measured = [found for found in findings if found.witness is not None] or findings
    narrowest = [found for found in measured if found.bits == min(other.bits for other in measured)]
    shortest, longest = narrowest[0], narrowest[-1]
    bits, witness = shortest.bits, shortest.witness

    with_run = next((found for found in narrowest if found.order.run and found.witness), None)
    if with_run is not None:
        rig, run = with_run.rig, with_run.order.run
        if (own := rig.bits(Triple(*run[:3]))) > bits:
            notes.append(
                f"The first running sum has {own} bits; {bits} are kept elsewhere, as in a tail or a merge."
            )
        elif modes.compensated(rig, bits, run):
            notes.append("The sum is compensated: terms too small to count singly still add up.")

    flushes = [kinds for found in findings if (kinds := modes.flushed(found.rig)) is not None]
    flushed = sorted(set().union(*flushes))
    if flushed:
        notes.append(f"Subnormal {' and '.join(flushed)} become zero.")
    elif not flushes:
        notes.append(f"Even the smallest normal values of {shortest.rig.format} are lost.")
    return Arithmetic(
        dtype=shortest.rig.format.name,
        accumulator=width.name(shortest.rig, bits, witness),
        precision=bits,
        at_least=witness is None,
        rounding=None if witness is None else modes.rounding(shortest.rig, bits, witness),
        lanes=longest.order.lanes,
        blocks=longest.order.blocks,
        flushes_subnormals=bool(flushed) if flushes else None,
        measurements=tuple(found.measurement() for found in findings),
        notes=tuple(notes),
    )
