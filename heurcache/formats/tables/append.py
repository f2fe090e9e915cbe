"""Adding rows to a table one at a time, so that a run that is killed keeps what it measured."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value
from heurcache.formats.tables.rows import FORMAT_COLUMN, FORMAT_VERSION, MAX_LINE_CHARS

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None}

_log = logging.getLogger(__name__)


class MissingColumns(InvalidInput):
    """A table's first line lacks `names`, which a row to be added has."""

    names: list[str]


class Appender:
    """Threads and processes may share a file: each row is one write, under a lock on the file."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        if self.path.suffix.lower() not in _SEPARATORS:
            raise InvalidInput(f"{path}: a table to write must end in {', '.join(_SEPARATORS)}")
        self._separator = _SEPARATORS[self.path.suffix.lower()]

    def append(self, values: Mapping[str, Value]) -> None:
        """Add a whole row, or none of it and raise `InvalidInput`. Missing folders are made."""
        import fcntl  # Windows lacks it, and Triton too.

        row = {FORMAT_COLUMN: FORMAT_VERSION, **values}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "a+b", buffering=0) as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)
                self._add(stream, row)
        except OSError as error:
            raise InvalidInput(f"{self.path}: cannot write it: {error.strerror}") from error

    def _add(self, stream: IO[bytes], row: Mapping[str, Value]) -> None:
        size = stream.seek(0, os.SEEK_END)
        first, last = (_end_line(stream.fileno(), size, at_start) for at_start in (True, False))
        if last and self._is_torn(first, last):
            _log.warning("%s: removed a torn last row, %s", self.path, brief(last))
            size = stream.truncate(size - len(last))
            first, last = first if size else b"", b""
        data = (b"\n" if last else b"") + self._text(
            row, first.decode("utf-8-sig", "replace")
        ).encode()
        try:
            while data:
                data = data[stream.write(data) :]
        except BaseException:  # What a full disk left of 125.5 would be read as 1.
            stream.truncate(size)
            raise

    def _is_torn(self, first: bytes, last: bytes) -> bool:
        """We end every line. A file that someone else wrote or saved need not."""
        if self._separator is not None:
            ours = (FORMAT_COLUMN + self._separator).encode()
            return first.startswith(ours) or (first == last and ours.startswith(last))
        try:
            json.loads(last)
        except (ValueError, RecursionError):
            return last.startswith(b"{")
        return False

    def _text(self, row: Mapping[str, Value], first_line: str) -> str:
        if self._separator is None:
            return json.dumps(row) + "\n"
        header: Sequence[str] = list(row)
        if first_line:
            header = next(csv.reader(first_line.splitlines(), delimiter=self._separator))
        if missing := [name for name in row if name not in header]:
            error = MissingColumns(
                f"{self.path}: its first line lacks the columns {brief(missing)}. "
                "Record into a new file; training takes several."
            )
            error.names = missing
            raise error
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, lineterminator="\n")
        if not first_line:
            writer.writerow(header)
        writer.writerow(as_cell(row.get(name)) for name in header)
        return text.getvalue()


def _end_line(file: int, size: int, at_start: bool) -> bytes:
    """Return the first line, or what follows the last line end."""
    for reach in (2**12, MAX_LINE_CHARS):
        piece = os.pread(file, reach, 0 if at_start else max(0, size - reach))
        lines = re.split(rb"[\r\n]", piece)
        if len(lines) > 1:
            break
    return lines[0 if at_start else -1]


def as_cell(value: Value) -> str:
    """A spreadsheet would run text that starts like a formula. The reader drops the apostrophe."""
    is_risky = isinstance(value, str) and re.match(r"'*[=+@-]", value)
    return f"'{value}" if is_risky else str(value)
