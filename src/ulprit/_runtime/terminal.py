"""Progress on a terminal, and silence anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from ulprit._results.text import printable

# Work that ends within so many seconds needs no bar, which would only flicker.
_PATIENCE = 1.0
_shown: list[str] = []


@contextlib.contextmanager
def _bar(label: str, total: float | None, done: float) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    _shown.append(label)
    try:
        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(printable(label)), total=total)
            bar.advance(task, done)
            yield lambda amount: bar.advance(task, amount)
    finally:
        _shown.remove(label)


@contextlib.contextmanager
def progress(label: str, total: float | None, patient: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error by its argument.

    A `patient` bar appears only once the work has taken a while, and not beside another.
    """
    if sys.stderr is None or not sys.stderr.isatty() or (patient and _shown):
        yield lambda _: None
        return
    with contextlib.ExitStack() as stack:
        shown = None if patient else stack.enter_context(_bar(label, total, 0))
        start, done = time.monotonic(), 0.0

        def advance(amount: float) -> None:
            nonlocal shown, done
            if shown is None and time.monotonic() - start > _PATIENCE:
                shown = stack.enter_context(_bar(label, total, done))
            done += amount
            if shown is not None:
                shown(amount)

        yield advance
