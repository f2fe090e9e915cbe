"""Reading the rows that have been added to a history file since it was last read.

The file is a table that `heurcache train` reads too. The general table reader does not serve here,
because it reads a whole file each time, and it takes texts such as "none" and "NA" to be the same.
"""

import contextlib
import csv
import io
import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from heurcache.families.table.values import Value, plain
from heurcache.triton.launch import WarnOnce

_ESCAPED_FORMULA = re.compile(r"'+[=+@-]")
_END_BYTES = 256  # This much of what was read is compared later, to detect a replaced file.


def exact_value(value: Any) -> Value:
    """Return a value in a form that `parse_cell` recovers from its cell, and that no other has.

    Text that would be read back as something else, such as "1", "None" or " a", is put in quotes.
    """
    converted = plain(value)
    if not isinstance(value, str):
        return converted
    is_ambiguous = converted != value or value == "None" or value.startswith('"')
    return json.dumps(value) if is_ambiguous or not value.isprintable() else converted


@lru_cache(maxsize=2**14)
def parse_cell(cell: str) -> Value:
    if cell == "None":
        return None
    return plain(cell[1:] if _ESCAPED_FORMULA.match(cell) else cell)


class HistoryReader:
    """Follows a history file as it grows. One thread at a time may use it."""

    def __init__(self, path: Path, columns: Sequence[str], warn: WarnOnce) -> None:
        self._path = path
        self._columns = columns
        self._warn = warn
        self._header: list[str] = []
        self._offset = 0
        self._end_of_read = b""

    def read_new_rows(self) -> tuple[bool, list[list[str]]]:
        """Return whether the rows that were read before are gone, and the cells of each new row.

        The cells are in the order of `columns`. A file that cannot be read has no new rows.
        """
        try:
            with open(self._path, "rb") as stream:
                _lock_for_reading(stream)
                stream.seek(self._offset - len(self._end_of_read))
                is_replaced = stream.read(len(self._end_of_read)) != self._end_of_read
                if is_replaced:
                    self._start_again()
                return is_replaced, self._read_to_end(stream)
        except FileNotFoundError:
            is_deleted = self._offset > 0
            self._start_again()
            return is_deleted, []
        except OSError:
            return False, []

    def _start_again(self) -> None:
        self._header, self._offset, self._end_of_read = [], 0, b""

    def _read_to_end(self, stream: IO[bytes]) -> list[list[str]]:
        stream.seek(self._offset)
        data = stream.read()
        # A last line with no line end was cut short, and its time of 1 may have been 125.5.
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._offset += len(data)
        self._end_of_read = (self._end_of_read + data[-_END_BYTES:])[-_END_BYTES:]
        text = data.decode("utf-8-sig", "replace")
        try:
            rows = [row for row in csv.reader(io.StringIO(text, newline="")) if any(row)]
        except csv.Error as error:
            self._move_aside(str(error))
            return []
        if not rows:
            return []

        if not self._header:
            self._header = rows.pop(0)
        if missing := [name for name in self._columns if name not in self._header]:
            self._move_aside(f"its first line lacks the column {missing[0]}")
            return []
        whole_rows = [row for row in rows if len(row) == len(self._header)]
        if len(whole_rows) < len(rows):
            self._warn("rows", f"{self._path}: skipped rows that have the wrong number of cells")
        indexes = [self._header.index(name) for name in self._columns]
        return [[row[index] for index in indexes] for row in whole_rows]

    def _move_aside(self, fault: str) -> None:
        """Rename a damaged file, without replacing one that was moved aside earlier."""
        aside, number = self._path.with_suffix(".damaged"), 1
        while os.path.lexists(aside):
            number += 1
            aside = self._path.with_suffix(f".{number}.damaged")
        self._warn("damaged", f"tuning afresh, and moving the table to {aside}: {fault}")
        self._start_again()
        self._path.replace(aside)


def _lock_for_reading(stream: IO[bytes]) -> None:
    """Keep writers out until the stream is closed, if the file system has locks."""
    import fcntl  # Imported here, because Windows does not have it.

    with contextlib.suppress(OSError):
        fcntl.flock(stream, fcntl.LOCK_SH)
