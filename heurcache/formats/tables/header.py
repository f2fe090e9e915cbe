"""A table's separator, header and row of units, found among titles and comments."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from heurcache.errors import InvalidInput
from heurcache.families.table.values import is_number, meaning, plain
from heurcache.formats.tables.units import is_unit

MAX_COLUMNS = 1024

_SEPARATORS = ",\t;|"


class Header(NamedTuple):
    """`line` counts from 1. `units` is empty if there is no such row. `body` is the next rows."""

    separator: str
    line: int
    names: list[str]
    units: list[str]
    body: list[list[str]]


def simple(name: str) -> str:
    """Return a column's name, blind to case and spaces."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_numeral(cell: str) -> bool:
    return is_number(plain(cell.replace(",", ".")))


def is_row_of_units(row: Sequence[str]) -> bool:
    return any(map(is_unit, row)) and not any(map(is_numeral, row))


def find_header(head: list[str], where: str, wanted: Sequence[str]) -> Header:
    """It is the first line with most of the names wanted, and then with most names above data."""
    sought = set(map(simple, wanted))
    best: tuple[tuple[int, bool, int, bool, int], Header] | None = None
    for separator in _SEPARATORS:
        if separator != "," and not any(separator in line for line in head):
            continue
        rows = [_split(line, separator) for line in head]
        widths = Counter(len(row) for row in rows if any(row))
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        likeliest = _under_titles(head, rows, separator)
        for line, row in enumerate(rows, 1):
            commented = bool(row) and row[0].startswith("#")
            cells = [row[0].lstrip("# ") or "#", *row[1:]] if commented else row
            names = [cell for cell in cells if cell]
            matches = len(sought.intersection(map(simple, names)))
            numbers = any(is_number(plain(name)) for name in names)
            if names and (matches or not numbers) and not names[0].lower().startswith("sep="):
                fits = len(row) >= usual, min(len(names), usual), line == likeliest
                merit = (matches, *fits, -line - commented)
                if best is None or merit > best[0]:
                    best = merit, Header(separator, line, cells, [], rows[line:])
            is_data = numbers and len(names) > max(2, usual / 2) and not commented
            if is_data and line > likeliest and not sought:
                break
    if best is None:
        raise InvalidInput(f"{where}: none of its first {len(head)} lines names the columns")
    header = best[1]
    if len(header.names) > MAX_COLUMNS:
        raise InvalidInput(f"{where}: it has more than {MAX_COLUMNS} columns")
    body = [row for row in header.body if any(row) and not row[0].startswith("# ")]
    below = (zip(body[0], row, strict=False) for row in body[1:])
    if any(is_unit(a) and is_numeral(b) for pairs in below for a, b in pairs) and (
        is_row_of_units(body[0])
    ):
        return header._replace(units=body[0], body=body[1:])
    return header._replace(body=body)


def _under_titles(head: list[str], rows: list[list[str]], separator: str) -> int:
    """Return the line of names just above the numbers, if all before it are titles; or else 0.

    A title with a comma splits as a header does, but so does a first row that is all text.
    """
    lines = [
        line
        for line, row in enumerate(rows)
        if any(row) and not row[0].startswith("#") and not is_row_of_units(row[1:] and row)
    ]
    for place, (line, below) in enumerate(pairwise(lines)):
        names, first = rows[line], rows[below]
        over = [a for a, b in zip(names, first, strict=False) if is_numeral(b)]
        if len(names) != len(first) or not over or any(map(is_numeral, names)):
            continue
        named = {name for name in over if meaning(plain(name)) is not None}
        if len(named) < len(over) - (not names[0]) or not named:
            return 0
        spaced = separator + " "
        rivals = [
            earlier
            for earlier in lines[:place]
            if len(rows[earlier]) == len(names)
            and all(rows[earlier][1:])
            and any(rows[earlier + 1])
            and (spaced not in head[earlier] or spaced in head[line])
        ]
        is_clear = len(rivals) == 1 and len(named) >= min(2, len(names))
        is_repeat = any([*map(simple, rows[one])] == [*map(simple, names)] for one in rivals)
        return line + 1 if not rivals or (is_clear and not is_repeat) else 0
    return 0


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
