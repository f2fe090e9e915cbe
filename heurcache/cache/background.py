"""The threads that a cache starts, and only when asked to."""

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
    """Calls a bound method at an interval, from first use until its object is collected."""

    def __init__(self, method: Callable[[], object], interval_s: float) -> None:
        self._method = weakref.WeakMethod(method)
        self._interval_s = interval_s
        self._threads: dict[int, threading.Thread] = {}  # By process: a forked child needs its own.

    def ensure_running(self) -> None:
        if os.getpid() in self._threads:
            return
        # A bare lock, since the garbage collector may release it from inside any other code.
        alive = threading.Lock()
        alive.acquire()
        thread = threading.Thread(
            target=self._run, args=(alive,), name="heurcache refresh", daemon=True
        )
        if self._threads.setdefault(os.getpid(), thread) is thread:
            try:
                thread.start()
            except RuntimeError as error:  # Ranking goes on, and the next miss tries again.
                del self._threads[os.getpid()]
                _log.warning(f"cannot start the periodic refresh: {error}")

    def _run(self, alive: threading.Lock) -> None:
        if (method := self._method()) is None:
            return
        watched = weakref.WeakMethod(method, lambda _: alive.release())
        del method
        while not alive.acquire(timeout=self._interval_s) and (method := watched()) is not None:
            try:
                method()
            except Exception as error:
                _log.error(f"a periodic refresh failed: {error!r}")
            del method


async def in_own_thread(call: Callable[[], _T]) -> _T:
    """Await `call`. In the loop's small pool, waiters for one model would delay the others."""
    import asyncio  # Whoever awaits this has both already, and others need neither.
    from concurrent.futures import Future

    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # Raised in the loop, it would stop the loop.
                future.set_exception(HeurcacheError(f"the load was ended by {error!r}"))

    threading.Thread(target=run, name="heurcache await", daemon=True).start()
    return await asyncio.wrap_future(future)
