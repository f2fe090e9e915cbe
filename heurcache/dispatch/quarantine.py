"""The kernels that must not run, kept in step with a folder that processes may share."""

import logging
import shlex
import threading
from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from time import perf_counter

from heurcache._runtime.files import StrPath
from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import reset_after_fork
from heurcache._runtime.text import printable
from heurcache.dispatch import workers
from heurcache.dispatch.quarantine_file import Contents, Key, QuarantineEntry, QuarantineFile
from heurcache.dispatch.run import Run
from heurcache.errors import InvalidInput

POLL_S = 0.05  # How stale a busy process's view of the folder may be.
PATIENCE_S = 2.0  # The longest that anyone waits for the folder.
_CALLS_LOGGED = 5

_Changes = dict[Key, QuarantineEntry | None]  # None lifts.
_log = logging.getLogger("heurcache")


class Quarantine:
    """`entries` is replaced and never changed, so it is read without a lock.

    `_lock` guards replacing it, `_unsaved` and `_next`. `_disk` lets one exchange with the folder
    run at a time, and is taken first. Calls leave the folder to a worker, since a disk can hang.
    """

    def __init__(self, state_dir: StrPath | None) -> None:
        self._file = None if state_dir is None else QuarantineFile(state_dir)
        self.entries: dict[Key, QuarantineEntry] = {}
        self._unsaved: _Changes = {}
        self._complaint = ""
        self.reset_thread_state()
        reset_after_fork(self)

    def reset_thread_state(self) -> None:
        self._lock = threading.Lock()
        self._disk = threading.Lock()
        self._next: Flag | None = None  # The end of an exchange that has yet to begin.
        self._fresh_until = 0.0
        self._patient = True

    def add(self, run: Run, reason: str) -> None:
        """Put the run's kernel out, in memory. `announce` must follow, outside any lock."""
        key = (run.arch, run.kernel.name)
        if key not in self.entries:
            calls = [f"{problem} by {name} on {thread}" for thread, name, problem in run.history]
            now = datetime.now(UTC).isoformat(timespec="seconds")
            self._set({key: QuarantineEntry(*key, reason, run.problem.key, now, tuple(calls))})

    def announce(self, run: Run) -> None:
        """Log the run's quarantine, and begin to save it."""
        self.sync(0.0)
        entry = self.entries.get((run.arch, run.kernel.name))
        if entry is not None:
            lines = [
                f"{entry.kernel} is quarantined on {entry.arch}: {entry.reason}",
                f"  for {entry.problem}",
                *(f"  after {call}" for call in entry.last_calls[-_CALLS_LOGGED:]),
            ]
            _log.warning("%s", printable("\n".join(lines)))

    def acquit(self, run: Run, why: str) -> None:
        self._set({(run.arch, run.kernel.name): None})
        self.sync(0.0)
        _log.warning("%s", printable(f"{run.kernel.name} is out of quarantine: {why}"))

    def lift(self, keys: Collection[Key]) -> None:
        """Blocks until it is saved. If it cannot be, it holds in memory and raises."""
        self._set(dict.fromkeys(keys))
        if self._file is not None and keys:
            with self._disk:
                self._exchange(self._file)

    def how_to_lift(self, arch: str) -> str:
        advice = "To lift the quarantine, call Dispatcher.lift()"
        if self._file is None:
            return f"{advice}."
        folder = shlex.quote(str(self._file.folder))
        return (
            f"{advice}, or run: heurcache quarantine lift --all --arch {arch} --state-dir {folder}"
        )

    def poll(self, until: float) -> None:
        """Like `sync`, if the last was a while ago or something is unsaved."""
        if self._file is not None and (
            perf_counter() > self._fresh_until or (self._unsaved and not self._complaint)
        ):
            self.sync(until)

    def sync(self, until: float = float("inf")) -> None:
        """Save our changes and take up others', waiting for at most half the time to `until`."""
        if self._file is None:
            return
        with self._lock:
            done = self._next
            if done is None:  # An exchange under way may have missed what we came for.
                done = Flag()
                workers.start(partial(self._sync, self._file, done))
                self._next = done
        patience = min(workers.time_until(until) / 2, PATIENCE_S)
        if patience and self._patient and not done.wait(patience):
            self._patient = False  # Nobody waits for this folder again until it has answered.

    def _sync(self, file: QuarantineFile, done: Flag) -> None:
        with self._disk:
            with self._lock:
                self._next = None
            began, complaint = perf_counter(), ""
            try:
                self._exchange(file)
                self._patient = True
            except InvalidInput as error:
                complaint = f"{error}; the quarantine holds in this process meanwhile"
                if complaint != self._complaint:
                    _log.warning("%s", printable(complaint))
            finally:
                self._complaint, self._fresh_until = complaint, began + POLL_S
                done.set()

    def _exchange(self, file: QuarantineFile) -> None:
        with self._lock:
            saving, known = dict(self._unsaved), self.entries

        def merge(contents: Contents) -> dict[Key, QuarantineEntry]:
            # What a sound file lacks was lifted. What a damaged one lacks may have been lost.
            return _changed((known if contents.damage else {}) | contents.entries, saving)

        contents = file.read()
        if contents.damage and not self._complaint:
            _log.warning("%s is damaged; its sound entries are kept", printable(file.path))
        stored = merge(contents)
        saved: _Changes = {}
        try:
            if saving or contents.damage:
                stored, saved = file.change(merge), saving
        finally:
            with self._lock:
                for key, entry in saved.items():
                    if self._unsaved[key] is entry:
                        del self._unsaved[key]
                self.entries = _changed(stored, self._unsaved)

    def _set(self, changes: _Changes) -> None:
        with self._lock:
            self.entries = _changed(self.entries, changes)
            if self._file is not None:
                self._unsaved.update(changes)


def _changed(entries: dict[Key, QuarantineEntry], changes: _Changes) -> dict[Key, QuarantineEntry]:
    return {key: entry for key, entry in (entries | changes).items() if entry is not None}
