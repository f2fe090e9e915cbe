"""Reading the rows of a CSV or TSV table, without the comments, notes and totals among them."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.formats.tables.header import Header, is_numeral, is_row_of_units, normalise_name

_MAX_WARNINGS = 3
# A spreadsheet's error values, such as #N/A and #DIV/0!, are not comments.
_COMMENT = re.compile(r"//|#(?!(?:N/A|[A-Z/0]+[!?])$)")
_SUMMARY_LABELS = {
    *("total", "totals", "grand total", "subtotal", "sum", "overall", "summe", "gesamt"),
    *("mean", "average", "avg", "geomean", "median", "min", "max", "std", "stdev", "count"),
}

_log = logging.getLogger(__name__)


def read_delimited_rows(
    lines: Iterable[str], header: Header, indexes: Sequence[int | None], source: str
) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield the line number of each row of data, and its cells at `indexes`.

    `lines` are those after the header. An index of `None` gives an empty cell.
    """
    width = len(header.names)
    # Each row is padded with one empty cell past its end, which stands in for absent columns.
    cell_indexes = [width if index is None else index for index in indexes]
    # A row may leave off the last cell that is needed, as some programs do when it is empty.
    min_cells = max((index for index in indexes if index is not None), default=0)
    non_data = _NonDataRows(header, source)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=False)
    line_number = header.line_number
    # A short row is forgiven only if it is the last, because then the file was merely cut off.
    short_row: tuple[int, int] | None = None
    try:
        for row in reader:
            first_line_number = line_number + 1
            line_number = header.line_number + reader.line_num
            if line_number > first_line_number and len(row) != width:
                raise InvalidInput(
                    f"{source}, line {first_line_number}: a quotation mark is never closed"
                )
            if non_data.should_skip(row, line_number):
                continue
            if short_row is not None:
                short_line_number, cell_count = short_row
                raise InvalidInput(
                    f"{source}, line {short_line_number}: only {cell_count} of {width} cells "
                    "are there. Complete the row or remove it."
                )
            if len(row) < min_cells:
                short_row = line_number, len(row)
                continue
            del row[width:]
            row += [""] * (width + 1 - len(row))
            yield line_number, [row[index] for index in cell_indexes]
    except csv.Error as error:
        raise InvalidInput(
            f"{source}, line {line_number + 1}: {error}. Is a quote left open?"
        ) from error
    non_data.warn_of_total()
    if short_row is not None:
        _log.warning("%s, line %d: skipped the last row, which is cut short", source, short_row[0])


class _NonDataRows:
    """Recognises the rows that are not data: comments, notes, totals, units and repeated headers.

    It must be shown every row in order, because a row of units is expected only after a header.
    """

    def __init__(self, header: Header, source: str) -> None:
        self._header = header
        self._source = source
        self._names = [normalise_name(name) for name in header.names]
        self._width = len(header.names)
        named_columns = [index for index, name in enumerate(header.names) if name]
        self._named_count = len(named_columns)
        self._first_named = named_columns[0]
        # The rows may be numbered #1, #2 and so on, and then a `#` starts no comment.
        self._hash_is_data = all(row[0].startswith("#") for row in header.first_rows)
        self._typical_row = max(
            header.first_rows, key=lambda row: sum(map(is_numeral, row)), default=[]
        )
        # A row that starts with one of these words may be a header or a total.
        self._suspect_words = {name.casefold() for name in header.names}
        self._suspect_words |= {name.replace("_", gap) for name in self._names for gap in "_ -"}
        self._suspect_words |= _SUMMARY_LABELS | {f"{word}:" for word in _SUMMARY_LABELS}
        self._follows_header = True  # The last row was a header, not counting blank ones.
        self._is_among_data = False  # There has been a row of data since the last header.
        self._skipped_count = 0

    def should_skip(self, row: list[str], line_number: int) -> bool:
        """Say whether a row is not data.

        Raises `InvalidInput` for a row that can neither be read nor safely be skipped.
        """
        # Nearly every row is plainly data, and a table may have millions, so test that first.
        is_plainly_data = (
            self._is_among_data
            and len(row) == self._width
            and row[self._first_named]
            and row[-1]
            and row[0][:1] not in "#/ \t"
            and row[self._first_named].strip().casefold() not in self._suspect_words
        )
        if is_plainly_data:
            return False
        location = f"{self._source}, line {line_number}"
        if self._is_non_data([cell.strip() for cell in row], location):
            return True
        self._is_among_data = True
        return False

    def warn_of_total(self) -> None:
        """Say how many rows were skipped, if there were too many to warn about each."""
        if self._skipped_count > _MAX_WARNINGS:
            _log.warning("%s: skipped %d such lines in all", self._source, self._skipped_count)

    def _is_non_data(self, row: list[str], location: str) -> bool:
        filled = [cell for cell in row if cell]
        if not filled or filled[0].startswith("# "):
            return True
        if self._is_repeated_header(row, location):
            self._follows_header, self._is_among_data = True, False
            return True
        follows_header, self._follows_header = self._follows_header, False
        if follows_header and self._header.units and is_row_of_units(row):
            first_units = [normalise_name(unit) for unit in self._header.units if unit]
            if [normalise_name(unit) for unit in filled] != first_units:
                raise InvalidInput(
                    f"{location}: the units change here. Split the file at this line."
                )
            return True
        if description := self._describe_note(row, filled):
            self._skipped_count += 1
            if self._skipped_count <= _MAX_WARNINGS:
                _log.warning("%s: skipped %s", location, description)
            return True
        if any(row[self._width :]):
            raise InvalidInput(
                f"{location}: {len(row)} cells under {self._width} names. "
                f"Put quotes around a cell that holds {self._header.separator!r}."
            )
        return False

    def _is_repeated_header(self, row: list[str], location: str) -> bool:
        """Say whether a row is the header again. Raises `InvalidInput` if it is another header."""
        first = self._first_named
        if first < len(row) and row[first].casefold() not in self._suspect_words:
            return False
        names = [normalise_name(cell) for cell in row]
        if names[: self._width] == self._names and not any(names[self._width :]):
            return True
        if sorted(names) == sorted(self._names):
            raise InvalidInput(
                f"{location}: the columns change their order here. Split the file at this line."
            )
        shared_names = set(names).intersection(self._names) - {""}
        if len(shared_names) >= max(2, self._named_count / 2) and not any(map(is_numeral, row)):
            raise InvalidInput(
                f"{location}: another header starts here, with other columns. "
                "Split the file at this line."
            )
        return False

    def _describe_note(self, row: list[str], filled: list[str]) -> str | None:
        """If a row is commented out, a lone remark or a total, describe it for a warning."""
        if _COMMENT.match(row[0]) and not self._hash_is_data:
            return "a row that is commented out"
        if len(filled) == 1 and self._named_count > 2:
            return brief(filled[0])
        if self._is_summary(row, label=filled[0]):
            return f"the row {brief(filled[0])}, which sums up the others"
        return None

    def _is_summary(self, row: list[str], label: str) -> bool:
        """Say whether a row sums up the others.

        A label such as `sum` or `max` may also be a kernel's name. It is not if it stands in a
        column of numbers, or if the row leaves many cells empty that are usually filled.
        """
        if label.casefold().removesuffix(":") not in _SUMMARY_LABELS:
            return False
        typical = dict(enumerate(self._typical_row))
        if is_numeral(typical.get(row.index(label), "")):
            return True
        gaps = sum(1 for index, cell in enumerate(row[:-1]) if not cell and typical.get(index))
        return gaps >= max(1, (self._named_count - 1) // 2)
