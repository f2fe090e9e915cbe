"""Finding a table's separator, header and row of units among its titles and comments."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import is_number, meaning, plain
from heurcache.formats.tables.units import is_unit

MAX_COLUMNS = 1024

_SEPARATORS = ",\t;|"
_MAX_COLUMNS_LISTED = 60
_MAX_NAME_CHARS_LISTED = 80


class Header(NamedTuple):
    """A table's header.

    Attributes:
        separator: The character between the cells.
        line_number: The line that holds the names, counting from 1.
        names: The columns' names. An unnamed column has an empty one.
        units: The row of units under the names. It is empty if the table has no such row.
        first_rows: The first few rows of data.
    """

    separator: str
    line_number: int
    names: list[str]
    units: list[str]
    first_rows: list[list[str]]


class _Score(NamedTuple):
    """How much a line looks like the header. Scores compare field by field, and higher wins."""

    wanted_names: int
    is_full_width: bool
    name_count: int
    is_above_data: bool
    earliness: int


def normalise_name(name: str) -> str:
    """Return a column's name in a form that ignores letter case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_numeral(cell: str) -> bool:
    """Say whether a cell is a simple number, with either decimal mark."""
    return is_number(plain(cell.replace(",", ".")))


def is_row_of_units(row: Sequence[str]) -> bool:
    """Say whether a row holds a unit and no number."""
    return any(map(is_unit, row)) and not any(map(is_numeral, row))


def find_header(lines: list[str], source: str, wanted: Sequence[str]) -> Header:
    """Find the header among a file's first lines. Raises `InvalidInput` if there is none.

    Every line is tried with every separator. The header is the line with the most `wanted` names,
    and `_Score` lists what breaks a tie. `source` names the file in errors.
    """
    wanted_names = set(map(normalise_name, wanted))
    candidates: list[tuple[_Score, Header]] = []
    for separator in _SEPARATORS:
        # A table of one column has no separator at all, so the comma is always tried.
        if separator == "," or any(separator in line for line in lines):
            candidates += _candidate_headers(lines, separator, wanted_names)
    if not candidates:
        raise InvalidInput(f"{source}: none of its first {len(lines)} lines names the columns")
    _, header = max(candidates, key=lambda candidate: candidate[0])
    if len(header.names) > MAX_COLUMNS:
        raise InvalidInput(f"{source}: it has more than {MAX_COLUMNS} columns")

    rows = [row for row in header.first_rows if any(row) and not row[0].startswith("# ")]
    if _starts_with_units(rows):
        return header._replace(units=rows[0], first_rows=rows[1:])
    return header._replace(first_rows=rows)


def _candidate_headers(
    lines: list[str], separator: str, wanted_names: set[str]
) -> Iterator[tuple[_Score, Header]]:
    """Yield each line that could be the header if cells are split at `separator`."""
    rows = [_split(line, separator) for line in lines]
    width_counts = Counter(len(row) for row in rows if any(row))
    usual_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    line_above_data = _line_above_data(lines, rows, separator)
    for line_number, row in enumerate(rows, 1):
        # Some programs, such as NumPy, write the header as a comment.
        is_comment = bool(row) and row[0].startswith("#")
        cells = [row[0].lstrip("# ") or "#", *row[1:]] if is_comment else row
        names = [cell for cell in cells if cell]
        if not names:
            continue
        wanted_count = len(wanted_names.intersection(map(normalise_name, names)))
        has_numbers = any(is_number(plain(name)) for name in names)
        is_excel_hint = names[0].lower().startswith("sep=")
        if (wanted_count or not has_numbers) and not is_excel_hint:
            score = _Score(
                wanted_names=wanted_count,
                is_full_width=len(row) >= usual_width,
                name_count=min(len(names), usual_width),
                is_above_data=line_number == line_above_data,
                # A comment is less likely to be the header, so it counts as one line later.
                earliness=-(line_number + 1) if is_comment else -line_number,
            )
            yield score, Header(separator, line_number, cells, [], rows[line_number:])
        # With no names to look for, a row of text among the data could pass for the header.
        is_data = has_numbers and len(names) > max(2, usual_width / 2) and not is_comment
        if is_data and line_number > line_above_data and not wanted_names:
            return


