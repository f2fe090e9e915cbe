"""Reading the records of a MIOpen perf-db that is stored as SQLite."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import IO

from heurcache._runtime.files import StrPath, label
from heurcache.errors import InvalidInput
from heurcache.families.conv.keys import PERF_FIELDS

SQLITE_MAGIC = b"SQLite format 3\0"
MAX_BYTES = 2**30  # MIOpen's largest perf-db is under a tenth of this.

_BLOCK_BYTES = 2**20
# Two bytes of SQLite's file header give the journal mode: 1 for a rollback journal, and 2 for a
# write-ahead log.
_JOURNAL_MODE_BYTES = slice(18, 20)
_ROLLBACK_JOURNAL = b"\1\1"

_KEY_COLUMNS = ", ".join(f"config.{field}" for field in PERF_FIELDS)
_QUERY = (
    f"SELECT perf_db.solver, perf_db.params, {_KEY_COLUMNS} "
    "FROM perf_db LEFT JOIN config ON perf_db.config = config.id ORDER BY perf_db.rowid"
)


def read_sqlite(path: StrPath, stream: IO[bytes]) -> list[tuple[str, list[str]]]:
    """Return each key with its `solver:params` items, spelt as in a text perf-db.

    `stream` is the content of the file at `path`, decompressed. Raises `InvalidInput`.
    """
    items_by_key: dict[str, list[str]] = {}
    try:
        with closing(_connect(path, stream)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if missing := {"config", "perf_db"} - {name for (name,) in tables}:
                raise InvalidInput(
                    f"{label(path)}: SQLite, but not a MIOpen perf-db: "
                    f"it has no table {' or '.join(sorted(missing))}"
                )
            for solver, params, *key_fields in connection.execute(_QUERY):
                key = "x".join(map(str, key_fields))
                item = f"{solver or ''}:{'' if params is None else params}"
                items_by_key.setdefault(key, []).append(item)
    except sqlite3.Error as error:
        raise InvalidInput(f"{label(path)}: cannot read it as a SQLite perf-db: {error}") from error
    return list(items_by_key.items())


def _connect(path: StrPath, stream: IO[bytes]) -> sqlite3.Connection:
    """Open a copy of the database in memory, which locks nothing and leaves no file behind.

    The file itself is opened only if it has a write-ahead log, since that holds its newest rows.
    """
    if Path(f"{path}-wal").is_file():
        return sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True)
    image = bytearray()
    while block := stream.read(_BLOCK_BYTES):
        image += block
        if len(image) > MAX_BYTES:
            raise InvalidInput(f"{label(path)}: it is larger than the limit of {MAX_BYTES:,} bytes")
    # SQLite refuses an image in memory that is marked for write-ahead logging.
    image[_JOURNAL_MODE_BYTES] = _ROLLBACK_JOURNAL
    connection = sqlite3.connect(":memory:")
    connection.deserialize(image)
    return connection
