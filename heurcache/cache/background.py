"""A cache's background threads. A cache starts them only when its user asks for them."""

from __future__ import annotations

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from heurcache._runtime import signals
from heurcache.cache.flight import Entry, Flight, refuse_to_wait_in_signal_handler
from heurcache.errors import DeadlineExceeded, HeurcacheError

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

# Even with a timeout of zero, the file system gets this long to say which files exist. Otherwise
# such a call could not find a model that is already loaded.
_MIN_LOOKUP_WAIT_S = 0.5
_MAX_STUCK_LOOKUPS = 32


class Watcher:
    """Calls a bound method at a fixed interval, until the method's object is garbage collected.

    The thread starts at the first `ensure_running`. `_threads` needs no lock, because the atomic
    `dict.setdefault` decides which of several racing callers starts the thread.
    """

    def __init__(self, method: Callable[[], object], interval_s: float) -> None:
        self._method = weakref.WeakMethod(method)
        self._interval_s = interval_s
        # The keys are process ids, because a forked child needs a thread of its own.
        self._threads: dict[int, threading.Thread] = {}

    def ensure_running(self) -> None:
        if os.getpid() in self._threads:
            return
        # Releasing this lock stops the thread. It is a bare lock rather than an Event, because the
        # garbage collector may release it in the middle of any other code.
        stop_signal = threading.Lock()
        stop_signal.acquire()
        thread = threading.Thread(
            target=self._run, args=(stop_signal,), name="heurcache refresh", daemon=True
        )
        if self._threads.setdefault(os.getpid(), thread) is thread:
            try:
                thread.start()
            # Ranking still works, and the next cache miss tries again.
            except RuntimeError as error:
                del self._threads[os.getpid()]
                _log.warning(f"cannot start the periodic refresh: {error}")

    def _run(self, stop_signal: threading.Lock) -> None:
        if (method := self._method()) is None:
            return
        weak_method = weakref.WeakMethod(method, lambda _: stop_signal.release())
        del method  # A strong reference would keep the method's object alive for ever.
        while not stop_signal.acquire(timeout=self._interval_s):
            method = weak_method()
            if method is None:
                return
            try:
                method()
            except Exception as error:
                _log.error(f"a periodic refresh failed: {error!r}")
            del method


class FileLookups:
    """Asks the file system quick questions, without letting a hung one hold a caller for long.

    `_stuck` needs no lock. It is only ever replaced, and a lost update only allows another thread.
    """

    def __init__(self) -> None:
        self._stuck: list[threading.Thread] = []

    def call(self, lookup: Callable[[], _T], deadline: float | None) -> _T:
        """Return `lookup()`, or raise `DeadlineExceeded` at a reading of `time.monotonic`."""
        if deadline is None:
            return lookup()
        timed_out = "the model folders had not answered at the timeout; is their file system hung?"
        if sum(thread.is_alive() for thread in self._stuck) >= _MAX_STUCK_LOOKUPS:
            raise DeadlineExceeded(timed_out)
        flight: Flight[_T] = Flight()

        def run() -> None:
            try:
                flight.entry = Entry(lookup(), size=0)
            except Exception as error:
                flight.error = error
            finally:
                flight.set()

        thread = threading.Thread(target=run, name="heurcache look-up", daemon=True)
        if not start_if_possible(thread):
            return lookup()
        flight.owner = thread.ident
        try:
            deadline = max(deadline, time.monotonic() + _MIN_LOOKUP_WAIT_S)
            flight.wait_for_end("a model's file", deadline)
        except DeadlineExceeded:
            self._stuck = [*filter(threading.Thread.is_alive, self._stuck), thread]
            raise DeadlineExceeded(timed_out) from None
        flight.raise_any_error()
        assert flight.entry is not None
        return flight.entry.value


def start_if_possible(thread: threading.Thread) -> bool:
    """Start a thread. That fails when the process is exiting, or has too many threads."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


async def in_own_thread(call: Callable[[], _T]) -> _T:
    """Run `call` in a new thread, and await its result.

    The event loop's own thread pool is small. If many tasks waited there for one slow model, they
    would delay the tasks that want other models.
    """
    # Imported late: an async caller has loaded both modules already, and others need neither.
    import asyncio
    from concurrent.futures import Future

    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # Raising this in the event loop would stop the loop.
                future.set_exception(HeurcacheError(f"the load was ended by {error!r}"))

    threading.Thread(target=run, name="heurcache await", daemon=True).start()
    result = asyncio.wrap_future(future)
    try:
        await asyncio.wait([result], timeout=signals.MAX_HANDLER_WAIT_S)
        if not result.done():
            refuse_to_wait_in_signal_handler("a model")
        return await result
    finally:
        result.cancel()  # If nobody awaits it any more, asyncio must not report its error.
