"""Progress on a terminal, and silence anywhere else."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from ulprit._results.text import printable


@contextlib.contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances a bar on standard error by its argument."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(printable(label)), total=total)
        yield lambda amount: bar.advance(task, amount)
