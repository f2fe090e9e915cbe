"""`Flag`: an event that Ctrl-C cannot leave locked."""

from __future__ import annotations

import threading
from contextlib import suppress


class Flag:
    """Works like `threading.Event`, but each waiter has a lock of its own.

    If Ctrl-C interrupts a thread that waits on an `Event`, the event's lock can stay held. That
    hangs the thread that sets the event, and every other waiter.

    No lock guards this class's fields. A waiter registers itself before it reads `is_set`, and
    `set` writes `is_set` before it reads the waiters, so no waiter is missed. This relies on single
    dict operations being atomic, which they are with or without the GIL.

    To clear the flag, assign False to `is_set`.
    """

    def __init__(self, *, is_set: bool = False) -> None:
        self.is_set = is_set
        self._waiters: dict[threading.Lock, None] = {}

    def set(self) -> None:
        """Set the flag and wake its waiters.

        Any thread may call this again, for example when an earlier call was interrupted.
        """
        self.is_set = True
        for waiter in self._waiters.copy():
            with suppress(RuntimeError):  # An earlier call has released it.
                waiter.release()

    def wait(self, timeout: float | None) -> bool:
        """Wait for at most `timeout` seconds, and return whether the flag was set."""
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters[waiter] = None
            return self.is_set or waiter.acquire(timeout=seconds) or self.is_set
        finally:
            self._waiters.pop(waiter, None)
