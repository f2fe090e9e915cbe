"""The cache's core: load each key once, hold it by bytes, and survive forks.

It takes a loader and a clock, and knows nothing of models. A key is in one of these states:

    absent --get--> loading --> ready --refresh--> ready and loading --> ready
                            \\-> failed (for FAILURE_MEMORY_S) --> absent

`clear` and `invalidate` make a key absent from any state. A load that they cut off still answers
the callers who were already waiting for it, but is not stored.
docs/reference/cache.md lists the promises.
"""

import contextlib
import copy
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable
from logging import DEBUG, INFO, WARNING
from typing import Any, Generic, NamedTuple, TypeVar

import cachetools

from heurcache._runtime.flag import Flag
from heurcache._runtime.forking import reset_after_fork
from heurcache.errors import DeadlineExceeded, HeurcacheError

_log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# Long enough that a crowd which arrives just after a failure does not retry it one by one.
FAILURE_MEMORY_S = 0.5
_MOST_FAILURES = 256


class Stats(NamedTuple):
    """Each request is one hit or one miss. `loads` counts successes, swaps included."""

    hits: int
    misses: int
    loads: int
    failures: int
    evictions: int
    bytes: int


class Entry(Generic[V]):
    """`used` is written without the lock; a lost write only blurs the order of eviction."""

    __slots__ = ("last_failure", "size", "used", "value")

    def __init__(self, value: V, size: int) -> None:
        self.value = value
        self.size = size
        self.used = 0
        self.last_failure = ""


class Flight(Flag, Generic[V]):
    """One attempt to load, set once it is over. Only its owner writes the outcome, before that.

    Set with neither an entry nor an error, it was interrupted, and its waiters try again.
    """

    owner: int | None = None
    entry: Entry[V] | None = None
    error: Exception | None = None


