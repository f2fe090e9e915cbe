"""Reading MIOpen's user databases, and changing our guesses in them without losing anything else.

A record is a line `key=solver:values;solver:values`, and each `solver:values` is an item. An item
is a guess if the folder's ledger lists it, or if its time is spelt with our mark. Every other item
is taken for MIOpen's own measurement, and stays byte for byte.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from heurcache._runtime.files import append_line, write_atomically
from heurcache.errors import InvalidInput
from heurcache.formats.miopen.databases import parse_timing
from heurcache.formats.miopen.guesses import (
    Exported,
    Item,
    has_guessed_time,
    items_of,
    read_ledger,
    write_ledger,
)
from heurcache.miopen.locks import DatabaseLocks

MAX_BYTES = 2**30  # AMD's own largest database has a tenth of this.

# The record that each key is to have as its guess, or `None` for no guess.
Guesses = Mapping[str, str | None]


class UserDatabase:
    """One text database as it was last read. `measured` and `guessed` hold its items by key.

    `exported_keys` are those of `guessed` that the ledger lists.
    """

    def __init__(self, path: Path, listed: set[Item]) -> None:
        """`listed` are the items that the ledger knows for guesses."""
        self.path, self._listed = path, listed
        self._signature = _signature_of(path)
        self.content = _read(path)
        self._start_afresh()
        self._take_in(self.content or b"")

    def has_changed(self) -> bool:
        """Say whether the file has changed since it was last read."""
        return _signature_of(self.path) != self._signature

    def refresh(self) -> dict[str, list[str]]:
        """Catch up with the file, and return the measured items of each key that has new ones."""
        signature = _signature_of(self.path)
        if signature == self._signature:
            return {}
        old, content = self.content or b"", _read(self.path)
        has_only_grown = (content or b"").startswith(old) and old[-1:] in (b"", b"\n")
        if has_only_grown:
            changed_keys = self._take_in((content or b"")[len(old) :])
        else:
            self._listed = UserFolder(self.path.parent).listed_items(self.path.name)
            before = self.measured
            self._start_afresh()
            keys = self._take_in(content or b"")
            changed_keys = [key for key in keys if self.measured[key] != before.get(key)]
        self._signature, self.content = signature, content
        return {key: self.measured[key] for key in changed_keys}

    def append_locked(self, record: str, owned_like: Path) -> None:
        """Add a line to the file, and tell a running MIOpen. `refresh` must have come first."""
        # The announcement comes first where it can. If we were killed between the two steps, other
        # jobs would otherwise rely on a record that their MIOpen does not see.
        if self.content is not None:
            announce_change(self.path, for_running_job=True)
        append_line(self.path, record, owned_like=owned_like)
        if self.content is None:
            announce_change(self.path, for_running_job=True)
        old, line = self.content or b"", f"{record}\n".encode()
        if old[-1:] in (b"", b"\n"):  # Otherwise the next `refresh` reads the file again.
            self._take_in(line)
            self._signature, self.content = _signature_of(self.path), old + line

    def _start_afresh(self) -> None:
        self._lines: list[bytes] = []
        self.measured: dict[str, list[str]] = {}
        self.guessed: dict[str, list[str]] = {}
        self.exported_keys: set[str] = set()
        self._keys_without_items: set[str] = set()

    def _take_in(self, text: bytes) -> list[str]:
        """Add some lines, and return the keys that gain a measurement."""
        measured_keys: dict[str, None] = {}
        for line in text.splitlines(keepends=True):
            self._lines.append(line)
            key, items = _parse(line)
            if not items and b"=" in line:
                self._keys_without_items.add(key)
            for item, is_marked in items.items():
                is_listed = (key, item) in self._listed
                if is_listed:
                    self.exported_keys.add(key)
                if is_listed or is_marked:
                    self.guessed.setdefault(key, []).append(item)
                else:
                    self.measured.setdefault(key, []).append(item)
                    measured_keys[key] = None
        return list(measured_keys)

    def has_key(self, key: str) -> bool:
        return key in self.measured or key in self.guessed or key in self._keys_without_items

    def has_guess(self, record: str) -> bool:
        """Say whether the database holds exactly this guessed record."""
        key, items = _parse(record.encode())
        return self.guessed.get(key) == list(items)

    def is_damaged(self, key: str) -> bool:
        """Say whether a find-db has a line for the key, but no whole item in it."""
        if key in self._keys_without_items:
            return True
        return key in self.measured and not any(map(parse_timing, self.measured[key]))

    def new_records(self, guesses: Guesses) -> list[str]:
        """Return the records that `with_guesses` adds."""
        wanted = (record for key, record in guesses.items() if key not in self.measured)
        return [record for record in wanted if record and not self.has_guess(record)]

    def with_guesses(self, guesses: Guesses) -> bytes:
        """Return the content with these keys' guesses replaced. A measured key gets no new one."""
        changed = {
            key: record
            for key, record in guesses.items()
            if record is None or not self.has_guess(record)
        }
        kept = b"".join(self._without_guesses(line, changed) for line in self._lines)
        added = self.new_records(guesses)
        if added and kept and not kept.endswith(b"\n"):
            kept += b"\n"
        return kept + "".join(f"{record}\n" for record in added).encode()

    def _without_guesses(self, line: bytes, keys: Guesses) -> bytes:
        key, items = _parse(line)
        guessed = self.guessed.get(key, ()) if key in keys else ()
        if items.keys().isdisjoint(guessed):
            return line
        # MIOpen may have added items of its own to our line.
        text = line.rstrip(b"\r\n")
        head, _, tail = text.partition(b"=")
        kept = [item for item in tail.split(b";") if _decode(item) not in ("", *guessed)]
        return head + b"=" + b";".join(kept) + line[len(text) :] if kept else b""


