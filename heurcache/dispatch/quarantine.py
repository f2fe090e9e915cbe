"""The kernels that must not run. Processes may share this list through a folder."""

import logging
import shlex
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from time import perf_counter

from heurcache._runtime.files import StrPath
from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache._runtime.text import printable
from heurcache.dispatch import workers
from heurcache.dispatch.quarantine_file import Contents, Key, QuarantineEntry, QuarantineFile
from heurcache.dispatch.run import Run
from heurcache.errors import InvalidInput

POLL_S = 0.05  # A process that is making calls rereads the folder this often.
MAX_SYNC_WAIT_S = 2.0  # The longest that a call waits for the folder.
_CALLS_LOGGED = 5

_Changes = dict[Key, QuarantineEntry | None]  # A value of None lifts the quarantine.
_log = logging.getLogger("heurcache")


class Quarantine:
    """The quarantined kernels, in memory and optionally in a folder.

    The dict in `entries` is replaced but never changed, so it is read without a lock. `_lock`
    guards replacing it, and also `_unsaved` and `_next_sync`.

    `_file_lock` lets only one thread at a time save and reload the file. It also guards writes to
    `_last_error` and `_fresh_until`. A thread that needs both locks takes `_file_lock` first. Calls
    leave all file access to a worker, because a disk can hang.
    """

    def __init__(self, state_dir: StrPath | None) -> None:
        self._file = None if state_dir is None else QuarantineFile(state_dir)
        self.entries: dict[Key, QuarantineEntry] = {}
        self._unsaved: _Changes = {}
        self._last_error = ""
        self.renew()
        renew_after_fork(self)

    def renew(self) -> None:
        """Make new locks, and forget any scheduled sync. A forked child also calls this."""
        self._lock = SignalSafeLock()
        self._file_lock = SignalSafeLock()
        # The flag of a sync that is scheduled but has not begun. It is set when that sync ends.
        self._next_sync: Flag | None = None
        self._fresh_until = 0.0
        self._file_is_responsive = True

    def add(self, run: Run, reason: str) -> None:
        """Quarantine the run's kernel, in memory only.

        The caller may hold its own lock. It must call `announce` after releasing that lock.
        """
        key = (run.arch, run.kernel.name)
        if key not in self.entries:
            calls = [f"{problem} by {name} on {thread}" for thread, name, problem in run.history]
            now = datetime.now(UTC).isoformat(timespec="seconds")
            self._apply({key: QuarantineEntry(*key, reason, run.problem.key, now, tuple(calls))})

    def announce(self, run: Run) -> None:
        """Log the quarantine of the run's kernel, and start saving it without waiting."""
        self.sync(0.0)
        entry = self.entries.get((run.arch, run.kernel.name))
        if entry is not None:
            lines = [
                f"{entry.kernel} is quarantined on {entry.arch}: {entry.reason}",
                f"  for {entry.problem}",
                *(f"  after {call}" for call in entry.last_calls[-_CALLS_LOGGED:]),
            ]
            _log.warning("%s", printable("\n".join(lines)))

    def withdraw(self, run: Run, why: str) -> None:
        """Release the run's kernel, which turned out to be quarantined by mistake."""
        self._apply({(run.arch, run.kernel.name): None})
        self.sync(0.0)
        _log.warning("%s", printable(f"{run.kernel.name} is out of quarantine: {why}"))

    def lift(self, keys: Collection[Key]) -> None:
        """Lift quarantines, and block until that is saved.

        If it cannot be saved, this raises `InvalidInput`, but the change still holds in memory.
        """
        self._apply(dict.fromkeys(keys))
        if self._file is not None and keys:
            with self._file_lock:
                self._save_and_reload_locked(self._file)

    def how_to_lift(self, arch: str) -> str:
        """Return a sentence for error messages that tells the user how to lift a quarantine."""
        advice = "To lift the quarantine, call Dispatcher.lift()"
        if self._file is None:
            return f"{advice}."
        folder = shlex.quote(str(self._file.folder))
        return (
            f"{advice}, or run: heurcache quarantine lift --all --arch {arch} --state-dir {folder}"
        )

    def poll(self, deadline: float) -> None:
        """Call `sync` if the last one was a while ago, or if there is a change to save."""
        if self._file is None:
            return
        # After a failure, saving is retried only at the usual interval.
        has_news = self._unsaved and not self._last_error
        if has_news or perf_counter() > self._fresh_until:
            self.sync(deadline)

    def sync(self, deadline: float = float("inf")) -> None:
        """Save our changes and read those of other processes.

        A worker does the work. This waits for it for at most half of the time until `deadline`.
        """
        if self._file is None:
            return
        with self._lock:
            done = self._next_sync
            # We never join a sync that has already begun, since it may have missed our change.
            if done is None:
                done = Flag()
                workers.start(partial(self._sync, self._file, done))
                self._next_sync = done
        wait_s = min(workers.time_until(deadline) / 2, MAX_SYNC_WAIT_S)
        if wait_s and self._file_is_responsive and not done.wait(wait_s):
            # Nobody waits for the folder again until it has responded.
            self._file_is_responsive = False

    def _sync(self, file: QuarantineFile, done: Flag) -> None:
        with self._file_lock:
            with self._lock:
                self._next_sync = None
            began, message = perf_counter(), ""
            try:
                self._save_and_reload_locked(file)
                self._file_is_responsive = True
            except InvalidInput as error:
                message = f"{error}; the quarantine holds in this process meanwhile"
                if message != self._last_error:
                    _log.warning("%s", printable(message))
            finally:
                self._last_error, self._fresh_until = message, began + POLL_S
                done.set()

    def _save_and_reload_locked(self, file: QuarantineFile) -> None:
        """Merge the unsaved changes with the file's contents. The caller holds `_file_lock`."""
        with self._lock:
            saving, known = dict(self._unsaved), self.entries

        def merge(contents: Contents) -> dict[Key, QuarantineEntry]:
            # An entry that is missing from an intact file was lifted by another process. One that
            # is missing from a damaged file may have been lost, so we restore it from memory.
            entries = known | contents.entries if contents.damage else contents.entries
            return _with_changes(entries, saving)

        contents = file.read()
        if contents.damage and not self._last_error:
            _log.warning("%s is damaged; its sound entries are kept", printable(file.path))
        stored = merge(contents)
        saved: _Changes = {}
        try:
            if saving or contents.damage:
                stored, saved = file.change(merge), saving
        finally:
            with self._lock:
                for key, entry in saved.items():
                    # An entry that changed again while we were saving is still unsaved.
                    if self._unsaved[key] is entry:
                        del self._unsaved[key]
                self.entries = _with_changes(stored, self._unsaved)

    def _apply(self, changes: _Changes) -> None:
        with self._lock:
            self.entries = _with_changes(self.entries, changes)
            if self._file is not None:
                self._unsaved.update(changes)


def _with_changes(
    entries: dict[Key, QuarantineEntry], changes: _Changes
) -> dict[Key, QuarantineEntry]:
    return {key: entry for key, entry in (entries | changes).items() if entry is not None}
