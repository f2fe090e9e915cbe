"""The threads that a cache starts, and only when asked to."""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

_log = logging.getLogger("heurcache")


class Watcher:
    """Calls a bound method at an interval, from first use until its object is collected."""

    def __init__(self, method: Callable[[], object], interval_s: float) -> None:
        self._method = weakref.WeakMethod(method)
        self._interval_s = min(interval_s, threading.TIMEOUT_MAX)
        self._threads: dict[int, threading.Thread] = {}  # By process: a forked child needs its own.

    def ensure_running(self) -> None:
        if os.getpid() not in self._threads:
            thread = threading.Thread(target=self._run, name="heurcache refresh", daemon=True)
            if self._threads.setdefault(os.getpid(), thread) is thread:
                thread.start()

    def _run(self) -> None:
        never = threading.Event()
        while not never.wait(self._interval_s) and (method := self._method()) is not None:
            try:
                method()
            except Exception:
                _log.exception("a periodic refresh failed")
            del method


async def in_own_thread(call: Callable[[], _T]) -> _T:
    """Await `call`. In the loop's small pool, waiters for one model would delay the others."""
    import asyncio
    from concurrent.futures import Future

    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="heurcache await", daemon=True).start()
    return await asyncio.wrap_future(future)
