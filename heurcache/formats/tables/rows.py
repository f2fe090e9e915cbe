"""A file's header and rows of text, found among whatever else a spreadsheet or script left."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import is_number, plain

MAX_LINE_CHARS = 2**20
MAX_COLUMNS = 1024
JSON_NULL = "null"

_SEPARATORS = ",\t;|"
_LINES_SEARCHED = 100
_MOST_LISTED = 60
_MOST_NOTES_SHOWN = 3

_log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """`cells` gives each row's line number and its cells, one for each of `names`."""

    names: list[str]
    cells: Iterator[tuple[int, Sequence[str]]]
    separator: str | None = None  # None for JSON Lines.


def read_rows(
    stream: TextIO, where: str, wanted: Sequence[str] | None, optional: Sequence[str] = ()
) -> Rows:
    """Give the columns `wanted` and then `optional`, which may be absent; or else all columns."""
    lines = _lines(stream, where)
    head = list(islice(lines, _LINES_SEARCHED))
    first = next((line.strip() for line in head if not _is_blank_or_comment(line)), "")
    if not any(line.strip() for line in head):
        raise InvalidInput(f"{where}: it is empty")
    if "\0" in head[0] or first.startswith("PK\x03\x04"):
        raise InvalidInput(f"{where}: it is not a text file. Save it as CSV, TSV or JSON Lines.")
    if re.match(r"\[\s*(\{|$)", first):
        raise InvalidInput(f"{where}: it is a JSON array. Write JSON Lines: one object a line.")
    if first.startswith("{"):
        return _json_rows(chain(head, lines), where, wanted, optional)
    separator, start, header = _find_header(head, where, wanted or ())
    names = [name for name in header if name] if wanted is None else [*wanted, *optional]
    places = [_place(name, header, where) for name in names]
    for name, place in zip(wanted or (), places, strict=False):
        if place is None:
            raise _no_column(where, name, header)
    body = _delimited(chain(head[start:], lines), start, separator, header, places, where)
    return Rows(names, body, separator)


