"""A table in memory, stored by columns, and the values that its cells stand for.

Each distinct cell of a column is stored and parsed once, so millions of rows take little memory.
"""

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
from heurcache.formats.tables.json_lines import JSON_NULL
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION, Rows, read_rows

MAX_ROWS = 20_000_000
MAX_CELLS = 200_000_000

_ROWS_PER_CHUNK = 512  # Few enough that a chunk is freed before the garbage collector walks it.
_ESCAPED_FORMULA = re.compile(r"'+[=+@-]")
_CLUSTER_SHAPE = re.compile(r"[1248],[1248]")  # The shape of a cluster of thread blocks.
_NUMBER_REMEDY = "Save the table with decimal points and without thousands separators."

Indexes = NDArray[np.intp]

_log = logging.getLogger(__name__)


class Column(NamedTuple):
    """A column as its distinct cells and a code for each row: row `i` holds `cells[codes[i]]`."""

    name: str
    cells: list[str]
    codes: NDArray[np.int32]


class Table:
    """Some or all of one file's columns.

    Attributes:
        label: What to call the table in a message.
        columns: The columns, by the names that they were asked for.
        line_numbers: Each row's line in the file.
        units: Each column's entry in the row of units, if the table has such a row.
    """

    def __init__(self, name: str, rows: Rows) -> None:
        """Read all of `rows`. Raises `InvalidInput`."""
        self.label = name
        self.line_numbers, self.columns = _encode_columns(rows, name)
        self.units = rows.units
        self._separator = rows.separator
        self._warned_columns: set[str] = set()
        self._cached_marks: list[str] | None = None
        self._check_format_version()

    def __len__(self) -> int:
        return len(self.line_numbers)

    def keep_rows(self, is_kept: NDArray[np.bool_]) -> None:
        """Drop the other rows. Their cells stay in `Column.cells`, though no row uses them."""
        self.line_numbers = self.line_numbers[is_kept]
        self.columns = {
            name: column._replace(codes=column.codes[is_kept])
            for name, column in self.columns.items()
        }

    def mappings(self) -> Iterator[dict[str, Value]]:
        """Return each row's values by column name."""
        values_by_column = [
            map(self.values(column).__getitem__, column.codes) for column in self.columns.values()
        ]
        rows = zip(*values_by_column, strict=True)
        return (dict(zip(self.columns, row, strict=True)) for row in rows)

    def values(self, column: Column) -> list[Value]:
        """Return the value of each of `column.cells`.

        Decimal commas and grouped thousands are read as numbers only if the whole column is
        numeric. In a numeric column, text such as "n/a" becomes `None`.
        """
        values = [self._plain_value(cell) for cell in column.cells]
        filled = [code for code, value in enumerate(values) if meaning(value) is not None]
        if self._separator is not None:
            parsed = self._parse_as_numbers(column, [column.cells[code] for code in filled])
            if parsed is not None:
                for code, number in zip(filled, parsed, strict=True):
                    values[code] = number
        if filled and all(is_number(values[code]) for code in filled):
            return [value if is_number(value) else None for value in values]
        return values

    def decimal_mark(self, column: Column) -> str:
        """Return a column's decimal mark, which is "." or ",".

        The column's own cells decide if they can, then the other columns' cells, and last the
        table's separator. An uncertain choice gets a warning. If nothing at all tells what a comma
        means, `InvalidInput` is raised.
        """
        if self._separator is None:
            return "."
        own_marks = numbers.decimal_marks(column.cells)
        if len(own_marks) == 1:
            return own_marks[0]
        ambiguous = _first_ambiguous_cell(column)
        if ambiguous is None:
            return own_marks[0] if own_marks else "."

        marks = own_marks or self._marks_in_table()
        if marks:
            mark, is_certain = marks[0], len(marks) == 1
        elif not any("," in cell for cell in column.cells):
            # Where commas separate the cells, they are not the decimal mark unless a cell shows it.
            mark, is_certain = ".", self._separator == ","
        elif self._separator == ";":  # Spreadsheets use semicolons where the comma marks decimals.
            mark, is_certain = ",", False
        else:
            raise self.cell_error(
                column,
                ambiguous,
                f"and no cell tells whether a comma marks decimals or thousands. {_NUMBER_REMEDY}",
            )
        if not is_certain:
            mark_in_cell = "," if "," in column.cells[ambiguous] else "."
            choice = "decimals" if mark == mark_in_cell else "thousands"
            complaint = f"which may mean decimals or thousands: took {choice}. {_NUMBER_REMEDY}"
            self.warn_once(column, ambiguous, complaint)
        return mark

    def cell_error(self, column: Column, code: int, complaint: str) -> InvalidInput:
        """Return an error that quotes a cell, names its first line, and ends with `complaint`."""
        rows = np.flatnonzero(column.codes == code)
        location = f"{self.label}, line {self.line_numbers[rows[0]]}" if len(rows) else self.label
        cell = brief(column.cells[code])
        return InvalidInput(f"{location}: {column.name} is {cell}, {complaint}")

    def warn_once(self, column: Column, code: int, complaint: str) -> None:
        """Warn about how a cell was read, unless its column has already had a warning."""
        if column.name not in self._warned_columns:
            self._warned_columns.add(column.name)
            _log.warning("%s", self.cell_error(column, code, complaint))

    def _plain_value(self, cell: str) -> Value:
        if self._separator is None:
            return None if cell == JSON_NULL else plain(cell)
        # Remove the apostrophe that keeps a spreadsheet from taking the text for a formula.
        return plain(cell[1:] if _ESCAPED_FORMULA.match(cell) else cell)

    def _parse_as_numbers(self, column: Column, cells: list[str]) -> Sequence[Value] | None:
        """Return these cells of a column as numbers, or `None` unless every one is a number."""
        if not all(map(numbers.could_be_number, cells)) or self._holds_tiles(column):
            return None
        mark = self.decimal_mark(column)
        parsed = [numbers.parse_number(cell, mark) for cell in cells]
        if None in parsed:
            return None
        # In a table whose times look like 0.5, a cell such as 2,1 is a pair and not a fraction.
        if mark == "," and self._marks_in_table()[:1] == ["."]:
            return None
        return parsed

    def _holds_tiles(self, column: Column) -> bool:
        """Say whether a column's commas separate a tile's sizes. Warn if that is uncertain."""
        codes = [code for code, cell in enumerate(column.cells) if "," in cell]
        cells = [column.cells[code] for code in codes]
        if not cells:
            return False
        are_clusters = self._separator == "," and all(map(_CLUSTER_SHAPE.fullmatch, cells))
        if not (are_clusters or numbers.are_tiles(cells)):
            return False
        if are_clusters or all(numbers.parse_number(cell, ".") is not None for cell in cells):
            complaint = "taken for a tile's sizes. If it is one number, write it with no comma."
            self.warn_once(column, codes[0], complaint)
        return True

    def _marks_in_table(self) -> list[str]:
        """Return the decimal marks that any of the table's cells show, the likelier one first."""
        if self._cached_marks is None:
            seen = set()
            for column in self.columns.values():
                if not numbers.are_tiles(column.cells):
                    seen.update(numbers.decimal_marks(column.cells))
            by_likelihood = (",", ".") if self._separator == ";" else (".", ",")
            self._cached_marks = [mark for mark in by_likelihood if mark in seen]
        return self._cached_marks

    def _check_format_version(self) -> None:
        column = self.columns.get(FORMAT_COLUMN)
        if column is None:
            return
        for code, cell in enumerate(column.cells):
            if plain(cell) not in (None, FORMAT_VERSION):
                complaint = f"and this heurcache reads up to {FORMAT_VERSION}. Upgrade heurcache."
                raise self.cell_error(column, code, complaint)


