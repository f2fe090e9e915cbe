"""Formats text for messages and tables, so that users' text cannot control a terminal."""

import math
import re
import reprlib

# `re` would import this lazily, and a fork during that import would leave it half done.
import unicodedata  # noqa: F401
from collections.abc import Collection, Iterable, Sequence
from typing import Any, cast

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 160
_brief.maxlong = 40

# Python calls the line break and the no-break space unprintable, but both are harmless.
_KEPT_CHARACTERS = "\n\xa0"
_MEBIBYTE = 2**20


def printable(text: object) -> str:
    """Return `text` with control characters, other than line breaks, written as escapes."""
    return "".join(
        char if char in _KEPT_CHARACTERS or char.isprintable() else repr(char)[1:-1]
        for char in str(text)
    )


def brief(value: object) -> str:
    """Return a `repr` of `value` that is short enough for an error message."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a very large number"


def some_of(names: Sequence[str], max_names: int = 3) -> str:
    """Join the first `max_names` names with commas, and say how many more there are."""
    more = f" and {len(names) - max_names} more" if len(names) > max_names else ""
    return ", ".join(names[:max_names]) + more


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 row` or `2,000 rows`."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def mebibytes(size_bytes: int | None) -> str:
    """Format a size in MiB. It is rounded up, so that only a size of zero shows as 0."""
    if size_bytes is None:
        return "-"
    if size_bytes == 0:
        return "0"
    return f"{math.ceil(10 * size_bytes / _MEBIBYTE) / 10:,} MiB"


def aligned(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Collection[str] = ()
) -> str:
    """Format a table with aligned columns. The columns named in `right` are aligned right."""
    table = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        cells = [
            cell.rjust(width) if name in right else cell.ljust(width)
            for name, cell, width in zip(header, row, widths, strict=True)
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


class _LazyPattern:
    """Stands in for a compiled pattern, and compiles it when an attribute is first read."""

    def __init__(self, text: str, flags: int) -> None:
        self.pattern, self._flags = text, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, value)  # Later reads find the attribute and do not come here.
        return value


def pattern(text: str, flags: int = 0) -> re.Pattern[str]:
    """Work like `re.compile`, but put off compiling until the pattern is first used.

    Compiling all of the package's patterns at import would take as long as loading a model.
    """
    return cast(re.Pattern[str], _LazyPattern(text, flags))
