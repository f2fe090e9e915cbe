"""Splitting a CSV, TSV or JSON Lines file into column names and rows of text."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple, TextIO

from heurcache._runtime.sharing import FrozenDict
from heurcache.errors import InvalidInput
from heurcache.formats.tables.delimited import read_delimited_rows
from heurcache.formats.tables.header import find_column, find_header, missing_column_error
from heurcache.formats.tables.json_lines import is_blank_or_comment, read_json_rows

MAX_LINE_CHARS = 2**20

# The tables that heurcache writes have this column, with the version. Other tables need none.
FORMAT_COLUMN = "table_format"
FORMAT_VERSION = 1

_LINES_SEARCHED_FOR_HEADER = 100
_ZIP_MAGIC = "PK\x03\x04"  # Excel's and LibreOffice's own formats are ZIP archives.
_JSON_ARRAY_START = re.compile(r"\[\s*(\{|$)")

_log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """A table's rows as text, which are read as they are iterated over.

    Attributes:
        names: The names of the columns, as they were asked for.
        cells: For each row, its line number and a cell for each of `names`.
        separator: The character between the cells, or `None` for JSON Lines.
        units: Each column's entry in a row of units under the header, by the column's name.
    """

    names: list[str]
    cells: Iterator[tuple[int, Sequence[str]]]
    separator: str | None = None
    units: Mapping[str, str] = FrozenDict()


def read_rows(
    stream: TextIO, source: str, wanted: Sequence[str] | None, optional: Sequence[str] = ()
) -> Rows:
    """Read the columns `wanted` and then the columns `optional`, or all if `wanted` is `None`.

    An optional column that the file lacks has empty cells. `source` names the file in messages.
    Raises `InvalidInput`, as iterating over the rows may too.
    """
    later_lines = _read_lines(stream, source)
    first_lines = list(islice(later_lines, _LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip() for line in first_lines):
        raise InvalidInput(f"{source}: it is empty")
    start = next((line.strip() for line in first_lines if not is_blank_or_comment(line)), "")
    if "\0" in first_lines[0] or start.startswith(_ZIP_MAGIC):
        raise InvalidInput(f"{source}: it is not a text file. Save it as CSV, TSV or JSON Lines.")
    if _JSON_ARRAY_START.match(start):
        raise InvalidInput(
            f"{source}: it is a JSON array. Save it as JSON Lines, with one object on each line."
        )
    if start.startswith("{"):
        return Rows(*read_json_rows(chain(first_lines, later_lines), source, wanted, optional))

    header = find_header(first_lines, source, wanted or ())
    names = [name for name in header.names if name] if wanted is None else [*wanted, *optional]
    indexes = [find_column(name, header.names, source) for name in names]
    for name, index in zip(wanted or (), indexes, strict=False):
        if index is None:
            raise missing_column_error(name, header.names, source)
    units = {
        name: header.units[index] if index is not None and index < len(header.units) else ""
        for name, index in zip(names, indexes, strict=True)
    }
    body: Iterable[str] = chain(first_lines[header.line_number :], later_lines)
    if header.names[0] == FORMAT_COLUMN:
        body = _without_torn_line(body, header.line_number + 1, source)
    return Rows(names, read_delimited_rows(body, header, indexes, source), header.separator, units)


def _read_lines(stream: TextIO, source: str) -> Iterator[str]:
    line_number = 0
    while line := stream.readline(MAX_LINE_CHARS):
        line_number += 1
        if len(line) == MAX_LINE_CHARS:
            raise InvalidInput(
                f"{source}, line {line_number}: longer than {MAX_LINE_CHARS} characters"
            )
        # Files that were joined with `cat` have a byte order mark where each of them starts.
        yield line.removeprefix("\N{BYTE ORDER MARK}")


def _without_torn_line(lines: Iterable[str], first_line_number: int, source: str) -> Iterator[str]:
    """Drop a last line that has no line end, from a table that heurcache wrote.

    heurcache ends every line, so that line was cut short, and its time of 1 may have been 125.5.
    """
    for line_number, line in enumerate(lines, first_line_number):
        if line.endswith("\n"):
            yield line
        elif line.strip():
            _log.warning(
                "%s, line %d: skipped the last row, which has no line end", source, line_number
            )
