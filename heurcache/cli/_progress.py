"""Showing how far a long job has come, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from heurcache.cli._output import complain
from heurcache.text import printable


@contextmanager
def showing_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Give `progress(done, total)`. It draws a bar on a terminal, and elsewhere logs each tenth."""
    if not sys.stderr.isatty():
        shown = -1

        def log(done: int, total: int) -> None:
            nonlocal shown
            if (tenths := 10 * done // total) > shown:
                shown = tenths
                complain(f"{title}: {10 * tenths}%")

        yield log
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(escape(printable(title)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
