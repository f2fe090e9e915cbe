"""A cache's background threads. A cache starts them only when its user asks for them."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from heurcache.errors import HeurcacheError

_log = logging.getLogger(__name__)

_T = TypeVar("_T")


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
    return await asyncio.wrap_future(future)
