"""A file's header and rows of text, found among whatever else a spreadsheet or script left."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from heurcache._runtime.sharing import FrozenDict
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables.header import (
    MAX_COLUMNS,
    Header,
    find_header,
    is_numeral,
    is_row_of_units,
    simple,
)

MAX_LINE_CHARS = 2**20
JSON_NULL = "null"
# Tables that heurcache writes itself have this column. Others need none.
FORMAT_COLUMN = "table_format"
FORMAT_VERSION = 1

_LINES_SEARCHED = 100
_MOST_LISTED = 60
_MOST_NOTES_SHOWN = 3
_COMMENT = re.compile(r"//|#(?!(?:N/A|[A-Z/0]+[!?])$)")  # Not a spreadsheet's #N/A or #DIV/0!.
_SUMMARIES = {
    *("total", "totals", "grand total", "subtotal", "sum", "overall", "summe", "gesamt"),
    *("mean", "average", "avg", "geomean", "median", "min", "max", "std", "stdev", "count"),
}

_log = logging.getLogger(__name__)


class Rows(NamedTuple):
    """`cells` gives each row's line number and its cells, one for each of `names`."""

    names: list[str]
    cells: Iterator[tuple[int, Sequence[str]]]
    separator: str | None = None  # None for JSON Lines.
    units: Mapping[str, str] = FrozenDict()  # By name, from a row of them under the header.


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
    header = find_header(head, where, wanted or ())
    names = [name for name in header.names if name] if wanted is None else [*wanted, *optional]
    places = [_place(name, header.names, where) for name in names]
    for name, place in zip(wanted or (), places, strict=False):
        if place is None:
            raise _no_column(where, name, header.names)
    rest: Iterable[str] = chain(head[header.line :], lines)
    if header.names[0] == FORMAT_COLUMN:
        rest = _whole(rest, header.line, where)
    stated: dict[int | None, str] = dict(enumerate(header.units))
    units = {name: stated.get(place, "") for name, place in zip(names, places, strict=True)}
    return Rows(names, _delimited(rest, header, places, where), header.separator, units)


def _lines(stream: TextIO, where: str) -> Iterator[str]:
    count = 0
    while line := stream.readline(MAX_LINE_CHARS):
        count += 1
        if len(line) == MAX_LINE_CHARS:
            raise InvalidInput(f"{where}, line {count}: longer than {MAX_LINE_CHARS} characters")
        yield line.removeprefix("\N{BYTE ORDER MARK}")  # Files joined with `cat` have several.


def _is_blank_or_comment(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//", "```"))


def _place(name: str, header: Sequence[str], where: str) -> int | None:
    """Find a column by its exact name, or else ignoring case and spaces."""
    found = [i for i, one in enumerate(header) if one == name]
    found = found or [i for i, one in enumerate(header) if simple(one) == simple(name)]
    if len(found) > 1:
        raise InvalidInput(f"{where}: {len(found)} columns are named {brief(name)}")
    return found[0] if found else None


def _no_column(where: str, name: str, header: Sequence[str]) -> InvalidInput:
    named = [one[:80] for one in header if one]
    listed = ", ".join(named[:_MOST_LISTED]) + (", ..." if len(named) > _MOST_LISTED else "")
    return InvalidInput(f"{where}: no column {brief(name)}. Its columns are: {listed}")


def _whole(lines: Iterable[str], start: int, where: str) -> Iterator[str]:
    """We end every line that we write, so one with no end was torn: `1` may have been 125.5."""
    for number, line in enumerate(lines, start + 1):
        if line.endswith("\n"):
            yield line
        elif line.strip():
            _log.warning("%s, line %d: skipped the last row, which has no line end", where, number)


def _delimited(
    lines: Iterable[str], header: Header, places: list[int | None], where: str
) -> Iterator[tuple[int, Sequence[str]]]:
    width, asides = len(header.names), _Asides(header, where)
    first, suspects = asides.first, asides.suspects
    picks = [width if place is None else place for place in places]
    needed = max((place for place in places if place is not None), default=0) + 1
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=False)
    short: tuple[int, int] | None = None
    line, is_first = header.line, True
    try:
        for row in reader:
            line, began = header.line + reader.line_num, line + 1
            if line > began and len(row) != width:
                raise InvalidInput(f"{where}, line {began}: a quotation mark is never closed")
            is_plain = len(row) == width and row[first] and row[-1] and row[0][:1] not in "#/ \t"
            if is_first or not is_plain or row[first].strip().casefold() in suspects:
                if asides.holds([cell.strip() for cell in row], line):
                    is_first = is_first or asides.after_header
                    continue
                is_first = False
            if short is not None:
                raise InvalidInput(f"{where}, line {short[0]}: only {short[1]} of {width} cells")
            if len(row) < needed - 1:  # The last cell may be left off, when it is empty.
                short = (line, len(row))
                continue
            row[width:] = [""] * (width + 1 - min(len(row), width))
            yield line, [row[pick] for pick in picks]
    except csv.Error as error:
        raise InvalidInput(f"{where}, line {line + 1}: {error}. Is a quote left open?") from error
    if asides.told > _MOST_NOTES_SHOWN:
        _log.warning("%s: skipped %d such lines in all", where, asides.told)
    if short is not None:
        _log.warning("%s, line %d: skipped the last row, which is cut short", where, short[0])


