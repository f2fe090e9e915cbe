"""Advisors with one bug each, for the stress runner to catch. Otherwise they are the real one."""

from contextlib import contextmanager

from heurcache.miopen import Advisor, live_db, user_db
from heurcache.miopen.live_db import LiveDatabases

# For each advisor, a pattern that the message of its finding matches.
CAUGHT_FOR = {
    "NoLock": "",  # Without a lock, any of the checks may be the first to fail.
    "NoReadUnderLock": r"the find-db has \d+ lines|guesses; the limit is",
    "NoJournal": "a guess in the perf-db passes for a measurement",
    "NoAnnouncement": "a running MIOpen sees no record",
    "NeverDrops": "guesses; the limit is",
}


class _WithDatabases(Advisor):
    def __init__(self, installation, cache):
        super().__init__(installation, cache=cache)
        self.databases = self.Databases(installation)


class NoLock(_WithDatabases):
    class Databases(LiveDatabases):
        @contextmanager
        def locked(self):
            self._refresh_find_db()
            yield


class NoReadUnderLock(_WithDatabases):
    class Databases(LiveDatabases):
        def locked(self):
            return self._locks.held()


class NeverDrops(_WithDatabases):
    class Databases(LiveDatabases):
        def _make_room_locked(self):
            pass


# The next two change a module. That does no harm, since each advisor has a process to itself.


class NoJournal(Advisor):
    def __init__(self, installation, cache):
        super().__init__(installation, cache=cache)
        live_db.append_line = lambda journal, line, owned_like: None


class NoAnnouncement(Advisor):
    def __init__(self, installation, cache):
        super().__init__(installation, cache=cache)
        user_db.announce_change = lambda database, for_running_job: None
