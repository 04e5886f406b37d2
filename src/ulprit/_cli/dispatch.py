"""The `ulprit` command.

Each module in `commands` is one subcommand: its docstring is the help, `configure(parser)` adds its
options, and `run(options)` gives the exit status. They import heavy modules only inside `run`.
"""

import argparse
import importlib
import importlib.metadata
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence

from ulprit._cli import commands
from ulprit._errors import UsageError
from ulprit._results.verdict import EXIT_MISUSE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ulprit",
        description="Is this numerical difference rounding or a bug, and which bug?",
        epilog="Exit status: 0 rounding, 1 bug, 2 misuse or unreadable input, 3 inconclusive.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ulprit"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(
            found.name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(_run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(options._run(options))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, OSError) as error:
        print(f"ulprit: {error}", file=sys.stderr)
    except Exception:
        # Python's own status for a crash is 1, which here would claim a bug in the user's kernel.
        traceback.print_exc()
    return EXIT_MISUSE