class UserFolder:
    """A folder of user databases with its ledger. To write, get one from `locked_folder`."""

    def __init__(self, path: Path) -> None:
        self.path, self.ledger = path, read_ledger(path)

    def database(self, name: str) -> UserDatabase:
        return UserDatabase(self.path / name, self.listed_items(name))

    def listed_items(self, name: str) -> set[Item]:
        """Return the items that the ledger lists for the database of this name."""
        return items_of(self.ledger[name].lines if name in self.ledger else ())

    def write(self, edits: Mapping[UserDatabase, Guesses], *, for_running_job: bool) -> None:
        """Give each database these guesses, in the order of `edits`.

        A record is in the ledger before it is in a database, and until it has left the database.
        So wherever this stops, no guess passes for a measurement.
        """
        contents = {database: database.with_guesses(edit) for database, edit in edits.items()}
        if any(content != (database.content or b"") for database, content in contents.items()):
            for database in edits:
                _check_that_owner_keeps_access(database.path)
        # A new file gets the owner and mode of a database that MIOpen wrote here, if there is one.
        like = next((database.path for database in edits if database.content is not None), None)
        self._update_ledger({db.path.name: self._listing(db, edits[db]) for db in edits}, like)
        try:
            for database, content in contents.items():
                if self._replace(database, content, like):
                    announce_change(database.path, for_running_job=for_running_job)
        finally:
            with suppress(InvalidInput):  # A ledger that lists too much is trimmed the next time.
                self._update_ledger({db.path.name: self._remaining(db.path) for db in edits}, like)

    def _listing(self, database: UserDatabase, guesses: Guesses) -> Exported:
        before, records = self.ledger.get(database.path.name, (_digest(database.content), []))
        # An export adopts the same guess by a running job, which is then not dropped with age.
        listed = {record for entry in self.ledger.values() for record in entry.lines}
        adopted = [
            record
            for record in guesses.values()
            if record and record not in listed and database.has_guess(record)
        ]
        added = database.new_records(guesses)
        return Exported(before, list(dict.fromkeys([*records, *adopted, *added])))

    def _remaining(self, path: Path) -> Exported:
        """MIOpen adds to a perf-db's line, so a guess may live on in a line that has changed."""
        before, records = self.ledger.get(path.name, Exported(None, []))
        present = items_of(map(_decode, (_read(path) or b"").splitlines()))
        return Exported(before, [record for record in records if items_of([record]) & present])

    def _update_ledger(self, entries: Mapping[str, Exported], like: Path | None) -> None:
        ledger = {name: entry for name, entry in {**self.ledger, **entries}.items() if entry.lines}
        if ledger != self.ledger:
            write_ledger(self.path, ledger, like)
            self.ledger = ledger

    def _replace(self, database: UserDatabase, content: bytes, like: Path | None) -> bool:
        """Return whether the file changed. With its last guess gone, it is again as it was."""
        path, entry = database.path, self.ledger.get(database.path.name)
        if content == (database.content or b""):
            return False
        if _read(path) != database.content:
            raise InvalidInput(
                f"{path} changed meanwhile, by a program whose lock we could not see. Try again "
                "with the TMPDIR of the job that uses it, or while no job runs."
            )
        if entry and not content and entry.before is None and not path.is_symlink():
            path.unlink()
            return True
        if entry and content and _digest(content[:-1]) == entry.before:
            content = content[:-1]  # The file had no line break at its end.
        write_atomically(path, content, owned_like=like or self.path)
        return True


