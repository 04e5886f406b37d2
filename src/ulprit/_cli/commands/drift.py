"""Run a script under two interpreters or settings, and say whether its numbers changed beyond rounding.

With more than two interpreters, in order, it bisects to the first that changes. The script's own arguments
follow `--`.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ulprit import _contract
from ulprit._cli import output, targets
from ulprit._cli.commands.record import add_max_size
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS

if TYPE_CHECKING:
    from ulprit._drift.results import Drift


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def add_contract(parser: argparse.ArgumentParser, when: str = "") -> None:
    about = f"{when}a ulprit.Contract that says what an op may do"
    parser.add_argument("--contract", metavar="FILE.py:NAME", help=about)


def contract_of(options: argparse.Namespace) -> _contract.Contract:
    with targets.printing_to_stderr():
        return _contract.resolve(targets.load(options.contract) if options.contract else None)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="SCRIPT")
    # With nargs="*", argparse takes an empty list beside the script and refuses what follows options.
    add("args", metavar="ARGS", nargs="+", default=[], help="passed to the script; optional").required = False
    add(
        "--python",
        action="append",
        default=[],
        help="an interpreter or its environment's folder, once for each run; it needs PyTorch but not ulprit "
        "(default: this one)",
    )
    for side, which in (("a", "the first run"), ("b", "the other runs")):
        about = f"an environment variable for {which}; may be repeated"
        add(f"--env-{side}", metavar="NAME=VALUE", type=_variable, action="append", default=[], help=about)
    add("--keep", metavar="FOLDER", type=Path, help="keep the recordings there, as 0.run, 1.run and so on")
    add_max_size(parser)
    add_contract(parser)
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write a self-contained page")


def show(result: "Drift", options: argparse.Namespace) -> int:
    if options.html:
        _write_page(result, options.html)
    output.show(result, options.json)
    return EXIT_STATUS[result.verdict]


def _write_page(result: "Drift", path: Path) -> None:
    from ulprit import _html

    header = ("Op", "Line", "Verdict", "Kind", "Cause", "Times", "Inherited", "Added", "Nearer")
    rows = [
        (
            *(op.op, op.location, op.verdict, op.kind, op.cause, f"{op.count:,}"),
            *(None if size is None else f"{size:.2g}" for size in (op.inherited, op.added)),
            op.nearer and op.nearer.upper(),
        )
        for op in result.ops
    ]
    settings = [(name, *values) for name, values in result.environment.items()]
    tables = [
        _html.Table("Ops that differ", header, rows),
        _html.Table("Environment", ("", "A", "B"), settings),
    ]
    details = [_html.Listing(op.title, "\n".join(op.lines())) for op in result.ops]
    blocks: list[str | _html.Table | _html.Listing] = list(result.remarks())
    blocks += [table for table in tables if table.rows]
    blocks += details
    _html.write_page(path, result.verdict, result.summary, blocks)


def run(options: argparse.Namespace) -> int:
    from ulprit._drift import comparison, interpreters, runs

    comparison.require_torch("Comparing runs")
    if not Path(options.script).is_file():
        raise UsageError(f"There is no script {options.script}.")
    if len(options.python) == 1 and not (options.env_a or options.env_b):
        raise UsageError("Give --python once for each run, or --env-a or --env-b to vary a setting.")
    contract = contract_of(options)
    pythons = [interpreters.find(python) for python in options.python] or [sys.executable]
    setups = [
        interpreters.Setup(python, dict(options.env_b if index else options.env_a))
        for index, python in enumerate(pythons if len(pythons) > 1 else pythons * 2)
    ]
    with contextlib.ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ulprit-")))
        paths = [folder / f"{index}.run" for index in range(len(setups))]
        output.guard_page(options.html, options.script, *options.args, *paths)
        for path in paths:
            runs.make_way(path)
        result = interpreters.search(
            setups,
            lambda i: interpreters.record(
                setups[i], options.script, options.args, options.max_size, paths[i]
            ),
            contract,
        )
    return show(result, options)
