"""Printing a command's result, and where its page may go."""

import os
import sys
from pathlib import Path
from typing import TextIO

from ulprit._errors import UsageError
from ulprit._results.text import printable


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1024)
    named = path.suffix.lower() in (".html", ".htm") and b"\0" not in start
    return named or not start or start.lower().startswith(b"<!doctype html")


def guard_page(page: Path | None, *inputs: str | Path) -> None:
    """Before the work starts: --html replaces nothing but an earlier page, and none of `inputs`."""
    if page is None:
        return
    target = Path(os.path.realpath(page))
    for path in inputs:
        if target == Path(os.path.realpath(path)):
            raise UsageError(f"--html would overwrite {path}, which this command uses.")
    if page.is_dir():
        raise UsageError(f"--html needs the name of a file, but {page} is a folder.")
    if target.is_file() and not _is_page(target):
        raise UsageError(f"--html would overwrite {page}, which is not a page. Choose another name.")
    if target.is_file() or not page.exists():
        folder = next(parent for parent in target.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"--html cannot write {page}: {folder} is not a folder that can be written.")


def _print(text: str, stream: TextIO) -> None:
    """Names from files may hold control characters, or letters that the console's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    text = "\n".join(line if line.isprintable() else printable(line) for line in text.split("\n"))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show(result: object, as_json: bool) -> None:
    from ulprit._results import plain

    _print(plain.to_json(result) if as_json else str(result), sys.stdout)


def complain(message: str) -> None:
    _print(f"ulprit: {message}", sys.stderr)
