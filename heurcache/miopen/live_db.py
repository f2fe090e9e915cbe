"""The user databases of a running job: following MIOpen's changes, and adding guesses quickly.

An export replaces whole files. That takes too long between two convolutions, so here a guess is
appended, under MIOpen's lock, exactly as MIOpen appends its own records. Such a running guess is
known by its marked time, and is in no ledger. Its configuration bears no mark, and is therefore
first appended to the ledger's journal.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from heurcache._runtime.files import append_line
from heurcache.errors import InvalidProblem
from heurcache.families.conv.keys import format_perf_key, parse_find_key
from heurcache.formats.miopen.guesses import JOURNAL, journal_line
from heurcache.miopen.installation import Installation
from heurcache.miopen.locks import DatabaseLocks
from heurcache.miopen.user_db import UserFolder, announce_change

# MIOpen reads the whole find-db again after each write, at about 1.4 ms for a thousand lines.
MAX_RUNNING_GUESSES = 1000
# Dropping guesses replaces the files, so many are dropped at once.
_DROPPED_AT_ONCE = 100
# A convolution waits at most this long for the lock.
_LOCK_TIMEOUT_S = 10


class LiveDatabases:
    """One build's user find-db and perf-db. It is not thread-safe.

    `dropped` counts the oldest guesses that this object has removed to make room.
    """

    def __init__(self, installation: Installation) -> None:
        self._folder = installation.user_folder
        self._names = [installation.find_db.name, installation.perf_db.name]
        self._locks = DatabaseLocks(self._folder, self._names)
        self.find_db, self._perf_db = map(UserFolder(self._folder).database, self._names)
        self._unreported: dict[str, list[str]] = {}
        self.dropped = 0

    def new_measurements(self) -> dict[str, list[str]]:
        """Return the measured items by key, of the records that are new since the last call.

        A changed file is read under MIOpen's lock. Otherwise we could see half a line, or no file:
        MIOpen replaces a line by deleting the file and then renaming a new one into its place.
        """
        if self.find_db.has_changed():
            with self._locks.held(_LOCK_TIMEOUT_S):
                self._refresh_find_db()
        unreported, self._unreported = self._unreported, {}
        return unreported

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep MIOpen and other writers out, with `find_db` up to date. Raises `InvalidInput`."""
        with self._locks.held(_LOCK_TIMEOUT_S):
            self._refresh_find_db()
            yield

    def add_locked(self, record: str, perf_record: str | None) -> None:
        """Append a guess. Its configuration is left out if the problem has any in the perf-db."""
        self._make_room_locked()
        like = self.find_db.path if self.find_db.content is not None else self._folder
        if perf_record is not None:
            self._perf_db.refresh()
            if not self._perf_db.has_key(perf_record.partition("=")[0]):
                # The configuration goes first, so that MIOpen finds it once it sees the record.
                journaled = journal_line(self._perf_db.path.name, perf_record)
                append_line(self._folder / JOURNAL, journaled, owned_like=like)
                self._perf_db.append_locked(perf_record, like)
        self.find_db.append_locked(record, like)

    def withdraw_locked(self, keys: Collection[str]) -> None:
        """Remove the guesses of these find-db keys, with their configurations."""
        folder = UserFolder(self._folder)
        find_db, perf_db = map(folder.database, self._names)
        edits = {perf_db: dict.fromkeys(perf_keys(keys)), find_db: dict.fromkeys(keys)}
        folder.write(edits, for_running_job=True)
        self._refresh_find_db()

    def _make_room_locked(self) -> None:
        if len(self.find_db.guessed) - len(self.find_db.exported_keys) < MAX_RUNNING_GUESSES:
            return
        # The ledger is read anew, since an export may have added or adopted some of the guesses.
        exported = {key for key, _ in UserFolder(self._folder).listed_items(self._names[0])}
        self.find_db.exported_keys = exported & self.find_db.guessed.keys()
        running = [key for key in self.find_db.guessed if key not in exported]
        if len(running) >= MAX_RUNNING_GUESSES:
            oldest = running[: len(running) - MAX_RUNNING_GUESSES + _DROPPED_AT_ONCE]
            self.withdraw_locked(oldest)
            self.dropped += len(oldest)

    def _refresh_find_db(self) -> None:
        self._unreported |= self.find_db.refresh()


def perf_keys(find_keys: Collection[str]) -> Iterator[str]:
    """Yield the perf-db's key for each valid key of the find-db."""
    for key in find_keys:
        with suppress(InvalidProblem):
            yield format_perf_key(parse_find_key(key))


def remove_clock_counts(installation: Installation) -> None:
    """Delete the `.time` files, which must not travel to another machine with the folder."""
    for path in (installation.find_db, installation.perf_db):
        announce_change(path, for_running_job=False)