class _Asides:
    """Knows the rows that are not data: comments, notes, totals, units, and the header again."""

    def __init__(self, header: Header, where: str) -> None:
        self._header, self._where = header, where
        self._names = [simple(name) for name in header.names]
        named = [place for place, name in enumerate(header.names) if name]
        self._count, self.first = len(named), named[0]
        # Rows may be numbered #1, #2 and so on.
        self._hash_is_data = all(row[0].startswith("#") for row in header.body)
        self._sample = max(header.body, key=lambda row: sum(map(is_numeral, row)), default=[])
        spellings = (name.replace("_", gap) for name in self._names for gap in "_ -")
        self.suspects = {*spellings, *map(str.casefold, header.names), *_SUMMARIES}
        self.suspects |= {f"{word}:" for word in _SUMMARIES}
        self.after_header, self.told = True, 0

    def holds(self, row: list[str], line: int) -> bool:
        """Say whether to skip the row. Raises `InvalidInput` if it can be neither read nor left."""
        filled, width = [cell for cell in row if cell], len(self._names)
        if not filled or filled[0].startswith("# "):
            return True
        where = f"{self._where}, line {line}"
        if self._is_header(row, where):
            self.after_header = True
            return True
        after_header, self.after_header = self.after_header, False
        if after_header and self._header.units and is_row_of_units(row):
            if [*map(simple, filled)] != [simple(one) for one in self._header.units if one]:
                raise InvalidInput(f"{where}: the units change. Make two files of it.")
            return True
        if _COMMENT.match(row[0]) and not self._hash_is_data:
            return self._tell(where, "a row that is commented out")
        if len(filled) == 1 and self._count > 2:
            return self._tell(where, brief(filled[0]))
        if self._is_summary(row, filled):
            return self._tell(where, f"the row {brief(filled[0])}, which sums up the others")
        if any(row[width:]):
            raise InvalidInput(
                f"{where}: {len(row)} cells under {width} names. "
                f"Put quotes around a cell that holds {self._header.separator!r}."
            )
        return False

    def _is_header(self, row: list[str], where: str) -> bool:
        if row[self.first : self.first + 1] and row[self.first].casefold() not in self.suspects:
            return False
        again = [simple(cell) for cell in row]
        if again[: len(self._names)] == self._names and not any(again[len(self._names) :]):
            return True
        if sorted(again) == sorted(self._names):
            raise InvalidInput(f"{where}: the columns change their order")
        same = set(again).intersection(self._names) - {""}
        if len(same) >= max(2, self._count / 2) and not any(map(is_numeral, row)):
            raise InvalidInput(
                f"{where}: another header, with other columns. Make two files of it."
            )
        return False

    def _is_summary(self, row: list[str], filled: list[str]) -> bool:
        """`sum` may be a kernel's name, but not in a column of numbers or beside empty cells."""
        if filled[0].casefold().removesuffix(":") not in _SUMMARIES:
            return False
        above = dict(enumerate(self._sample))
        gaps = sum(1 for place, cell in enumerate(row[:-1]) if not cell and above.get(place))
        is_stray = is_numeral(above.get(row.index(filled[0]), ""))
        return is_stray or gaps >= max(1, (self._count - 1) // 2)

    def _tell(self, where: str, what: str) -> bool:
        self.told += 1
        if self.told <= _MOST_NOTES_SHOWN:
            _log.warning("%s: skipped %s", where, what)
        return True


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
        if not any(simple(name) == simple(key) for key in seen):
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
