"""A table in columns. Each distinct cell is held and read once, so millions of rows stay small."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from heurcache._runtime.files import StrPath, label, open_text
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value, is_number, meaning, plain
from heurcache.formats.tables import numbers
from heurcache.formats.tables.rows import JSON_NULL, Rows, read_rows

MAX_ROWS = 20_000_000
MAX_CELLS = 200_000_000

# Tables that heurcache writes itself have this column. Others need none.
FORMAT_COLUMN = "table_format"
FORMAT_VERSION = 1

_ROWS_AT_ONCE = 512  # Few enough to be freed before the garbage collector walks them.
_FORMULA_GUARD = re.compile(r"'+[=+@-]")

Indexes = NDArray[np.intp]


class Column(NamedTuple):
    """Row i holds `cells[codes[i]]`."""

    name: str
    cells: list[str]
    codes: NDArray[np.int32]


class Table:
    """Some or all of one file's columns, by the names that they were asked for."""

    def __init__(self, name: str, rows: Rows) -> None:
        self.label = name
        books: list[dict[str, int]] = [defaultdict(count().__next__) for _ in rows.names]
        parts: list[list[NDArray[np.int32]]] = [[] for _ in rows.names]
        lines: list[NDArray[np.int64]] = []
        most = min(MAX_ROWS, MAX_CELLS // max(1, len(rows.names)))
        while chunk := list(islice(rows.cells, _ROWS_AT_ONCE)):
            if len(lines) * _ROWS_AT_ONCE + len(chunk) > most:
                raise InvalidInput(f"{self.label}: it has more than {most} rows")
            numbered, cells = zip(*chunk, strict=True)
            lines.append(np.array(numbered, np.int64))
            for book, part, column in zip(books, parts, zip(*cells, strict=True), strict=True):
                part.append(np.fromiter(map(book.__getitem__, column), np.int32, len(chunk)))
        if not lines:
            raise InvalidInput(f"{self.label}: it has names for its columns, but no rows")
        self.lines = np.concatenate(lines)
        self.columns = {
            name: Column(name, [cell.strip() for cell in book], np.concatenate(part))
            for name, book, part in zip(rows.names, books, parts, strict=True)
        }
        self._separator = rows.separator
        self._check_format()

    def __len__(self) -> int:
        return len(self.lines)

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Drop the other rows. Their cells stay in `Column.cells`, unused."""
        self.lines = self.lines[rows]
        self.columns = {n: one._replace(codes=one.codes[rows]) for n, one in self.columns.items()}

    def fault(self, column: Column, code: int, what: str) -> InvalidInput:
        """Return an error about a cell, naming the first line that holds it."""
        rows = np.flatnonzero(column.codes == code)
        line = f", line {self.lines[rows[0]]}" if len(rows) else ""
        return InvalidInput(
            f"{self.label}{line}: {column.name} is {brief(column.cells[code])}, {what}"
        )

    def decimal_mark(self, column: Column) -> str:
        """Tell the mark from the column's own cells, or else from the table's, or its separator."""
        if self._separator is None:
            return "."
        mark = numbers.decimal_mark(column.cells)
        doubtful = (
            code
            for code, cell in enumerate(column.cells)
            if numbers.reads_both_ways(numbers.split_unit(cell)[0])
        )
        if mark is not None or (code := next(doubtful, None)) is None:
            return mark or "."
        mark = self._common_mark()
        if mark is None and any("," in cell for cell in column.cells):
            if self._separator == ";":
                return ","
            raise self.fault(
                column,
                code,
                "and no cell tells whether a comma marks decimals or thousands. "
                "Save the table with decimal points and without thousands separators.",
            )
        return mark or "."

    def values(self, column: Column) -> list[Value]:
        """Return what each of `column.cells` holds."""
        values = [self._plain(cell) for cell in column.cells]
        filled = [code for code, value in enumerate(values) if meaning(value) is not None]
        texts = [column.cells[code] for code in filled]
        if self._separator is not None and all(map(_might_be_number, texts)):
            mark = self.decimal_mark(column)
            read = [numbers.number(text, mark) for text in texts]
            # Beside times such as 0.5, a cell such as 2,1 is a pair and no fraction.
            is_list = mark == "," and self._common_mark() == "."
            if None not in read and not is_list:
                for code, number in zip(filled, read, strict=True):
                    values[code] = number
        if filled and all(is_number(values[code]) for code in filled):
            return [value if is_number(value) else None for value in values]
        return values

    def mappings(self) -> Iterator[dict[str, Value]]:
        """Give each row's values by column name."""
        columns = (map(self.values(one).__getitem__, one.codes) for one in self.columns.values())
        return (dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True))

    def _plain(self, cell: str) -> Value:
        if self._separator is None:
            return None if cell == JSON_NULL else plain(cell)
        # Undo the apostrophe that keeps a spreadsheet from taking text for a formula.
        return plain(cell[1:] if _FORMULA_GUARD.match(cell) else cell)

    def _common_mark(self) -> str | None:
        marks = {numbers.decimal_mark(other.cells) for other in self.columns.values()}
        likeliest = ",." if self._separator == ";" else ".,"
        return next((mark for mark in likeliest if mark in marks), None)

    def _check_format(self) -> None:
        column = self.columns.get(FORMAT_COLUMN)
        for code, cell in enumerate(column.cells if column else ()):
            if column and plain(cell) not in (None, FORMAT_VERSION):
                what = f"and this heurcache reads up to {FORMAT_VERSION}. Upgrade heurcache."
                raise self.fault(column, code, what)


def read_table(path: StrPath, wanted: Sequence[str] | None, optional: Sequence[str] = ()) -> Table:
    """Read the columns `wanted` and those of `optional` that there are; or else all columns."""
    with open_text(path) as stream:
        return Table(
            label(path), read_rows(stream, label(path), wanted, [FORMAT_COLUMN, *optional])
        )


def read_mappings(path: StrPath) -> list[dict[str, Any]]:
    """Return each row of a table by column name, with numbers and booleans as such.

    An empty cell is `None`. Raises `InvalidInput`, naming the line where one is at fault.
    """
    return list(read_table(path, None).mappings())


def _might_be_number(text: str) -> bool:
    return any(numbers.number(text, mark) is not None for mark in ".,")
