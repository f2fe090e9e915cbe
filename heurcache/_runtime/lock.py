"""`SignalSafeLock`: a lock that neither a signal handler nor Ctrl-C can turn into a hang."""

import _thread

from heurcache.errors import HeurcacheError


class WouldDeadlock(HeurcacheError):
    """A call would have to wait for work that its own thread has been interrupted in."""


class SignalSafeLock(_thread.RLock):  # type: ignore[misc]
    """A lock for `with` blocks, which raises `WouldDeadlock` if its own thread holds it already.

    Python runs signal handlers and finalisers in the middle of other code. One that needed a plain
    lock which that code holds would wait for ever, and with a reentrant lock it would see a change
    that is half made.

    `__exit__` is deliberately inherited. It is written in C, so no interrupt can arrive before it
    has released the lock.
    """

    __slots__ = ()

    def __enter__(self) -> bool:  # type: ignore[override]
        if self.is_held_by_this_thread():
            raise WouldDeadlock(
                "a signal handler or a finaliser called heurcache while its thread was in the "
                "middle of another call. Call again later, or from another thread."
            )
        # Python 3.14 can raise KeyboardInterrupt between a plain lock's `__enter__` and the start
        # of the block, which leaves the lock held. It does not do so after a Python function.
        try:
            return self.acquire()
        except BaseException:
            if self.is_held_by_this_thread():
                self.release()
            raise

    is_held_by_this_thread = _thread.RLock._is_owned  # type: ignore[attr-defined]  # noqa: SLF001

    def is_held_by_another_thread(self) -> bool:
        if not self.acquire(blocking=False):
            return True
        self.release()
        return False
