"""Printing. All text goes through `printable`, and none of it is read as markup."""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from heurcache._runtime.text import aligned, printable

CHECK_FAILED = 1
BAD_INPUT = 2


def say(text: object = "") -> None:
    """Print a result, on standard output."""
    print(printable(text))


def complain(text: object) -> None:
    """Print an error, warning or note, on standard error."""
    print(printable(text), file=sys.stderr)


def say_json(document: object) -> None:
    """Print one line of strict JSON."""
    print(json.dumps(document, allow_nan=False))


def say_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> None:
    """Print aligned columns; those named in `right` align right.

    No cell is cut or wrapped, whatever the terminal's width: people copy kernel names from here.
    """
    print(aligned(header, rows, right=right))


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
