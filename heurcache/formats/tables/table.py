"""A table in columns. Each distinct cell is held and read once, so millions of rows stay small."""

import logging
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
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION, JSON_NULL, Rows, read_rows

MAX_ROWS = 20_000_000
MAX_CELLS = 200_000_000

_ROWS_AT_ONCE = 512  # Few enough to be freed before the garbage collector walks them.
_FORMULA_GUARD = re.compile(r"'+[=+@-]")
_CLUSTER = re.compile(r"[1248],[1248]")
_REMEDY = "Save the table with decimal points and without thousands separators."

Indexes = NDArray[np.intp]

_log = logging.getLogger(__name__)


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
        self.line_numbers = np.concatenate(lines)
        self.columns = {
            name: Column(name, [cell.strip() for cell in book], np.concatenate(part))
            for name, book, part in zip(rows.names, books, parts, strict=True)
        }
        self.units, self._separator = rows.units, rows.separator
        self._doubted: set[str] = set()
        self._shown: list[str] | None = None
        self._check_format()

    def __len__(self) -> int:
        return len(self.line_numbers)

    def keep_rows(self, rows: NDArray[np.bool_]) -> None:
        """Drop the other rows. Their cells stay in `Column.cells`, unused."""
        self.line_numbers = self.line_numbers[rows]
        self.columns = {n: one._replace(codes=one.codes[rows]) for n, one in self.columns.items()}

    def cell_error(self, column: Column, code: int, what: str) -> InvalidInput:
        """Return an error about a cell, naming the first line that holds it."""
        rows = np.flatnonzero(column.codes == code)
        line = f", line {self.line_numbers[rows[0]]}" if len(rows) else ""
        return InvalidInput(
            f"{self.label}{line}: {column.name} is {brief(column.cells[code])}, {what}"
        )

    def decimal_mark(self, column: Column) -> str:
        """Tell the mark from the column's own cells, or else from the table's, or its separator."""
        if self._separator is None:
            return "."
        own = numbers.decimal_marks(column.cells)
        doubtful = (
            code
            for code, cell in enumerate(column.cells)
            if numbers.reads_both_ways(numbers.split_unit(cell)[0])
        )
        if len(own) == 1 or (code := next(doubtful, None)) is None:
            return [*own, "."][0]
        marks = own or self._marks()
        written = "," if "," in column.cells[code] else "."
        if not marks and self._separator != ";" and any("," in cell for cell in column.cells):
            raise self.cell_error(
                column,
                code,
                f"and no cell tells whether a comma marks decimals or thousands. {_REMEDY}",
            )
        mark = marks[0] if marks else "," if any("," in cell for cell in column.cells) else "."
        # Where commas separate the cells, they are not the decimal mark unless a cell shows it.
        if len(marks) > 1 or (not marks and self._separator != ","):
            how = "decimals" if mark == written else "thousands"
            self.warn_once(
                column, code, f"which may mean decimals or thousands: took {how}. {_REMEDY}"
            )
        return mark

    def values(self, column: Column) -> list[Value]:
        """Return what each of `column.cells` holds."""
        values = [self._plain(cell) for cell in column.cells]
        filled = [code for code, value in enumerate(values) if meaning(value) is not None]
        texts = [column.cells[code] for code in filled]
        is_csv = self._separator is not None
        if is_csv and all(map(_might_be_number, texts)) and not self._is_lists(column):
            mark = self.decimal_mark(column)
            read = [numbers.number(text, mark) for text in texts]
            # Beside times such as 0.5, a cell such as 2,1 is a pair and no fraction.
            if None not in read and not (mark == "," and self._marks()[:1] == ["."]):
                for code, number in zip(filled, read, strict=True):
                    values[code] = number
        if filled and all(is_number(values[code]) for code in filled):
            return [value if is_number(value) else None for value in values]
        return values

    def _is_lists(self, column: Column) -> bool:
        """Say whether a column's commas part the sizes of a tile, and say so if it is in doubt."""
        commas = [code for code, cell in enumerate(column.cells) if "," in cell]
        cells = [column.cells[code] for code in commas]
        is_cluster = self._separator == "," and cells and all(map(_CLUSTER.fullmatch, cells))
        if not (is_cluster or numbers.are_tiles(cells)):
            return False
        if is_cluster or all(numbers.number(cell, ".") is not None for cell in cells):
            what = "taken for a tile's sizes. If it is one number, write it with no comma."
            self.warn_once(column, commas[0], what)
        return True

    def warn_once(self, column: Column, code: int, what: str) -> None:
        """Warn of how a cell was read, once for each column."""
        if column.name not in self._doubted:
            self._doubted.add(column.name)
            _log.warning("%s", self.cell_error(column, code, what))

    def mappings(self) -> Iterator[dict[str, Value]]:
        """Give each row's values by column name."""
        columns = (map(self.values(one).__getitem__, one.codes) for one in self.columns.values())
        return (dict(zip(self.columns, row, strict=True)) for row in zip(*columns, strict=True))

    def _plain(self, cell: str) -> Value:
        if self._separator is None:
            return None if cell == JSON_NULL else plain(cell)
        # Undo the apostrophe that keeps a spreadsheet from taking text for a formula.
        return plain(cell[1:] if _FORMULA_GUARD.match(cell) else cell)

    def _marks(self) -> list[str]:
        """Return the decimal marks that the table's cells show, the likelier first."""
        if self._shown is None:
            columns = (one for one in self.columns.values() if not numbers.are_tiles(one.cells))
            marks = {mark for one in columns for mark in numbers.decimal_marks(one.cells)}
            self._shown = sorted(marks, reverse=self._separator != ";")
        return self._shown

    def _check_format(self) -> None:
        column = self.columns.get(FORMAT_COLUMN)
        for code, cell in enumerate(column.cells if column else ()):
            if column and plain(cell) not in (None, FORMAT_VERSION):
                what = f"and this heurcache reads up to {FORMAT_VERSION}. Upgrade heurcache."
                raise self.cell_error(column, code, what)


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
