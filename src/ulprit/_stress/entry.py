"""`stress`: search for the input that breaks a kernel."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ulprit._check import Standard, require_callable, require_seed
from ulprit._contract import Contract
from ulprit._errors import UsageError
from ulprit._results.report import Report, Search, deliver
from ulprit._results.verdict import Verdict
from ulprit._runtime import terminal
from ulprit._stress import regression
from ulprit._stress.bench import Bench
from ulprit._stress.plan import FAMILIES
from ulprit._stress.search import Explorer
from ulprit._stress.trial import Generator, Range, Trial


def _families(option: str, given: Iterable[str] | None) -> frozenset[str]:
    names = frozenset([given] if isinstance(given, str) else given or ())
    if unknown := sorted(map(repr, names - set(FAMILIES))):
        raise UsageError(
            f"{option} names no family: {', '.join(unknown)}. The families are {', '.join(FAMILIES)}."
        )
    return names


def _search(explorer: Explorer, seed: int) -> Search:
    covered = [f"{family} ({count})" for family, count in explorer.judged.items() if family != "every-value"]
    covered += [f"{count:,} values of {name}" for name, count in explorer.listed.items()]
    return Search(
        seed=seed, judged=explorer.judged.total(), covered=tuple(covered), skipped=tuple(explorer.skipped)
    )


def _without_failure(explorer: Explorer, seed: int) -> Report:
    search = _search(explorer, seed)
    notes = (f"The search stopped at its limit of {explorer.cut_short}.",) * bool(explorer.cut_short)
    if explorer.last_pass is None:
        why = f"On the generator's own input: {explorer.skipped[0][1].rstrip('.')}."
        return Report(
            verdict=Verdict.INCONCLUSIVE,
            summary="no input could be judged",
            notes=(why, *notes),
            search=search,
        )
    notes = (f"These figures are from the input {explorer.last_pass.trial}.", *notes)
    report = explorer.last_pass.report
    summary = f"within the budget on all {search.judged} inputs that could be judged"
    return dataclasses.replace(report, summary=summary, notes=report.notes + notes, search=search)


def stress(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Callable[..., Sequence[Any]],
    *,
    dtype: Any,
    contract: Contract | None = None,
    seed: int = 0,
    gradients: bool = False,
    domain: Range | dict[int, Range] | None = None,
    without: Iterable[str] = (),
    also: Iterable[str] = (),
    trials: int = 400,
    seconds: float | None = None,
    overwrites: Iterable[str | int] = (),
    check_dtype: bool = True,
    resolution: float | None = None,
    diagnose: bool = True,
    write_test: str | os.PathLike[str] | None = None,
    raise_exception: bool = True,
) -> Report:
    """Vary values, sizes and layouts, and judge each input as `check` does, until one fails.

    `inputs(dtype, **sizes)` gives ordinary arguments; its keyword arguments with integer defaults are the
    sizes. `domain` bounds the float values, of all arguments or by position. `without` leaves out families
    of inputs, and `trials` bounds their number. A failure is shrunk and diagnosed, and with `write_test`
    written as a test file with its inputs beside it.
    """
    __tracebackhide__ = True
    require_callable(kernel=kernel, reference=reference, inputs=inputs)
    require_seed(seed)
    if not isinstance(trials, int) or trials < 1:
        raise UsageError(f"trials must be a whole number from 1 up, not {trials!r}.")
    if seconds is not None and not (isinstance(seconds, (int, float)) and seconds > 0):
        raise UsageError(f"seconds must be a positive number or None, not {seconds!r}.")
    left_out, path = _families("without", without) - _families("also", also), regression.target(write_test)
    generator = Generator(inputs, dtype, seed, domain)
    call = generator.make(Trial(generator.defaults))
    standard = Standard.of(
        reference,
        call,
        kernel=kernel,
        contract=contract,
        seed=seed,
        gradients=gradients,
        overwrites=overwrites,
        check_dtype=check_dtype,
        resolution=resolution,
    )
    bench, contract = Bench(kernel, standard, generator), standard.contract
    # An error on the generator's own input is the user's to see, so this run is not guarded.
    program = bench.program(call)
    explorer = Explorer(bench, program, left_out, 1 if program.obstacle else trials, seconds, diagnose)
    with terminal.progress("stress", explorer.expected_trials) as advance:
        failures = explorer.failures(advance)
        failure = next(failures, None)
        if failure is None:
            explorer.cut_short = None if program.obstacle else explorer.cut_short
            return deliver(_without_failure(explorer, seed), raise_exception)
        report, small, cliff = explorer.explain(failure, failures)
    test = regression.Regression(kernel, reference, small.call, contract, seed, gradients)
    source, notes = test.inline(), report.notes
    if path is not None:
        path = regression.unused(path)
        source = test.write(path)
        notes += (f"Wrote a regression test to {path}" + ("." if test.complete else "; fill in its `...`."),)
    search = dataclasses.replace(
        _search(explorer, seed), failing_input=str(small.trial), cliff=cliff, reproducer=source
    )
    return deliver(dataclasses.replace(report, notes=notes, search=search), raise_exception)
