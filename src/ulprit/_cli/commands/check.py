"""Judge a kernel against its PyTorch reference.

Each function is named as file.py:name or package.module:name.
"""

import argparse
import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulprit._cli import output, targets
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS, loosest, worst

if TYPE_CHECKING:
    from ulprit._cli.supervision import Journal
    from ulprit._results.report import Report
    from ulprit._values.calls import Call

_STRESS_OPTIONS = ("domain", "without", "also", "trials", "seconds", "write_test")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernel", metavar="FILE.py:KERNEL")
    add("--reference", required=True, metavar="FILE.py:NAME", help="plain PyTorch code for the same op")
    add("--inputs", required=True, metavar="FILE.py:NAME", help="inputs(dtype, **sizes) gives the arguments")
    add("--stress", action="store_true", help="search values, sizes and layouts for a failing input")
    add(
        "--dtype",
        nargs="+",
        action="extend",
        help="one or more dtypes (default: the generator's own default, else float16, bfloat16 and float32)",
    )
    add("--contract", metavar="FILE.py:NAME", help="a ulprit.Contract that widens what the kernel may do")
    add("--strict", action="store_true", help="count only the errors of the reference as written as rounding")
    add("--working-dtype", metavar="DTYPE", help="the format in which the kernel keeps its values")
    add(
        "--overwrites",
        nargs="+",
        action="extend",
        default=[],
        metavar="ARGUMENT",
        help="arguments, by name or position, that either side may use as scratch",
    )
    add("--no-check-dtype", dest="check_dtype", action="store_false", help="allow outputs of another dtype")
    add(
        "--resolution",
        type=float,
        metavar="R",
        help="a pass that could miss this relative error is inconclusive",
    )
    add("--no-diagnose", dest="diagnose", action="store_false", help="report a bug sooner, without its cause")
    add("--gradients", action="store_true", help="also judge the gradients")
    add("--seed", type=int, default=0, help="the seed of the inputs and of the budget (default: 0)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write the worst report as a self-contained page")
    add = parser.add_argument_group("options of --stress").add_argument
    add("--domain", nargs=2, type=float, metavar=("LOW", "HIGH"), help="the range of every float argument")
    add("--without", nargs="+", action="extend", metavar="FAMILY", help="families of inputs to leave out")
    add("--also", nargs="+", action="extend", metavar="FAMILY", help="families that are off by default")
    add("--seconds", type=float, help="the longest time to search, for each dtype")
    add("--trials", type=int, metavar="N", help="the most inputs to try")
    add("--write-test", metavar="FILE.py", help="write a failure as a regression test")


def _stress_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in _STRESS_OPTIONS}
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not options.stress:
        raise UsageError(f"--{next(iter(given)).replace('_', '-')} needs --stress.")
    return given


def _function(target: str) -> Callable[..., Any]:
    found: Callable[..., Any] = targets.load(target)
    if not callable(found):
        raise UsageError(f"{target} is a {type(found).__name__}, not a function.")
    return found


def _dtypes(stated: list[str] | None, generator: Callable[..., Any], target: str) -> tuple[str, ...]:
    from ulprit._registry import settings, signatures

    default = None
    if (signature := signatures.of(generator)) is not None:
        try:
            signature.bind(None)
        except TypeError:
            raise UsageError(
                f"{target} takes {signature}, but is called with a dtype alone. Give each size a default:\n\n"
                f"    def {target.rpartition(':')[2]}(dtype, rows=8, n=512):"
            ) from None
        first = next(iter(signature.parameters.values())).default
        default = None if first is inspect.Parameter.empty or first is None else [first]
    return settings.dtype_names(
        [name for names in stated for name in names.split(",")] if stated else default
    )


def _shared_options(options: argparse.Namespace) -> dict[str, Any]:
    from ulprit import _contract

    contract = _contract.resolve(targets.load(options.contract) if options.contract else None)
    contract = dataclasses.replace(
        contract,
        strict=contract.strict or options.strict,
        working_dtype=contract.working_dtype if options.working_dtype is None else options.working_dtype,
    )
    scratch = [word for words in options.overwrites for word in words.split(",")]
    return {
        **{
            name: vars(options)[name]
            for name in ("seed", "gradients", "check_dtype", "resolution", "diagnose")
        },
        "contract": contract,
        "overwrites": [int(word) if word.removeprefix("-").isdecimal() else word for word in scratch],
        "raise_exception": False,
    }


def _judge(options: argparse.Namespace, journal: "Journal") -> None:
    import ulprit

    # Both before the user's files load, so that misuse and a missing PyTorch are named as such.
    search, check = _stress_options(options), ulprit.check

    from ulprit._calling import devices, invocation
    from ulprit._runtime.seeding import seeded
    from ulprit._values import arrays, calls

    def observe(call: "Call | None") -> None:
        arguments = journal.arguments if call is None else calls.in_words(call)
        journal.note(arguments=arguments, in_kernel=call is not None)

    kernel, reference, generator = map(_function, (options.kernel, options.reference, options.inputs))
    shared = _shared_options(options)
    for name in _dtypes(options.dtype, generator, options.inputs):
        dtype = arrays.torch_dtype(name)
        journal.note(dtype=name)
        with invocation.observed_by(observe):
            if options.stress:
                report = ulprit.stress(kernel, reference, generator, dtype=dtype, **shared, **search)
            else:
                with seeded(options.seed):
                    args = generator(dtype)
                report = check(kernel, reference, args, **shared)
        journal.note(reports=journal.reports | {name: report})
        if not report.ok and devices.any_dead():
            break


def _work(options: argparse.Namespace, journal: "Journal") -> int:
    try:
        with targets.printing_to_stderr():
            _judge(options, journal)
    except SystemExit as error:
        # Its status would be read as a verdict.
        journal.note_end(f"called sys.exit({error.code!r})")
    return _show(options, journal.reports)


def run(options: argparse.Namespace) -> int:
    from ulprit._cli import supervision

    if options.html and options.html.suffix == ".py":
        raise UsageError(f"--html would write a page to {options.html}, which is named as Python source.")
    output.guard_page(options.html)
    # A program that has loaded PyTorch, and calls the command, may have set up what the kernel needs.
    if sys.modules.get("torch"):
        return _work(options, supervision.Journal())
    journal = supervision.supervised(_work, options)
    return _show(options, journal.reports) if journal.status is None else journal.status


def _show(options: argparse.Namespace, reports: "dict[str, Report]") -> int:
    from ulprit._results import plain

    verdict = worst(report.verdict for report in reports.values())
    deciding = {dtype: report for dtype, report in reports.items() if report.verdict == verdict}
    level = loosest(report.level for report in deciding.values())
    dtype, report = next((dtype, report) for dtype, report in deciding.items() if report.level == level)
    if options.html:
        report.write_html(options.html)
    if options.json:
        each = {name: found.to_dict() for name, found in reports.items()}
        text = plain.to_json({**report.to_dict(), "dtype": dtype, "reports": each})
    elif len(reports) == 1:
        text = str(report)
    else:
        parts = [f"{name}: {found}" for name, found in reports.items()]
        text = "\n\n".join([*parts, f"{verdict}: {', '.join(deciding)}"])
    output.show(text, as_json=False)
    return EXIT_STATUS[verdict]