def _starts_with_units(rows: list[list[str]]) -> bool:
    """Say whether the first row is one of units, of which at least one stands above a number."""
    if not rows or not is_row_of_units(rows[0]):
        return False
    return any(
        is_unit(top) and is_numeral(cell)
        for row in rows[1:]
        for top, cell in zip(rows[0], row, strict=False)
    )


def _line_above_data(lines: list[str], rows: list[list[str]], separator: str) -> int:
    """Return the number of the line of names just above the first numbers, or 0 if in doubt.

    That line is the header only if all the lines before it are titles. A title that contains the
    separator splits just as a header does. But if the first row of data is all text, then that row
    is the one above the numbers, and the real header comes before it.
    """
    indexes = [
        index
        for index, row in enumerate(rows)
        if any(row) and not row[0].startswith("#") and not (len(row) > 1 and is_row_of_units(row))
    ]
    for position, (index, next_index) in enumerate(pairwise(indexes)):
        names, first_row = rows[index], rows[next_index]
        if len(names) != len(first_row) or any(map(is_numeral, names)):
            continue
        above_numbers = [
            name for name, cell in zip(names, first_row, strict=True) if is_numeral(cell)
        ]
        if not above_numbers:
            continue

        # Each column of numbers needs a name of its own, except for an unnamed index column.
        distinct_names = {name for name in above_numbers if meaning(plain(name)) is not None}
        names_needed = len(above_numbers) if names[0] else len(above_numbers) - 1
        if len(distinct_names) < max(1, names_needed):
            return 0

        rivals = [
            rows[earlier]
            for earlier in indexes[:position]
            if _could_be_header_too(earlier, index, lines, rows, separator)
        ]
        if not rivals:
            return index + 1
        # A single rival is a title if this line names enough numeric columns, and differs from it.
        is_clearly_header = (
            len(rivals) == 1
            and len(distinct_names) >= min(2, len(names))
            and list(map(normalise_name, rivals[0])) != list(map(normalise_name, names))
        )
        return index + 1 if is_clearly_header else 0
    return 0


def _could_be_header_too(
    earlier: int, later: int, lines: list[str], rows: list[list[str]], separator: str
) -> bool:
    """Say whether an earlier line has the shape of a header as much as a later line has.

    A title usually gives itself away: it has another width, empty cells, a blank line after it, or
    a space after its comma where the table has none.
    """
    spaced_separator = separator + " "
    return (
        len(rows[earlier]) == len(rows[later])
        and all(rows[earlier][1:])
        and any(rows[earlier + 1])
        and (spaced_separator not in lines[earlier] or spaced_separator in lines[later])
    )


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def find_column(name: str, names: Sequence[str], source: str) -> int | None:
    """Return a column's index, by its exact name or else by its normalised name.

    The result is `None` if there is no such column. Raises `InvalidInput` if there are several.
    """
    matches = [index for index, other in enumerate(names) if other == name]
    if not matches:
        normalised = normalise_name(name)
        matches = [
            index for index, other in enumerate(names) if normalise_name(other) == normalised
        ]
    if len(matches) > 1:
        raise InvalidInput(f"{source}: {len(matches)} columns are named {brief(name)}")
    return matches[0] if matches else None


def missing_column_error(name: str, names: Sequence[str], source: str) -> InvalidInput:
    """Return the error for a column that a table lacks. It lists the columns that the table has."""
    listed = [other[:_MAX_NAME_CHARS_LISTED] for other in names if other]
    if len(listed) > _MAX_COLUMNS_LISTED:
        listed[_MAX_COLUMNS_LISTED:] = ["..."]
    return InvalidInput(f"{source}: no column {brief(name)}. Its columns are: {', '.join(listed)}")