class _Store(cachetools.Cache[Any, Entry[Any]]):
    """Evicts by `Entry.used`, so that a hit need not reorder anything."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, getsizeof=lambda entry: entry.size)

    def popitem(self) -> tuple[Any, Entry[Any]]:
        key = min(self, key=lambda key: self[key].used)
        return key, self.pop(key)


class LoadOnce(Generic[K, V]):
    """Values by key, shared between threads.

    `_lock` guards `_ready`, `_loading`, `_failed`, `_too_large` and `_counts`, reads included. No
    loader, wait, log call or value's destructor runs under it.

    `shortcuts` lets the owner answer hits with no lock. It takes the dict *before* calling `get`,
    may put the entry there under any name, and counts a hit as `entry.used = tick()`. Whenever an
    entry stops being current the dict is replaced, so a late write lands where nobody reads. This
    relies on single dict operations and `itertools.count` being atomic, with or without the GIL.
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
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(("misses", "loads", "failures", "evictions", "peeks"), 0)
        self.tick = itertools.count().__next__
        self._too_large: set[K] = set()
        self._forget_all()
        reset_after_fork(self)

    def get(self, key: K, timeout: float | None = None) -> Entry[V]:
        """Return the key's entry, loading it or waiting for its load as needed."""
        deadline = None if timeout is None else time.monotonic() + timeout
        first_try, in_background = True, deadline is not None
        while True:
            mine: Flight[V] = Flight()
            try:
                with self._lock:
                    entry = self._ready.get(key)
                    if entry is not None:
                        entry.used = self.tick() if first_try else self._peek_locked()
                        return entry
                    self._counts["misses"] += first_try
                    failure = self._failed.get(key)
                    if failure is not None:
                        raise _copy_of(failure)
                    flight = self._loading.setdefault(key, mine)
                if flight is mine:
                    self._start(key, mine, in_background=in_background)
                    in_background = False  # Only at exit does a background load end unanswered.
            except BaseException:
                self._abandon(key, mine)
                raise
            first_try = False
            self._wait(key, flight, deadline)
            if flight.entry is not None:
                return flight.entry
            if flight.error is not None:
                raise _copy_of(flight.error) from flight.error.__cause__ or flight.error

    def refresh(self, key: K, is_stale: Callable[[V], bool]) -> Entry[V] | None:
        """Reload a held key if it is stale, and then return its new entry.

        The old value serves meanwhile, and stays if the load raises. A load that is under way may
        have read the old file, so it is waited for first.
        """
        while True:
            with self._lock:
                flight, entry = self._loading.get(key), self._ready.get(key)
            if flight is not None:
                self._wait(key, flight, None)
                continue
            if entry is None or not is_stale(entry.value):
                return None
            mine: Flight[V] = Flight()
            try:
                with self._lock:
                    if key in self._loading or self._ready.get(key) is not entry:
                        continue
                    self._loading[key] = mine
                self._fly(key, mine)
            except BaseException:
                self._abandon(key, mine)
                raise
            if mine.error is not None:
                raise _copy_of(mine.error) from mine.error.__cause__ or mine.error
            return mine.entry

    def keys(self) -> list[K]:
        """Return the keys that are ready, then those that are loading."""
        with self._lock:
            return list(dict.fromkeys([*self._ready, *self._loading]))

    def invalidate(self, key: K) -> None:
        with self._lock:
            dropped = (self._ready.pop(key, None), self.shortcuts)
            self._loading.pop(key, None)
            self._failed.pop(key, None)
            self.shortcuts = {}
        del dropped

    def clear(self) -> None:
        with self._lock:
            dropped = (self._ready, self.shortcuts)
            self._forget_all()
        del dropped

    def reconsider(self) -> None:
        """Forget failures and shortcuts: what they rest on may have changed."""
        with self._lock:
            dropped = self.shortcuts
            self._failed.clear()
            self.shortcuts = {}
        del dropped

    def stats(self) -> Stats:
        with self._lock:
            counts = self._counts
            return Stats(
                hits=self._peek_locked() + 1 - counts["peeks"],
                misses=counts["misses"],
                loads=counts["loads"],
                failures=counts["failures"],
                evictions=counts["evictions"],
                bytes=int(self._ready.currsize),
            )

    def _forget_all(self) -> None:
        self._ready: cachetools.Cache[K, Entry[V]] = _Store(self._max_bytes)
        self._loading: dict[K, Flight[V]] = {}
        self._failed: cachetools.Cache[K, Exception] = cachetools.TTLCache(
            _MOST_FAILURES, FAILURE_MEMORY_S, self._clock
        )
        self.shortcuts = {}

    def _peek_locked(self) -> int:
        """Take a tick that is not a hit."""
        self._counts["peeks"] += 1
        return self.tick()

    def _start(self, key: K, flight: Flight[V], *, in_background: bool) -> None:
        if in_background:  # So that the caller can leave at its timeout while the load goes on.
            name = f"heurcache load {key}"
            thread = threading.Thread(target=self._fly, args=(key, flight), name=name, daemon=True)
            with contextlib.suppress(
                RuntimeError
            ):  # No thread to be had: late is better than never.
                thread.start()
                return
        self._fly(key, flight)

    def _wait(self, key: K, flight: Flight[V], deadline: float | None) -> None:
        if flight.owner == threading.get_ident() and not flight.is_set:
            raise HeurcacheError(f"the loader of {key} asked for {key}, and would wait for ever")
        if not flight.wait(None if deadline is None else deadline - time.monotonic()):
            raise DeadlineExceeded(f"{key} was still loading at the timeout; the load goes on")

    def _fly(self, key: K, flight: Flight[V]) -> None:
        try:
            flight.owner = threading.get_ident()
            started = self._clock()
            try:
                value = self._load(key)
                entry = Entry(value, self._size_of(value))
            except Exception as error:
                level, message = self._fail(key, flight, error)
            else:
                level, message = self._land(key, flight, entry, self._clock() - started)
        finally:
            self._abandon(key, flight)
        _log.log(level, "%s", message)

    def _land(self, key: K, flight: Flight[V], entry: Entry[V], took_s: float) -> tuple[int, str]:
        fits = entry.size <= self._max_bytes
        with self._lock:
            self._counts["loads"] += 1
            flight.entry = entry
            if self._loading.get(key) is not flight:
                return INFO, f"loaded {key}, but it was cleared meanwhile"
            del self._loading[key]
            dropped = (dict(self._ready), self.shortcuts)
            swapped = self._ready.pop(key, None) is not None
            others = len(self._ready)
            if fits:
                entry.used = self._peek_locked()
                self._ready[key] = entry
            evicted = others + fits - len(self._ready)
            self._counts["evictions"] += evicted
            if swapped or evicted or not fits:
                self.shortcuts = {}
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

    def _fail(self, key: K, flight: Flight[V], error: Exception) -> tuple[int, str]:
        # The copy has no traceback, which would keep the loader's data alive.
        remembered, cause = _copy_of(error), str(error)
        with self._lock:
            self._counts["failures"] += 1
            flight.error = error
            serving = self._ready.get(key)
            if self._loading.get(key) is flight:
                del self._loading[key]
                if serving is None:
                    self._failed[key] = remembered
            if serving is None:
                return INFO, f"could not load {key}: {cause}"  # Its callers are told.
            # A periodic refresh meets the same bad file again and again.
            level = DEBUG if serving.last_failure == cause else WARNING
            serving.last_failure = cause
        return level, f"could not swap {key}, so the old one still serves: {cause}"

    def _abandon(self, key: K, flight: Flight[V]) -> None:
        """End a flight, whatever has become of it, and wake its waiters."""
        with self._lock:
            if self._loading.get(key) is flight:
                del self._loading[key]
        flight.set()

    def reset_thread_state(self) -> None:
        if self._lock.locked():  # A thread that the child lacks was half-way through a change.
            self._forget_all()
        self._lock = threading.Lock()
        self._loading = {}
        self.shortcuts = {}


def _copy_of(error: Exception) -> Exception:
    """Threads that raised one exception object would garble each other's tracebacks."""
    try:
        twin = copy.copy(error)
    except Exception:
        return HeurcacheError(f"{type(error).__name__}: {error}")
    # Once Dask has installed tblib's pickling, a copy shares the attributes and has the traceback.
    twin.__dict__ = dict(twin.__dict__)
    if hasattr(error, "__notes__"):
        twin.__notes__ = list(error.__notes__)
    return twin.with_traceback(None)