def read_table(path: StrPath, wanted: Sequence[str] | None, optional: Sequence[str] = ()) -> Table:
    """Read the columns `wanted` and `optional`, or all the columns if `wanted` is `None`.

    An optional column that the file lacks has empty cells. Raises `InvalidInput`.
    """
    with open_text(path) as stream:
        rows = read_rows(stream, label(path), wanted, [FORMAT_COLUMN, *optional])
        return Table(label(path), rows)


def read_mappings(path: StrPath) -> list[dict[str, Any]]:
    """Return each row of a table by column name, with numbers and booleans parsed.

    An empty cell is `None`. Raises `InvalidInput`, which names the line if one is at fault.
    """
    return list(read_table(path, None).mappings())


def _encode_columns(rows: Rows, source: str) -> tuple[NDArray[np.int64], dict[str, Column]]:
    """Read all the rows. Return their line numbers, and their cells as columns."""
    # Looking up a cell that is new to its column gives that cell the next free code.
    code_by_cell: list[dict[str, int]] = [defaultdict(count().__next__) for _ in rows.names]
    code_chunks: list[list[NDArray[np.int32]]] = [[] for _ in rows.names]
    line_number_chunks: list[NDArray[np.int64]] = []
    max_rows = min(MAX_ROWS, MAX_CELLS // max(1, len(rows.names)))
    row_count = 0
    while chunk := list(islice(rows.cells, _ROWS_PER_CHUNK)):
        row_count += len(chunk)
        if row_count > max_rows:
            raise InvalidInput(f"{source}: it has more than {max_rows} rows")
        line_numbers, cells_by_row = zip(*chunk, strict=True)
        line_number_chunks.append(np.array(line_numbers, np.int64))
        for index, cells in enumerate(zip(*cells_by_row, strict=True)):
            codes = map(code_by_cell[index].__getitem__, cells)
            code_chunks[index].append(np.fromiter(codes, np.int32, len(chunk)))
    if row_count == 0:
        raise InvalidInput(f"{source}: it has a header but no rows")

    columns = {}
    for name, distinct_cells, chunks in zip(rows.names, code_by_cell, code_chunks, strict=True):
        stripped_cells = [cell.strip() for cell in distinct_cells]
        columns[name] = Column(name, stripped_cells, np.concatenate(chunks))
    return np.concatenate(line_number_chunks), columns


def _first_ambiguous_cell(column: Column) -> int | None:
    """Return the code of the first cell whose value depends on the decimal mark, if any does."""
    for code, cell in enumerate(column.cells):
        text, _ = numbers.split_unit(cell)
        if numbers.is_ambiguous(text):
            return code
    return None
