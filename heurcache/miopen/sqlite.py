"""The rows of a SQLite perf-db, spelt as a text perf-db would have them."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import IO

from heurcache.conv.perf_keys import PERF_FIELDS
from heurcache.errors import InvalidInput
from heurcache.files import StrPath, label

SQLITE_MAGIC = b"SQLite format 3\0"
MAX_BYTES = 2**30  # MIOpen's largest perf-db is under a tenth of this.

_QUERY = (
    f"SELECT perf_db.solver, perf_db.params, {', '.join(f'config.{one}' for one in PERF_FIELDS)} "
    "FROM perf_db LEFT JOIN config ON perf_db.config = config.id ORDER BY perf_db.rowid"
)


def read_sqlite(path: StrPath, stream: IO[bytes]) -> list[tuple[str, list[str]]]:
    """Return each key with its `solver:params` items. `stream` is the file, decompressed."""
    items: dict[str, list[str]] = {}
    try:
        with closing(_connect(path, stream)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if missing := {"config", "perf_db"} - {name for (name,) in tables}:
                raise InvalidInput(
                    f"{label(path)}: SQLite, but not a MIOpen perf-db: "
                    f"it has no table {' or '.join(sorted(missing))}"
                )
            for solver, params, *fields in connection.execute(_QUERY):
                item = f"{solver or ''}:{'' if params is None else params}"
                items.setdefault("x".join(map(str, fields)), []).append(item)
    except sqlite3.Error as error:
        raise InvalidInput(f"{label(path)}: cannot read it as a SQLite perf-db: {error}") from error
    return list(items.items())


def _connect(path: StrPath, stream: IO[bytes]) -> sqlite3.Connection:
    if Path(f"{path}-wal").is_file():  # The newest rows are in the log beside the file.
        return sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True)
    # A copy in memory takes no lock on the user's file and leaves nothing beside it.
    image = bytearray()
    while block := stream.read(2**20):
        image += block
        if len(image) > MAX_BYTES:
            raise InvalidInput(f"{label(path)}: a SQLite perf-db may take {MAX_BYTES:,} bytes")
    image[18:20] = b"\1\1"  # SQLite opens no image that is marked for write-ahead logging.
    connection = sqlite3.connect(":memory:")
    connection.deserialize(image)
    return connection
