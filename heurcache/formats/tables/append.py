"""Adding rows to a CSV, TSV or JSON Lines table, one row at a time."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value
from heurcache.formats.appending import open_line_file
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION, MAX_LINE_CHARS

_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_USUAL_LINE_BYTES = 2**12  # Nearly every line is shorter, so one small read finds its end.

_log = logging.getLogger(__name__)


class MissingColumns(InvalidInput):
    """A row cannot be added, because the table's header lacks the columns in `names`."""

    names: list[str]


class Appender:
    """Adds rows to a table, whose suffix decides its format.

    Threads and processes may share a file, because each row is written under a lock on the file.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        suffix = self.path.suffix.lower()
        if suffix not in _SEPARATOR_BY_SUFFIX:
            raise InvalidInput(
                f"{path}: a table to write must end in {', '.join(_SEPARATOR_BY_SUFFIX)}"
            )
        self._separator = _SEPARATOR_BY_SUFFIX[suffix]

    def append(self, values: Mapping[str, Value]) -> None:
        """Add a whole row, or add nothing and raise `InvalidInput`. Missing folders are created."""
        row = {FORMAT_COLUMN: FORMAT_VERSION, **values}
        with open_line_file(self.path) as file:
            file.lock()
            first_line = _split_lines(file.read_start)[0]
            unended_line = _split_lines(file.read_end)[-1]
            if unended_line and self._is_torn(unended_line, first_line):
                _log.warning("%s: removed a torn last row, %s", self.path, brief(unended_line))
                file.remove_end(len(unended_line))
                if file.size() == 0:
                    first_line = b""
            file.append(self._format_row(row, first_line.decode("utf-8-sig", "replace")).encode())

    def _is_torn(self, unended_line: bytes, first_line: bytes) -> bool:
        """Say whether a last line that has no line end was cut short.

        In a table that heurcache started it was, because heurcache ends every line. A table that
        another program wrote or saved may simply lack its last line end.
        """
        if self._separator is None:
            try:
                json.loads(unended_line)
            except (ValueError, RecursionError):
                return unended_line.startswith(b"{")
            return False
        header_start = (FORMAT_COLUMN + self._separator).encode()
        is_torn_header = unended_line == first_line and header_start.startswith(unended_line)
        return first_line.startswith(header_start) or is_torn_header

    def _format_row(self, row: Mapping[str, Value], first_line: str) -> str:
        """Return a row's line, in the order of the file's header. A new file gets a header too."""
        if self._separator is None:
            return json.dumps(row) + "\n"
        if first_line:
            header = next(csv.reader(first_line.splitlines(), delimiter=self._separator))
        else:
            header = list(row)
        if missing := [name for name in row if name not in header]:
            error = MissingColumns(
                f"{self.path}: its first line lacks the columns {brief(missing)}. "
                "Record into a new file; training takes several."
            )
            error.names = missing
            raise error
        line = format_line([format_cell(row.get(name)) for name in header], self._separator)
        return line if first_line else format_line(header, self._separator) + line


def _split_lines(read: Callable[[int], bytes]) -> list[bytes]:
    """Read enough of one end of a file to find a line end, and split it at the line ends."""
    lines = re.split(rb"[\r\n]", read(_USUAL_LINE_BYTES))
    return lines if len(lines) > 1 else re.split(rb"[\r\n]", read(MAX_LINE_CHARS))


def format_line(cells: Iterable[object], separator: str = ",") -> str:
    """Return one row of a table, with its line end. `None` gives an empty cell."""
    text = io.StringIO()
    # `csv` puts a cell in quotes only for those line breaks that are in its own line end. A bare
    # carriage return would start a new row, so we give it both, and then shorten the line end.
    csv.writer(text, delimiter=separator, lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"


def format_cell(value: Value) -> str:
    """Return the text of a cell.

    A spreadsheet would execute text that starts like a formula, so such text gets an apostrophe in
    front. `Table` removes the apostrophe again when it reads the cell.
    """
    if not isinstance(value, str):
        return str(value)
    text = value.strip()  # A spreadsheet may skip white space before a formula.
    return f"'{text}" if re.match(r"'*[=+@-]", text) else text
