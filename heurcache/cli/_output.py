"""Printing. All text goes through `printable`, and none of it is read as markup."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence

from heurcache.text import printable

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
    cells = [[printable(one).replace("\n", " ") for one in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())
