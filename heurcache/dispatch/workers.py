"""Daemon threads that run anything that might not return, so that a caller can always leave.

A job never waits in a queue. If no thread is idle, it gets a new one. The list of idle threads
needs no lock, because single list operations are atomic with or without the GIL.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from heurcache._runtime.forking import call_after_fork
from heurcache.errors import HeurcacheError

IDLE_S = 10.0  # A thread that has been idle for this long ends.

# A signal wakes one waiter. Unlike an Event it is written in C, so it is fast, and Ctrl-C cannot
# leave it in a broken state.
Signal = SimpleQueue[None]
_Inbox = SimpleQueue[tuple[Callable[[], object], Signal | None]]

# The inboxes of the idle threads. The most recently used thread is reused first, because OpenMP and
# BLAS keep a team of threads for each thread that calls them.
_idle: list[_Inbox] = []
_log = logging.getLogger("heurcache")


def start(job: Callable[[], object], done: Signal | None = None) -> None:
    """Run `job` on another thread, and signal `done` once that thread is free again."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        inbox.put((job, done))
        try:
            threading.Thread(
                target=_serve, args=(inbox,), name="heurcache worker", daemon=True
            ).start()
        except RuntimeError as error:
            raise HeurcacheError(f"the dispatcher cannot start a thread: {error}") from error
    else:
        inbox.put((job, done))


def time_until(moment: float) -> float:
    """Return the seconds left until a `time.perf_counter` reading, as a valid lock timeout."""
    return min(max(moment - time.perf_counter(), 0.0), threading.TIMEOUT_MAX / 2)


def wait(signal: Signal, deadline: float) -> bool:
    """Wait for a signal and consume it. Return False if `deadline` comes first."""
    try:
        signal.get(timeout=time_until(deadline))
    except Empty:
        return False
    return True


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            job, done = inbox.get(timeout=IDLE_S)
        except Empty:
            # If the inbox is no longer listed, `start` has just taken it and a job is on its way.
            with contextlib.suppress(ValueError):
                _idle.remove(inbox)
                return
            continue
        try:
            job()
        except Exception:
            _log.exception("the dispatcher's background work failed")
        del job  # An idle thread must not keep arrays alive.
        _idle.append(inbox)
        if done is not None:
            done.put(None)


call_after_fork(_idle.clear)  # The child has none of the idle threads.
