"""Showing users' text without letting it act on a terminal."""

import math
import re
import reprlib
import unicodedata  # noqa: F401 - `re` would import it late, where a fork could catch it half-way.
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 160
_brief.maxlong = 40


def printable(text: object) -> str:
    """Return `text` with control characters, other than line breaks, spelt as escapes."""
    return "".join(c if c in "\n\xa0" or c.isprintable() else repr(c)[1:-1] for c in str(text))


def brief(value: object) -> str:
    """Return a `repr` of `value` that is short enough for an error message."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a very large number"


def some_of(names: Sequence[str], most: int = 3) -> str:
    """List the first few names, and count the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    """Return `1 row` or `2,000 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mebibytes(size_bytes: int | None) -> str:
    """Spell a size, rounded up so that only nothing shows as 0."""
    if not size_bytes:
        return "-" if size_bytes is None else "0"
    return f"{math.ceil(10 * size_bytes / 2**20) / 10:,} MiB"


def aligned(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> str:
    """Return a table's lines, with printable cells. The columns named in `right` align right."""
    cells = [[printable(one).replace("\n", " ") for one in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


class _Pattern:
    def __init__(self, text: str, flags: int) -> None:
        self.pattern, self._flags = text, flags

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(re.compile(self.pattern, self._flags), name))
        return value


def pattern(text: str, flags: int = 0) -> re.Pattern[str]:
    """Like `re.compile`, but on first use: compiling them all costs as much as a model's load."""
    return cast(re.Pattern[str], _Pattern(text, flags))
