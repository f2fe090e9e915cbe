"""Printing, and the exit statuses.

Text may come from the user's files, so all of it goes through `printable`, which escapes control
characters, and none of it is read as markup.
"""

import json
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from heurcache._runtime.text import aligned, printable

if TYPE_CHECKING:  # Printing should not have to import the file formats.
    from heurcache.formats.base import Dataset

CHECK_FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130  # As a shell reports Ctrl-C.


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


def report_datasets(datasets: Sequence["Dataset"]) -> None:
    """Say on standard error what was read. The datasets of one file share a summary."""
    for summary in dict.fromkeys(dataset.summary for dataset in datasets if dataset.summary):
        complain(summary)


@contextmanager
def showing_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Provide a function `progress(done, total)` for the duration of the block.

    On a terminal it draws a bar. Anywhere else it prints a line after each tenth of the work.
    """
    if not sys.stderr.isatty():
        tenths_shown = -1

        def log(done: int, total: int) -> None:
            nonlocal tenths_shown
            if (tenths := 10 * done // total) > tenths_shown:
                tenths_shown = tenths
                complain(f"{title}: {10 * tenths}%")

        yield log
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(escape(printable(title)), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
