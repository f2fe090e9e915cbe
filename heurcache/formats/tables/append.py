"""Adding rows to a table one at a time, so that a run that is killed keeps what it measured."""

import csv
import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from heurcache._runtime.files import StrPath
from heurcache._runtime.text import brief
from heurcache.errors import InvalidInput
from heurcache.families.table.values import Value
from heurcache.formats.tables.rows import MAX_LINE_CHARS
from heurcache.formats.tables.table import FORMAT_COLUMN, FORMAT_VERSION

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None}


class Appender:
    """Threads and processes may share a file: each row is one write, under a lock on the file."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        if self.path.suffix.lower() not in _SEPARATORS:
            raise InvalidInput(f"{path}: a table to write must end in {', '.join(_SEPARATORS)}")
        self._separator = _SEPARATORS[self.path.suffix.lower()]

    def append(self, values: Mapping[str, Value]) -> None:
        """Add a row, or raise `InvalidInput`. Missing folders are made."""
        import fcntl  # Windows lacks it, and Triton too.

        row = {FORMAT_COLUMN: FORMAT_VERSION, **values}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "a+b") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)
                stream.seek(0)
                first = stream.readline(MAX_LINE_CHARS).decode("utf-8-sig", "replace")
                text = self._text(row, first)
                if first:
                    stream.seek(-1, os.SEEK_END)
                    text = text if stream.read(1) == b"\n" else "\n" + text
                stream.write(text.encode())
        except OSError as error:
            raise InvalidInput(f"{self.path}: cannot write it: {error.strerror}") from error

    def _text(self, row: Mapping[str, Value], first_line: str) -> str:
        if self._separator is None:
            return json.dumps(row) + "\n"
        header: Sequence[str] = list(row)
        if first_line:
            header = next(csv.reader(first_line.splitlines(), delimiter=self._separator))
        if missing := [name for name in row if name not in header]:
            raise InvalidInput(
                f"{self.path}: its first line lacks the columns {brief(missing)}. "
                "Record into a new file; training takes several."
            )
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, lineterminator="\n")
        if not first_line:
            writer.writerow(header)
        writer.writerow(as_cell(row.get(name)) for name in header)
        return text.getvalue()


def as_cell(value: Value) -> str:
    """A spreadsheet would run text that starts like a formula. The reader drops the apostrophe."""
    is_risky = isinstance(value, str) and re.match(r"'*[=+@-]", value)
    return f"'{value}" if is_risky else str(value)