def _lines(stream: TextIO, where: str) -> Iterator[str]:
    count = 0
    while line := stream.readline(MAX_LINE_CHARS):
        count += 1
        if len(line) == MAX_LINE_CHARS:
            raise InvalidInput(f"{where}, line {count}: longer than {MAX_LINE_CHARS} characters")
        yield line.removeprefix("\N{BYTE ORDER MARK}")  # Files joined with `cat` have several.


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def _simple(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _place(name: str, header: Sequence[str], where: str) -> int | None:
    """Find a column by its exact name, or else ignoring case and spaces."""
    found = [i for i, one in enumerate(header) if one == name]
    found = found or [i for i, one in enumerate(header) if _simple(one) == _simple(name)]
    if len(found) > 1:
        raise InvalidInput(f"{where}: {len(found)} columns are named {brief(name)}")
    return found[0] if found else None


def _no_column(where: str, name: str, header: Sequence[str]) -> InvalidInput:
    named = [one[:80] for one in header if one]
    listed = ", ".join(named[:_MOST_LISTED]) + (", ..." if len(named) > _MOST_LISTED else "")
    return InvalidInput(f"{where}: no column {brief(name)}. Its columns are: {listed}")


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _find_header(head: list[str], where: str, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the separator, the number of the header's line, and the header.

    It is the first line with most of the names wanted, and then with most names above data.
    """
    sought = set(map(_simple, wanted))
    best: tuple[tuple[int, bool, int, int], str, list[str]] | None = None
    for separator in _SEPARATORS:
        rows = [_split(line, separator) for line in head]
        widths = Counter(len(row) for row in rows if any(row))
        if separator != "," and not any(separator in line for line in head):
            continue
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for line, row in enumerate(rows, 1):
            commented = bool(row) and row[0].startswith("#")
            cells = [row[0].lstrip("# ") or "#", *row[1:]] if commented else row
            names = [cell for cell in cells if cell]
            matches = len(sought.intersection(map(_simple, names)))
            numbers = any(is_number(plain(name)) for name in names)
            if names and (matches or not numbers) and not names[0].lower().startswith("sep="):
                merit = (matches, len(row) >= usual, min(len(names), usual), -line - commented)
                if best is None or merit > best[0]:
                    best, start = (merit, separator, cells), line
            if numbers and len(names) > max(2, usual / 2) and not commented and not sought:
                break  # The data has begun.
    if best is None:
        raise InvalidInput(f"{where}: none of its first {len(head)} lines names the columns")
    if len(best[2]) > MAX_COLUMNS:
        raise InvalidInput(f"{where}: it has more than {MAX_COLUMNS} columns")
    return best[1], start, best[2]


def _delimited(
    lines: Iterable[str],
    start: int,
    separator: str,
    header: list[str],
    places: list[int | None],
    where: str,
) -> Iterator[tuple[int, Sequence[str]]]:
    width = len(header)
    named = [place for place, name in enumerate(header) if name]
    first, sorted_header = named[0], sorted(header)
    picks = [width if place is None else place for place in places]
    needed = max((place for place in places if place is not None), default=0) + 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=False)
    short: tuple[int, int] | None = None
    line, notes = start, 0
    try:
        for row in reader:
            line, began = start + reader.line_num, line + 1
            if line > began and len(row) != width:
                raise InvalidInput(f"{where}, line {began}: a quotation mark is never closed")
            if len(row) != width or not row[first] or not row[-1] or row[first][0] in "# ":
                filled = [cell for cell in row if cell.strip()]
                if not filled or filled[0].startswith("# "):
                    continue
                if len(filled) == 1 and len(named) > 2:
                    if (notes := notes + 1) <= _MOST_NOTES_SHOWN:
                        _log.warning("%s, line %d: skipped %s", where, line, brief(filled[0]))
                    continue
                if any(cell.strip() for cell in row[width:]):
                    raise InvalidInput(
                        f"{where}, line {line}: {len(row)} cells under {width} names. "
                        f"Put quotes around a cell that holds {separator!r}."
                    )
            if short is not None:
                raise InvalidInput(f"{where}, line {short[0]}: only {short[1]} of {width} cells")
            if len(row) < needed - 1:  # The last cell may be left off, when it is empty.
                short = (line, len(row))
                continue
            row[width:] = [""] * (width + 1 - min(len(row), width))
            if row[first].strip() in header:
                again = [cell.strip() for cell in row[:width]]
                if again == header:
                    continue
                if sorted(again) == sorted_header:
                    raise InvalidInput(f"{where}, line {line}: the columns change their order")
            yield line, [row[pick] for pick in picks]
    except csv.Error as error:
        raise InvalidInput(f"{where}, line {line + 1}: {error}. Is a quote left open?") from error
    if notes > _MOST_NOTES_SHOWN:
        _log.warning("%s: skipped %d lines of one cell in all", where, notes)
    if short is not None:
        _log.warning("%s, line %d: skipped the last row, which is cut short", where, short[0])


def _json_rows(
    lines: Iterable[str], where: str, wanted: Sequence[str] | None, optional: Sequence[str]
) -> Rows:
    objects: Iterable[tuple[int, dict[str, Any]]] = _objects(lines, where)
    if wanted is None:
        objects = list(objects)
        names = list(dict.fromkeys(key for _, found in objects for key in found))
        if len(names) > MAX_COLUMNS:
            raise InvalidInput(f"{where}: it has more than {MAX_COLUMNS} columns")
    else:
        names = [*wanted, *optional]
    return Rows(names, _json_cells(objects, where, names, len(wanted or ())))


def _json_cells(
    objects: Iterable[tuple[int, dict[str, Any]]], where: str, names: list[str], required: int
) -> Iterator[tuple[int, Sequence[str]]]:
    seen: dict[str, None] = {}
    keys: tuple[str, ...] | None = None
    picks: list[int | None] = []
    for line, found in objects:
        if keys != (keys := tuple(found)):
            picks = [_place(name, keys, f"{where}, line {line}") for name in names]
            seen.update(dict.fromkeys(keys[: MAX_COLUMNS - len(seen)]))
        values = list(found.values())
        yield line, ["" if pick is None else _text(values[pick]) for pick in picks]
    for name in names[:required]:
        if not any(_simple(name) == _simple(key) for key in seen):
            raise _no_column(where, name, list(seen))


def _objects(lines: Iterable[str], where: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if _is_blank_or_comment(line):
            continue
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            if number > 1 and not line.endswith("\n"):
                _log.warning("%s, line %d: skipped the last row, which is cut short", where, number)
                return
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise InvalidInput(
                f"{where}, line {number}: not one whole JSON object ({cause})"
            ) from None
        if not isinstance(found, dict):
            raise InvalidInput(f"{where}, line {number}: {brief(found)} is not a JSON object")
        yield number, _flattened(found)


def _flattened(found: dict[str, Any]) -> dict[str, Any]:
    """Lift the members of {"config": {"stages": 2}} as `stages`, or `config.stages` on a clash."""
    if dict not in map(type, found.values()):
        return found
    groups = {key: value for key, value in found.items() if type(value) is dict}
    flat = {key: value for key, value in found.items() if key not in groups}
    counts = Counter(chain(flat, *groups.values()))
    for key, group in groups.items():
        flat.update({n if counts[n] == 1 else f"{key}.{n}": value for n, value in group.items()})
    return flat


def _text(value: object) -> str:
    return JSON_NULL if value is None else str(value)
