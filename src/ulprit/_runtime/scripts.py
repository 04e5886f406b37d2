"""Running a user's script as `python script.py args` would, inside this process."""

import builtins
import contextlib
import dataclasses
import importlib.machinery
import os
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path

from ulprit._errors import UsageError


@dataclasses.dataclass(frozen=True)
class ScriptOutcome:
    status: int  # what the interpreter would have exited with
    error: Exception | None = None  # what the script raised; its traceback starts in the script

    def print_error(self) -> None:
        if self.error is not None:
            traceback.print_exception(self.error)


def run(
    script: str | os.PathLike[str], args: Sequence[str], around: contextlib.AbstractContextManager[object]
) -> ScriptOutcome:
    """Runs the script as `__main__` inside `around`, which sees no exception but an interrupt."""
    path = os.path.abspath(script)
    try:
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"Cannot read the script {script}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{script} is not a Python script: {error}.") from None
    with _as_main(path, [os.fspath(script), *args]) as namespace, around:
        try:
            exec(code, namespace)
        except SystemExit as stop:
            return ScriptOutcome(_status(stop.code))
        except Exception as error:
            inner = error.__traceback__.tb_next if error.__traceback__ else None
            return ScriptOutcome(1, error.with_traceback(inner))
    return ScriptOutcome(0)


def _status(code: object) -> int:
    if code is None or isinstance(code, int):
        return int(code or 0)
    print(code, file=sys.stderr)
    return 1


@contextlib.contextmanager
def _as_main(path: str, argv: list[str]) -> Iterator[dict[str, object]]:
    """Gives the script its module, arguments and import path, and afterwards takes back what it changed."""
    # A real module, because pickle and multiprocessing look classes up in sys.modules["__main__"].
    module = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    main, outer_argv, outer_path, folder = sys.modules["__main__"], sys.argv, sys.path[:], os.getcwd()
    streams = sys.stdout, sys.stderr
    sys.modules["__main__"], sys.argv = module, argv
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        yield vars(module)
    finally:
        sys.modules["__main__"], sys.argv, sys.path[:] = main, outer_argv, outer_path
        sys.stdout, sys.stderr = streams
        os.chdir(folder)
