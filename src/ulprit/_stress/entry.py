"""`stress`: search for the input that breaks a kernel."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ulprit._budget.running import report_of_death
from ulprit._check import Standard, require_callable, require_seed
from ulprit._contract import Contract
from ulprit._errors import DeviceDiedError, UsageError
from ulprit._results.report import Report, deliver
from ulprit._runtime import terminal
from ulprit._stress import conclusion, plan, regression
from ulprit._stress.bench import Bench
from ulprit._stress.explaining import Explainer
from ulprit._stress.generator import Generator, Range
from ulprit._stress.search import Explorer
from ulprit._stress.trial import Trial


def _require_limits(trials: object, seconds: object, diagnose: object) -> None:
    if type(trials) is not int or trials < 1:
        raise UsageError(f"trials must be a whole number from 1 up, not {trials!r}.")
    number = isinstance(seconds, (int, float)) and not isinstance(seconds, bool) and seconds > 0
    if seconds is not None and not number:
        raise UsageError(f"seconds must be a positive number or None, not {seconds!r}.")
    if not isinstance(diagnose, bool):
        raise UsageError(f"diagnose is True or False, not {diagnose!r}.")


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
    """Vary every argument, its size and its layout, and judge each input as `check` does, until one fails.

    `inputs(dtype, **sizes)` gives ordinary arguments; its keyword arguments with integer defaults are the
    sizes. `domain` bounds the values, of all float arguments or by position. `without` leaves out families
    of inputs, and `also` adds those that are off by default. `trials` and `seconds` bound the search. A
    failure is shrunk and diagnosed, and with `write_test` written as a test file with its inputs beside it.
    """
    __tracebackhide__ = True
    require_callable(kernel=kernel, reference=reference, inputs=inputs)
    require_seed(seed)
    _require_limits(trials, seconds, diagnose)
    deadline = time.monotonic() + (seconds or math.inf)
    families, path = plan.chosen(without, also), regression.target(write_test)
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
    # An error on the generator's own input is the user's to see, so this run is not guarded.
    bench = Bench(kernel, standard, generator, standard.program(call))
    explorer = Explorer(bench, families, trials)
    try:
        with terminal.progress("stress", None) as advance:
            failures = explorer.failures(deadline, advance)
            failure = next(failures, None)
            found = (
                None if failure is None else Explainer(bench, explorer, diagnose).explain(failure, failures)
            )
    except DeviceDiedError as error:
        search = dataclasses.replace(conclusion.search_of(explorer), failing_input=str(bench.latest))
        return deliver(dataclasses.replace(report_of_death(error), search=search), raise_exception)
    if found is None:
        limit = f"{trials} trials" if explorer.stopped_by == "trials" else f"{seconds or 0:g} seconds"
        return deliver(conclusion.without_failure(explorer, limit), raise_exception)
    source, written = regression.reproducer(bench, found, path)
    search = dataclasses.replace(
        conclusion.search_of(explorer),
        failing_input=str(found.small.trial),
        cliff=found.cliff,
        reproducer=source,
    )
    notes = (*found.report.notes, *conclusion.refusal_notes(explorer), *written)
    return deliver(dataclasses.replace(found.report, notes=notes, search=search), raise_exception)
