"""Run an unchanged script, and name the lines where its PyTorch ops lose their numbers.

The options below may come before or after the script. Any other argument, and all that follows `--`, goes to
the script. With --json, what the script prints goes to standard error.
"""

import argparse
import contextlib
import importlib.util
import signal
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from ulprit._cli import output, targets
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_STATUS

if TYPE_CHECKING:
    from ulprit._audit.results import AuditResult


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="FILE", type=Path, help="also write a self-contained page")
    add(
        "--modules",
        metavar="NAME",
        action="append",
        help="only these modules; * is a wildcard; may be repeated",
    )
    add("--ops", metavar="NAME", action="append", help="only these ops; * is a wildcard; may be repeated")
    add("--every", metavar="N", type=int, default=1, help="hold only every Nth call at a line to its budget")
    add("--ranges-only", action="store_true", help="check ranges alone, and list each module's headroom")
    add("--contract", metavar="FILE.py:NAME", help="a ulprit.Contract that widens what an op may do")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS ...] [options]"
    _add_options(parser)
    # One argument for both, because argparse drops a `--` that follows a plain positional.
    parser.add_argument("command", metavar="SCRIPT [ARGS ...]", nargs=argparse.REMAINDER)


def _split(options: argparse.Namespace) -> list[str]:
    """The script and its arguments. The options that follow the script are moved into `options`."""
    words = options.command[options.command[:1] == ["--"] :]
    if not words:
        raise UsageError("Name the script to audit: ulprit audit script.py")
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="ulprit audit", add_help=False, allow_abbrev=False)
    _add_options(parser)
    return [words[0], *parser.parse_known_args(words[1:end], options)[1], *words[end + 1 :]]


def _write_page(result: "AuditResult", path: Path) -> None:
    from ulprit import _html
    from ulprit._audit.results import HEADROOM_HEADER, headroom_cells

    findings = [
        (
            f.cause,
            f.op,
            f.dtype,
            f.location,
            f.module,
            "backward" if f.backward else "forward",
            f"{f.count:,}",
        )
        for f in result.findings
    ]
    unjudged = [(u.op, f"{u.count:,}", u.location, u.module, u.reason) for u in result.unjudged]
    blocks: list[_html.Table | _html.Listing] = [
        _html.Table("Findings", ("Cause", "Op", "Dtype", "Line", "Module", "Pass", "Calls"), findings),
        *(_html.Listing(f.title, "\n".join(f._lines())) for f in result.findings),
        _html.Table("Not judged", ("Op", "Calls", "First at", "Module", "Why"), unjudged),
        _html.Table("Headroom", HEADROOM_HEADER, [headroom_cells(row) for row in result.headroom]),
    ]
    shown = [block for block in blocks if not isinstance(block, _html.Table) or block.rows]
    _html.write_page(path, result.verdict, result.summary, [*result.notes, *shown])


def run(options: argparse.Namespace) -> int:
    from ulprit._runtime import scripts

    script, *args = _split(options)
    output.guard_page(options.html, script, *args)
    # The script may change the working folder.
    page = options.html and options.html.absolute()
    if importlib.util.find_spec("torch") is None:
        raise UsageError("An audit needs PyTorch: install ulprit with its [torch] extra.")
    from ulprit import _audit
    from ulprit._audit.results import ScriptEnd

    with targets.printing_to_stderr() if options.json else contextlib.nullcontext():
        audit = _audit.audit(
            modules=options.modules,
            ops=options.ops,
            every=options.every,
            ranges_only=options.ranges_only,
            contract=targets.load(options.contract) if options.contract else None,
        )
        try:
            outcome = scripts.run(script, args, audit)
            outcome.print_error()
            raised = traceback.format_exception_only(outcome.error) if outcome.error is not None else []
            ended = ScriptEnd(status=outcome.status, error="".join(raised).strip() or None)
        except KeyboardInterrupt:
            # Stopping a long run by hand should not lose what it found.
            ended = ScriptEnd(status=128 + signal.SIGINT, error="KeyboardInterrupt")
    result = audit._result(ended)
    output.show(result, options.json)
    if page:
        _write_page(result, page)
    return EXIT_STATUS[result.verdict]
