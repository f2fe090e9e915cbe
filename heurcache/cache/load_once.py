"""The cache's core. It loads each key once, bounds the bytes that it holds, and survives forks.

It takes a loader and a clock, and knows nothing about models. A key is in one of these states:

    absent --get--> loading --> ready --refresh--> ready and loading --> ready
                            \\-> failed (for FAILURE_MEMORY_S) --> absent

`clear` and `invalidate` make a key absent, whatever its state. A load that was under way at that
moment still answers the callers who were already waiting for it, but its result is not stored.
docs/reference/cache.md lists the cache's guarantees.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from logging import DEBUG, INFO, WARNING
from typing import Any, Generic, NamedTuple, TypeVar

from heurcache._runtime.forking import renew_after_fork
from heurcache._runtime.lock import SignalSafeLock
from heurcache._runtime.sharing import remember
from heurcache.cache.background import start_if_possible
from heurcache.cache.flight import Entry, Flight, copy_of, raise_if_caused_by_interruption

_log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How long a failed load is remembered. Without this, threads that arrive just after a failure would
# each repeat the failing load, one after another.
FAILURE_MEMORY_S = 0.5
_MAX_REMEMBERED_FAILURES = 256


class Stats(NamedTuple):
    """A cache's counters.

    Each request counts as one hit or one miss. `loads` counts successful loads, including reloads.
    """

    hits: int
    misses: int
    loads: int
    failures: int
    evictions: int
    bytes: int


class _Failure(NamedTuple):
    error: Exception
    expires_at: float


class LoadOnce(Generic[K, V]):
    """Loaded values by key, shared between threads.

    `_lock` guards `_ready`, `_loading`, `_failed`, `_too_large` and `_counts`, for reads as well as
    writes. Loaders, waits, log calls and values' destructors never run under it. That is why
    methods keep the values that they drop in a local, `dropped`, until they have released the lock.
    The tables are plain dicts with no totals beside them, so an exception from a signal handler
    leaves them usable wherever it arrives.

    `shortcuts` is a dict in which the owner of this object can answer hits without the lock. The
    owner follows these rules:

    1. Read the `shortcuts` attribute *before* calling `get`.
    2. Store the entry in that dict, under any key.
    3. Count each later hit with `entry.used = tick()`.

    Whenever an entry stops being current, `shortcuts` is replaced by a new dict. A late write then
    goes to the old dict, which nobody reads any more. This relies on single dict operations and
    `itertools.count` being atomic, which they are with or without the GIL.
    """

    shortcuts: dict[Hashable, Any]

    def __init__(
        self,
        load: Callable[[K], V],
        size_of: Callable[[V], int],
        max_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._load, self._size_of, self._max_bytes, self._clock = load, size_of, max_bytes, clock
        self._lock = SignalSafeLock()
        self._counts = dict.fromkeys(
            ("misses", "loads", "failures", "evictions", "uncounted_ticks"), 0
        )
        # This counter both orders the entries for eviction and counts hits. The number of hits is
        # the number of ticks less those that `_uncounted_tick_locked` took.
        self.tick = itertools.count().__next__
        self._too_large: set[K] = set()
        self._forget_all()
        renew_after_fork(self)

    def get(self, key: K, timeout: float | None = None) -> Entry[V]:
        """Return the key's entry, loading it or waiting for another thread's load as needed.

        Raises a copy of the loader's error if the load fails, or `DeadlineExceeded` after `timeout`
        seconds.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        first_try, in_background = True, deadline is not None
        while True:
            own_flight: Flight[V] = Flight()
            try:
                with self._lock:
                    entry = self._ready.get(key)
                    if entry is not None:
                        entry.used = self.tick() if first_try else self._uncounted_tick_locked()
                        return entry
                    if first_try:
                        self._counts["misses"] += 1
                    failure = self._failed.get(key)
                    if failure is not None and self._clock() < failure.expires_at:
                        raise copy_of(failure.error)
                    flight = self._loading.setdefault(key, own_flight)
                if flight is own_flight:
                    self._start(key, own_flight, in_background=in_background)
                    # A background load ends without an outcome only when the process is exiting, so
                    # any further attempt runs in this thread.
                    in_background = False
            except BaseException:
                self._end_flight(key, own_flight)
                raise
            first_try = False
            flight.wait_for_end(key, deadline)
            if flight.entry is not None:
                return flight.entry
            flight.raise_any_error()

    def refresh(self, key: K, is_stale: Callable[[V], bool]) -> Entry[V] | None:
        """Reload a key whose value is stale, and return the new entry, or else None.

        The old value is served during the reload, and it stays if the loader raises. A load that is
        already under way may have read the old file, so this waits for it before it asks
        `is_stale`.
        """
        while True:
            with self._lock:
                flight, entry = self._loading.get(key), self._ready.get(key)
            if flight is not None:
                flight.wait_for_end(key, None)
                continue
            if entry is None or not is_stale(entry.value):
                return None
            own_flight: Flight[V] = Flight()
            try:
                with self._lock:
                    if key in self._loading or self._ready.get(key) is not entry:
                        continue
                    self._loading[key] = own_flight
                self._run_load(key, own_flight)
            except BaseException:
                self._end_flight(key, own_flight)
                raise
            own_flight.raise_any_error()
            return own_flight.entry

    def keys(self) -> list[K]:
        """Return the keys that are ready, then those that are loading."""
        with self._lock:
            return list(dict.fromkeys([*self._ready, *self._loading]))

    def invalidate(self, key: K) -> None:
        """Make one key absent."""
        with self._lock:
            dropped = (self._ready.get(key), self.shortcuts)
            self.shortcuts = {}
            self._ready.pop(key, None)
            self._loading.pop(key, None)
            self._failed.pop(key, None)
        del dropped

    def clear(self) -> None:
        """Make every key absent. The counters keep their values."""
        with self._lock:
            dropped = (self._ready, self.shortcuts)
            self._forget_all()
        del dropped

    def forget_failures_and_shortcuts(self) -> None:
        """Forget failures and shortcuts, because the files that they depend on may have changed."""
        with self._lock:
            dropped = self.shortcuts
            self._failed.clear()
            self.shortcuts = {}
        del dropped

    def stats(self) -> Stats:
        with self._lock:
            counts = self._counts
            return Stats(
                hits=self._uncounted_tick_locked() + 1 - counts["uncounted_ticks"],
                misses=counts["misses"],
                loads=counts["loads"],
                failures=counts["failures"],
                evictions=counts["evictions"],
                bytes=self._bytes_held_locked(),
            )

    def _forget_all(self) -> None:
        self.shortcuts = {}
        self._ready: dict[K, Entry[V]] = {}
        self._loading: dict[K, Flight[V]] = {}
        self._failed: dict[K, _Failure] = {}

    def _bytes_held_locked(self) -> int:
        return sum(entry.size for entry in self._ready.values())

    def _make_room_locked(self, size: int) -> int:
        """Evict the least recently used entries until `size` more bytes fit. Return how many."""
        evicted = 0
        while self._bytes_held_locked() + size > self._max_bytes:
            self.shortcuts = {}
            del self._ready[min(self._ready, key=lambda key: self._ready[key].used)]
            evicted += 1
        self._counts["evictions"] += evicted
        return evicted

    def _uncounted_tick_locked(self) -> int:
        """Take a tick that does not count as a hit."""
        self._counts["uncounted_ticks"] += 1
        return self.tick()

    def _start(self, key: K, flight: Flight[V], *, in_background: bool) -> None:
        """Run a load. In the background, it goes on even if the caller leaves at its timeout."""
        if in_background:
            name = f"heurcache load {key}"
            thread = threading.Thread(
                target=self._run_load, args=(key, flight), name=name, daemon=True
            )
            # If no thread can be started, a late answer from this thread is better than none.
            if start_if_possible(thread):
                flight.owner = thread.ident
                return
        self._run_load(key, flight)

    def _run_load(self, key: K, flight: Flight[V]) -> None:
        try:
            flight.owner = threading.get_ident()
            started = self._clock()
            try:
                value = self._load(key)
                entry = Entry(value, self._size_of(value))
            except Exception as error:
                raise_if_caused_by_interruption(key, error)
                level, message = self._record_failure(key, flight, error)
            else:
                level, message = self._record_success(key, flight, entry, self._clock() - started)
        finally:
            self._end_flight(key, flight)
        _log.log(level, "%s", message)

    def _record_success(
        self, key: K, flight: Flight[V], entry: Entry[V], took_s: float
    ) -> tuple[int, str]:
        """Store a loaded entry if it is still wanted. Return the level and message to log."""
        fits = entry.size <= self._max_bytes
        with self._lock:
            self._counts["loads"] += 1
            flight.entry = entry
            if self._loading.get(key) is not flight:
                return INFO, f"loaded {key}, but it was cleared meanwhile"
            del self._loading[key]
            dropped = (dict(self._ready), self.shortcuts)
            swapped = key in self._ready
            if swapped or not fits:
                self.shortcuts = {}
            self._ready.pop(key, None)
            evicted = 0
            if fits:
                evicted = self._make_room_locked(entry.size)
                entry.used = self._uncounted_tick_locked()
                self._ready[key] = entry
            level = INFO if key in self._too_large else WARNING
            if not fits:
                self._too_large.add(key)
        del dropped
        if not fits:
            return level, (
                f"loaded {key}, but its {entry.size} bytes exceed max_bytes, so every call will "
                "load it again"
            )
        verb = "swapped" if swapped else "loaded"
        message = f"{verb} {key}: {entry.value} in {took_s * 1e3:.1f} ms"
        return INFO, message + (f", evicting {evicted}" if evicted else "")

    def _record_failure(self, key: K, flight: Flight[V], error: Exception) -> tuple[int, str]:
        """Hand a loader's error to the flight's waiters. Return the level and message to log."""
        # We remember a copy without the traceback, which would keep the loader's data alive.
        failure, cause = _Failure(copy_of(error), self._clock() + FAILURE_MEMORY_S), str(error)
        with self._lock:
            self._counts["failures"] += 1
            flight.error = error
            current_entry = self._ready.get(key)
            if self._loading.get(key) is flight:
                del self._loading[key]
                if current_entry is None:
                    remember(self._failed, key, failure, _MAX_REMEMBERED_FAILURES)
            if current_entry is None:
                # The callers get the error, so it is not logged as a warning.
                return INFO, f"could not load {key}: {cause}"
            # A periodic refresh fails on the same bad file again and again. Warn only once.
            level = DEBUG if current_entry.last_failure == cause else WARNING
            current_entry.last_failure = cause
        return level, f"could not swap {key}, so the old one still serves: {cause}"

    def _end_flight(self, key: K, flight: Flight[V]) -> None:
        """End a flight, whether or not it has an outcome, and wake its waiters."""
        if self._lock.is_held_by_this_thread():
            return  # This is a signal handler, which was refused the lock and so began no flight.
        with self._lock:
            if self._loading.get(key) is flight:
                del self._loading[key]
        flight.set()

    def renew(self) -> None:
        """In a forked child, forget the lock and the loads of the parent's other threads."""
        if self._lock.is_held_by_another_thread():
            # Another thread was in the middle of a change, so the tables cannot be trusted.
            self._forget_all()
        self._lock = SignalSafeLock()
        self._loading = {}
        self.shortcuts = {}
