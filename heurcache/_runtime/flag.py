"""`Flag`: an event that Ctrl-C cannot leave locked."""

from __future__ import annotations

import threading
from contextlib import suppress


class Flag:
    """Like `threading.Event`, but each waiter has a lock of its own.

    Ctrl-C in a waiter of an Event can leave the event's lock held, and so hang its setter and every
    other waiter. Here a waiter enters itself before it reads `is_set`, and `set` writes that before
    it reads the waiters, so none is missed. This relies on single dict operations being atomic,
    with or without the GIL. To lower the flag again, assign to `is_set`.
    """

    def __init__(self, *, is_set: bool = False) -> None:
        self.is_set = is_set
        self._waiters: dict[threading.Lock, None] = {}

    def set(self) -> None:
        """Wake the waiters. Any thread may call it again, as after an interrupt."""
        self.is_set = True
        for waiter in self._waiters.copy():
            with suppress(RuntimeError):  # An earlier call has released it.
                waiter.release()

    def wait(self, timeout: float | None) -> bool:
        """Say whether it was set within `timeout` seconds."""
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        waiter = threading.Lock()
        waiter.acquire()
        try:
            self._waiters[waiter] = None
            return self.is_set or waiter.acquire(timeout=seconds) or self.is_set
        finally:
            self._waiters.pop(waiter, None)