@contextmanager
def locked_folder(path: Path, database_names: Sequence[str]) -> Iterator[UserFolder]:
    """Hold these databases against MIOpen, and the whole folder against our other writers."""
    with DatabaseLocks(path, database_names).held():
        yield UserFolder(path)


def _check_that_owner_keeps_access(path: Path) -> None:
    """A replaced file belongs to whoever wrote it, and only root can give it back."""
    if not path.exists():
        return
    if not os.access(path, os.W_OK):
        raise InvalidInput(f"{path}: cannot write it: Permission denied")
    status = path.stat()
    is_anothers = os.name == "posix" and os.geteuid() not in (0, status.st_uid)
    if is_anothers and not status.st_mode & stat.S_IWOTH:
        raise InvalidInput(
            f"{path} belongs to another user, who might be unable to write it afterwards. "
            "Run this as that user, or as root."
        )


def announce_change(database: Path, *, for_running_job: bool) -> None:
    """A running MIOpen reads a database again if `.time` holds a count later than its last read.

    The count is of the monotonic clock. Once the machine has restarted or the folder has moved, it
    can lie in the future and make MIOpen read at every call, so an export leaves none behind.
    """
    time_file = Path(f"{database}.time")
    count = str(time.monotonic_ns()).encode()
    if not (for_running_job and database.exists()):
        time_file.unlink(missing_ok=True)
    elif time_file.exists():
        # In place, which is far quicker. MIOpen reads this file only under the lock that we hold.
        with open(time_file, "r+b", buffering=0) as stream:
            stream.write(count)
            stream.truncate()
    else:
        write_atomically(time_file, count, owned_like=database)


def _signature_of(path: Path) -> tuple[int, int, int] | None:
    """Return what changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read(path: Path) -> bytes | None:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise InvalidInput(f"{path}: a user database is a file of at most {MAX_BYTES:,} bytes")
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):  # MIOpen may be replacing it just now.
        return None
    except OSError as error:
        raise InvalidInput(f"{path}: cannot read it: {error.strerror or error}") from error
    if b"\0" in content[:64]:
        raise InvalidInput(f"{path} is compressed, UTF-16 or damaged. MIOpen reads plain text.")
    return content


@lru_cache(maxsize=8192)  # A running job reads the same lines again whenever a file is replaced.
def _parse(line: bytes) -> tuple[str, Mapping[str, bool]]:
    """Return a line's key, and whether each of its items has a guessed time."""
    key, _, values = _decode(line).partition("=")
    items = filter(None, map(str.strip, values.split(";")))
    return key.strip(), {item: has_guessed_time(item) for item in items}


def _decode(text: bytes) -> str:
    return text.decode("utf-8-sig", "replace").strip()


def _digest(content: bytes | None) -> str | None:
    return None if content is None else hashlib.sha256(content).hexdigest()
