"""A stand-in for MIOpen that locks, reads and writes the user databases as the real one does."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from heurcache.miopen.folders import temp_folder
from heurcache.miopen.locks import LOCK_FOLDER

# MIOpen deletes a database before it renames the new version into place. We stay between those two
# steps for this long, as a process does that loses the processor there.
_PAUSE_WITHOUT_FILE_S = 0.001


def temp_lock_name(database: Path) -> str:
    """Return the name that MIOpen, up to 3.4, gives a database's lock file in the temp folder."""
    folder_hash = hashlib.md5(os.fsencode(database.parent), usedforsecurity=False).hexdigest()
    return f"{folder_hash}_{database.name}.lock"


class FakeDatabase:
    """One user database, as the MIOpen of one process sees it.

    `_mutex` guards all fields. It is taken before the record lock, which keeps out only other
    processes. The lock file stays open until `close`, since closing it would drop the lock.
    """

    def __init__(self, path: Path, *, lock_in_temp_folder: bool) -> None:
        self.path, self._time_file = path, Path(f"{path}.time")
        if lock_in_temp_folder:
            lock_path = temp_folder() / LOCK_FOLDER / temp_lock_name(path)
        else:
            lock_path = path.parent / LOCK_FOLDER / f"{path.name}.lock"
        lock_path.parent.mkdir(exist_ok=True)
        self._lock_file = os.open(lock_path, os.O_RDWR | os.O_CREAT)
        self._mutex = threading.Lock()
        self._text = ""
        self._read_at_ns: int | None = None

    def close(self) -> None:
        os.close(self._lock_file)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold MIOpen's POSIX record lock on the database."""
        with self._mutex:
            os.lockf(self._lock_file, os.F_LOCK, 0)
            try:
                yield
            finally:
                os.lockf(self._lock_file, os.F_ULOCK, 0)

    def look_up(self, key: str) -> list[str]:
        """Return the items of the first line with this key, or none if there is no such line.

        The file is read again only if its `.time` file says that it has changed.
        """
        with self.locked():
            if self._read_at_ns is None or self._changed_at_ns() >= self._read_at_ns:
                self._text, self._read_at_ns = "\n" + self.path.read_text(), time.monotonic_ns()
            return _items_of(key, self._text)

    def store_locked(self, key: str, items: list[str], *, merge: bool) -> None:
        """Append a record, or replace the first line with its key by rewriting the file.

        With `merge`, which is how a perf-db is updated, the line keeps its other solvers' items.
        """
        text = "\n" + self.path.read_text()
        old_items = _items_of(key, text)
        if merge:
            solvers = {item.partition(":")[0] for item in items}
            items = items + [item for item in old_items if item.partition(":")[0] not in solvers]
        line = f"{key}={';'.join(items)}\n"
        if old_items:
            before, _, rest = text.partition(f"\n{key}=")
            _, _, after = rest.partition("\n")
            rewritten = Path(f"{self.path}.temp")
            rewritten.write_text(f"{before}\n{line}{after}".removeprefix("\n"))
            self.path.unlink()
            time.sleep(_PAUSE_WITHOUT_FILE_S)
            rewritten.rename(self.path)
        else:
            with open(self.path, "a") as stream:
                stream.write(line)
        self._time_file.write_text(str(time.monotonic_ns()))

    def _changed_at_ns(self) -> int:
        return int(self._time_file.read_text()) if self._time_file.exists() else 0


def _items_of(key: str, text: str) -> list[str]:
    """Find the first line with this key in a text that starts with a line break."""
    _, found, rest = text.partition(f"\n{key}=")
    return rest.partition("\n")[0].split(";") if found else []
