"""One attempt to load, and the threads that wait for it."""

from __future__ import annotations

import threading
from typing import Generic, TypeVar

_E = TypeVar("_E")


class Flight(Generic[_E]):
    """Only its owner writes the outcome, and only before `finish`.

    Done with neither an entry nor an error, it was interrupted, and its waiters try again.

    Each waiter has a lock of its own: Ctrl-C in one that shared a `threading.Event` could leave the
    event's lock held, and so hang the loader and every other waiter. A waiter enters itself before
    it reads `done`, and `finish` writes that before it takes them, so none is missed.
    """

    def __init__(self) -> None:
        self.done = False
        self.owner: int | None = None
        self.entry: _E | None = None
        self.error: Exception | None = None
        self._waiters: dict[threading.Lock, bool] = {}

    def finish(self) -> None:
        """Wake the waiters. It may be called again, by any thread."""
        self.done = True
        for waiter in self._waiters.copy():
            if self._waiters.pop(waiter, False):
                waiter.release()

    def wait(self, timeout: float | None) -> bool:
        """Say whether it was done in time."""
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters[waiter] = True
            return self.done or waiter.acquire(timeout=seconds) or self.done
        finally:
            self._waiters.pop(waiter, None)
