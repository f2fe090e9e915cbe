"""`Flight`: one attempt to load a key, and how its outcome reaches the threads that wait for it."""

import copy
import threading
import time
from typing import Generic, TypeVar

from heurcache._runtime import signals
from heurcache._runtime.flag import Flag
from heurcache._runtime.lock import WouldDeadlock
from heurcache.errors import DeadlineExceeded, HeurcacheError

V = TypeVar("V")


class Entry(Generic[V]):
    """A loaded value and its size in bytes.

    `used` is the tick of the entry's latest use. It is written without the lock, since a lost write
    can only change the order of eviction slightly. `last_failure` is the message of the latest
    failed attempt to reload the value.
    """

    __slots__ = ("last_failure", "size", "used", "value")

    def __init__(self, value: V, size: int) -> None:
        self.value = value
        self.size = size
        self.used = 0
        self.last_failure = ""


class Flight(Flag, Generic[V]):
    """One attempt to load a key. The flag is set when the attempt is over.

    `owner` is the thread that must act for the attempt to go on: at first the thread that made the
    flight, and then the thread that runs the loader. Only that thread writes `entry` or `error`,
    and it does so before it sets the flag. If the flag is set and both are still None, the attempt
    was interrupted, and its waiters try again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.owner: int | None = threading.get_ident()
        self.entry: Entry[V] | None = None
        self.error: Exception | None = None

    def wait_for_end(self, key: object, deadline: float | None) -> None:
        """Block until the attempt is over. `deadline` is a reading of `time.monotonic`.

        Raises `DeadlineExceeded`, or `WouldDeadlock` if this thread's waiting may be what keeps the
        attempt from ending.
        """
        if self.owner == threading.get_ident() and not self.is_set:
            raise WouldDeadlock(
                f"{key} was asked for by a signal handler or other code that interrupted its load, "
                "and would wait for ever. Call again later, or from another thread."
            )
        if deadline is None or deadline - time.monotonic() > signals.MAX_HANDLER_WAIT_S:
            if self.wait(signals.MAX_HANDLER_WAIT_S):
                return
            refuse_to_wait_in_signal_handler(key)
        if not self.wait(None if deadline is None else deadline - time.monotonic()):
            raise DeadlineExceeded(f"{key} was still loading at the timeout; the load goes on")

    def raise_any_error(self) -> None:
        """Raise a copy of the loader's error, if it raised one."""
        if self.error is not None:
            raise copy_of(self.error) from self.error.__cause__ or self.error


def refuse_to_wait_in_signal_handler(key: object) -> None:
    """Raise `WouldDeadlock` in a signal handler. Call this after a wait has lasted its limit."""
    if signals.in_signal_handler():
        raise WouldDeadlock(
            f"a signal handler has waited {signals.MAX_HANDLER_WAIT_S:g} s for {key}, whose load "
            "may need the code that the handler interrupted. The load goes on; call again later."
        )


def raise_if_caused_by_interruption(key: object, error: Exception) -> None:
    """Raise `WouldDeadlock` if a loader's error is no fault of the key, and so must not be shared.

    A signal handler that has interrupted an import sees the module half made.
    """
    if isinstance(error, (ImportError, AttributeError)) and signals.in_signal_handler():
        raise WouldDeadlock(
            f"a signal handler cannot load {key} while the code that it interrupted is importing "
            f"a module. Call again later. The cause: {error}"
        ) from error


def copy_of(error: Exception) -> Exception:
    """Return a copy of `error` without its traceback.

    Threads that raised the same exception object would garble each other's tracebacks.
    """
    try:
        duplicate = copy.copy(error)
    except Exception:
        return HeurcacheError(f"{type(error).__name__}: {error}")
    # Dask installs tblib's pickling of exceptions. After that, `copy.copy` shares the original's
    # attributes and keeps its traceback, so both are replaced here.
    duplicate.__dict__ = dict(duplicate.__dict__)
    if hasattr(error, "__notes__"):
        duplicate.__notes__ = list(error.__notes__)
    return duplicate.with_traceback(None)
