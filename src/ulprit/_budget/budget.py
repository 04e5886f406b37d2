"""`Budget`: takes a kernel's outputs, and reaches a verdict."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ulprit._budget import blindness, estimate, findings, storage
from ulprit._budget.allowance import Allowance, Measure, as_bits
from ulprit._budget.expected import Expected, MismatchError, pair_outputs
from ulprit._error_model.program import Program, as_written
from ulprit._results import text
from ulprit._results.report import Output, Report
from ulprit._results.verdict import Verdict, worst
from ulprit._tape.nodes import UnfollowableError
from ulprit._values import arrays as _arrays
from ulprit._values.arrays import Array
from ulprit._values.calls import arrays_of, as_call

# An error this many times its allowance is beyond what 16 runs can have misjudged, unless a decision flips.
_GROSS = 16.0
_FLOAT64 = "Float64 cannot be the truth for a float64 kernel. Check the kernel in a narrower dtype."


class Judgement(NamedTuple):
    """A report, with what diagnosis needs. The lists have one item for each numeric output."""

    report: Report
    gots: list[Array]
    allowances: list[Allowance]


def _verdict(verdict: Verdict, summary: str) -> Judgement:
    return Judgement(Report(verdict=verdict, summary=summary), [], [])


class Budget:
    """How far an honest kernel can be from each element of the exact answer. Made by `ulprit.budget`."""

    _program: Program | None
    _expected: list[Expected]
    _obstacle: str | None
    _stages: list[list[Allowance]]
    _later_stages: Iterator[list[Allowance]]
    _gradients: int | None = None
    """The seed of the cotangents, if gradients are judged."""

    @classmethod
    def _derive(cls, program: Program) -> "Budget":
        self = cls()
        self._program, self._obstacle, self._stages = program, program.obstacle, []
        self._expected = [Expected.of(result.name, result.path, result.value) for result in program.results]
        if self._obstacle is None:
            self._later_stages = estimate.stages(program)
            try:
                # Done now, so that judging is one pass over the output.
                _ = self._own_run, self._blind_spots
            except UnfollowableError as error:
                self._obstacle = str(error)
        return self

    def judge(self, output: Any, *, args: Any = None, kwargs: Any = None) -> Report:
        """Judge an output that was computed elsewhere. It raises for no verdict: look at `Report.ok`.

        If the reference changes arguments in place, pass `args` and `kwargs` as the kernel left them.
        """
        given = args is not None or kwargs is not None
        return self._judge(output, arrays_of(as_call(args or (), kwargs)) if given else {}).report

    def __repr__(self) -> str:
        return f"<Budget for {', '.join(item.name for item in self._expected)}>"

    @property
    def _numeric(self) -> list[Expected]:
        return [item for item in self._expected if item.dtype is not None]

    def _stage(self, number: int) -> list[Allowance] | None:
        if number == len(self._stages) and (stage := next(self._later_stages, None)) is not None:
            self._stages.append(stage)
        return self._stages[number] if number < len(self._stages) else None

    def _settle(self, gots: list[Array]) -> tuple[list[Allowance], list[Measure]]:
        """Measure against ever better estimates, until the outcome is certain."""
        number, smooth = 0, self._program is not None and not self._program.jumps
        while (stage := self._stage(number)) is not None:
            allowances, measures = stage, [a.measure(got) for a, got in zip(stage, gots, strict=True)]
            failed = [
                m
                for a, m in zip(stage, measures, strict=True)
                if not (a.admits(m) or a.format.name == "float64")
            ]
            if not failed or (number and smooth and all(m.worst > _GROSS for m in failed)):
                break
            number += 1
        return allowances, measures

    @cached_property
    def _own_run(self) -> list[tuple[Verdict, int]]:
        """How the reference's own run fares: a verdict and the count outside, for each output."""
        assert self._program is not None
        owns = [_arrays.as_array(r.value) for r in self._program.results if r.source is not None]
        pairs = zip(*self._settle(owns), strict=True)
        return [(Verdict.ROUNDING if a.admits(m) else Verdict.BUG, m.outside) for a, m in pairs]

    @cached_property
    def _blind_spots(self) -> list[str | None]:
        program, allowances = self._program, self._stages[0]
        assert program is not None
        return blindness.blind_spots(allowances, lambda: blindness.zero_on_any_input(program, allowances))

    @property
    def _own_run_fails(self) -> bool:
        return any(verdict == Verdict.BUG for verdict, _ in self._own_run)

    @cached_property
    def _hidden_work(self) -> str | None:
        return self._program.hidden_work() if self._program is not None else None

    def _judge(self, output: Any, arguments: dict[str, Any], pictures: bool = True) -> Judgement:
        absent = [item.name for item in self._expected if item.path is None and item.name not in arguments]
        try:
            values = pair_outputs(self._expected, output)
            values += [arguments.get(item.name) for item in self._expected if item.path is None]
            taken = [
                item.take(v)
                for item, v in zip(self._expected, values, strict=True)
                if item.name not in absent
            ]
        except MismatchError as error:
            return _verdict(Verdict.BUG, str(error))
        if absent:
            changed = f"the reference changes {' and '.join(absent)} in place"
            return _verdict(Verdict.INCONCLUSIVE, f"{changed}: pass args= as the kernel left them")
        gots = [got for got in taken if got is not None]
        if self._obstacle is None and not gots:
            return _verdict(Verdict.INCONCLUSIVE, "the reference gives no numbers and changes no argument")
        try:
            if self._obstacle is None:
                return self._conclude(gots, pictures)
        except UnfollowableError as error:
            self._obstacle = str(error)
        return _verdict(Verdict.INCONCLUSIVE, f"the reference {self._obstacle}")

    def _conclude(self, gots: list[Array], pictures: bool) -> Judgement:
        if self._own_run_fails and self._hidden_work is not None:
            raise UnfollowableError(self._hidden_work)
        allowances, measures = self._settle(gots)
        outputs, notes = [], []
        for index, (item, allowance, got, measure) in enumerate(
            zip(self._numeric, allowances, gots, measures, strict=True)
        ):
            if allowance.format.name == "float64":
                verdict, shape = Verdict.INCONCLUSIVE, item.shape
                outputs.append(
                    Output(
                        name=item.name,
                        dtype=item.dtype or "",
                        shape=shape,
                        verdict=verdict,
                        reasons=(_FLOAT64,),
                    )
                )
                continue
            output = findings.describe(item, allowance, got, measure, pictures)
            own, own_outside = self._own_run[index]
            output = dataclasses.replace(output, reference_verdict=own, reference_outside=own_outside)
            passed = output.verdict == Verdict.ROUNDING
            doubt = self._blind_spots[index] if passed else self._excuse(index, allowance, got, measure)
            if doubt is not None:
                output = dataclasses.replace(
                    output, verdict=Verdict.INCONCLUSIVE, reasons=(doubt, *output.reasons)
                )
            if allowance.unbounded and doubt is None:
                notes.append(
                    f"Nothing bounds {allowance.unbounded:,} elements of "
                    f"{item.name}, so they were not judged."
                )
            outputs.append(output)
        if self._program is not None and self._program.opaque:
            notes.append(
                f"The budget of {', '.join(self._program.opaque)} is an estimate: it has no rule of its own."
            )
        verdict = worst(output.verdict for output in outputs)
        words = {Verdict.ROUNDING: "within", Verdict.BUG: "outside"}
        named = ", ".join(text.title(output) for output in outputs if output.verdict == verdict)
        summary = f"{words[verdict]} the budget in {named}" if verdict in words else f"cannot judge {named}"
        return Judgement(
            Report(verdict=verdict, summary=summary, outputs=tuple(outputs), notes=tuple(notes)),
            gots,
            allowances,
        )

    def _excuse(self, index: int, allowance: Allowance, got: Array, measure: Measure) -> str | None:
        """Why an output that is outside the budget may still be honest, or None."""
        if self._program is None:
            return None
        if self._hidden_work is not None:
            raise UnfollowableError(self._hidden_work)
        # Only the standard errors are in doubt, not the output's own rounding.
        if (
            self._program.opaque
            and measure.worst < _GROSS
            and not allowance.widened(_GROSS).measure(got).outside
        ):
            return f"It is outside a budget that is only an estimate for {', '.join(self._program.opaque)}."
        if self._own_run[index][0] == Verdict.ROUNDING:
            return None
        honest = as_bits(estimate.flat(self._program.replay(as_written)[index], allowance.format))
        if allowance.admits(allowance.measure(honest)):
            return None
        excused = allowance.detail(honest)[0] > 1
        if ((allowance.detail(got)[0] > 1) & ~excused).sum() > excused.sum():
            return None
        return (
            "The reference, rounded just as its own dtypes allow, is as far off on these inputs: an "
            "intermediate overflows, underflows or cancels. Widen it there (.float()) to hold the kernel "
            "to the exact answer."
        )

    def _export(self) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
        """The finished budget as named arrays and JSON data. `_obstacle` must be None."""
        while self._stage(len(self._stages)) is not None:
            pass
        return storage.export(self._expected, self._stages[-1], self._own_run, self._blind_spots)

    @classmethod
    def _restore(cls, arrays: dict[str, NDArray[Any]], data: dict[str, Any]) -> "Budget":
        self = cls()
        self._program, self._obstacle, self._later_stages = None, None, iter(())
        self._expected, allowances, self._own_run, self._blind_spots = storage.restore(arrays, data)
        self._stages = [allowances]
        return self
