"""The `ulprit` command.

Each module in `commands` is one subcommand: its docstring is the help, `configure(parser)` adds its
options, and `run(options)` gives the exit status. They import heavy modules only inside `run`.
"""

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from ulprit._cli import commands, output
from ulprit._errors import UsageError
from ulprit._results.text import printable
from ulprit._results.verdict import EXIT_MISUSE

# As shells report a process that the signal ended.
_EXIT_INTERRUPTED = 128 + signal.SIGINT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ulprit",
        description="Is this numerical difference rounding or a bug, and which bug?",
        epilog="Exit status: 0 rounding, 1 bug, 2 misuse or unreadable input, 3 inconclusive, "
        f"{_EXIT_INTERRUPTED} interrupted.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ulprit"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name.replace("_", "-"), help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(_run=module.run)
    return parser


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    try:
        return _parser().parse_args(argv)
    # argparse reports only a ValueError or a TypeError from an option's conversion.
    except OverflowError:
        raise UsageError("A number among the options is too large.") from None


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> int:
        options = _options(argv)
        return int(options._run(options))

    return guarded(run)


def guarded(run: Callable[[], int]) -> int:
    """Turns whatever stops a command into a message and an exit status."""
    try:
        return run()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, OSError) as error:
        output.complain(str(error))
    except KeyboardInterrupt:
        output.complain("interrupted.")
        return _EXIT_INTERRUPTED
    except MemoryError:
        output.complain("out of memory.")
    except Exception:
        # Python's own status for a crash is 1, which here would claim a bug in the user's kernel.
        output.complain(f"stopped by an exception.\n{traceback.format_exc().rstrip()}")
    return EXIT_MISUSE
