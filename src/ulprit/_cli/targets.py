"""Users' functions, named on the command line as file.py:name or module:name."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ulprit._errors import UsageError


def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path = path.resolve()
    # Imported by the name that its neighbours use for it, so that it runs once and relative imports work.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    name = ".".join(parts)
    with contextlib.suppress(ValueError, ModuleNotFoundError):
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin == str(path):
            return importlib.import_module(name)
    # Its name is taken, or is not one that can be imported.
    name = f"_ulprit_target_{os.fsencode(path).hex()}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[name]


def load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target!r} must be written as file.py:name or package.module:name.")
    if source.endswith(".py"):
        module = _from_file(Path(source))
    elif all(part.isidentifier() for part in source.split(".")):
        sys.path.insert(0, os.getcwd())
        try:
            module = importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(f"There is no module {source}. For a file, write {source}.py:{name}.") from None
    else:
        raise UsageError(f"{source!r} is neither a .py file nor the name of a module.")
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(
            f"{source} has no {name}. It has: {', '.join(own[:20]) or 'no functions'}."
        ) from None


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keeps what users' code prints, from Python or from C, out of the result on standard output."""
    import ctypes

    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
